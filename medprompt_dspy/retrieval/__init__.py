"""Choosing the nearest demos from a pool."""

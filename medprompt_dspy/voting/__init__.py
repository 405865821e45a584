"""Casting and counting ballots."""

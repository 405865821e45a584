"""Showing a result: one view, and a renderer for each medium."""

"""Operators that make evenly spaced numbers."""

"""Readers of the operators that have many forms."""

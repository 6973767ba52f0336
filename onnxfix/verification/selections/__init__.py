"""Compares models whose results jump where a score crosses a threshold, or another score."""

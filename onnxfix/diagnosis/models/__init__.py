"""Examines two models against each other."""

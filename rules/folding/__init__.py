"""Replacing a node or an operand with what it stands for: a constant, or a function body."""

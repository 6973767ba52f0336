"""Quantised tensors, and arithmetic on them."""

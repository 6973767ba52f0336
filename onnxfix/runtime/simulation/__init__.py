"""Reduced precision on the CPU, and measuring the tensors inside a model."""

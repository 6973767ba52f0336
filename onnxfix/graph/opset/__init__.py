"""Raising and lowering a model's opset."""

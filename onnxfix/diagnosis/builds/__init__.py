"""Examines what TensorRT parses and builds. It needs no GPU."""

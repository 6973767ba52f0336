"""Examines a running engine against onnxruntime."""

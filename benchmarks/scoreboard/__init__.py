"""Whole models: what TensorRT makes of each as exported, after onnxsim and after onnxfix."""

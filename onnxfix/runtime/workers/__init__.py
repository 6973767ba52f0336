"""Scripts that run in child processes, because onnxruntime and TensorRT do crash and hang.

They import nothing from onnxfix and suit Python 3.8, so that any interpreter can run them.
"""

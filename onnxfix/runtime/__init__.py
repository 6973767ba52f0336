"""Runs models: on the CPU, and in TensorRT. It judges nothing."""

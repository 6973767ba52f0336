"""Chooses which nodes of an FP32 model can run in FP16 or BF16, and converts them.

Here "narrow" always means 16-bit.
"""

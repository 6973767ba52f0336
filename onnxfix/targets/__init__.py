"""What each TensorRT release accepts, as data with its source. No other code names a release.

The command line imports this, so it leaves out `limit`, which needs onnx.
"""

from onnxfix.targets.target import Target, parse_target

__all__ = ["Target", "parse_target"]

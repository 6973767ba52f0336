"""STFT and window functions, in the releases that have them."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, named_input
from onnxfix.graph.analysis.constants import stored
from onnxfix.targets.limit import Limit

_SOURCE = "TensorRT-RTX 1.7's builder"


def _computed_window(node: ir.Node) -> bool:
    values = (named_input(node, name) for name in ("window", "frame_step", "frame_length"))
    return any(value is not None and stored(value) is None for value in values)


LIMITS = (
    Limit(
        name="window-type",
        operators=("BlackmanWindow", "HammingWindow", "HannWindow"),
        releases="all",
        reason="computes windows only as float32",
        source="builds with TensorRT-RTX 1.7",
        run_on="rtx-1.7",
        applies=lambda node: attribute(node, "output_datatype") != ir.DataType.FLOAT,
    ),
    Limit(
        name="stft-complex",
        operators=("STFT",),
        releases="all",
        reason="has STFT only for real signals",
        source=_SOURCE,
        run_on="rtx-1.7",
        applies=lambda node: (dims(named_input(node, 0)) or ())[2:] not in ((), (1,)),
    ),
    Limit(
        name="stft-window",
        operators=("STFT",),
        releases="all",
        reason="needs STFT's window, frame step and frame length as initializers",
        source=_SOURCE,
        run_on="rtx-1.7",
        applies=_computed_window,
        advice="Export with a constant frame step and frame length.",
    ),
)

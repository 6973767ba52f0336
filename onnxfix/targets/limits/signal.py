"""STFT and window functions, in the releases that have them."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, named_input, stored
from onnxfix.targets.limit import BUILDS, Limit


def _computed_window(node: ir.Node) -> bool:
    values = (named_input(node, name) for name in ("window", "frame_step", "frame_length"))
    return any(value is not None and stored(value) is None for value in values)


LIMITS = (
    Limit(
        name="window-type",
        operators=("BlackmanWindow", "HammingWindow", "HannWindow"),
        reason="computes windows only as float32",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: attribute(node, "output_datatype") != ir.DataType.FLOAT,
    ),
    Limit(
        name="stft-complex",
        operators=("STFT",),
        reason="has STFT only for real signals",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: (dims(named_input(node, 0)) or ())[2:] not in ((), (1,)),
    ),
    Limit(
        name="stft-window",
        operators=("STFT",),
        reason="needs STFT's window, frame step and frame length as initializers",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=_computed_window,
        advice="Export with a constant frame step and frame length.",
    ),
)

"""Optional inputs, outputs and attributes that a parser refuses or misreads."""

import onnx_ir as ir

from onnxfix.graph import attribute, scalar, stored
from onnxfix.graph.traits import RECURRENT
from onnxfix.targets.limit import Limit


def _takes_part(node: ir.Node) -> bool:
    return bool(attribute(node, "start")) or "end" in node.attributes


def _may_train(node: ir.Node) -> bool:
    """Even an empty name in the place of training_mode is refused."""
    if len(node.inputs) < 3:
        return False
    training = node.inputs[2]
    return training is None or stored(training) is None or bool(scalar(training))


LIMITS = (
    Limit(
        name="dropout-training",
        operators=("Dropout",),
        reason="has no Dropout in training mode",
        source="the Dropout importer of onnx-tensorrt, 8.5 to 10.1; builds with TensorRT-RTX 1.7",
        run_on="8.5, rtx-1.7",
        applies=_may_train,
        advice="Call eval() on the model before exporting it.",
    ),
    Limit(
        name="empty-output-name",
        operators=RECURRENT,
        releases="8.5-8.6",
        reason="takes the empty names of omitted outputs for one tensor that is written twice",
        source="https://github.com/onnx/onnx-tensorrt/issues/949",
        applies=lambda node: not all(value.name for value in node.outputs),
    ),
    Limit(
        name="omitted-last-input",
        operators=("Clip", "Conv", "ConvTranspose", "Gemm", "Slice", "Split", "Squeeze", "Trilu"),
        releases="8.5-8.6",
        reason="takes the empty name of an omitted last input for a tensor",
        applies=lambda node: node.inputs[-1] is None,
    ),
    Limit(
        name="dropout-mask",
        operators=("Dropout",),
        releases="8.5",
        reason="renames the input of a Dropout that has a mask",
        source="the Dropout importer of onnx-tensorrt 8.5",
        run_on="8.5",
        applies=lambda node: len(node.outputs) > 1,
    ),
    Limit(
        name="constant-integers",
        operators=("Constant",),
        releases="8.5-8.6",
        reason="reads the value_int of a Constant as 0, and its value_ints as empty",
        run_on="8.5",
        applies=lambda node: "value_int" in node.attributes or "value_ints" in node.attributes,
        silent=True,
    ),
    Limit(
        name="shape-range",
        operators=("Shape",),
        releases="8.5-8.6",
        reason="ignores the start and end of Shape",
        run_on="8.5",
        applies=_takes_part,
        silent=True,
    ),
)

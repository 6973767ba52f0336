"""LSTM, GRU and RNN."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, is_constant, is_used, named_input, producer
from onnxfix.graph.operators.recurrence import activations
from onnxfix.graph.traits import RECURRENT
from onnxfix.graph.walks import behind
from onnxfix.targets.limit import BUILDS, Limit
from onnxfix.targets.releases import OLD_RTX

_SOURCE = "onnx-tensorrt 8.5 to 10.1, recurrent importers; TensorRT-RTX 1.7's builder"


def _mixed_activations(node: ir.Node) -> bool:
    both_ways = attribute(node, "direction") == "bidirectional"
    return both_ways and activations(node, 0) != activations(node, 1)


def _ragged_half(node: ir.Node) -> bool:
    x, lengths = named_input(node, "X"), named_input(node, "sequence_lens")
    return bool(x and lengths and x.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16))


def _follows_widening(node: ir.Node) -> bool:
    x = named_input(node, "X")
    if x is None or x.dtype != ir.DataType.FLOAT or (dims(x) or ())[:1] == (1,):
        return False
    cast = producer(behind(x, "Identity", "Transpose"), "Cast")
    source = cast.inputs[0] if cast is not None else None
    return source is not None and source.dtype == ir.DataType.FLOAT16


def _hangs(node: ir.Node) -> bool:
    steps, batch, *_ = dims(named_input(node, "X")) or (None, None)
    is_given = not all(is_constant(named_input(node, name)) for name in ("W", "R"))
    return steps != 1 and batch == 1 and is_given and any(map(is_used, node.outputs[1:]))


LIMITS = (
    Limit(
        name="recurrent-mixed-activations",
        operators=RECURRENT,
        reason="needs the same activations in both directions",
        run_on="8.5, rtx-1.7",
        applies=_mixed_activations,
    ),
    Limit(
        name="lstm-input-forget",
        operators=("LSTM",),
        reason="cannot couple an LSTM's input and forget gates",
        run_on="8.5, rtx-1.7",
        applies=lambda node: attribute(node, "input_forget"),
    ),
    Limit(
        name="recurrent-layout",
        operators=RECURRENT,
        reason="ignores layout=1, and takes the batch for time",
        source=_SOURCE,
        applies=lambda node: attribute(node, "layout"),
        silent=True,
    ),
    Limit(
        name="recurrent-ragged-half",
        operators=RECURRENT,
        releases="10+, rtx",
        reason="takes sequence_lens only in FP32 when the network is strongly typed",
        run_on="rtx-1.7",
        applies=_ragged_half,
    ),
    Limit(
        name="recurrent-after-cast",
        operators=RECURRENT,
        releases="rtx",
        reason="cannot build a recurrent layer that reads a Cast from FP16 to FP32",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=_follows_widening,
    ),
    Limit(
        name="lstm-clip",
        operators=("LSTM",),
        reason="also clips an LSTM's cell state, which onnxruntime does not",
        source="onnx-tensorrt 10.1, LSTM importer; the layers that TensorRT-RTX 1.7's parser makes",
        applies=lambda node: "clip" in node.attributes,
        silent=True,
    ),
    Limit(
        name="gru-hang",
        operators=("GRU",),
        releases=OLD_RTX,
        reason="may hang on the final state of a GRU with a batch of one and run-time weights",
        source="run on TensorRT-RTX 1.4, in every direction and also spelled out as a Scan",
        run_on="rtx-1.4",
        applies=_hangs,
        silent=True,
        advice="Store its weights in the model, use a larger batch, or use only its output Y.",
    ),
)

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, Builder, Expr, constant, dims, is_constant, operator, producer
from onnxfix.graph.traits import SIZE_READERS
from onnxfix.rewrite import Context, NodeRule, Stage
from onnxfix.rewrite.rule import SpeedRule
from onnxfix.targets.capabilities import PAYS_FOR_CHANNEL_ARITHMETIC

from .._lib import FLOAT
from ._weights import is_plain_weight


class FoldConvScale(NodeRule, SpeedRule):
    """Fold a factor for each channel into the convolution before it.

    tf2onnx leaves the batch norm of a depthwise convolution as Mul and Add, and a layer scale is a
    Mul before the residual sum. TensorRT-RTX then picks a slower kernel. A batch norm is folded
    only where a Relu or a Clip leads on to the next convolution: before a squeeze-and-excitation
    block, RTX 1.4 runs one more kernel. Only FP32 weights are folded, since 16-bit ones would be
    rounded twice.
    """

    name = "fold-conv-scale"
    stage = Stage.FALLBACK
    operators = ("Mul",)
    example = """
        g (float[N,2,4,4] x) => (float[N,2,4,4] y)
        <float[2,1,1,1] w = {1, 2}, float[2,1,1] gain = {3, -4}, float[2,1,1] offset = {5, 6}> {
            filtered = Conv<group=2>(x, w)
            scaled = Mul(filtered, gain)
            shifted = Add(scaled, offset)
            active = Relu(shifted)
            y = Conv<group=2>(active, w)
        }
    """
    near_miss = example.replace("float[2,1,1] gain = {3, -4}", "float[4] gain = {3, -4, 1, 2}")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if context.target.includes(PAYS_FOR_CHANNEL_ARITHMETIC) and _parts(node):
            return "a batch norm or a layer scale is not folded into its convolution"
        return None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        parts = _parts(node)
        assert parts is not None
        conv, gain, offset, result = parts
        w, bias = op(conv.inputs[1]).numpy(), next(iter(conv.inputs[2:]), None)
        w = w * gain.reshape(-1, *[1] * (w.ndim - 1))
        offset = offset if bias is None else op(bias).numpy() * gain + offset
        folded = op.again(op(conv.inputs[0]), op.constant(w), op.constant(offset), node=conv)
        if heir := folded[0].value.producer():  # build scripts may hold the convolution's name
            heir.name, conv.name = conv.name, heir.name
        return {result: folded[0]}


def _parts(mul: ir.Node) -> tuple[ir.Node, Array, Array, ir.Value] | None:
    """The convolution, the factors, the offsets, and the result of all three."""
    conv = next(filter(None, (producer(value, "Conv") for value in mul.inputs)), None)
    add = _only_reader(mul)
    if conv is None or _only_reader(conv) is not mul or add is None or operator(add) != "Add":
        return None
    weights = filter(None, conv.inputs[1:])
    if mul.outputs[0].dtype != FLOAT or not all(map(is_plain_weight, weights)):
        return None
    is_residual = not any(map(is_constant, add.inputs))
    if not (is_residual or _leads_to_convolution(add)):
        return None
    if (gain := _per_channel(mul, conv, conv)) is None:
        return None
    if is_residual:
        return conv, gain, np.zeros_like(gain), mul.outputs[0]
    offset = _per_channel(add, mul, conv)
    return None if offset is None else (conv, gain, offset, add.outputs[0])


def _leads_to_convolution(node: ir.Node) -> bool:
    clamp = _only_reader(node)
    reader = _only_reader(clamp) if clamp and operator(clamp) in ("Clip", "Relu") else None
    return reader is not None and operator(reader) == "Conv"


def _only_reader(node: ir.Node) -> ir.Node | None:
    result = node.outputs[0]
    readers = [reader for reader in result.consumers() if operator(reader) not in SIZE_READERS]
    is_alone = len(readers) == 1 and readers[0].graph is node.graph
    return readers[0] if is_alone and not result.is_graph_output() else None


def _per_channel(node: ir.Node, source: ir.Node, conv: ir.Node) -> Array | None:
    """The other operand of `node`, as one number for each of the convolution's channels."""
    array = constant(next((v for v in node.inputs if v is not source.outputs[0]), None))
    kernel = dims(conv.inputs[1]) or ()
    if array is None or array.ndim > len(kernel) or not np.isfinite(array).all():
        return None
    channels = array.shape[1 - len(kernel)] if array.ndim >= len(kernel) - 1 else 1
    fits = array.size == channels and channels in (1, kernel[0])
    return np.broadcast_to(array.ravel(), kernel[0] or 0).copy() if fits else None

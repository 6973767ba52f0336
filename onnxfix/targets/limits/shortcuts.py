"""The shortcut of a residual block, whose kernel races with that of the main path."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, is_constant, producer
from onnxfix.graph.traits import BASIC_ARITHMETIC, SIZE_READERS
from onnxfix.graph.walks import behind, data_sources_of, end_of
from onnxfix.targets.limit import Limit
from onnxfix.targets.releases import OLD_RTX

_LAYOUT = ("Cast", "Identity", "Transpose")
_FUSED_INTO_CONVOLUTION = (*_LAYOUT, "BatchNormalization", "Clip", "LeakyRelu", "Relu")
# A bottleneck from tf2onnx is about 20 nodes deep, with its Transposes and batch norms.
_DEEPEST_BLOCK = 32


def racing_shortcut(node: ir.Node) -> ir.Value | None:
    """The operand whose convolution could run straight after that of the other operand.

    Both are 1 x 1 and in FP32, and the second reads the first's result or something before it.
    """
    if len(node.inputs) != 2:
        return None
    for shortcut, other in (node.inputs[::-1], node.inputs):
        late, early = _pointwise_source(shortcut), _pointwise_source(other)
        if late is None or early is None or late is early or not _leads_only_to(late, node):
            continue
        if _is_known_by(behind(late.inputs[0], *_LAYOUT), other):
            return shortcut
    return None


def is_pointwise(conv: ir.Node) -> bool:
    """Its kernel, its strides and its number of groups are all 1."""
    kernel = (dims(conv.inputs[1]) or ())[2:]
    steps = {*kernel, *attribute(conv, "strides", ()), attribute(conv, "group", 1)}
    return bool(kernel) and steps == {1}


def _pointwise_source(value: ir.Value | None) -> ir.Node | None:
    conv = producer(end_of(value, _before_fused_step), "Conv")
    if conv is None or conv.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    return conv if is_pointwise(conv) else None


def _before_fused_step(value: ir.Value) -> ir.Value | None:
    if step := producer(value, *_FUSED_INTO_CONVOLUTION):
        return step.inputs[0]
    step = producer(value, *BASIC_ARITHMETIC)
    varying = [operand for operand in step.inputs if not is_constant(operand)] if step else []
    return varying[0] if len(varying) == 1 else None


def _leads_only_to(conv: ir.Node, addition: ir.Node) -> bool:
    """Otherwise the addition cannot join the convolution's kernel."""
    node = conv
    while node is not addition:
        readers = [n for n in node.outputs[0].consumers() if n.op_type not in SIZE_READERS]
        if len(readers) != 1 or node.outputs[0].is_graph_output():
            return False
        node = readers[0]
    return True


def _is_known_by(wanted: ir.Value | None, later: ir.Value | None) -> bool:
    values = {later}
    for _ in range(_DEEPEST_BLOCK):
        if wanted in values:
            return True
        values = {source for value in values if value for source in data_sources_of(value)}
    return False


RACING_SHORTCUT = Limit(
    name="racing-shortcut",
    operators=("Add", "Sub", "Sum"),
    releases=OLD_RTX,
    reason="adds two 1 x 1 convolutions in FP32 before the first has finished, in some runs",
    source="repeated runs of its engines on an H200",
    run_on="rtx-1.4",
    applies=racing_shortcut,
    silent=True,
    fp32_only=True,
)

LIMITS = (RACING_SHORTCUT,)

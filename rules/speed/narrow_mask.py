import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, Builder, Expr, constant, operator, producer, scalar
from onnxfix.graph.dimensions import Dimension, broadcast, broadcast_from, sizes_of
from onnxfix.graph.traits import VIEWS
from onnxfix.graph.walks import behind
from onnxfix.rewrite import Context, NodeRule, Replacement, Stage
from onnxfix.rewrite.rule import SpeedRule
from onnxfix.targets.capabilities import KEEPS_ATTENTION_ARTIFACTS

from ._scores import Join, is_fused, joins_before

_POINTWISE = ("Add", "And", "Cast", "Equal", "Identity", "Mul", "Not", "Or", "Sub", "Where")
_MOST_NODES = 16


class NarrowMask(NodeRule, SpeedRule):
    """Stop an attention mask from being repeated for every query or head.

    transformers expands a padding mask to one row for each query, and gives a vision model a mask
    that hides nothing. Fused attention then reads as many numbers from the mask as it has scores
    for a head. Broadcasting gives the same scores from one row, and a mask of zeros goes. In FP32,
    and on TensorRT 8, the engine would be slower, so the mask stays.
    """

    name = "narrow-mask"
    stage = Stage.FUSE
    operators = ("Softmax",)
    example = """
        g (float16[N,2,4,8] q, float16[N,2,8,4] k, float16[N,1,1,4] padding) => (float16[N,2,4,4] y)
        <int64[4] square = {1, 1, 4, 4}> {
            scores = MatMul(q, k)
            mask = Expand(padding, square)
            masked = Add(scores, mask)
            y = Softmax(masked)
        }
    """
    near_miss = example.replace("N,2,4,8", "N,2,1,8")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if context.target.includes(KEEPS_ATTENTION_ARTIFACTS) or not is_fused(node, context):
            return None
        return "its mask is repeated, and attention reads every copy" if _wasteful(node) else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        found = _wasteful(node)
        assert found is not None
        join, mask = found
        inputs = list(map(op, join.node.inputs))
        inputs[join.mask] = narrow = mask.build(op)
        if join.node.op_type == "Add" and scalar(narrow.value) == 0:
            return {join.node.outputs[0]: inputs[join.scores]}
        return {join.node.outputs[0]: op.again(*inputs, node=join.node)[0]}


class _Mask:
    """A value, and the smallest form found that broadcasts to it."""

    def __init__(self, value: ir.Value, budget: list[int]) -> None:
        """`budget` counts down the nodes that may be looked at."""
        self.value, self.sizes = value, sizes_of(value)
        self.array: Array | None = None
        self.operands: list[_Mask] = []
        budget[0] -= 1
        if _is_always_true(value):
            self.array = np.array(True)
        elif (known := constant(value)) is not None and known.size:
            self.array = _without_repeats(known)
        elif budget[0] > 0 and (node := producer(value, "Expand", *_POINTWISE)):
            inputs = node.inputs[:1] if node.op_type == "Expand" else node.inputs
            self.operands = [_Mask(v, budget) for v in inputs if v is not None]
        if self.array is not None:
            self.sizes = list(self.array.shape)
        elif self.operands:
            known_sizes = [mask.sizes for mask in self.operands if mask.sizes is not None]
            self.sizes = broadcast(known_sizes) if len(known_sizes) == len(self.operands) else None

    def build(self, op: Builder) -> Expr:
        if self.sizes == sizes_of(self.value) and not producer(self.value, "Expand"):
            return op(self.value)
        if self.array is not None:
            return op.constant(self.array)
        node, operands = self.value.producer(), [mask.build(op) for mask in self.operands]
        assert node is not None
        return operands[0] if operator(node) == "Expand" else op.again(*operands, node=node)[0]


def _wasteful(softmax: ir.Node) -> tuple[Join, _Mask] | None:
    for join in joins_before(softmax)[0]:
        mask = _Mask(join.operand(join.mask), [_MOST_NODES])
        old, scores = sizes_of(mask.value), sizes_of(join.operand(join.scores))
        if old is None or mask.sizes is None or scores is None or len(old) > len(scores):
            continue
        axes = list(zip(*(_padded(s, len(scores)) for s in (old, mask.sizes, scores)), strict=True))
        if any(new == 1 != old for old, new, _ in axes[1:]) and all(_is_restored(*a) for a in axes):
            return join, mask
    return None


def _padded(sizes: list[Dimension], rank: int) -> list[Dimension]:
    return [*[1] * (rank - len(sizes)), *sizes]


def _is_restored(old: Dimension, new: Dimension, scores: Dimension) -> bool:
    """Whether the scores and the narrow mask broadcast to the size that the old mask gave."""
    is_fixed = any(isinstance(size, int) and size != 1 for size in (new, scores))
    remaining = {1, *broadcast_from(new), *broadcast_from(scores)} - {None}
    return is_fixed or broadcast_from(old) <= remaining


def _without_repeats(array: Array) -> Array:
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array


def _is_always_true(value: ir.Value) -> bool:
    """transformers tests that positions are not negative, to give the mask its rows."""
    test = producer(value, "GreaterOrEqual")
    count = producer(behind(test.inputs[0], *VIEWS), "Range") if test else None
    if test is None or count is None:
        return False
    least, start, step = map(scalar, (test.inputs[1], count.inputs[0], count.inputs[2]))
    return None not in (least, start, step) and start >= least and step > 0

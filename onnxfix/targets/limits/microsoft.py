"""The uses of onnxruntime's own operators that TensorRT-RTX refuses, though it knows them."""

from functools import partial

import onnx_ir as ir

from onnxfix.graph import dims, named_input
from onnxfix.targets.limit import BUILDS, Limit
from onnxfix.targets.releases import OLD_RTX

_BUILDER = "the builders of TensorRT-RTX 1.4 and 1.7"
_ADVICE = "Build from the model as it was before onnxruntime optimised it."
_SKIP_NORM = "com.microsoft.SkipSimplifiedLayerNormalization"
_ROTARY = "com.microsoft.RotaryEmbedding"
_ATTENTION = "com.microsoft.MultiHeadAttention"


def _rank(node: ir.Node, position: int) -> int | None:
    shape = dims(named_input(node, position))
    return None if shape is None else len(shape)


def _names_any(values: list[ir.Value]) -> bool:
    return any(value.name for value in values)


def _broadcasts_skip(node: ir.Node) -> bool:
    return len({_rank(node, 0), _rank(node, 1)} - {None}) > 1


def _is_unusual_rotary(node: ir.Node) -> bool:
    return _rank(node, 1) == 1 or (_rank(node, 0) == 3 and "num_heads" not in node.attributes)


def _is_unusual_attention(node: ir.Node) -> bool:
    given = {position for position, value in enumerate(node.inputs) if value is not None}
    is_plain = given - {5} == {0, 1, 2} and all(_rank(node, n) in (3, None) for n in range(3))
    return not is_plain or _names_any(list(node.outputs[1:])) or node.inputs[0] is node.inputs[1]


_limit = partial(Limit, releases="rtx", source=BUILDS, run_on="rtx-1.4, rtx-1.7", advice=_ADVICE)

LIMITS = (
    _limit(
        name="microsoft-plugin",
        operators=("com.microsoft.MatMulNBits", "com.microsoft.GroupQueryAttention"),
        reason="hands it to a plugin, which takes few of its forms and may fail to load",
        source=f"{_BUILDER}, run without a GPU",
    ),
    _limit(
        name="microsoft-norm-statistics",
        operators=("SimplifiedLayerNormalization", _SKIP_NORM),
        reason="does not output the statistics",
        applies=lambda node: _names_any(list(node.outputs[1:3])),
    ),
    _limit(
        name="microsoft-norm-mean",
        operators=("SimplifiedLayerNormalization", _SKIP_NORM),
        releases="rtx-1.0-1.4",
        reason="takes it for a LayerNormalization, and subtracts the mean",
        source="the networks that TensorRT-RTX 1.4 to 1.7 parse",
        run_on="rtx-1.4",
        silent=True,
    ),
    _limit(
        name="microsoft-norm-broadcast",
        operators=(_SKIP_NORM,),
        reason="needs the skip input to have the rank of the first",
        applies=_broadcasts_skip,
    ),
    _limit(
        name="microsoft-rotary",
        operators=(_ROTARY,),
        releases=OLD_RTX,
        reason="takes it for the standard's RotaryEmbedding, whose inputs are in another order",
        source=_BUILDER,
        run_on="rtx-1.4",
    ),
    _limit(
        name="microsoft-rotary",
        operators=(_ROTARY,),
        reason="needs a position for every token, and num_heads for an input of rank 3",
        applies=_is_unusual_rotary,
    ),
    _limit(
        name="microsoft-attention",
        operators=(_ATTENTION,),
        reason="takes only a query and a different key of rank 3, with no bias, mask or cache",
        applies=_is_unusual_attention,
    ),
)

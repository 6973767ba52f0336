"""The standard Attention operator, of which TensorRT takes only what its fused kernels cover."""

import onnx_ir as ir

from onnxfix.graph import HALVES, attribute, dims, named_input
from onnxfix.graph.values import is_main_graph
from onnxfix.targets.limit import BUILDS, Limit
from onnxfix.targets.releases import OLD_RTX

_RELEASES = "10.14+, rtx"
_MEASURED = "builds with TensorRT-RTX 1.7"
_PARSER = f"the Attention importer of onnx-tensorrt, and {_MEASURED}"
_NO_KERNEL = "has no fused Attention kernel for this element type and head size"
_SMALLEST_HEAD, _LARGEST_HEAD = 12, 256


def _has(node: ir.Node, name: str) -> bool:
    return named_input(node, name) is not None


def _size(node: ir.Node, name: str, axis: int) -> int | None:
    shape = dims(named_input(node, name))
    return shape[axis] if shape and len(shape) >= -axis else None


def _is_packed(node: ir.Node) -> bool:
    """Whether the heads share the last axis of 3-D inputs."""
    shape = dims(named_input(node, "Q"))
    return "q_num_heads" in node.attributes if shape is None else len(shape) == 3


def _head_size(node: ir.Node, name: str) -> int | None:
    size = _size(node, name, -1)
    heads = attribute(node, "q_num_heads" if name == "Q" else "kv_num_heads")
    return size // heads if size and heads and _is_packed(node) else size


def _differ(first: int | None, second: int | None) -> bool:
    return None not in (first, second) and first != second


def _has_odd_mask(node: ir.Node) -> bool:
    mask, query = named_input(node, "attn_mask"), named_input(node, "Q")
    if mask is None or query is None:
        return False
    length = _size(node, "attn_mask", -1)
    is_short = length != 1 and _differ(length, _size(node, "K", -2))
    return is_short or mask.dtype not in (None, ir.DataType.BOOL, query.dtype)


def _is_decomposed(node: ir.Node) -> bool:
    """The one form for which TensorRT-RTX 1.7 does without a fused kernel."""
    is_plain = not attribute(node, "is_causal") and not any(node.inputs[3:])
    same_heads = attribute(node, "q_num_heads") == attribute(node, "kv_num_heads")
    return _is_packed(node) and is_plain and same_heads


def _lacks_kernel(node: ir.Node) -> bool:
    head, query = _head_size(node, "Q"), named_input(node, "Q")
    if head is None or query is None or head > _LARGEST_HEAD:
        return True
    if _size(node, "Q", -2) == 1:
        return head % 8 != 0
    return query.dtype not in HALVES or head < _SMALLEST_HEAD or head % 4 != 0


def _has_window(node: ir.Node) -> bool:
    return any(attribute(node, f"{side}_window_size", -1) >= 0 for side in ("left", "right"))


LIMITS = (
    Limit(
        name="attention-outputs",
        operators=("Attention",),
        releases=_RELEASES,
        reason="takes Attention only with one output, and without past_key and past_value",
        source=_PARSER,
        run_on="rtx-1.7",
        applies=lambda node: len(node.outputs) > 1 or _has(node, "past_key"),
    ),
    Limit(
        name="attention-softmax",
        operators=("Attention",),
        releases=_RELEASES,
        reason="has no softcap or softmax_precision in Attention",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: attribute(node, "softcap") or "softmax_precision" in node.attributes,
    ),
    Limit(
        name="attention-causal-mask",
        operators=("Attention",),
        releases=_RELEASES,
        reason="cannot combine is_causal with a mask in Attention",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: attribute(node, "is_causal") and _has(node, "attn_mask"),
    ),
    Limit(
        name="attention-mask",
        operators=("Attention",),
        releases=_RELEASES,
        reason="needs an Attention mask that covers every key, as bool or in the type of Q",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=_has_odd_mask,
    ),
    Limit(
        name="attention-value-size",
        operators=("Attention",),
        releases=_RELEASES,
        reason="needs the keys and values of Attention to have the same head size",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: _differ(_head_size(node, "K"), _head_size(node, "V")),
    ),
    Limit(
        name="attention-shared-query",
        operators=("Attention",),
        releases=_RELEASES,
        reason="crashes on an Attention whose query and key are the same tensor",
        source=f"{_MEASURED}; https://github.com/NVIDIA/TensorRT/issues/4705, for 10.14",
        run_on="rtx-1.7",
        applies=lambda node: named_input(node, "Q") is named_input(node, "K"),
    ),
    Limit(
        name="attention-kernel",
        operators=("Attention",),
        releases=f"10.14+, {OLD_RTX}",
        reason=_NO_KERNEL,
        source="builds with TensorRT-RTX 1.4 and 1.7",
        run_on="rtx-1.4",
        applies=_lacks_kernel,
    ),
    Limit(
        name="attention-kernel",
        operators=("Attention",),
        releases="rtx",
        reason=_NO_KERNEL,
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: _lacks_kernel(node) and not _is_decomposed(node),
    ),
    Limit(
        name="attention-one-head",
        operators=("Attention",),
        releases="rtx",
        reason="has no fused Attention kernel for one head in a batch of one",
        source=BUILDS,
        run_on="rtx-1.4, rtx-1.7",
        applies=lambda node: (dims(named_input(node, "Q")) or ())[:-2] == (1, 1),
    ),
    Limit(
        name="attention-in-subgraph",
        operators=("Attention",),
        releases=_RELEASES,
        reason="cannot build an Attention inside an If or a Loop",
        source=f"{_MEASURED}; https://github.com/NVIDIA/TensorRT/issues/4739, for 10.16",
        run_on="rtx-1.4, rtx-1.7",
        applies=lambda node: node.graph is not None and not is_main_graph(node.graph),
    ),
    Limit(
        name="attention-valid-lengths",
        operators=("Attention",),
        releases=_RELEASES,
        reason="ignores the nonpad_kv_seqlen input of Attention",
        source="engines of TensorRT-RTX 1.4, and the Attention importer of onnx-tensorrt",
        run_on="rtx-1.4",
        applies=lambda node: _has(node, "nonpad_kv_seqlen"),
        silent=True,
    ),
    Limit(
        name="attention-window",
        operators=("Attention",),
        releases=_RELEASES,
        reason="ignores the window sizes of Attention",
        source="the Attention importer of onnx-tensorrt, which does not read them",
        applies=_has_window,
        silent=True,
    ),
    Limit(
        name="attention-causal",
        operators=("Attention",),
        releases=_RELEASES,
        reason="computes a causal Attention wrongly",
        source=BUILDS,
        run_on="rtx-1.4",
        applies=lambda node: attribute(node, "is_causal"),
        silent=True,
    ),
)

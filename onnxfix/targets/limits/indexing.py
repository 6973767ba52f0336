"""Scattering, sorting, slicing and padding."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import attribute, dims, is_constant, named_input, parameter, producer
from onnxfix.graph.walks import search_ahead
from onnxfix.targets.element_types import INTEGERS
from onnxfix.targets.limit import BUILDS, Limit

MAX_TOP_K = 3840
FLOAT_TOP_K = "8.5"
"""The releases whose TopK takes only floats."""
LOSES_INFINITIES = "8.5-8.6"
"""Their TopK and ArgMax give -inf the index -1, and +inf when they look for the smallest."""

_BUILT = "built with TensorRT-RTX 1.7"
_PARSER = "onnx-tensorrt's importers, 8.5 to 10.1"
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# The inputs from this position on are shapes.
_FIRST_SHAPE_INPUT = {"Tile": 1, "Reshape": 1, "Expand": 1, "Slice": 1, "ConstantOfShape": 0}


def pads_by_axis(node: ir.Node) -> dict[int, tuple[int, int]]:
    """What a Pad adds before and after each axis that it changes."""
    pads = parameter(node, "pads")
    half = len(pads) // 2
    amounts = zip(parameter(node, "axes", range(half)), pads[:half], pads[half:], strict=False)
    return {axis: (before, after) for axis, before, after in amounts if before or after}


def _shape(node: ir.Node, position: int = 0) -> tuple[int | None, ...]:
    return dims(named_input(node, position)) or ()


def _reduces(node: ir.Node) -> bool:
    return attribute(node, "reduction", "none") != "none"


def _more_indices_than_data(node: ir.Node) -> bool:
    sizes = zip(_shape(node, 1), _shape(node), strict=False)
    return any(indices and data and indices > data for indices, data in sizes)


def _is_plain_cache_update(node: ir.Node) -> bool:
    cache, shape = node.inputs[0], _shape(node)
    return (
        cache is not None
        and cache.is_graph_input()
        and node.outputs[0].is_graph_output()
        and cache.dtype in _FLOATS
        and len(shape) == 4
        and shape[2] is not None
        and attribute(node, "axis") in (2, -2)
        and attribute(node, "mode") == "linear"
    )


def _omits_slice_axes(node: ir.Node) -> bool:
    return named_input(node, "starts") is not None and named_input(node, "axes") is None


def _slices_leading_axes(node: ir.Node) -> bool:
    count = next(iter(_shape(node, 1)), None)
    return _omits_slice_axes(node) and count is not None and count < len(_shape(node))


def _hardmax_is_dynamic(node: ir.Node) -> bool:
    shape, axis = _shape(node), attribute(node, "axis")
    if (node.version or 13) < 13:
        return None in shape[axis:] or shape.count(None) > 1
    return -len(shape) <= axis < len(shape) and shape[axis] is None


def _depth_is_dynamic(node: ir.Node) -> bool:
    return node.inputs[1] is not None and not is_constant(node.inputs[1])


def _depth_cannot_be_pinned(node: ir.Node) -> bool:
    """A profile can pin an integer input of the model to one value."""
    depth = node.inputs[1]
    if depth is None or is_constant(depth):
        return False
    return not depth.is_graph_input() or depth.dtype not in (ir.DataType.INT32, ir.DataType.INT64)


def _becomes_a_shape(node: ir.Node) -> bool:
    return search_ahead(node.outputs[0], _integer_results, _is_read_as_shape) is not None


def _integer_results(value: ir.Value) -> Iterator[ir.Value]:
    for user in value.consumers():
        dtype = user.outputs[0].dtype
        if dtype is not None and dtype.is_integer() and user.op_type not in ("Shape", "Size"):
            yield from user.outputs


def _is_read_as_shape(value: ir.Value) -> bool:
    return any(at >= _FIRST_SHAPE_INPUT.get(n.op_type, len(n.inputs)) for n, at in value.uses())


def _flattens_mask_of_static_length(node: ir.Node) -> bool:
    cast, result, shape = producer(node.inputs[0], "Cast"), node.outputs[0], _shape(node)
    is_mask = cast is not None and cast.inputs[0] is not None and cast.inputs[0].dtype in INTEGERS
    is_indexed = any(reader.op_type == "Gather" for reader in result.consumers())
    is_batched = len(shape) == 2 and shape[0] is None and shape[1] is not None
    return is_mask and result.dtype == ir.DataType.BOOL and is_indexed and is_batched


LIMITS = (
    Limit(
        name="scatter-reduction",
        operators=("ScatterElements", "ScatterND"),
        releases="8.5-8.6",
        reason="ignores a scatter's reduction and overwrites instead",
        run_on="8.5",
        applies=_reduces,
        silent=True,
    ),
    Limit(
        name="scatter-reduction",
        operators=("ScatterND",),
        releases="10+, rtx",
        reason="has no ScatterND with a reduction",
        run_on="rtx-1.7",
        applies=_reduces,
    ),
    Limit(
        name="scatter-reduction",
        operators=("ScatterElements",),
        releases="rtx",
        reason="has no ScatterElements with a reduction",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=_reduces,
    ),
    Limit(
        name="scatter-surplus-indices",
        operators=("ScatterElements",),
        reason="refuses a ScatterElements with more indices than data along an axis",
        run_on="8.5, rtx-1.7",
        applies=_more_indices_than_data,
    ),
    Limit(
        name="scatter-reduction-attribute",
        operators=("ScatterND",),
        releases="10.0-10.8",
        reason='refuses a ScatterND with a reduction attribute, even "none"',
        source=f"{_PARSER}; the changelog of 10.9; "
        "https://github.com/microsoft/onnxruntime/issues/23618",
        applies=lambda node: "reduction" in node.attributes and not _reduces(node),
    ),
    Limit(
        name="dynamic-index-length",
        operators=("GatherND", "ScatterND"),
        releases="rtx",
        reason="needs the last dimension of the indices to be static",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: (
            node.inputs[1] is not None
            and node.inputs[1].is_graph_input()
            and _shape(node, 1)[-1:] == (None,)
        ),
        advice="Give the last dimension of the indices a fixed size when you export the model.",
    ),
    Limit(
        name="tensor-scatter-use",
        operators=("TensorScatter",),
        releases="10.15+, rtx",
        reason="has TensorScatter only as a linear update of axis 2 of a 4-D float cache that has "
        "a static length and is an input and an output of the model",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: not _is_plain_cache_update(node),
    ),
    Limit(
        name="topk-large-k",
        operators=("TopK",),
        reason=f"has no TopK with K above {MAX_TOP_K}",
        source=f"onnx-tensorrt 10.1 docs/operators.md; {_BUILT}",
        run_on="8.5, rtx-1.7",
        applies=lambda node: (attribute(node, "k") or max(parameter(node, "K"))) > MAX_TOP_K,
    ),
    Limit(
        name="topk-dynamic-k",
        operators=("TopK",),
        releases="8.5",
        reason="needs the K of TopK to be a constant",
        run_on="8.5",
        applies=lambda node: len(node.inputs) > 1 and not is_constant(node.inputs[1]),
    ),
    Limit(
        name="topk-integers",
        operators=("TopK",),
        releases=FLOAT_TOP_K,
        reason="has no TopK for INT32 or INT64",
        run_on="8.5",
        applies=lambda node: node.outputs[0].dtype in INTEGERS,
    ),
    Limit(
        name="topk-unsorted",
        operators=("TopK",),
        releases="10",
        reason="needs TopK to be sorted",
        source="onnx-tensorrt 10.1 docs/operators.md",
        applies=lambda node: attribute(node, "sorted") == 0,
    ),
    Limit(
        name="slice-default-axes",
        operators=("Slice",),
        reason="refuses a Slice that has no axes and fewer starts than dimensions",
        run_on="8.5, rtx-1.7",
        applies=_slices_leading_axes,
    ),
    Limit(
        name="slice-default-axes",
        operators=("Slice",),
        releases="8.5",
        reason="refuses a Slice that has steps and no axes",
        run_on="8.5",
        applies=lambda node: _omits_slice_axes(node) and named_input(node, "steps"),
    ),
    Limit(
        name="squeeze-default-axes",
        operators=("Squeeze",),
        releases="8.5-10",
        reason="refuses a Squeeze without axes on a dynamic shape",
        run_on="8.5",
        applies=lambda node: None in _shape(node) and not parameter(node, "axes"),
    ),
    Limit(
        name="pad-negative",
        operators=("Pad",),
        releases="8.5-10",
        reason="refuses negative pads",
        run_on="8.5",
        applies=lambda node: any(min(pair) < 0 for pair in pads_by_axis(node).values()),
    ),
    Limit(
        name="pad-negative",
        operators=("Pad",),
        releases="11+, rtx",
        reason="wraps round to the elements that a negative pad removes",
        source=BUILDS,
        run_on="rtx-1.4",
        applies=lambda node: (
            attribute(node, "mode") == "wrap"
            and any(before * after < 0 for before, after in pads_by_axis(node).values())
        ),
        silent=True,
    ),
    Limit(
        name="pad-wrap",
        operators=("Pad",),
        releases="8.5-8.6",
        reason='has no Pad with mode "wrap"',
        run_on="8.5",
        applies=lambda node: attribute(node, "mode") == "wrap",
    ),
    Limit(
        name="pad-axes",
        operators=("Pad",),
        releases="8.5-8.6",
        reason="has no Pad with axes",
        applies=lambda node: named_input(node, "axes"),
    ),
    Limit(
        name="hardmax-dynamic",
        operators=("Hardmax",),
        releases="10+, rtx",
        reason="needs static sizes for Hardmax",
        source=f"onnx-tensorrt 10.1 docs/operators.md; {_BUILT}",
        run_on="rtx-1.7",
        applies=_hardmax_is_dynamic,
    ),
    Limit(
        name="onehot-dynamic-depth",
        operators=("OneHot",),
        releases="8.5",
        reason="needs the depth of OneHot to be a constant",
        source="onnx-tensorrt 8.5's importer",
        run_on="8.5",
        applies=_depth_is_dynamic,
    ),
    Limit(
        name="onehot-dynamic-depth",
        operators=("OneHot",),
        releases="10+, rtx",
        reason="needs the depth of OneHot to be a constant",
        source=f"onnx-tensorrt 10.1's docs/operators.md; {_BUILT}",
        run_on="rtx-1.7",
        applies=_depth_cannot_be_pinned,
    ),
    Limit(
        name="onehot-as-shape",
        operators=("OneHot",),
        releases="8.5-10",
        reason="cannot compute a shape with OneHot",
        source="https://github.com/NVIDIA/TensorRT/issues/3706",
        run_on="8.5",
        applies=_becomes_a_shape,
    ),
    Limit(
        name="trilu-default",
        operators=("Trilu",),
        reason="takes a Trilu without the upper attribute for the lower triangle",
        run_on="8.5, rtx-1.4",
        applies=lambda node: "upper" not in node.attributes,
        silent=True,
    ),
    Limit(
        name="eyelike-dynamic",
        operators=("EyeLike",),
        reason="has no EyeLike of a dynamic shape",
        run_on="8.5, rtx-1.7",
        applies=lambda node: None in _shape(node),
    ),
    Limit(
        name="trilu-operand",
        operators=("Trilu",),
        releases="8.5",
        reason="has Trilu only up to rank 3",
        run_on="8.5",
        applies=lambda node: len(_shape(node)) > 3,
    ),
    Limit(
        name="trilu-operand",
        operators=("Trilu",),
        releases="8.5-10",
        reason="has no Trilu of bool, because it makes its zeros by multiplying",
        run_on="8.5",
        applies=lambda node: node.outputs[0].dtype == ir.DataType.BOOL,
    ),
    Limit(
        name="flattened-mask",
        operators=("Flatten",),
        releases="8.5",
        reason="cannot flatten a bool mask for a Gather if its batch alone is dynamic",
        source=BUILDS,
        run_on="8.5",
        applies=_flattens_mask_of_static_length,
    ),
    Limit(
        name="reverse-sequence-lengths",
        operators=("ReverseSequence",),
        releases="8.5",
        reason="needs a static batch for ReverseSequence, and takes its lengths for a shape",
        run_on="8.5",
        applies=lambda node: not is_constant(node.inputs[1]),
    ),
)

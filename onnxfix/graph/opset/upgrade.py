"""Raises a model's opset in place, keeping what every node computes.

`onnx.version_converter` is not used: it rejects plugin nodes and FP16 Clip and Pad, breaks local
functions and GroupNormalization without a word, and needs the weights in memory.
"""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph.analysis.constants import parameter
from onnxfix.graph.editing.builder import Builder, NeedsOpset
from onnxfix.graph.editing.expression import Expr
from onnxfix.graph.labels import label
from onnxfix.graph.schemas import attribute, attributes, opset_of
from onnxfix.graph.scopes import walk
from onnxfix.graph.traits import RANDOM, REDUCTIONS
from onnxfix.graph.values import dims, is_used

# Every change of meaning up to this opset is covered below.
NEWEST_REVIEWED_OPSET = 25

Adapter = Callable[[ir.Node, Builder], list[Expr] | None]


def raise_opset(model: ir.Model, opset: int) -> None:
    """Raise to `opset`, or to the first after it at which every node has a spelling.

    Declines, with the model untouched, if some node has no exact form there.
    """
    if opset > NEWEST_REVIEWED_OPSET:
        raise Declined(f"opset {opset} is past {NEWEST_REVIEWED_OPSET}, the newest conversion")
    current = opset_of(model)

    def adapter_for(node: ir.Node) -> Adapter | None:
        changes = _CHANGES.get(node.op_type, ()) if not node.domain else ()
        return next((adapter for since, adapter in changes if current < since <= opset), None)

    try:
        staged = stage_changes(model, opset, adapter_for)
    except NeedsOpset as need:
        raise_opset(model, need.opset)
        return
    for op, replacements in staged.items():
        op.replace(replacements)
    set_opset(model, opset)
    needed_ir = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed_ir)


def stage_changes(
    model: ir.Model, opset: int, adapter_for: Callable[[ir.Node], Adapter | None]
) -> dict[Builder, dict[ir.Value, Expr]]:
    """Builds every node's form at `opset`, outside the graph. If one fails, none is kept."""
    if model.functions:
        raise Declined("the model's local functions must be inlined first")
    staged: dict[Builder, dict[ir.Value, Expr]] = {}
    try:
        for node in walk(model.graph):
            if adapter := adapter_for(node):
                staged[op := Builder(model, node, opset)] = {}
                staged[op].update(zip(node.outputs, adapter(node, op) or (), strict=False))
    except (Declined, NeedsOpset) as reason:
        for op in staged:
            op.discard()
        if isinstance(reason, NeedsOpset):
            raise
        raise Declined(f"{node.op_type} node {label(node)!r} blocks it: {reason}") from None
    return {op: replacements for op, replacements in staged.items() if replacements}


def set_opset(model: ir.Model, opset: int) -> None:
    model.opset_imports[""] = opset
    for node in walk(model.graph):
        if not node.domain:
            node.version = opset


def _respell(node: ir.Node, op: Builder, **changes: object) -> list[Expr]:
    """For attributes that became inputs of the same name: the builder moves them."""
    settings = attributes(node) | changes
    return op.call(node.op_type, *node.inputs, outputs=len(node.outputs), **settings)


def _moved(name: str) -> Adapter:
    return lambda node, op: _respell(node, op) if name in node.attributes else None


def _top_k(node: ir.Node, op: Builder) -> list[Expr]:
    return _respell(node, op, k=None, K=[attribute(node, "k")])


def _pad(node: ir.Node, op: Builder) -> list[Expr]:
    return _respell(node, op, value=None, constant_value=attribute(node, "value") or None)


def _dropout(node: ir.Node, op: Builder) -> list[Expr]:
    if any(map(is_used, node.outputs[1:])):
        raise Declined("its mask output is used, and that changed meaning")
    return [op.Identity(op.input(0))]


def _batch_norm(node: ir.Node, op: Builder) -> list[Expr] | None:
    if any(value.name for value in node.outputs[1:]):
        raise Declined("it is in training mode, whose outputs changed")
    if "spatial" not in node.attributes:
        return None
    if not attribute(node, "spatial"):
        raise Declined("spatial=0 was removed")
    return _respell(node, op, spatial=None)


def _softmax(node: ir.Node, op: Builder) -> list[Expr]:
    """Before opset 13, it flattens all the axes from `axis` on."""
    x, axis = op.input(0), attribute(node, "axis")
    shape = dims(x.value)
    if axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:])):
        return op.call(node.op_type, x, axis=axis)
    flat = op.call(node.op_type, op.Flatten(x, axis=axis), axis=1)[0]
    return [flat.reshape_like(x)]


def _old_resize(node: ir.Node, op: Builder) -> list[Expr]:
    """Upsample and the first Resize sample from the corner, and round down when enlarging."""
    scales = op.optional_input("scales")
    mode, rounding = attribute(node, "mode"), "floor"
    if mode == "nearest" and node.op_type == "Resize":
        factors = np.array(parameter(node, "scales"))
        if factors.min() < 1 < factors.max():
            raise Declined("it rounds differently on the axes that it enlarges and shrinks")
        rounding = "ceil" if factors.min() < 1 else "floor"
    return op.call(
        "Resize",
        op.input(0),
        np.zeros(0, np.float32),
        attribute(node, "scales") if scales is None else scales,
        mode="linear" if mode == "bilinear" else mode,
        nearest_mode=rounding,
        coordinate_transformation_mode="asymmetric",
    )


def _resize(node: ir.Node, op: Builder) -> list[Expr] | None:
    """Empty tensors stood for omitted inputs, and tf_half_pixel_for_nn was removed."""
    x, roi, scales, sizes = (*node.inputs, None)[:4]
    settings = attributes(node)
    if settings.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        if attribute(node, "mode") != "nearest" or attribute(node, "nearest_mode") != "floor":
            raise Declined("tf_half_pixel_for_nn was removed")
        # floor(t) = round_prefer_ceil(t - 0.5)
        settings |= {"coordinate_transformation_mode": "half_pixel"}
        settings |= {"nearest_mode": "round_prefer_ceil"}
    if sizes is not None and dims(sizes) != (0,):
        return op.call("Resize", x, None if dims(roi) == (0,) else roi, None, sizes, **settings)
    return op.call("Resize", x, None if dims(roi) == (0,) else roi, scales, **settings)


def _split(node: ir.Node, op: Builder) -> list[Expr] | None:
    return _respell(node, op) if len(node.inputs) == 1 else None


def _roi_align(node: ir.Node, op: Builder) -> list[Expr]:
    return _respell(node, op, coordinate_transformation_mode="output_half_pixel")


def _dft(node: ir.Node, op: Builder) -> list[Expr]:
    return _respell(node, op, axis=attribute(node, "axis"))


def _grid_sample(node: ir.Node, op: Builder) -> list[Expr]:
    # Linear is the default, and TensorRT misreads it when it is written out.
    renamed = {"bilinear": None, "bicubic": "cubic", "nearest": "nearest"}
    return _respell(node, op, mode=renamed.get(attribute(node, "mode")))


def _group_norm(node: ir.Node, op: Builder) -> list[Expr]:
    """Scale and bias went from one a group to one a channel."""
    x = op.input(0)
    repeats = x.static_dim(1) // attribute(node, "num_groups")
    scale, bias = (np.repeat(op.input(position).numpy(), repeats) for position in (1, 2))
    return op.call("GroupNormalization", x, scale, bias, **attributes(node))


def _scatter(node: ir.Node, op: Builder) -> list[Expr]:
    return op.call("ScatterElements", *node.inputs, **attributes(node))


def _no_kernel(node: ir.Node, op: Builder) -> list[Expr]:
    raise Declined("onnxruntime cannot run it from opset 22 on")


def _old_scan(node: ir.Node, op: Builder) -> list[Expr]:
    raise Declined("the batched Scan of opset 8 was removed")


_WITHOUT_KERNEL = ("GlobalLpPool", "MaxRoiPool", *sorted(RANDOM - {"Bernoulli"}))

# For each operator, the opsets that changed it. The first listed that is crossed adapts the
# node the whole way, because the builder spells its result for the final opset.
_CHANGES: dict[str, list[tuple[int, Adapter]]] = {
    **{name: [(18, _moved("axes"))] for name in REDUCTIONS - {"ReduceSum"}},
    **{name: [(13, _moved("axes"))] for name in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{name: [(13, _softmax)] for name in ("Softmax", "LogSoftmax", "Hardmax")},
    **{name: [(22, _no_kernel)] for name in _WITHOUT_KERNEL},
    "BatchNormalization": [(9, _batch_norm), (14, _batch_norm)],
    "Clip": [(11, _respell)],
    "DFT": [(20, _dft)],
    "Dropout": [(10, _dropout), (12, _dropout)],
    "GridSample": [(20, _grid_sample)],
    "GroupNormalization": [(21, _group_norm)],
    "Pad": [(11, _pad)],
    "Resize": [(11, _old_resize), (13, _resize)],
    "RoiAlign": [(22, _no_kernel), (16, _roi_align)],
    "Scan": [(9, _old_scan)],
    "Scatter": [(11, _scatter)],
    "Slice": [(10, _respell)],
    "Split": [(13, _split), (18, _split)],
    "TopK": [(10, _top_k)],
    "Upsample": [(9, _old_resize), (10, _old_resize)],
}

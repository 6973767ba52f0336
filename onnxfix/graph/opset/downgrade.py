"""Lowers a model's opset in place, keeping what every node computes: `opset.py` in reverse."""

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph.analysis.constants import parameter
from onnxfix.graph.editing.builder import Builder, NeedsOpset
from onnxfix.graph.editing.expression import Expr
from onnxfix.graph.opset.upgrade import Adapter, set_opset, stage_changes
from onnxfix.graph.schemas import (
    attribute,
    attributes,
    find_schema,
    named_input,
    opset_of,
    schema,
    standard_default,
)
from onnxfix.graph.traits import REDUCTIONS

# Every change of meaning between these two opsets is covered below.
OLDEST_OPSET = 17
NEWEST_OPSET = 29

_VARIADIC = onnx.defs.OpSchema.FormalParameterOption.Variadic


# Values of an attribute that is older than they are, and the opset that brought each.
_NEWER_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{
        (name, "reduction", kind): 18
        for name in ("ScatterElements", "ScatterND")
        for kind in ("max", "min")
    },
}


def lower_opset(model: ir.Model, opset: int) -> None:
    """Declines, with the model untouched, if some node has no exact form at `opset`."""
    current = opset_of(model)
    if opset < OLDEST_OPSET or current > NEWEST_OPSET:
        raise Declined(f"only opsets {OLDEST_OPSET} to {NEWEST_OPSET} can be converted")

    def adapt(node: ir.Node, op: Builder) -> list[Expr] | None:
        try:
            return _adapt(node, op)
        except NeedsOpset as need:
            raise Declined(str(need)) from None

    staged = stage_changes(model, opset, lambda n: adapt if _has_changed_since(n, opset) else None)
    for op, replacements in staged.items():
        op.replace({old: new for old, new in replacements.items() if old.name})
    set_opset(model, opset)


def newer_parts(node: ir.Node, opset: int) -> list[str]:
    """The inputs and attributes in use on a node that its operator lacks at `opset`."""
    new, old = schema(node), find_schema(node.op_type, opset, node.domain)
    if new is None or old is None or new.since_version <= opset:
        return []
    inputs = [formal.name for formal in new.inputs[len(old.inputs) :]]
    return [name for name in inputs if named_input(node, name) is not None] + [
        name
        for name, value in attributes(node).items()
        if name not in old.attributes
        and value != standard_default(node.op_type, node.version, node.domain, name)
    ]


def _has_changed_since(node: ir.Node, opset: int) -> bool:
    definition = schema(node)
    return not node.domain and definition is not None and definition.since_version > opset


def _adapt(node: ir.Node, op: Builder) -> list[Expr] | None:
    for (op_type, name, value), since in _NEWER_VALUES.items():
        if node.op_type == op_type and since > op.opset and attribute(node, name) == value:
            raise Declined(f"its {name} {value!r} needs opset {since}")
    if node.op_type == "GroupNormalization" and op.opset < 21:
        return _group_norm(node, op)
    if (old := find_schema(node.op_type, op.opset)) is None:
        raise Declined(f"opset {op.opset} has no such operator")
    _check_types(node, old, op.opset)
    if node.op_type in _ALWAYS:
        return _ALWAYS[node.op_type](node, op)
    since, adapter = _CHANGES.get(node.op_type, (0, None))
    if adapter is not None and op.opset < since <= (node.version or since):
        return adapter(node, op)
    fits = len(node.inputs) <= old.max_input and set(node.attributes) <= set(old.attributes)
    return None if fits else _respell(node, op)


def _check_types(node: ir.Node, old: onnx.defs.OpSchema, opset: int) -> None:
    for values, formals in ((node.inputs, old.inputs), (node.outputs, old.outputs)):
        variadic = [last for last in formals[-1:] if last.option == _VARIADIC]
        for value, formal in zip(values, [*formals, *variadic * len(values)], strict=False):
            if value is None or not isinstance(value.type, ir.TensorType):
                continue
            if f"tensor({value.type.dtype.name.lower()})" not in formal.types:
                raise Declined(f"opset {opset} does not have it for {value.type.dtype.name}")


def _respell(node: ir.Node, op: Builder, *inputs: object, **changes: object) -> list[Expr]:
    """The builder turns inputs into attributes, and drops newer ones that have their default."""
    arguments = inputs or node.inputs
    settings = attributes(node) | changes
    return op.call(node.op_type, *arguments, outputs=len(node.outputs), **settings)


def _cast(node: ir.Node, op: Builder) -> list[Expr] | None:
    """Its newer attributes only steer conversion to types that the older opset lacks."""
    old = find_schema(node.op_type, op.opset)
    assert old is not None
    newer = {name: None for name in node.attributes if name not in old.attributes}
    return _respell(node, op, **newer) if newer else None


def _reduce(node: ir.Node, op: Builder) -> list[Expr]:
    x, axes = op.input(0), parameter(node, "axes")
    if not axes and attribute(node, "noop_with_empty_axes"):
        return op.call(node.op_type, x.unsqueeze(0), axes=[0], keepdims=0)
    return op.call(node.op_type, x, axes=axes or None, keepdims=attribute(node, "keepdims"))


def _split(node: ir.Node, op: Builder) -> list[Expr] | None:
    """With num_outputs, the last piece may be shorter."""
    if "num_outputs" not in node.attributes:
        return None
    x, count = op.input(0), len(node.outputs)
    length = x.dim(attribute(node, "axis"))
    padded = length + count - 1
    piece = padded // count if isinstance(padded, int) else padded / count
    sizes = op.vector(*[piece] * (count - 1), length - piece * (count - 1))
    return _respell(node, op, x, sizes, num_outputs=None)


def _spread(values: Expr, axes: list[int], others: Expr) -> Expr:
    """`others`, with `values` in the places that `axes` name."""
    op, length = values.op, others.static_dim(0)
    places = [length + axes.index(axis) if axis in axes else axis for axis in range(length)]
    spread = op.Gather(op.Concat(others, values, axis=0), places)
    try:
        return op.constant(spread.numpy())
    except Declined:
        return spread


def _both_ends(axes: list[int], rank: int) -> list[int]:
    return [*axes, *(rank + axis for axis in axes)]


def _pad(node: ir.Node, op: Builder) -> list[Expr] | None:
    if (axes := parameter(node, "axes")) is None:
        return _respell(node, op) if len(node.inputs) > 3 else None
    x = op.input(0)
    ends = _both_ends([axis % x.rank for axis in axes], x.rank)
    pads = _spread(op.input("pads"), ends, op.vector(*[0] * 2 * x.rank))
    return _respell(node, op, x, pads, op.optional_input("constant_value"))


def _resize(node: ir.Node, op: Builder) -> list[Expr]:
    if (axes := attribute(node, "axes")) is None:
        return _respell(node, op)
    x = op.input(0)
    axes = [axis % x.rank for axis in axes]
    roi, scales, sizes = (
        given if (given := op.optional_input(name)) is not None and given.shape != (0,) else None
        for name in ("roi", "scales", "sizes")
    )
    if roi is not None:
        whole = op.constant(np.repeat([0, 1], x.rank), roi.dtype)
        roi = _spread(roi, _both_ends(axes, x.rank), whole)
    if scales is not None:
        scales = _spread(scales, axes, op.constant([1] * x.rank, scales.dtype))
    if sizes is not None:
        sizes = _spread(sizes, axes, op.vector(*x.sizes()))
    return _respell(node, op, x, roi, scales, sizes, axes=None)


def _pool(node: ir.Node, op: Builder) -> list[Expr]:
    dilations = attribute(node, "dilations", [])
    return _respell(node, op, dilations=dilations if any(n != 1 for n in dilations) else None)


def _grid_sample(node: ir.Node, op: Builder) -> list[Expr]:
    if op.input(0).rank != 4:
        raise Declined("before opset 20 it takes only images")
    renamed = {"linear": None, "cubic": "bicubic", "nearest": "nearest"}
    return _respell(node, op, mode=renamed.get(attribute(node, "mode")))


def _dft(node: ir.Node, op: Builder) -> list[Expr]:
    axis = parameter(node, "axis", -2) % op.input(0).rank
    return _respell(node, op, *node.inputs[:2], axis=axis)


def _quantize(node: ir.Node, op: Builder) -> list[Expr]:
    """The output type used to come from the zero point alone."""
    x, scale, zero = op.input(0), op.input(1), op.optional_input(2)
    if scale.dtype != x.dtype and x.dtype != ir.DataType.INT32:
        raise Declined("its scale has another type than its input")
    if zero is None and (dtype := attribute(node, "output_dtype")):
        zero = op.constant(np.zeros_like(scale.numpy()), ir.DataType(dtype))
    changes: dict[str, object] = {"output_dtype": None}
    if not op(node.outputs[0]).dtype.is_floating_point():
        changes["saturate"] = None
    if attribute(node, "precision") == scale.dtype:
        changes["precision"] = None
    return _respell(node, op, x, scale, zero, **changes)


def _dequantize(node: ir.Node, op: Builder) -> list[Expr]:
    same = attribute(node, "output_dtype") == op.input(1).dtype
    return _respell(node, op, **({"output_dtype": None} if same else {}))


def _group_norm(node: ir.Node, op: Builder) -> list[Expr]:
    """Opset 17 lacks it, and before 21 it had one scale and bias a group, not a channel."""
    x, groups = op.input(0), attribute(node, "num_groups")
    ones = op.constant(np.ones(groups), x.dtype)
    epsilon = attribute(node, "epsilon")
    grouped, zeros = x.reshape(0, groups, -1), op.constant(np.zeros(groups), x.dtype)
    if opset_of(op.model) < 21:
        flat = op.InstanceNormalization(grouped, op.input(1), op.input(2), epsilon=epsilon)
        return [flat.reshape_like(x)]
    flat = op.InstanceNormalization(grouped, ones, zeros, epsilon=epsilon)
    scale, bias = (op.input(n).unsqueeze(*range(1, x.rank - 1)) for n in (1, 2))
    return [flat.reshape_like(x) * scale + bias]


def _mod(node: ir.Node, op: Builder) -> None:
    if op.input(0).dtype.is_floating_point() and not attribute(node, "fmod"):
        raise Declined("fmod=0 for floats needs opset 28")


# For each operator, an opset that changed it, and what undoes that and every later change.
_CHANGES: dict[str, tuple[int, Adapter]] = {
    **dict.fromkeys(REDUCTIONS - {"ReduceSum"}, (18, _reduce)),  # which changed in 13
    "AveragePool": (19, _pool),
    "DFT": (20, _dft),
    "DequantizeLinear": (23, _dequantize),
    "GridSample": (20, _grid_sample),
    "LpPool": (18, _pool),
    "Mod": (28, _mod),
    "Pad": (18, _pad),
    "Resize": (18, _resize),
    "Split": (18, _split),
}
# These changed in several opsets, and their adapters suit any of them.
_ALWAYS: dict[str, Adapter] = {"Cast": _cast, "CastLike": _cast, "QuantizeLinear": _quantize}

"""Chooses sizes for dynamic dimensions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.errors import InputError, did_you_mean
from onnxfix.graph import attribute, dims, named_input, runtime_inputs, walk
from onnxfix.graph.declarations import dimension_name
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.runtime.inputs.samples import check_shape
from onnxfix.settings import Settings, Shapes

_BATCH_NAME = re.compile(r"batch.*|n|b|bs", re.IGNORECASE)
# tf2onnx invents a new symbol for each dimension, even for ones that must be equal.
_ANONYMOUS = re.compile(r"unk__\d+|")
_MAX_STRIDE = 512

Axis = tuple[str, int]
"""An input's name, and a position in its shape."""


@dataclass(frozen=True)
class _Sizes:
    batch: int
    other: int
    step: int = 0
    """Added for each further dimension, so that mixing two of them up shows."""


def requested_shapes(model: ir.Model, settings: Settings) -> list[Shapes]:
    """The min, opt and max shapes that the user gave, each completed from the others."""
    given = {
        "--min-shapes": settings.min_shapes,
        "--opt-shapes": settings.opt_shapes,
        "--max-shapes": settings.max_shapes,
        "--shape": settings.shape,
    }
    inputs = {value.name or "": value for value in runtime_inputs(model)}
    for flag, shapes in given.items():
        for name, shape in shapes.items():
            if name not in inputs:
                raise InputError(
                    f"{flag}: the model has no input {name!r}; it has "
                    f"{', '.join(map(repr, inputs))}.{did_you_mean(name, inputs)}"
                )
            check_shape(inputs[name], shape, flag)
    low, usual, high, fixed = given.values()
    usual = {**low, **high, **fixed, **usual}
    bounds: list[Shapes] = [usual | dict(low), usual, usual | dict(high)]
    for name in usual:
        shapes_of = [shapes[name] for shapes in bounds]
        ordered = (list(sizes) == sorted(sizes) for sizes in zip(*shapes_of, strict=False))
        if len(set(map(len, shapes_of))) > 1 or not all(ordered):
            raise InputError(f"the shapes of {name!r} must grow from min through opt to max")
    return bounds if usual else []


def shape_ladder(model: ir.Model, requested: list[Shapes]) -> Iterator[list[Shapes]]:
    """Sets of shapes to try, best first. Each has a small and a large size of every dynamic axis.

    A graph does not say which sizes it accepts, so the caller takes the first set that runs.
    """
    unit = max(_total_stride(model), 16 if _has_images(model) else 4)
    batch = 2 if any(map(_loses_an_axis_of_one, walk(model.graph))) else 1
    ladder = [
        (_Sizes(batch, 2 * unit, unit), _Sizes(batch + 1, 4 * unit, unit)),
        (_Sizes(batch, 2 * unit), _Sizes(batch + 1, 4 * unit)),
        (_Sizes(1, 2 * unit), _Sizes(1, 4 * unit)),
        (_Sizes(2, 2), _Sizes(3, 3)),
        *((_Sizes(1, size), _Sizes(2, size)) for size in (224, 256, 384, 512, 3000, 1)),
        *((_Sizes(1, size),) * 2 for size in (224, 256, 512, 3000, 1)),
    ]
    tried = []
    for small, large in ladder:
        if requested:
            shapes = [_assign(model, small, given) for given in requested]
        else:
            shapes = [_assign(model, small, {}), _assign(model, large, {})]
        if shapes not in tried:
            tried.append(shapes)
            yield shapes


def axis_groups(model: ir.Model) -> list[list[Axis]]:
    """The dynamic axes that change together, and then each axis that no name ties to the rest."""
    groups: dict[str, list[Axis]] = {}
    for value in runtime_inputs(model):
        for axis, size in enumerate(dims(value) or ()):
            if size is None:
                groups.setdefault(_key(value, axis), []).append((value.name or "", axis))
    untied = (axes for key, axes in groups.items() if key.startswith("axis ") and len(axes) > 1)
    return [*groups.values(), *([axis] for axes in untied for axis in axes)]


def _assign(model: ir.Model, sizes: _Sizes, given: Shapes) -> Shapes:
    inputs = runtime_inputs(model)
    chosen = {
        _key(value, axis): size
        for value in inputs
        for axis, size in enumerate(given.get(value.name or "", ()))
        if value.shape is not None and (dims(value) or ())[axis] is None
    }
    others = 0
    shapes = {}
    for value in inputs:
        shape = list(given.get(value.name or "") or dims(value) or ())
        if value.shape is None and value.name not in given:
            shape = [sizes.batch, sizes.other]
        for axis, size in enumerate(shape):
            if size is not None:
                continue
            if (key := _key(value, axis)) not in chosen:
                if (channels := _channels(value, axis)) is not None:
                    chosen[key] = channels
                elif _BATCH_NAME.fullmatch(key) or (axis == 0 and len(shape) > 1):
                    chosen[key] = sizes.batch
                else:
                    chosen[key] = sizes.other + sizes.step * (others % 3)
                    others += 1
            shape[axis] = chosen[key]
        shapes[value.name or ""] = tuple(size or 0 for size in shape)
    return shapes


def _key(value: ir.Value, axis: int) -> str:
    """Dimensions with one key get one size."""
    assert value.shape is not None
    name = dimension_name(value.shape[axis]) or ""
    return f"axis {axis}" if _ANONYMOUS.fullmatch(name) else name


def _channels(value: ir.Value, axis: int) -> int | None:
    """The size that a weight dictates, for an axis that was exported as dynamic all the same."""
    for node, position in value.uses():
        weight = dims(named_input(node, 1)) if position == 0 else None
        if weight and len(weight) > 2 and node.op_type == "Conv" and axis == 1 and weight[1]:
            return weight[1] * attribute(node, "group")
        if (
            weight
            and len(weight) == 2
            and node.op_type == "MatMul"
            and axis + 1 == len(value.shape or ())
        ):
            return weight[0]
    return None


def _loses_an_axis_of_one(node: ir.Node) -> bool:
    """A Squeeze with no axes, whose result has its declared rank only if no dynamic size is 1."""
    if node.op_type != "Squeeze" or "axes" in node.attributes or any(node.inputs[1:]):
        return False
    before, (_, after) = dims(node.inputs[0]) or (), node.outputs[0].meta.get(DECLARED, (0, None))
    return None in before and after is not None and len(after) == len(before) - before.count(1)


def _has_images(model: ir.Model) -> bool:
    return any(len(dims(value) or ()) == 4 for value in runtime_inputs(model))


def _total_stride(model: ir.Model) -> int:
    """The most that any path shrinks the input by."""
    strides: dict[ir.Value, int] = {}
    for node in walk(model.graph):
        stride = max((strides.get(value, 1) for value in node.inputs if value), default=1)
        own = max(attribute(node, "strides") or [attribute(node, "blocksize", 1)])
        if node.op_type in ("ConvTranspose", "DepthToSpace", "Resize"):
            stride //= max(own, 2)
        else:
            stride *= own
        strides.update(dict.fromkeys(node.outputs, min(max(stride, 1), _MAX_STRIDE)))
    return max(strides.values(), default=1)

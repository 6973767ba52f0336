"""Finds input axes that share a name and not a size."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfix.graph import runtime_inputs
from onnxfix.graph.declarations import dimension_name
from onnxfix.graph.dimensions import Symbolic
from onnxfix.graph.io.stamp import recorded_reshaping
from onnxfix.settings import Settings, Shapes
from onnxfix.sizing.formulas import Formula, never_negative, subtract
from onnxfix.sizing.request import given_ranks
from onnxfix.sizing.solution import Axis, Solution, solve

SampleShapes = Callable[[ir.Model], Sequence[Shapes]]


def wrongly_shared(
    model: ir.Model, settings: Settings, sample_shapes: SampleShapes
) -> dict[str, list[list[Axis]]]:
    """For each such name, the groups of axes that do belong together."""
    shared = shared_axes(model)
    if not shared:
        return {}
    ranks, record = given_ranks(settings), recorded_reshaping(model)
    given = [
        {record.new_name(name): shape for name, shape in shapes.items()}
        for shapes in (settings.shape, settings.opt_shapes)
    ]
    samples, is_contradicted = sample_shapes(model), not solve(model, ranks).trusts_names
    doubted = {
        name: axes
        for name, axes in shared.items()
        if is_contradicted or _is_implausible(name, axes) or differ_in([*given, *samples], axes)
    }
    apart = Solution(model, ranks, trusts_names=False) if doubted else None
    found = {}
    for name, axes in doubted.items():
        assert apart is not None
        formulas = {axis: apart.shapes[axis[0]][axis[1]] for axis in axes}
        if _is_implausible(name, axes) or differ_in(given, axes):
            keys: dict[Axis, object] = dict(formulas)
        elif differ_in(samples, axes):
            keys = {axis: tuple(shapes[axis[0]][axis[1]] for shapes in samples) for axis in axes}
        elif any(_must_differ(formulas[axes[0]], other) for other in formulas.values()):
            keys = dict(formulas)
        else:
            continue
        groups = defaultdict(list)
        for axis, key in keys.items():
            groups[key].append(axis)
        if len(groups) > 1:
            found[name] = list(groups.values())
    return found


def shared_axes(model: ir.Model) -> dict[str, list[Axis]]:
    axes = defaultdict(list)
    for value in runtime_inputs(model):
        for position, dim in enumerate(value.shape or ()):
            if isinstance(dim, ir.SymbolicDim) and dim.value:
                axes[str(dim.value)].append((value.name or "", position))
    return {name: found for name, found in axes.items() if len(found) > 1}


def _is_implausible(name: str, axes: list[Axis]) -> bool:
    """A placeholder, or one name for the batch and for a side of an image."""
    is_batch_and_side = any(axis >= 2 and (holder, 0) in axes for holder, axis in axes)
    return dimension_name(ir.SymbolicDim(name)) is None or is_batch_and_side


def differ_in(seen: Sequence[Shapes], axes: list[Axis]) -> bool:
    rows = ({s[name][at] for name, at in axes if at < len(s.get(name, ()))} for s in seen)
    return any(len(row) > 1 for row in rows)


def _must_differ(a: Formula, b: Formula) -> bool:
    if isinstance(a, Symbolic) != isinstance(b, Symbolic):
        return False
    return a != b and (never_negative(subtract(a, b)) or never_negative(subtract(b, a)))

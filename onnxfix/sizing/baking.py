"""Finds sizes that a model declares dynamic, and that a constant left over from tracing fixes."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import constant, dims, is_constant, named_input, walk
from onnxfix.graph.declarations import dimension_name
from onnxfix.graph.dimensions import symbol
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.graph.traits import NORMS, PRODUCTS, RECURRENT, SIZE_INPUTS
from onnxfix.sizing.demands import Demand
from onnxfix.sizing.formulas import Evaluation, axes_in
from onnxfix.sizing.solution import Solution

_WITH_WEIGHTS = PRODUCTS | NORMS | RECURRENT | {"BatchNormalization", "ConvInteger", "QLinearConv"}
_MOST_SHOWN = 8


@dataclass(frozen=True)
class Baked:
    sizes: dict[str, int]
    """The dimensions, and a size at which the model works."""
    node: ir.Node
    constant: ir.Value

    def cause(self) -> str:
        shape = dims(self.constant) or ()
        array = constant(self.constant) if len(shape) == 1 else None
        is_shown = array is not None and array.size <= _MOST_SHOWN and array.dtype.kind == "i"
        what = (
            f"= {array.tolist()}" if array is not None and is_shown else f"of shape {list(shape)}"
        )
        return f"the constant {self.constant.name!r} {what}"

    def complaint(self, solution: Solution) -> str:
        sizes = ", ".join(f"{solution.names[name]} = {size}" for name, size in self.sizes.items())
        return (
            f"the model declares a dynamic size but runs only at {sizes}, because of {self.cause()}"
        )


def baked_sizes(solution: Solution) -> list[Baked]:
    """One for each constant. A size that a layer's weights dictate is not among them."""
    found: dict[tuple[ir.Node, ir.Value, bool], dict[str, int]] = {}
    for name, size in _pinned(solution).items():
        firm = [d for d in solution.run.demands if name in d.axes and not d.is_soft]
        if name not in solution.batch_axes and any(_is_feature(d, name) for d in firm):
            continue
        if (culprit := _culprit(solution, name, size, firm)) is not None:
            found.setdefault((*culprit, name in solution.batch_axes), {})[name] = size
    return [Baked(sizes, node, value) for (node, value, _), sizes in found.items()]


def folded_batch(solution: Solution) -> Baked | None:
    """The model runs at any batch, and gives an output whose declared batch axis stays 1."""
    batches = {solution.names[name]: name for name in solution.free if name in solution.batch_axes}
    for output in solution.model.graph.outputs:
        shape, (_, declared) = solution.run.shape(output), output.meta.get(DECLARED, (None, None))
        if not shape or shape[0] != 1:
            continue
        called = dimension_name(declared[0]) if declared else None
        named = [name for text, name in batches.items() if text.lower().startswith("batch")]
        for name in [batches[called]] if called in batches else named[:1]:
            swells = any(name in axes_in(solution.formula(size)) for size in shape)
            is_meant = (called in batches or swells) and solution.limits[name].most is None
            if is_meant and (culprit := _loses(solution, name, only_first_axis=True)):
                return Baked({name: 1}, *culprit)
    return None


def _pinned(solution: Solution) -> dict[str, int]:
    ties = solution.ties.found.items()
    fixed = {name: tie.formula for name, tie in ties if isinstance(tie.formula, int)}
    space = solution.space
    equations = (d for d in space.demands if d.relation == "equal" and not d.is_soft)
    suspects = {n for d in equations if not axes_in(d.left) or not axes_in(d.right) for n in d.axes}
    narrow = (
        name for name in solution.free if name in suspects and solution.limits[name].is_narrow
    )
    return fixed | {name: space.base[name] for name in narrow}


def _is_feature(demand: Demand, name: str) -> bool:
    node = demand.node
    has_weights = node is not None and (node.op_type in _WITH_WEIGHTS or bool(node.domain))
    return (
        has_weights and demand.relation == "equal" and symbol(name) in (demand.left, demand.right)
    )


def _culprit(
    solution: Solution, name: str, size: int, demands: list[Demand]
) -> tuple[ir.Node, ir.Value] | None:
    at_base = Evaluation(solution.space.base)
    point = {other: at_base(solution.formula(symbol(other))) for other in solution.names}
    doubled = Evaluation(point | {name: 2 * size})
    broken = next((demand for demand in demands if not demand.holds(doubled)), None)
    if broken is None or broken.node is None:
        return None
    is_batch = name in solution.batch_axes
    if (lost := _loses(solution, name, is_batch, until=broken.node)) is not None:
        return lost
    return next(((broken.node, value) for value in _constants(broken.node)), None)


def _loses(
    solution: Solution, name: str, only_first_axis: bool, until: ir.Node | None = None
) -> tuple[ir.Node, ir.Value] | None:
    """The first Reshape or Resize that puts a number in the place of a dimension."""

    def has(value: ir.Value | None) -> bool:
        shape = solution.run.shape(value) or ()
        return any(name in axes_in(size) for size in shape[: 1 if only_first_axis else None])

    for node in walk(solution.model.graph):
        is_sized = node.op_type in ("Reshape", "Resize")
        sizes = named_input(node, SIZE_INPUTS[node.op_type][-1]) if is_sized else None
        if sizes is not None and has(node.inputs[0]) and not has(node.outputs[0]):
            return node, sizes
        if node is until:
            break
    return None


def _constants(node: ir.Node) -> Iterator[ir.Value]:
    operands = [value for value in node.inputs if value is not None and is_constant(value)]
    return iter(sorted(operands, key=lambda value: not dims(value)))

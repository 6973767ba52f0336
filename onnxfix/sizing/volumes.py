"""How large a model's tensors get, from their shapes alone."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cached_property

import onnx_ir as ir

from onnxfix.graph import walk
from onnxfix.graph.dimensions import symbol
from onnxfix.sizing.dry_run import Shape
from onnxfix.sizing.formulas import Evaluation, Point
from onnxfix.sizing.solution import Solution
from onnxfix.sizing.space import Sizes

MAX_VOLUME = 2**31 - 1
# An operator's operands and its result, and what waits for a later one.
_LARGE_TENSORS_AT_ONCE = 4
_BISECTIONS = 24


class Volumes:
    def __init__(self, solution: Solution) -> None:
        self._solution = solution

    @cached_property
    def _by_shape(self) -> dict[Shape, list[ir.Value]]:
        solution, found = self._solution, dict[Shape, list[ir.Value]]()
        nodes = (node for node in walk(solution.model.graph) if node.op_type != "Constant")
        for value in (*solution.inputs, *(value for node in nodes for value in node.outputs)):
            if (shape := solution.run.shape(value)) is not None:
                found.setdefault(shape, []).append(value)
        return found

    def shapes(self, point: Point) -> list[tuple[list[int], list[ir.Value]]]:
        """The tensors of each shape. A size that depends on the data counts as 1."""
        solution, free = self._solution, Evaluation(point)
        number = Evaluation({name: free(solution.formula(symbol(name))) for name in solution.names})
        return [
            ([1 if size is None else number(size) for size in shape], values)
            for shape, values in self._by_shape.items()
        ]

    def largest(self, point: Point) -> int:
        return max((math.prod(shape) for shape, _ in self.shapes(point)), default=0)

    def memory(self, point: Point) -> int:
        """Roughly the bytes that a run on the CPU needs, apart from the weights."""
        kept, largest = 0.0, 0.0
        for shape, values in self.shapes(point):
            sizes = [max(v.dtype.itemsize if _is_numeric(v) else 4, 1) for v in values]  # type: ignore[union-attr]
            largest = max(largest, math.prod(shape) * max(sizes))
            bound = (v.is_graph_input() or v.is_graph_output() for v in values)
            kept += math.prod(shape) * sum(n for n, b in zip(sizes, bound, strict=True) if b)
        return int(kept + _LARGE_TENSORS_AT_ONCE * largest)


def shrunk(
    point: Sizes,
    names: Collection[str],
    fits: Callable[[Sizes], bool],
    settle: Callable[[Mapping[str, int]], Sizes],
) -> Sizes:
    """The largest point that `fits`, with `names` scaled down together, or else the smallest.

    `settle` moves a point to one that the model takes.
    """

    def scaled(factor: float) -> Sizes:
        return settle(point | {name: max(int(point[name] * factor), 1) for name in names})

    if fits(point):
        return point
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(scaled(middle)) else (low, middle)
    return scaled(low)


def _is_numeric(value: ir.Value) -> bool:
    return value.dtype not in (None, ir.DataType.STRING, ir.DataType.UNDEFINED)

from collections.abc import Iterator
from typing import ClassVar

import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.graph import all_values
from onnxfix.graph.io.stamp import record_reshaping, recorded_reshaping
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.settings import Options
from onnxfix.sizing.description import listing
from onnxfix.sizing.request import Request, given_ranks
from onnxfix.sizing.solution import Axis, Solution, solve

from ._folding import can_fold, fold_constants, inline_decided_ifs, refresh
from ._idle import simplifications, simplify


class FreezeShapes(ModelRule):
    """Make the given sizes static, as --freeze asks, and fold what follows from them.

    A dimension with one size becomes that number, and so do those that are tied to it. One with a
    range stays dynamic. Shape arithmetic is folded, Ifs on sizes give way to the branch that they
    take, nodes that then do nothing or repeat another go, and neighbours that can be one node are
    merged. Quantised weights stay quantised, and no constant over 4 MB is made from smaller ones.
    """

    name = "freeze-shapes"
    stage = Stage.START
    example = """
        g (float[N,6] x) => (float[N,2,3] y) <int64[2] rest = {2, 3}> {
            rows = Shape<end=1>(x)
            shape = Concat<axis=0>(rows, rest)
            y = Reshape(x, shape)
        }
    """
    example_options: ClassVar[Options] = {"freeze": True, "shape": {"x": (4, 6)}}
    near_miss = "g (float[4,6] x) => (float[4,6] y) { y = Relu(x) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        if not context.settings.freeze:
            return
        solution, sizes = _static_sizes(context)
        if named := _by_name(solution, sizes):
            yield Fault(f"to be static: {', '.join(f'{k} = {n}' for k, n in named.items())}")
        elif can_fold(context.model) or any(simplifications(context.model)):
            yield Fault("the shapes are static, and arithmetic on them can be folded")

    def fix(self, context: Context) -> None:
        model, (solution, sizes) = context.model, _static_sizes(context)
        record = recorded_reshaping(model)
        record.frozen |= _by_name(solution, sizes)
        record.frozen |= {name: n[0] for name, n in context.settings.dim.items() if n[0] == n[2]}
        record_reshaping(model, record)
        for value in solution.inputs:
            name = value.name or ""
            if value.shape is not None or any(holder == name for holder, _ in sizes):
                before = value.shape or [None] * len(solution.shapes[name])
                value.shape = ir.Shape([sizes.get((name, n), dim) for n, dim in enumerate(before)])
        refresh(model)
        inline_decided_ifs(model)
        fold_constants(model)
        simplify(model)
        refresh(model)
        for value in all_values(model.graph):
            if DECLARED in value.meta and value.shape is not None and value.shape.is_static():
                value.meta[DECLARED] = value.type, value.shape


def _static_sizes(context: Context) -> tuple[Solution, dict[Axis, int]]:
    solution = solve(context.model, given_ranks(context.settings))
    request = Request(solution, context.settings)
    if solution.free and not request.pinned and not recorded_reshaping(context.model).frozen:
        raise InputError(
            f"--freeze needs one size, from --dim NAME=N or --shape. {listing(solution)}"
        )
    return solution, request.static_sizes()


def _by_name(solution: Solution, sizes: dict[Axis, int]) -> dict[str, int]:
    return {solution.names[solution.axes[axis]]: size for axis, size in sizes.items()}

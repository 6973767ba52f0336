from collections.abc import Iterator
from typing import ClassVar

from onnxfix.errors import InputError
from onnxfix.graph import dims, runtime_inputs
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.settings import Options
from onnxfix.sizing.baking import baked_sizes, folded_batch
from onnxfix.sizing.solution import solve

from ._batch import Freeing, require_opset
from ._folding import inline_decided_ifs


class DynamicBatch(ModelRule):
    """Free the batch of a model that was exported with a fixed one, as --dynamic-batch asks.

    The batch is followed from the first axis of the inputs through every node. Shapes that have it
    baked in are rewritten, and constants such as a class token are repeated for each item. A node
    that works along the batch, such as a mean over axis 0, is named, and nothing is written. The
    proof is that a batch equals the original, run on each part.
    """

    name = "dynamic-batch"
    stage = Stage.START
    example = """
        g (float[1,2,3] x) => (float[1,6] y) <int64[2] flat = {1, -1}> { y = Reshape(x, flat) }
    """
    example_options: ClassVar[Options] = {"dynamic_batch": True}
    near_miss = "g (float[N,2,3] x) => (float[N,6] y) { y = Flatten(x) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        if context.settings.dynamic_batch and (size := _exported_batch(context)) is not None:
            yield Fault(f"the batch is fixed at {size}, and is to be dynamic")

    def fix(self, context: Context) -> None:
        require_opset(context.model)
        size = _exported_batch(context) or 0
        inline_decided_ifs(context.model)
        Freeing(context.model, size).apply()


def _exported_batch(context: Context) -> int | None:
    """None if it is free already."""
    shapes = [shape for value in runtime_inputs(context.model) if (shape := dims(value))]
    if not shapes:
        raise InputError("--dynamic-batch: no input has a first axis")
    if (size := next((shape for shape in shapes if len(shape) > 1), shapes[0])[0]) is not None:
        return size
    solution = solve(context.model)
    baked = filter(None, [*baked_sizes(solution), folded_batch(solution)])
    return next(
        (n for b in baked for name, n in b.sizes.items() if name in solution.batch_axes), None
    )

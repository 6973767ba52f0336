from collections.abc import Iterator

from onnxfix.rewrite import Context, Declined, Fault, ModelRule, Stage
from onnxfix.sizing.baking import Baked, baked_sizes
from onnxfix.sizing.request import given_ranks, is_pinned
from onnxfix.sizing.solution import Solution, solve

from ._batch import Freeing


class BakedBatch(ModelRule):
    """Free a batch that the model declares dynamic, and that a constant fixes.

    `int(x.shape[0])`, or a simplifier that was given one shape, leaves the traced batch in a
    Reshape. The model then runs at that batch only. It is repaired as --dynamic-batch would, if
    the outputs declare a dynamic batch too and no node mixes the items. Otherwise it is a warning,
    and the model is verified and built at the batch that works.
    """

    name = "baked-batch"
    stage = Stage.START
    severity = "warning"
    example = """
        g (float[batch,6] x) => (float[batch,2,3] y) <int64[3] shape = {1, 2, 3}> {
            y = Reshape(x, shape)
        }
    """
    near_miss = example.replace("{1, 2, 3}", "{-1, 2, 3}")

    def detect(self, context: Context) -> Iterator[Fault]:
        solution = solve(context.model, given_ranks(context.settings))
        for baked in _baked_batches(solution, context)[:1]:
            yield Fault(baked.complaint(solution), baked.node)

    def fix(self, context: Context) -> None:
        solution = solve(context.model, given_ranks(context.settings))
        size, *_ = _baked_batches(solution, context)[0].sizes.values()
        freeing = Freeing(context.model, size, only_declared=True)
        if not freeing.suits_declared_outputs:
            raise Declined("its outputs do not declare that batch; --dynamic-batch frees it anyway")
        freeing.apply()


def _baked_batches(solution: Solution, context: Context) -> list[Baked]:
    return [
        baked
        for baked in baked_sizes(solution)
        if solution.batch_axes.issuperset(baked.sizes)
        if not is_pinned(solution, context.settings, baked.sizes)
    ]

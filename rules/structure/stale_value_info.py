from collections.abc import Iterator

from onnxfix.graph.io.load import repairs_of
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class StaleValueInfo(ModelRule):
    """Drop declared types and shapes that contradict the graph.

    They are left over from before an edit, such as making the batch dynamic, and make
    onnxruntime and the ONNX checker refuse the model. A graph output gets the shape that it
    really has. Loading does this, so a model that any rule changes is saved without them.
    """

    name = "stale-value-info"
    stage = Stage.PREPARE
    changes_arithmetic = False
    example = "g (float[N,4] x) => (float[N,4] y) <float[1,8] h> { h = Neg(x) y = Relu(h) }"
    near_miss = "g (float[N,4] x) => (float[N,4] y) <float[N,4] h> { h = Neg(x) y = Relu(h) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        if stale := repairs_of(context.model).stale:
            yield Fault(
                f"{len(stale)} declared type(s) or shape(s) are wrong, such as {stale[0]!r}"
            )

    def fix(self, context: Context) -> None:
        repairs_of(context.model).stale.clear()

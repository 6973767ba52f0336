from collections.abc import Iterator

from onnxfix.graph.io.load import repairs_of
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.targets.capabilities import ONE_NAMESPACE


class UniqueTensorNames(ModelRule):
    """Give tensors that share a name a name each.

    Merged graphs often repeat a name, which is invalid; each node then reads the latest tensor
    of that name before it. Separate subgraphs may share names, but TensorRT up to 10.1 needs
    the two branches of an If to differ. Graph inputs and outputs are never renamed.
    """

    name = "unique-tensor-names"
    stage = Stage.PREPARE
    changes_arithmetic = False
    example = "g (float[4] x) => (float[4] y) { h = Neg(x) h = Exp(h) y = Relu(h) }"
    near_miss = "g (float[4] x) => (float[4] y) { h = Neg(x) e = Exp(h) y = Relu(e) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        repairs = repairs_of(context.model)
        reused = repairs.reused if context.target.includes(ONE_NAMESPACE) else []
        if shared := repairs.reassigned + reused:
            yield Fault(f"{len(shared)} tensor name(s) are used twice, such as {shared[0]!r}")

    def fix(self, context: Context) -> None:
        repairs_of(context.model).reassigned.clear()
        repairs_of(context.model).reused.clear()

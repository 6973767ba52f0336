import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.graph.operators.loops import Loop
from onnxfix.rewrite import Context, Declined, Lowering, Stage


class LowerLoopCounter(Lowering):
    """Reshape the iteration number of a Loop to the scalar that it is.

    TensorRT 8.5 gives it the shape [1], so that whatever it indexes keeps an axis too many.
    """

    name = "lower-loop-counter"
    stage = Stage.FALLBACK  # the other rules of loops look for the counter itself
    limits = ("loop-counter-rank",)
    example = """
        g (float[5,3] x, float[3] start) => (float[3] y) <int64 trips = {5}, bool go = {1}> {
            y = Loop(trips, go, start) <
                body = b (int64 i, bool going, float[3] total) => (bool again, float[3] next) {
                    again = Identity(going)
                    row = Gather(x, i)
                    next = Add(total, row)
                }>
        }
    """
    near_miss = example.replace("Gather(x, i)", "Tanh(total)")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> None:
        body = Loop(node).body
        if not len(body):
            raise Declined("its body has no nodes")
        counter, inner = body.inputs[0], Builder(context.model, body[0])
        inner.replace({counter: inner(counter).reshape()})

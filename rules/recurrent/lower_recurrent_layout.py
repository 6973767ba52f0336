import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.rewrite import Context, Lowering, Replacement

_BATCH_FIRST_INPUTS = (0, 5, 6)  # X, initial_h and initial_c
_SWAP = [1, 0, 2]


class LowerRecurrentLayout(Lowering):
    """Transpose round a batch-first recurrent layer.

    TensorRT ignores layout=1 with no warning, and so runs along the batch instead of time.
    onnxruntime cannot run such a layer either, so the original cannot serve as the reference.
    """

    name = "lower-recurrent-layout"
    limits = ("recurrent-layout",)
    example = """
        g (float[N,5,2] x) => (float[N,5,1,1] y)
        <float[1,1,2] w = {0.5, -1}, float[1,1,1] r = {0.4}> {
            y = RNN<hidden_size=1, layout=1>(x, w, r)
        }
    """
    near_miss = example.replace("layout=1", "layout=0").replace("[N,5,1,1]", "[N,1,5,1]")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        inputs = [
            op(value).transpose(_SWAP) if value and position in _BATCH_FIRST_INPUTS else value
            for position, value in enumerate(node.inputs)
        ]
        y, *states = op.again(*inputs, layout=None)
        return [y.transpose([2, 0, 1, 3]), *(state.transpose(_SWAP) for state in states)]

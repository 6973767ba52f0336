from collections.abc import Iterator

from onnxfix.graph.io.load import repairs_of
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class DensifyWeights(ModelRule):
    """Store sparse initializers and constants as ordinary tensors.

    TensorRT's parser does not read ONNX's sparse format, and reports the weight as missing.
    Its structured sparsity works from the zeros in a dense weight, so nothing is lost. ONNX's
    text syntax cannot express a sparse tensor, so there is no example.
    """

    name = "densify-weights"
    blocks_build = True
    stage = Stage.PREPARE
    changes_arithmetic = False
    near_miss = "g (float[4] x) => (float[4] y) <float[4] w = {0, 0, 3, 0}> { y = Mul(x, w) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        if sparse := repairs_of(context.model).sparse:
            yield Fault(f"{len(sparse)} weight(s) are stored sparse, such as {sparse[0]!r}")

    def fix(self, context: Context) -> None:
        repairs_of(context.model).sparse.clear()

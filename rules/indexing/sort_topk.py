import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering


class SortTopK(Lowering):
    """Set sorted=1 on TopK.

    TensorRT 10 documents only the sorted form. With sorted=0 the standard allows any order, and
    sorted is one of them.
    """

    name = "sort-topk"
    limits = ("topk-unsorted",)
    example = """
        g (float[2,8] x) => (float[2,1] y) <int64[1] k = {3}, int64[1] axes = {1}> {
            best, indices = TopK<sorted=0>(x, k)
            y = ReduceSum(best, axes)
        }"""
    near_miss = example.replace("<sorted=0>", "")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        return op.again(sorted=1)

import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.rewrite import Context, Lowering, Replacement


class RespellGridSample(Lowering):
    """Leave GridSample's default mode unwritten, so that TensorRT does not misread it.

    Opset 20 renamed "bilinear" to "linear". The parser takes any name that it does not know for
    "nearest", with no warning. Without the attribute, both it and the standard mean linear.
    """

    name = "respell-grid-sample"
    limits = ("grid-sample-linear",)
    example = """
        <ir_version: 9, opset_import: ["" : 20]>
        g (float[1,2,4,4] x, float[1,3,3,2] grid) => (float[1,2,3,3] y) {
            y = GridSample<mode="linear">(x, grid)
        }
    """
    near_miss = example.replace("linear", "nearest")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        return op.again(mode=None)

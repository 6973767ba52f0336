import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attributes, schema
from onnxfix.rewrite import Context, NodeRule, Stage


class EarlyLayerNorm(NodeRule):
    """Make a model valid that has LayerNormalization below opset 17.

    onnxruntime's optimiser writes its own LayerNormalization into the standard domain of older
    models. onnx's checker refuses that, and no type or shape after it can be inferred. The
    standard's operator means the same, so the opset is raised to 17.
    """

    name = "early-layer-norm"
    stage = Stage.PREPARE
    operators = ("LayerNormalization",)
    example = """
        <ir_version: 7, opset_import: ["" : 14]>
        g (float[2,4] x) => (float[2,4] y) <float[4] w = {1, 2, 0.5, -1}> {
            y = LayerNormalization(x, w, w)
        }
    """
    near_miss = example.replace("14", "17")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        return None if schema(node) else f"opset {node.version} has no LayerNormalization"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        return op.call(node.op_type, *node.inputs, outputs=len(node.outputs), **attributes(node))

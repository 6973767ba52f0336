import onnx_ir as ir

from onnxfix.graph import Builder, label
from onnxfix.graph.names import names_of
from onnxfix.rewrite import Context, Lowering


class NameOmittedOutputs(Lowering):
    """Give names to the outputs of a recurrent layer that the model leaves out.

    ONNX omits an output by giving it an empty name. TensorRT 8 takes two of those for the same
    tensor, and reports that the graph cannot be sorted.
    """

    name = "name-omitted-outputs"
    limits = ("empty-output-name",)
    example = """
        g (float[3,1,1] x) => (float[1,1,1] y) <float[1,1,1] w = {0.5}> {
            "", y = RNN<hidden_size = 1>(x, w, w)
        }
    """
    near_miss = """
        g (float[3,1,1] x) => (float[1,1,1] y) <float[1,1,1] w = {0.5}> {
            steps, y = RNN<hidden_size = 1>(x, w, w)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> None:
        for value in node.outputs:
            value.name = value.name or names_of(context.model).values.fresh(f"{label(node)}/unused")

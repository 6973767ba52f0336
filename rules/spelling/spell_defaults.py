import onnx_ir as ir

from onnxfix.graph import Builder, attribute
from onnxfix.graph.editing.edit import remove_if_dead, set_inputs
from onnxfix.rewrite import Context, Lowering


class SpellDefaults(Lowering):
    """Spell what a node leaves to the default in the one way that the parser understands.

    Up to TensorRT 10.3, a Conv with a computed kernel, such as a dequantised one, needs its
    kernel_shape. RoiAlign gets its sampling_ratio, which the parser would take for 1. For 8.5 and
    8.6, a reduction loses an empty list of axes, and any node the empty names of its last inputs.
    """

    name = "spell-defaults"
    operators = ()
    limits = ("conv-kernel-shape", "omitted-last-input", "reduce-empty-axes", "roi-align-default")
    example = "g (float[1,2,5,5] x, float[3,2,2,2] w) => (float[1,3,4,4] y) { y = Conv(x, w) }"
    near_miss = example.replace("Conv", "Conv<kernel_shape=[2,2]>")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> None:
        inputs = list(node.inputs)
        if node.op_type == "Conv":
            kernel = op.input(1)
            sizes = [kernel.static_dim(axis) for axis in range(2, kernel.rank)]
            node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", sizes)
        elif node.op_type == "RoiAlign":
            ratio = attribute(node, "sampling_ratio")
            node.attributes["sampling_ratio"] = ir.AttrInt64("sampling_ratio", ratio)
        elif node.op_type.startswith("Reduce"):
            node.attributes.pop("axes", None)
            set_inputs(node, inputs[:1])
            remove_if_dead(value for value in inputs[1:] if value is not None)
        while node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)

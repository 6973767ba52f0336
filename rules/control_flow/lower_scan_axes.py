import onnx_ir as ir

from onnxfix.graph import Builder, attribute
from onnxfix.rewrite import Context, Lowering


class LowerScanAxes(Lowering):
    """Write the negative axes of a Scan as positive ones.

    TensorRT's parser counts them back from its highest rank, 8, and not from the tensor's.
    """

    name = "lower-scan-axes"
    limits = ("scan-negative-axes",)
    example = """
        g (float[4] start, float[4,3] x) => (float[4] y) {
            y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-1],
                body = b (float[4] so_far, float[4] item) => (float[4] sum) {
                    sum = Add(so_far, item)
                }>
        }
    """
    near_miss = example.replace("[-1]", "[1]")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> None:
        states = len(node.inputs) - attribute(node, "num_scan_inputs")
        scanned = {
            "scan_input_axes": node.inputs[states:],
            "scan_output_axes": node.outputs[states:],
        }
        positive = {
            name: [
                axis + op(value).rank if axis < 0 else axis
                for axis, value in zip(attribute(node, name), values, strict=False)
            ]
            for name, values in scanned.items()
            if name in node.attributes
        }
        for name, axes in positive.items():
            node.attributes[name] = ir.AttrInt64s(name, axes)

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, named_input, producer
from onnxfix.graph.operators.loops import origin_of
from onnxfix.rewrite import Context, Declined, Lowering


class LowerOptional(Lowering):
    """Resolve OptionalHasElement and OptionalGetElement while rewriting.

    TensorRT has no optional values. Inside a graph it is nearly always plain whether one is
    present: the element is forwarded, and the test becomes a constant.
    """

    name = "lower-optional"
    operators = ("OptionalGetElement", "OptionalHasElement")
    example = """
        g (float[2] x) => (float[2] y) {
            maybe = Optional(x)
            element = OptionalGetElement(maybe)
            y = Relu(element)
        }
    """
    near_miss = "g (optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        element = _element(named_input(node, 0))
        if node.op_type == "OptionalHasElement":
            return op.constant(np.bool_(element is not None))
        if element is None:
            raise Declined("the optional is empty")
        return op(element)


def _element(value: ir.Value | None) -> ir.Value | None:
    if value is None:
        return None
    if (wrapper := producer(origin_of(value), "Optional")) is not None:
        return named_input(wrapper, 0)
    if value.type is None or isinstance(value.type, ir.OptionalType):
        raise Declined(
            f"whether {value.name!r} is present is only known at run time; export once with the "
            "tensor and once without"
        )
    return value

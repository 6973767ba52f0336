import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, constant, subgraphs
from onnxfix.graph.traits import (
    CONTROL_FLOW,
    FLOAT_TESTS,
    MOVES,
    ORDERINGS,
    SIZE_READERS,
    operator_set,
)
from onnxfix.rewrite import Context, Declined, Lowering, Stage
from onnxfix.rewrite.rule import Replacement
from onnxfix.targets.element_types import SAMPLING

from .._lib.types.carriers import CARRIERS
from .._lib.types.retype import make_cast, needs_carrier, widen_output, widen_source
from . import _casts, _operators

# By what an operator does with its values: copies them, compares them, or computes new ones.
_COPYING = MOVES | SIZE_READERS | FLOAT_TESTS
_COPYING |= operator_set("Equal GridSample NonZero OneHot Resize Scatter Upsample")
_ORDERING = ORDERINGS | operator_set("ArgMax ArgMin Clip Max MaxPool Min ReduceMax ReduceMin TopK")
_WRAPPING = operator_set("""
    Abs Add CumSum Div Einsum Gemm MatMul Mod Mul Neg PRelu Pow Range ReduceL1 ReduceProd ReduceSum
    ReduceSumSquare Relu Sign Sub
""")
_CREATING = frozenset({"ConstantOfShape", "EyeLike"})
_KNOWN = {"Cast", "Shrink"} | _COPYING | _ORDERING | _WRAPPING | _CREATING | CONTROL_FLOW


class CarryTypes(Lowering):
    """Compute in int32, int64 or float32 what the model holds in a type that TensorRT lacks.

    This covers UINT8, INT8, the 16-bit integers, UINT32, UINT64, 4- and 2-bit integers, and plain
    casts to FP8 (E4M3FN, E5M2) and FP4. Results wrap round as they did. A run of such nodes is
    cast only at its ends, and the model's inputs and outputs keep their types. Weights of these
    types are stored in the wider one. QuantizeLinear and DequantizeLinear are left alone.
    """

    name = "carry-types"
    stage = Stage.FALLBACK
    operators = ()
    limits = ("element-type",)
    example = """
        g (uint8[2,4] x) => (uint8[4,2] y) <uint8 k = {255}> { s = Add(x, k) y = Transpose(s) }
    """
    near_miss = "g (uint8[2,4] x) => (float[4,2] y) { f = Cast<to=1>(x) y = Transpose(f) }"

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if node.domain or not any(map(needs_carrier, (*node.inputs, *node.outputs))):
            return None
        if node.op_type == "Cast" and not _casts.can_improve(node, context):
            return None
        available = node.op_type in _KNOWN and context.target.has_operator(node.op_type)
        return super().detect(node, context) if available else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        if node.op_type in CONTROL_FLOW:
            _carry_through_bodies(node, context.model)
            return None
        if (weight := _as_quantised_weight(node, op)) is not None:
            return weight
        if node.op_type == "Cast":
            return _casts.improve(node, op, context)
        if node.op_type == "Shrink":
            return _operators.shrink(op)
        if node.op_type in _CREATING:
            return _operators.create(node, op)
        if node.op_type in ("Resize", *SAMPLING) and attribute(node, "mode") != "nearest":
            raise Declined("runtimes differ on how interpolated integers are rounded")
        dtype = next(value.dtype for value in node.inputs if value and needs_carrier(value))
        assert dtype is not None
        reduction = attribute(node, "reduction", "none")
        if node.op_type in _WRAPPING or reduction in ("add", "mul"):
            return _operators.compute(node, op, dtype)
        ordered = node.op_type in _ORDERING or reduction != "none"
        return _operators.copy(node, op, dtype, ordered)


def _as_quantised_weight(node: ir.Node, op: Builder) -> Expr | None:
    """A constant on its way to DequantizeLinear has to stay in its own type."""
    result = node.outputs[0]
    readers = {use.node.op_type for use in result.uses()}
    if len(node.outputs) > 1 or readers != {"DequantizeLinear"} or result.is_graph_output():
        return None
    array = constant(result)
    return None if array is None else op.constant(array)


def _carry_through_bodies(node: ir.Node, model: ir.Model) -> None:
    """Put plain Casts on both sides of each boundary; later rounds remove the pairs."""
    assert node.graph is not None
    for position, value in enumerate(node.inputs):
        if value is not None and value.dtype is not None and needs_carrier(value):
            node.graph.insert_before(node, cast := make_cast(model, value, CARRIERS[value.dtype]))
            node.replace_input_with(position, cast.outputs[0])
    for body in subgraphs(node):
        for position, value in enumerate(list(body.outputs)):
            if needs_carrier(value):
                widen_output(model, body, position)
        for value in filter(needs_carrier, body.inputs):
            widen_source(model, value)
    for value in filter(needs_carrier, node.outputs):
        widen_source(model, value)

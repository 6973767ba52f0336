import math

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.analysis.bounds import EXACT_IN_FLOAT, magnitude
from onnxfix.graph.operators.einsum import parse_equation
from onnxfix.rewrite import Context, Declined, Lowering
from onnxfix.targets.element_types import T

from .._lib.types.digits import digit_by_digit

MAX_PRODUCTS = 2**28
_EXACT_IN_TF32 = 2**11


class LowerIntegerProduct(Lowering):
    """Compute integer MatMul, Gemm and Einsum exactly.

    TensorRT has them only for floats. A matrix product whose operands are known to be at most
    2^11, and its sums at most 2^24, runs in float32. Any other becomes a broadcast Mul and a
    ReduceSum, which is far slower than a float MatMul. That form is declined above 2^28 products,
    with each dynamic dimension counted as 1.
    """

    name = "lower-integer-product"
    operators = ("Einsum", "Gemm", "MatMul")
    limits = ("operand-type",)
    example = "g (int32[2,3] a, int32[3,4] b) => (int32[2,4] y) { y = MatMul(a, b) }"
    near_miss = "g (float[2,3] a, float[3,4] b) => (float[2,4] y) { y = MatMul(a, b) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        if node.op_type == "Einsum":
            return _einsum(attribute(node, "equation"), [op(value) for value in node.inputs])
        if node.op_type == "Gemm":
            return _gemm(node, op)
        return _matmul(op.input(0), op.input(1))


def _matmul(a: Expr, b: Expr) -> Expr:
    depth = a.shape[-1] or b.shape[-min(b.rank, 2)] or math.inf
    sizes = magnitude(a.value), magnitude(b.value)
    if max(sizes) <= _EXACT_IN_TF32 and depth * math.prod(sizes) <= EXACT_IN_FLOAT:
        return (a.cast(T.FLOAT) @ b.cast(T.FLOAT)).cast(a.dtype)
    rows, columns = "...i" * (a.rank > 1), "j" * (b.rank > 1)
    right = "...kj" if columns else "k"
    return _einsum(f"{rows}k,{right}->...{rows[3:]}{columns}", [a, b])


def _gemm(node: ir.Node, op: Builder) -> Expr:
    alpha, beta = attribute(node, "alpha"), attribute(node, "beta")
    if alpha % 1 or beta % 1:
        raise Declined("its alpha or beta is not a whole number")
    a, b = (
        op.input(name).transpose([1, 0] if attribute(node, f"trans{name}") else [0, 1])
        for name in "AB"
    )
    product, bias = _matmul(a, b) * int(alpha), op.optional_input("C")
    return product if bias is None else product + bias * int(beta)


def _einsum(equation: str, operands: list[Expr]) -> Expr:
    parsed = parse_equation(equation, [x.shape for x in operands])
    terms, kept = parsed.inputs, parsed.output
    order = kept + sorted({label for term in terms for label in term} - set(kept))
    aligned = [_aligned(x, term, order) for x, term in zip(operands, terms, strict=True)]
    extents = zip(*(x.shape for x in aligned), strict=True)
    if math.prod(max(size or 1 for size in sizes) for sizes in extents) > MAX_PRODUCTS:
        raise Declined("it has more than 2^28 integer products")
    product = aligned[0]
    for x in aligned[1:]:
        product = product * x
    summed = list(range(len(kept), len(order)))
    return _wrapping_sum(product, summed) if summed else product


def _wrapping_sum(x: Expr, axes: list[int]) -> Expr:
    """onnxruntime's ReduceSum saturates and rounds to 53 bits, so it is given 16 bits at a time."""
    op, dtype = x.op, x.dtype

    def total(part: Expr) -> Expr:
        return op.ReduceSum(part.cast(T.INT64), axes=axes, keepdims=0).cast(dtype)

    if magnitude(x.value) * math.prod(x.shape[axis] or math.inf for axis in axes) < 2**31:
        return op.ReduceSum(x, axes=axes, keepdims=0)
    return digit_by_digit(x, total)


def _aligned(x: Expr, term: list[str], order: list[str]) -> Expr:
    """`x` with one axis for each label in `order`."""
    if len(set(term)) < len(term):
        x, term = _diagonal(x, term)
        return _aligned(x, term, order)
    x = x.transpose([term.index(label) for label in order if label in term])
    return x.unsqueeze(*(axis for axis, label in enumerate(order) if label not in term))


def _diagonal(x: Expr, term: list[str]) -> tuple[Expr, list[str]]:
    """Merges the first two axes that share a label."""
    second = next(axis for axis, label in enumerate(term) if label in term[:axis])
    first, op = term.index(term[second]), x.op
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    steps = op.Range(0, op.vector(x.dim(first)).squeeze(0), 1)
    pairs = op.Concat(steps.unsqueeze(1), steps.unsqueeze(1), axis=1)
    merged = op.GatherND(x.transpose([first, second, *others]), pairs)
    return merged, [term[axis] for axis in (first, *others)]

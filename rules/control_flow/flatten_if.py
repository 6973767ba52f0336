import onnx_ir as ir

from onnxfix.graph import Builder, Expr, is_used, label, operator, with_inner
from onnxfix.graph.analysis.failures import may_fail
from onnxfix.graph.dimensions import equal, sizes_of
from onnxfix.graph.editing.copying import Copier
from onnxfix.graph.operators.branches import branches, is_container, result_pairs
from onnxfix.rewrite import Context, Declined, Lowering
from onnxfix.targets.capabilities import NO_SELECTION_IN_IF
from onnxfix.targets.limits.control_flow import selects_in_a_branch

from .._lib import INT32, INT64, widened


class FlattenIf(Lowering):
    """Run both branches of an If, and choose between their results.

    TensorRT-RTX cannot build an If that holds a NonMaxSuppression or a NonZero, and torchvision's
    detectors all have one, which skips suppression when there are no boxes. Results of one shape
    are chosen with Where, and others by slicing. Both branches then take time on every run.

    It is declined unless every node of both branches is proved to run on any input, because the
    condition may be what keeps an index in range or two sizes equal.
    """

    name = "flatten-if"
    limits = ("if-data-size",)
    goes_first = True  # a lowered NonZero no longer shows which indices it gives
    example = """
        g (float[6] x, bool flag) => (int64[1,K] y) {
            y = If(flag) <
                then_branch = a () => (int64[1,0] p) { p = Constant<value = int64[1,0] {}>() },
                else_branch = b () => (int64[1,K] q) { r = Relu(x) q = NonZero(r) }>
        }
    """
    near_miss = """
        g (float[6] x, bool flag) => (float[K] y) {
            y = If(flag) <
                then_branch = a () => (float[0] p) { p = Constant<value = float[0] {}>() },
                else_branch = b () => (float[6] q) { q = Relu(x) }>
        }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if message := super().detect(node, context):
            return message
        # An If on the inputs' shapes builds under some profiles, so it is no error if it stays.
        if not context.target.includes(NO_SELECTION_IN_IF) or not selects_in_a_branch(node):
            return None
        if _unsafe_node(node) or not all(_have_one_rank(*pair) for pair in result_pairs(node)):
            return None
        return f"{context.target} cannot size a tensor by its data in an If that may go either way"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr | None]:
        if unsafe := _unsafe_node(node):
            raise Declined(
                f"{operator(unsafe)} node {label(unsafe)!r} might fail if it ran when its branch "
                "is not taken; move it out of the If, or fix the condition with --bind"
            )
        condition = op.input(0).reshape()
        first, second = (Copier(op).graph(branch, []) for branch in branches(node))
        options = zip(node.outputs, result_pairs(node), first, second, strict=False)
        return [
            _chosen(condition, a, b, _uneven_axes(*pair)) if is_used(result) else None
            for result, pair, a, b in options
        ]


def _unsafe_node(node: ir.Node) -> ir.Node | None:
    return next(filter(may_fail, with_inner(node)[1:]), None)


def _have_one_rank(first: ir.Value, second: ir.Value) -> bool:
    a, b = sizes_of(first), sizes_of(second)
    return not is_container(first) and a is not None and b is not None and len(a) == len(b)


def _uneven_axes(first: ir.Value, second: ir.Value) -> list[int]:
    if not _have_one_rank(first, second):
        raise Declined("its branches are not known to return tensors of one rank")
    pairs = zip(sizes_of(first) or (), sizes_of(second) or (), strict=True)
    return [axis for axis, (a, b) in enumerate(pairs) if not equal(a, b)]


def _chosen(condition: Expr, first: Expr, second: Expr, uneven: list[int]) -> Expr:
    op = condition.op
    if not uneven:
        if first.dtype.is_floating_point() or first.dtype in (INT32, INT64):
            return op.Where(condition, first, second)
        return op.Where(condition, widened(first), widened(second)).cast(first.dtype)
    if len(uneven) == 1:
        return _one_part(condition, first, second, uneven[0])
    pairs = enumerate(zip(first.sizes(), second.sizes(), strict=True))
    sizes = [
        op.Where(condition, op.vector(a), op.vector(b)) if axis in uneven else a
        for axis, (a, b) in pairs
    ]
    return _one_part(condition, first.reshape(-1), second.reshape(-1), 0).reshape(*sizes)


def _one_part(condition: Expr, first: Expr, second: Expr, axis: int) -> Expr:
    """Each is cut to nothing unless it is chosen."""
    op, taken = condition.op, condition.cast(INT64).reshape(1)
    parts = [
        part.slice(axis, 0, share * part.dim(axis))
        for part, share in ((first, taken), (second, 1 - taken))
        if part.shape[axis] != 0
    ]
    return op.Concat(*parts, axis=axis) if len(parts) > 1 else next(iter(parts), first)

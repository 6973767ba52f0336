import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, dims, operator, producer
from onnxfix.graph.analysis.contents import contents
from onnxfix.graph.dimensions import is_at_least
from onnxfix.graph.operators.branches import branches, ranks_differ, result_pairs
from onnxfix.graph.traits import VIEWS
from onnxfix.rewrite import Context, Lowering

from .._lib.branches import inline_branch


class BypassIf(Lowering):
    """Remove an If on a dynamic size when the nodes after it leave no choice.

    `squeeze(dim)` of a dynamic axis is exported as an If whose branches differ in rank. When both
    only reshape one tensor, and a Reshape follows, the If makes no difference. When the next node
    needs one of the two ranks, the model can only ever take that branch.
    """

    name = "bypass-if"
    limits = ("if-ranks",)
    example = """
        g (float[4,N] x) => (float[M] y) <int64[1] one = {1}, int64[1] flat = {-1}> {
            shape = Shape(x)
            size = Gather(shape, one)
            is_one = Equal(size, one)
            squeezed = If(is_one) <
                then_branch = a () => (float[] p) { p = Squeeze(x, one) },
                else_branch = b () => (float[] q) { q = Identity(x) }>
            y = Reshape(squeezed, flat)
        }
    """
    near_miss = """
        g (float[4,2] x, bool flag) => (float[8] y) <int64[1] flat = {-1}> {
            chosen = If(flag) <
                then_branch = a () => (float[] p) { p = Neg(x) },
                else_branch = b () => (float[] q) { q = Identity(x) }>
            y = Reshape(chosen, flat)
        }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        message = super().detect(node, context)
        return message if message and (_only_branch(node) or _reshaped_source(node)) else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        if (branch := _only_branch(node)) is not None:
            return inline_branch(node, branch, op)
        if any(map(_may_copy_a_size, node.outputs[0].consumers())):
            context.assume("no dynamic size in the Reshape after the If is 0")
        return [op(_reshaped_source(node))]


def _reshaped_source(node: ir.Node) -> ir.Value | None:
    """The tensor that both branches reshape, if every reader ignores the shape that they give."""
    result = node.outputs[0]
    if len(node.outputs) != 1 or result.is_graph_output():
        return None
    first, second = (_before_reshaping(value, node) for value in result_pairs(node)[0])
    ignored = all(at == 0 and _sets_whole_shape(reader) for reader, at in result.uses())
    is_outside = first is not None and first.graph not in branches(node)
    return first if first is second and ignored and is_outside else None


def _before_reshaping(value: ir.Value | None, node: ir.Node) -> ir.Value | None:
    while (step := producer(value, *VIEWS)) and step.graph in branches(node):
        value = step.inputs[0]
    return value


def _sets_whole_shape(node: ir.Node) -> bool:
    """A size of 0 would copy a dimension."""
    wanted = contents(node.inputs[1]) if operator(node) == "Reshape" else None
    if wanted is None:
        return False
    sizes = (item == -1 or (item != 0 and is_at_least(item, 0)) for item in wanted.flat)
    return bool(attribute(node, "allowzero")) or all(sizes)


def _may_copy_a_size(reshape: ir.Node) -> bool:
    """A dynamic size may turn out to be 0."""
    wanted = contents(reshape.inputs[1])
    assert wanted is not None
    is_certain = all(item == -1 or is_at_least(item, 1) for item in wanted.flat)
    return not (is_certain or attribute(reshape, "allowzero"))


def _only_branch(node: ir.Node) -> ir.Graph | None:
    for result, pair in zip(node.outputs, result_pairs(node), strict=False):
        readers = (use for use in result.uses() if use.node.graph is node.graph)
        needed = {_needed_rank(*use) for use in readers} - {None}
        fits = [needed == {len(dims(value) or ())} for value in pair]
        if ranks_differ(*pair) and any(fits):
            return branches(node)[fits.index(True)]
    return None


def _needed_rank(reader: ir.Node, position: int) -> int | None:
    match operator(reader), position:
        case "Transpose", 0 if "perm" in reader.attributes:
            return len(attribute(reader, "perm"))
        case (("GRU" | "LSTM" | "RNN"), 0):
            return 3
        case "Gemm", (0 | 1):
            return 2
        case (("Conv" | "ConvTranspose"), 0) | ("Concat", _):
            others = (dims(v) for v in reader.inputs[:2] if v is not reader.inputs[position])
            return next((len(shape) for shape in others if shape is not None), None)
    return None

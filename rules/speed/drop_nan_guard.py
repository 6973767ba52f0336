import onnx_ir as ir

from onnxfix.graph import Builder, Op, dims, match, operator, producer
from onnxfix.graph.traits import SIZE_READERS
from onnxfix.graph.walks import behind
from onnxfix.rewrite import Context, NodeRule, Replacement, Stage
from onnxfix.rewrite.rule import SpeedRule
from onnxfix.targets.capabilities import KEEPS_ATTENTION_ARTIFACTS

from ._live_rows import Rows, live_rows
from ._scores import is_along_rows, is_fused

_GUARD = Op("Where", Op("IsNaN", "weights"), 0.0, "weights")
_COPIES = ("Cast", "Identity")


class DropNanGuard(NodeRule, SpeedRule):
    """Take the IsNaN and Where out from between Softmax and the product with the values.

    torch writes them for `scaled_dot_product_attention`, so that a query whose keys are all masked
    gives zeros. They keep TensorRT from running attention as one kernel, and so the scores of every
    pair of tokens go through memory.

    Where no mask can be infinite, the guard just goes. Otherwise the rows of the result become zero
    for the queries that see nothing: in 16 bits the mask says which, and in FP32 they are the rows
    that are NaN. The results are the same whenever the queries, keys and values are finite.
    TensorRT 8 is slower without the guard, and keeps it.
    """

    name = "drop-nan-guard"
    stage = Stage.FUSE
    operators = ("Where",)
    example = """
        g (float[N,2,4,8] q, float[N,2,8,4] k, float[N,2,4,8] v, bool[N,1,4,4] sees)
        => (float[N,2,4,8] y) <float zero = {0}, float hidden = {-inf}> {
            scores = MatMul(q, k)
            mask = Where(sees, zero, hidden)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            undefined = IsNaN(weights)
            guarded = Where(undefined, zero, weights)
            y = MatMul(guarded, v)
        }
    """
    near_miss = example.replace("Where(undefined, zero,", "Where(undefined, hidden,")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if context.target.includes(KEEPS_ATTENTION_ARTIFACTS):
            return None
        if _guarded_softmax(node) and _product_after(node):
            return "the NaN guard after a Softmax keeps TensorRT from fusing attention"
        return None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        softmax, product = _guarded_softmax(node), _product_after(node)
        assert softmax is not None and product is not None
        live = live_rows(op, softmax, reads_mask=is_fused(softmax, context))
        if live is Rows.ALL:
            return op.input(2)
        weights = op.input(2).cast(op(product.inputs[0]).dtype)
        y = op.again(weights, node=product)[0]
        kept = op.Where(op.IsNaN(y), 0.0, y) if live is Rows.UNKNOWN else op.Where(live, y, 0.0)
        return {product.outputs[0]: kept}


def _guarded_softmax(guard: ir.Node) -> ir.Node | None:
    found = match(_GUARD, guard.outputs[0])
    if found is None or len(dims(guard.inputs[1]) or ()) > 2:
        return None
    softmax = producer(behind(found["weights"], *_COPIES), "Softmax")
    return softmax if softmax and is_along_rows(softmax) else None


def _product_after(node: ir.Node) -> ir.Node | None:
    """The product with the values, if nothing else reads the weights."""
    while True:
        weights = node.outputs[0]
        uses = [use for use in weights.uses() if operator(use.node) not in SIZE_READERS]
        if weights.is_graph_output() or len(uses) != 1 or uses[0].idx != 0:
            return None
        if operator(node := uses[0].node) not in _COPIES:
            is_matrix = operator(node) == "MatMul" and len(dims(node.inputs[1]) or ()) > 1
            return node if is_matrix else None

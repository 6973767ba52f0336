import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering, Stage

from .._lib import FLOAT, at_least, product


class OrderNms(Lowering):
    """Make the native NonMaxSuppression keep the boxes, and the order, that onnxruntime does.

    With no score threshold, classic TensorRT drops every score up to 0, so the rule gives one of
    minus infinity. It also sorts all classes together by score. So each class becomes an item of
    the batch, which costs a copy of the boxes for each class.
    """

    name = "order-nms"
    stage = Stage.FALLBACK  # a target with no such layer lowers the node instead
    limits = ("nms-default-threshold", "nms-class-order")
    example = """
        g (float[2,20,4] boxes, float[2,3,20] scores) => (int64[K,3] y)
        <int64[1] most = {10}, float[1] overlap = {0.25}> {
            y = NonMaxSuppression(boxes, scores, most, overlap)
        }"""
    near_miss = """
        g (float[2,20,4] boxes, float[2,1,20] scores) => (int64[K,3] y)
        <int64[1] most = {10}, float[1] overlap = {0.25}> {
            y = NonMaxSuppression(boxes, scores, most, overlap, overlap)
        }"""

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        boxes, scores = op.input(0), op.input(1)
        most, overlap, threshold = (op.optional_input(position) for position in (2, 3, 4))
        settings = (
            most,
            overlap,
            op.constant([-np.inf], FLOAT) if threshold is None else threshold,
        )
        if scores.value.shape is None or (classes := scores.dim(1)) == 1:
            return op.again(boxes, scores, *settings)[0]
        # An empty batch becomes one lane with no boxes, because Reshape reads 0 as a wildcard.
        lanes = at_least(product([scores.dim(0), classes]), 1)
        copies = op.Expand(boxes.unsqueeze(1), op.vector(1, classes, 1, 1))
        (kept,) = op.again(copies.reshape(lanes, -1, 4), scores.reshape(lanes, 1, -1), *settings)
        lane, box = op.Gather(kept, [0], axis=1), op.Gather(kept, [2], axis=1)
        item = lane / at_least(classes, 1)
        return op.Concat(item, lane - item * classes, box, axis=1)

import functools
import operator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Declined, Lowering

from .._lib import FLOAT, INT64


class LowerTfIdf(Lowering):
    """Count the n-grams of token ids by comparing each window with the whole pool.

    No TensorRT has TfIdfVectorizer. The work grows with the number of tokens times the size of the
    pool. A pool of strings stays a finding, because an engine has no strings.
    """

    name = "lower-tfidf"
    operators = ("TfIdfVectorizer",)
    example = """
        g (int64[N,6] x) => (float[N,3] y) {
            y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=1,
                pool_int64s=[0,0,0,1,1], ngram_counts=[0,1], ngram_indexes=[2,0,1]>(x)
        }
    """
    near_miss = example.replace("int64[N", "string[N").replace(
        "pool_int64s=[0,0,0,1,1]", 'pool_strings=["a","a","a","b","b"]'
    )

    def detect(self, node: ir.Node, context: Context) -> str | None:
        return super().detect(node, context) if "pool_int64s" in node.attributes else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        pool, columns = np.array(attribute(node, "pool_int64s")), attribute(node, "ngram_indexes")
        weights = np.float32(attribute(node, "weights", []))
        if len(set(columns)) < len(columns):
            raise Declined("two n-grams share a column")
        if weights.size and columns != list(range(weights.size)):
            raise Declined("runtimes disagree on the order of its weights")
        groups = enumerate(np.split(pool, attribute(node, "ngram_counts")[1:]), 1)
        x = op.input(0)
        if (pool != pool.astype(x.dtype.numpy())).any():
            x = x.cast(INT64)
        counts = [_counts(node, x, flat.reshape(-1, n)) for n, flat in groups if flat.size]
        sources, is_used = np.zeros((2, max(columns) + 1), np.int64)
        sources[columns], is_used[columns] = range(len(columns)), 1
        y = op.Gather(op.Concat(*counts, axis=-1), sources, axis=-1) * np.float32(is_used)
        mode = attribute(node, "mode")
        y = op.Min(y, 1) if mode == "IDF" else y
        return y * weights if weights.size and mode != "TF" else y


def _counts(node: ir.Node, x: Expr, grams: np.ndarray) -> Expr:
    """How often each row of `grams` occurs, with any allowed number of tokens skipped."""
    op, length = x.op, grams.shape[1]
    skips = attribute(node, "max_skip_count") if length > 1 else 0
    is_counted = attribute(node, "min_gram_length") <= length <= attribute(node, "max_gram_length")
    total = op.ConstantOfShape(op.vector(*x.sizes()[:-1], len(grams)))
    for stride in range(1, skips + 2) if is_counted else ():
        span = (length - 1) * stride
        if span >= (x.shape[-1] or span + 1):
            break
        windows = (x.slice(-1, at, at - span or None) for at in range(0, span + 1, stride))
        hits = (op.Equal(w.unsqueeze(-1), ids) for w, ids in zip(windows, grams.T, strict=True))
        found = functools.reduce(operator.and_, hits).cast(FLOAT)
        total += op.ReduceSum(found, axes=[-2], keepdims=0)
    return total

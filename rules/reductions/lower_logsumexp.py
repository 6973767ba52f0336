import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, parameter
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limits.reductions import may_sum_past_fp16

from .._lib import FLOAT, widened

_DAMPING = 256


class LowerLogSumExp(Lowering):
    """Subtract the maximum before ReduceLogSumExp takes exponentials.

    The parsers of TensorRT 8 and 10 write it as Log(Sum(Exp(x))), which overflows from x = 89
    (12 in FP16) and gives -inf when every element is far below zero. Later releases subtract the
    maximum, and still overflow in FP16 on a long axis.
    """

    name = "lower-logsumexp"
    limits = ("logsumexp-overflow",)
    example = "g (float[2,8] x) => (float[2,1] y) { y = ReduceLogSumExp<axes=[1]>(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        original = op.input(0)
        x = widened(original) if original.dtype.is_floating_point() else original.cast(FLOAT)
        axes = parameter(node, "axes") or list(range(x.rank))
        top = op.ReduceMax(x, axes=axes)
        shift = op.Where(abs(top) < np.inf, top, 0)
        if context.target.is_weakly_typed and may_sum_past_fp16(node):
            # Such a build ignores casts, so the terms are made small enough for FP16.
            total = op.ReduceSum(op.Exp(x - shift) * (1 / _DAMPING), axes=axes)
            result = op.Log(total) + math.log(_DAMPING) + shift
        else:
            result = op.Log(op.ReduceSum(op.Exp(x - shift), axes=axes)) + shift
        return (result if attribute(node, "keepdims") else result.squeeze(*axes)).cast(
            original.dtype
        )

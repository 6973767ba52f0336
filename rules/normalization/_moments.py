"""Spelled-out normalisation, with statistics in FP32 whatever the graph's type."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute

from .._lib import in_float


@dataclass(frozen=True)
class Moments:
    mean: Expr
    centred: Expr
    variance: Expr

    @classmethod
    def of(cls, x: Expr, axes: Iterable[int]) -> "Moments":
        """Takes two passes, because the mean of squares less the squared mean cancels badly."""
        op, x, axes = x.op, in_float(x), list(axes)
        mean = op.ReduceMean(x, axes=axes)
        centred = x - mean
        return cls(mean, centred, op.ReduceMean(centred * centred, axes=axes))

    def deviation(self, epsilon: float) -> Expr:
        return self.mean.op.Sqrt(self.variance + epsilon)

    def normalized(self, epsilon: float) -> Expr:
        return self.centred / self.deviation(epsilon)


def rms_normalized(node: ir.Node, op: Builder) -> Expr:
    """What an RMSNormalization computes."""
    x, scale, axis = in_float(op.input(0)), op.input(1), attribute(node, "axis")
    axes = range(axis, 0) if axis < 0 else range(axis, x.rank)
    rms = op.Sqrt(op.ReduceMean(x * x, axes=list(axes)) + attribute(node, "epsilon"))
    return (x / rms).cast(scale.dtype) * scale

"""Writes a recognised normalisation as one operator."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, Builder, Expr, dims
from onnxfix.graph.io.stamp import recorded_precision
from onnxfix.rewrite import Context, Declined

from ._algebra import Norm


def fused(norm: Norm, op: Builder, context: Context) -> Expr:
    """The operators take the last axes, so other axes are transposed there and back."""
    x = op(norm.x).cast(_compute_type(norm, op))
    axes = _without_unit_gaps(norm)
    trailing = _is_trailing(axes)
    perm = (
        [] if trailing else [a % x.rank for a in sorted(range(-x.rank, 0), key=axes.__contains__)]
    )
    sizes = [_size(norm, x, axis) for axis in axes]
    x = _broadcast_by_scale(x, axes, sizes)
    if not all(isinstance(size, int) and size for size in sizes):
        context.assume("the axes that it normalises are never empty")
    scale, bias = _along(norm.scale, axes), _along(norm.bias, axes)
    if scale is None or bias is None:  # a GroupNorm's vary along other axes too
        scale, bias = np.ones(()), np.zeros(())
        scale_after, bias_after = norm.scale, norm.bias
    else:
        scale_after, bias_after = np.ones(()), np.zeros(())

    def spread(factor: Array) -> Expr:
        if all(isinstance(size, int) for size in sizes):
            return op.constant(np.broadcast_to(factor, sizes), x.dtype)  # type: ignore[arg-type]
        return op.Expand(op.constant(factor, x.dtype), op.vector(*sizes))

    settings = {"axis": -len(axes), "epsilon": norm.epsilon}
    if norm.centred:
        y = op.LayerNormalization(x.transpose(perm), spread(scale), spread(bias), **settings)
    else:
        y = op.RMSNormalization(x.transpose(perm), spread(scale), **settings)
        y = y + bias if bias.any() else y
    y = y.transpose(np.argsort(perm).tolist())
    y = y * scale_after if (scale_after != 1).any() else y
    y = y + bias_after if bias_after.any() else y
    return y.cast(op(norm.result).dtype)


def faces_weak_typing(context: Context) -> bool:
    """Whether the model may be built with `trtexec --fp16` and nothing pinned."""
    weak = any(target.is_weakly_typed for target in context.target.candidates)
    return weak and not _has_precision_plan(context)


def _has_precision_plan(context: Context) -> bool:
    return bool(context.settings.precision or recorded_precision(context.model))


def is_better_left(norm: Norm, context: Context) -> bool:
    if _has_precision_plan(context):
        # The precision plan protects it too, and without the cost of two transpositions.
        return not _is_trailing(_without_unit_gaps(norm))
    return _spans_batch(norm) or _feeds_dynamic_quantization(norm)


def _is_trailing(axes: tuple[int, ...]) -> bool:
    return axes == tuple(range(-len(axes), 0))


def _spans_batch(norm: Norm) -> bool:
    """Whether it normalises over the batch. Transposing for that would cost more than it gains."""
    shape = dims(norm.x)
    if shape is None or norm.axes == tuple(range(-len(shape), 0)):
        return False
    return norm.axes[0] == -len(shape) and shape[0] != 1 and len(norm.axes) > 1


def _feeds_dynamic_quantization(norm: Norm) -> bool:
    """Quantisation turns a change in the last bit into a step, so a norm before it must stay."""
    readers = (use.node.op_type for use in norm.result.uses())
    # ReduceMin is what is left of it once it is lowered.
    return any(name.startswith("DynamicQuantize") or name == "ReduceMin" for name in readers)


def _compute_type(norm: Norm, op: Builder) -> ir.DataType:
    """x's own type, if the result is no wider and the scale and bias fit it."""
    dtype, result = op(norm.x).dtype, op(norm.result).dtype
    if dtype == ir.DataType.DOUBLE:
        raise Declined("the operator would take its statistics in float32, not float64")
    with np.errstate(over="ignore"):
        fits = all(
            np.allclose(factor.astype(dtype.numpy()).astype(float), factor, rtol=1e-6, atol=0)
            for factor in (norm.scale, norm.bias)
        )
    return dtype if fits and result == dtype else ir.DataType.FLOAT


def _without_unit_gaps(norm: Norm) -> tuple[int, ...]:
    """Axes of size 1 can be counted in or out, whichever saves a transpose."""
    shape = dims(norm.x)
    if shape is None:
        return norm.axes
    first = next((axis for axis in norm.axes if shape[axis] != 1), norm.axes[-1])
    if all(axis in norm.axes or shape[axis] == 1 for axis in range(first, 0)):
        return tuple(range(first, 0))
    return norm.axes


def _size(norm: Norm, x: Expr, axis: int) -> int | Expr:
    factors = (factor for factor in (norm.scale, norm.bias) if factor.ndim >= -axis)
    return next((f.shape[axis] for f in factors if f.shape[axis] != 1), None) or x.dim(axis)


def _broadcast_by_scale(x: Expr, axes: tuple[int, ...], sizes: list[int | Expr]) -> Expr:
    """A dynamic axis may be 1, and the scale longer. Repeating it changes no statistic."""
    shape, wanted = dims(x.value), [1] * -axes[0]
    for axis, size in zip(axes, sizes, strict=True):
        if isinstance(size, int) and (shape is None or shape[axis] is None):
            wanted[axis] = size
    return x if max(wanted) == 1 else x.op.Expand(x, wanted)


def _along(factor: Array, axes: tuple[int, ...]) -> Array | None:
    """`factor` with only the normalised axes, if it varies along no other."""
    sizes = [factor.shape[axis] if factor.ndim >= -axis else 1 for axis in axes]
    return factor.reshape(sizes) if np.prod(sizes) == factor.size else None

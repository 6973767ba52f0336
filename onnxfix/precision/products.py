"""Carries bounds through matrix products and convolutions."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, attribute, dims
from onnxfix.precision.elementwise import ZERO, add, multiply, union
from onnxfix.precision.interval import Interval, assumed, bounded, trusted
from onnxfix.precision.weights import row_blocks, tensor_of

_USUAL_DEPTH = 64
"""How many terms a sum is taken to have when shapes do not say."""
# Neighbouring pixels are alike, so a filter's gain on noise says little of its gain on images.
# Taken at face value, ResNet-50's gains would put its logits at 14,000.
_TRAINED_GAIN = 6


@dataclass
class _Channels:
    """Statistics of the weights, for each output channel of `x @ weights`."""

    centre: Array
    spread: Array
    """The most that the result can differ from `centre`."""
    energy: Array
    """The sum of the squared weights."""


def product(node: ir.Node, inputs: list[Interval]) -> Interval:
    x = inputs[0]
    weights = tensor_of(node.inputs[1]) if node.op_type != "Einsum" else None
    if weights is None or weights.size == 0 or not _has_plain_layout(node, weights):
        result = _of_two_tensors(node, inputs)
    else:
        result = _with_weights(node, x, weights)
    if node.op_type == "Gemm":
        result = multiply(result, _exactly(attribute(node, "alpha")))
    if node.op_type != "Einsum" and len(inputs) > 2:
        bias = multiply(inputs[2], _exactly(attribute(node, "beta", 1)))
        result = add(result, bias if node.op_type == "Gemm" else bias.flattened())
    return result if x.simplex else trusted(replace(result, mask=False))


def _exactly(number: float) -> Interval:
    return bounded(number, number, abs(number))


def _has_plain_layout(node: ir.Node, weights: ir.TensorProtocol) -> bool:
    if node.op_type in ("Conv", "ConvTranspose"):
        return True
    return len(weights.shape) == 2 and not attribute(node, "transA")


def _with_weights(node: ir.Node, x: Interval, weights: ir.TensorProtocol) -> Interval:
    is_convolution = node.op_type.startswith("Conv")
    x = union([x.flattened(), ZERO]) if is_convolution else x.along_last_axis()
    by_rows = node.op_type == "Conv" or bool(attribute(node, "transB"))
    if x.ball is not None:
        found = _channels(weights, by_rows, x.ball.offset, x.ball.gain, order=2)
    else:
        found = _channels(weights, by_rows, (x.high + x.low) / 2, (x.high - x.low) / 2, order=1)
    low, high = found.centre - found.spread, found.centre + found.spread
    gain = math.sqrt(found.energy.mean())
    if node.op_type == "ConvTranspose":  # its columns are the taps of each output channel
        taps = math.prod(weights.shape.numpy()[2:])
        low, high = (bound.reshape(-1, taps).sum(1) for bound in (low, high))
        gain *= math.sqrt(taps / math.prod(attribute(node, "strides", [1])))
    if is_convolution and not x.proved and 1 / _TRAINED_GAIN < gain < _TRAINED_GAIN:
        gain = 1
    result = replace(bounded(low, high, x.typical * gain, x), depth=x.depth + 1)
    return result.flattened() if is_convolution else result


def _channels(
    weights: ir.TensorProtocol, by_rows: bool, centre: Array, radius: Array, order: int
) -> _Channels:
    """x is within `radius` of `centre`: in each element for order 1, or as an ellipsoid for 2."""
    shape = weights.shape.numpy()
    length = math.prod(shape[1:]) if by_rows else shape[0]
    vectors = (centre, np.abs(radius) ** order, 1)
    centre, radius, ones = (np.broadcast_to(v, length).astype(np.float32) for v in vectors)
    parts, start = [], 0
    for block in row_blocks(weights):
        matrix = block.reshape(len(block), -1)
        span = slice(None) if by_rows else slice(start, start + len(block))
        matrix, start = matrix.T if by_rows else matrix, start + len(block)
        squares = matrix * matrix
        sizes = squares if order == 2 else np.abs(matrix)
        parts.append(np.stack([centre[span] @ matrix, radius[span] @ sizes, ones[span] @ squares]))
    sums = (np.concatenate(parts, axis=1) if by_rows else np.sum(parts, axis=0)).astype(float)
    return _Channels(sums[0], sums[1] ** (1 / order), sums[2])


def _of_two_tensors(node: ir.Node, inputs: list[Interval]) -> Interval:
    if node.op_type == "MatMul" and inputs[0].simplex:
        return union([inputs[1].flattened(), ZERO])
    factors = inputs if node.op_type == "Einsum" else inputs[:2]
    terms = _terms(node)
    typical = math.prod(item.typical for item in factors) * math.sqrt(terms or _USUAL_DEPTH)
    if terms is None:
        return assumed(typical)
    reach = terms * math.prod(item.peak for item in factors)
    depth = sum(item.depth for item in factors) + 1
    return replace(bounded(-reach, reach, typical, *factors), depth=depth)


def _terms(node: ir.Node) -> int | None:
    if node.op_type != "MatMul":
        return None
    left, right = dims(node.inputs[0]) or (None,), dims(node.inputs[1]) or (None,)
    return left[-1] or right[-2:][0]

"""Recognises a normalisation by what it computes, however its arithmetic is arranged.

Each tensor near the root of the variance is expanded into a polynomial in four symbols: the input
x, its mean m, the mean of its square s, and the inverse root r. Then

    LayerNorm has  r = (s - m*m + epsilon) ** -0.5  and  y = scale*x*r - scale*m*r + bias
    RMSNorm   has  r = (s + epsilon) ** -0.5        and  y = scale*x*r + bias
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, attribute, constant, dims, is_constant, parameter, producer, scalar
from onnxfix.graph.analysis.squares import is_root, squared_operand, without_casts
from onnxfix.graph.dimensions import equal, sizes_of
from onnxfix.graph.traits import MEANS, VIEWS
from onnxfix.rewrite import Declined

Powers = tuple[int, int, int, int]
ONE, X, M, S, R = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)
MM, XR, MR, ROOT = (0, 2, 0, 0), (1, 0, 0, 1), (0, 1, 0, 1), (0, 0, 0, -1)

_REDUCTIONS = MEANS | {"ReduceSum", "ReduceSumSquare"}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal", "Max", "Clip", "Relu")
# How exporters put a reduced axis back.
_LAYOUT = VIEWS - {"Flatten"} | {"Cast", "Expand"}
_MAX_NODES = 48
_MAX_COEFFICIENTS = 1 << 22


class _NoMatch(Exception):
    pass


@dataclass(frozen=True)
class Norm:
    x: ir.Value
    result: ir.Value
    axes: tuple[int, ...]
    """Counted from the end, in ascending order."""
    centred: bool
    epsilon: float
    scale: Array
    bias: Array
    subtracts_moments: bool = False
    """The variance is taken as the mean square less the squared mean."""


@dataclass(frozen=True)
class _Polynomial:
    terms: dict[Powers, Any]
    squeezed: bool = False
    """The normalised axes are gone, so it does not line up with x."""

    def __add__(self, other: _Polynomial) -> _Polynomial:
        return self._collect([*self.terms.items(), *other.terms.items()], other)

    def __mul__(self, other: _Polynomial) -> _Polynomial:
        products = [
            (tuple(np.add(left, right).tolist()), a * b)
            for left, a in self.terms.items()
            for right, b in other.terms.items()
        ]
        return self._collect(products, other)

    def inverse(self) -> _Polynomial:
        if set(self.terms) not in ({ONE}, {ROOT}, {R}):
            raise _NoMatch
        ((powers, factor),) = self.terms.items()
        return _Polynomial({(0, 0, 0, -powers[3]): 1 / factor}, self.squeezed)

    def equals(self, terms: dict[Powers, Any]) -> bool:
        return all(
            np.allclose(self.terms.get(powers, 0), terms.get(powers, 0), rtol=1e-6, atol=0)
            for powers in {*self.terms, *terms}
        )

    def _collect(self, pairs: list[tuple[Any, Any]], other: _Polynomial) -> _Polynomial:
        if self.squeezed != other.squeezed and not (self._is_number() or other._is_number()):
            raise _NoMatch
        terms: dict[Powers, Any] = {}
        for powers, factor in pairs:
            terms[powers] = terms.get(powers, 0) + factor
        # A zero of several elements is kept, because its shape may be the only clue to a size.
        kept = {powers: c for powers, c in terms.items() if np.size(c) > 1 or np.any(c)}
        return _Polynomial(kept, self.squeezed or other.squeezed)

    def _is_number(self) -> bool:
        return set(self.terms) <= {ONE} and np.ndim(self.terms.get(ONE, 0)) == 0


def _number(value: Any) -> _Polynomial:
    return _Polynomial({ONE: np.asarray(value, np.float64)})


def find_norm(node: ir.Node) -> Norm | None:
    """The normalisation whose root `node` takes: a Sqrt, a Pow or a BatchNormalization."""
    is_batch_norm = node.op_type == "BatchNormalization"
    if not is_root(node) and not (is_batch_norm and not is_constant(node.inputs[4])):
        return None
    for expansion in _candidates(node.inputs[4 if is_batch_norm else 0]):
        try:
            with np.errstate(all="ignore"):
                return expansion.batch_norm(node) if is_batch_norm else expansion.norm(node)
        except (_NoMatch, Declined, ValueError):  # ValueError: constants that do not broadcast
            continue
    return None


def _candidates(variance: ir.Value | None) -> Iterator[_Expansion]:
    """What may be normalised, and over which axes, from the reduction of a square upstream."""
    pending = deque([variance])
    for _ in range(_MAX_NODES):
        node = (
            producer(pending.popleft(), *_REDUCTIONS, *_ARITHMETIC, *_LAYOUT) if pending else None
        )
        if node is None:
            continue
        if node.op_type not in _REDUCTIONS:
            pending.extend(node.inputs if node.op_type in _ARITHMETIC else node.inputs[:1])
        elif (base := squared_operand(node)) is not None and (axes := _axes(node)):
            centring = producer(without_casts(base, narrowing=True), "Sub", "Add")
            for x in (*(centring.inputs if centring else ()), base):
                if x is not None:
                    yield _Expansion(without_casts(x), axes, squares_x=x is base)
            return


def _axes(reduction: ir.Node) -> tuple[int, ...] | None:
    shape = dims(reduction.inputs[0])
    if reduction.op_type == "GlobalAveragePool":
        return None if shape is None else tuple(range(2 - len(shape), 0))
    try:
        axes = parameter(reduction, "axes")
    except Declined:
        return None
    if not axes and shape is not None and not attribute(reduction, "noop_with_empty_axes"):
        axes = range(len(shape))
    return _from_end(np.ravel(axes).tolist(), shape) if axes else None


def _from_end(axes: list[int], shape: tuple[int | None, ...] | None) -> tuple[int, ...] | None:
    if shape is None:
        return tuple(sorted(axes)) if max(axes) < 0 else None
    return tuple(sorted(axis - len(shape) if axis >= 0 else axis for axis in axes))


class _Expansion:
    def __init__(self, x: ir.Value, axes: tuple[int, ...], squares_x: bool) -> None:
        self.x, self.axes, self.shape, self.squares_x = x, axes, dims(x), squares_x
        self.known: dict[ir.Value, _Polynomial] = {x: _Polynomial({X: np.float64(1)})}

    def norm(self, root: ir.Node) -> Norm:
        variance = self.expand(root.inputs[0])
        centred, epsilon = _variance_kind(variance)
        inverted = root.op_type == "Pow" and scalar(root.inputs[1]) < 0
        symbol = R if inverted else ROOT
        self.known[root.outputs[0]] = _Polynomial({symbol: np.float64(1)}, variance.squeezed)
        result, (scale, bias) = self.first_normalised(root.outputs[0], centred)
        # Take in the scale and bias that follow, as long as the operator can hold them.
        while not result.is_graph_output() and len(result.consumers()) == 1:
            following = result.consumers()[0].outputs[0]
            affine = self.affine(following, centred) if following.graph is result.graph else None
            if affine is None or not all(map(self.varies_only_along_axes, affine)):
                break
            result, (scale, bias) = following, affine
        subtracts = centred and self.squares_x
        return Norm(self.x, result, self.axes, centred, epsilon, scale, bias, subtracts)

    def batch_norm(self, node: ir.Node) -> Norm:
        """Keras 2 reshapes to [1, rows, features, 1] and normalises each row as a channel."""
        x, scale, bias, mean, variance = node.inputs
        rank = len(self.shape or ())
        others = tuple(axis - rank for axis in range(rank) if axis != 1)
        mean_form, variance_form = self.expand(mean), self.expand(variance)
        if (
            x is not self.x
            or self.axes != others
            or any(value.name for value in node.outputs[1:])
            or not (mean_form.squeezed and mean_form.equals({M: 1}))
            or not (variance_form.squeezed and variance_form.equals({S: 1, MM: -1}))
        ):
            raise _NoMatch
        epsilon = attribute(node, "epsilon")
        factors = _fill(scale), _fill(bias)
        return Norm(self.x, node.outputs[0], self.axes, True, epsilon, *factors, self.squares_x)

    def first_normalised(self, root: ir.Value, centred: bool) -> tuple[ir.Value, tuple[Any, Any]]:
        pending = deque([root])
        for _ in range(_MAX_NODES):
            value = pending.popleft() if pending else root
            if (affine := self.affine(value, centred)) is not None:
                return value, affine
            if value in self.known:
                pending.extend(n.outputs[0] for n in value.consumers() if n.graph is root.graph)
        raise _NoMatch

    def affine(self, value: ir.Value, centred: bool) -> tuple[Array, Array] | None:
        """The scale and bias, if `value` is the normalised x."""
        try:
            form = self.expand(value)
            scale, bias = (np.asarray(form.terms.get(powers, 0.0)) for powers in (XR, ONE))
            wanted = {XR: scale, MR: -scale if centred else 0, ONE: bias}
            fits = XR in form.terms and form.equals(wanted)
        except (_NoMatch, Declined, ValueError):
            return None
        return (scale, bias) if fits and all(map(self.keeps_shape, (scale, bias))) else None

    def keeps_shape(self, factor: Array) -> bool:
        shape = self.shape if self.shape is not None else (None,) * -self.axes[0]
        sizes = zip(factor.shape[::-1], shape[::-1], strict=False)
        return factor.ndim <= len(shape) and all(n == 1 or size in (n, None) for n, size in sizes)

    def varies_only_along_axes(self, factor: Array) -> bool:
        return all(factor.shape[axis] == 1 or axis in self.axes for axis in range(-factor.ndim, 0))

    def expand(self, value: ir.Value | None, depth: int = 0) -> _Polynomial:
        if value is None or depth > _MAX_NODES:
            raise _NoMatch
        if value not in self.known:
            if value.dtype is not None and not value.dtype.is_floating_point():
                raise _NoMatch
            form = _coefficient(value) if is_constant(value) else self.expand_node(value, depth + 1)
            if len(form.terms) > 8:
                raise _NoMatch
            self.known[value] = form
        return self.known[value]

    def expand_node(self, value: ir.Value, depth: int) -> _Polynomial:
        node = producer(value, *_REDUCTIONS, *_ARITHMETIC, *_LAYOUT)
        if node is None:
            raise _NoMatch
        if node.op_type in _ARITHMETIC:
            sources = node.inputs[:1] if node.op_type in ("Pow", "Clip") else node.inputs
            operands = [self.expand(source, depth) for source in sources]
            return _arithmetic(node, operands)
        operand = self.expand(node.inputs[0], depth)
        return (self.reduce if node.op_type in _REDUCTIONS else self.rearrange)(node, operand)

    def reduce(self, node: ir.Node, operand: _Polynomial) -> _Polynomial:
        if node.op_type == "ReduceSumSquare":
            operand = operand * operand
        has_x = any(powers[0] for powers in operand.terms)
        if not has_x or _axes(node) != self.axes or any(map(np.ndim, operand.terms.values())):
            raise _NoMatch
        mean = _number(0)
        for (power, *rest), factor in operand.terms.items():
            if power > 2:
                raise _NoMatch
            moment = _Polynomial({(ONE, M, S)[power]: factor})
            mean += moment * _Polynomial({(0, *rest): 1})  # type: ignore[dict-item]
        if node.op_type.startswith("ReduceSum"):
            sizes = [self.shape[axis] for axis in self.axes] if self.shape else [None]
            if None in sizes:
                raise _NoMatch
            mean *= _number(math.prod(size or 0 for size in sizes))
        return _Polynomial(mean.terms, squeezed=not attribute(node, "keepdims", 1))

    def rearrange(self, node: ir.Node, operand: _Polynomial) -> _Polynomial:
        """Follow a statistic whose reduced axes are dropped or put back."""
        if node.op_type in ("Cast", "Identity"):
            return operand
        if any(powers[0] or np.ndim(factor) for powers, factor in operand.terms.items()):
            raise _NoMatch
        if node.op_type in ("Squeeze", "Unsqueeze"):
            squeezes = node.op_type == "Squeeze"
            axes = np.ravel(parameter(node, "axes", [])).tolist()
            if not axes or operand.squeezed == squeezes or _from_end(axes, self.shape) != self.axes:
                raise _NoMatch
            return _Polynomial(operand.terms, squeezes)
        if (node.op_type == "Expand" and operand.squeezed) or not self.lines_up(node):
            raise _NoMatch
        return _Polynomial(operand.terms)

    def lines_up(self, node: ir.Node) -> bool:
        """Whether a Reshape or Expand provably gives a shape that broadcasts along the axes."""
        shape, reference = sizes_of(node.outputs[0]), sizes_of(self.x)
        if shape is None or reference is None or len(shape) != len(reference):
            return False
        unproved = 0
        for axis in range(-len(shape), 0):
            same = equal(shape[axis], reference[axis])
            if axis in self.axes and shape[axis] != 1 and not (same and node.op_type == "Expand"):
                return False
            unproved += axis not in self.axes and not same
        # A Reshape keeps the number of elements, which settles one dimension.
        return unproved <= (node.op_type == "Reshape")


def _arithmetic(node: ir.Node, operands: list[_Polynomial]) -> _Polynomial:
    a, b = operands[0], operands[-1]
    match node.op_type:
        case "Add":
            return a + b
        case "Sub":
            return a + b * _number(-1)
        case "Neg":
            return a * _number(-1)
        case "Mul":
            return a * b
        case "Div":
            return a * b.inverse()
        case "Reciprocal":
            return a.inverse()
        case "Pow" if scalar(node.inputs[1]) in (2, -1):
            return a * a if scalar(node.inputs[1]) == 2 else a.inverse()
        case "Max" if len(operands) == 2 and (a.equals({}) or b.equals({})):
            return _never_negative(a + b)
        case "Clip" if parameter(node, "min") == 0 and parameter(node, "max", math.inf) > 3.4e38:
            return _never_negative(a)
        case "Relu":
            return _never_negative(a)
    raise _NoMatch


def _never_negative(form: _Polynomial) -> _Polynomial:
    """A variance is clamped at zero only against rounding."""
    _variance_kind(form)
    return form


def _variance_kind(form: _Polynomial) -> tuple[bool, float]:
    """Whether the variance is centred, and its epsilon."""
    epsilon = form.terms.get(ONE, 0.0)
    if np.ndim(epsilon) == 0 and 0 <= epsilon < math.inf:
        for centred in (True, False):
            if form.equals({S: 1, MM: -centred, ONE: epsilon}):
                return centred, float(epsilon)
    raise _NoMatch


def _coefficient(value: ir.Value) -> _Polynomial:
    if math.prod(size or 1 for size in dims(value) or ()) > _MAX_COEFFICIENTS:
        raise _NoMatch
    array = constant(value)
    if array is None or not np.isfinite(array.astype(np.float64)).all():
        raise _NoMatch
    return _number(array.item() if array.size == 1 and array.ndim <= 1 else array)


def _fill(value: ir.Value | None) -> Array:
    """The one number that a tensor holds throughout."""
    if (filler := producer(value, "ConstantOfShape")) is not None:
        tensor = attribute(filler, "value")
        return np.asarray(0.0 if tensor is None else tensor.numpy().item())
    expand = producer(value, "Expand")
    array = constant(expand.inputs[0] if expand else value)
    if array is None or np.unique(array).size != 1:
        raise _NoMatch
    return np.asarray(array.flat[0], np.float64)

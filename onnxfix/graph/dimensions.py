"""Arithmetic on dimensions that are only known by name, such as `4*batch + 1`."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxfix.graph.declarations import axis_symbol, dimension_name
from onnxfix.graph.values import is_model_input

Monomial = tuple[str, ...]
_MAX_TERMS = 8
_MAX_NAME = 60


class Symbolic:
    """A polynomial in named dimensions, each of which is at least 0. Never a plain number."""

    __slots__ = ("name", "terms")

    def __init__(self, terms: dict[Monomial, int], name: str) -> None:
        self.terms, self.name = terms, name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


Dimension = int | Symbolic | None
"""None is a number about which nothing is known."""

# A shape holds only names. Braces keep these apart from the names that exporters choose.
_POLYNOMIALS: dict[str, Symbolic] = {}
_BROADCASTS: dict[Dimension, frozenset[Dimension]] = {}


def symbol(name: str) -> Symbolic:
    return _POLYNOMIALS.get(name) or Symbolic({(name,): 1}, name)


def sizes_of(value: ir.Value | None) -> list[Dimension] | None:
    """A tensor's dimensions; None when its rank is unknown. Equal sizes are proved equal."""
    if value is None or value.shape is None:
        return None
    sizes = [_from_dim(dim) for dim in value.shape]
    if not is_model_input(value):
        return sizes
    return [s if isinstance(s, int) else symbol(axis_symbol(value, a)) for a, s in enumerate(sizes)]


def proved_shape(value: ir.Value) -> ir.Shape | None:
    """`value.shape`, in which the axes of a model's inputs do not share names."""
    sizes = sizes_of(value) if is_model_input(value) else None
    return value.shape if sizes is None else to_shape(sizes)


def broadcast_from(size: Dimension) -> frozenset[Dimension]:
    """The sizes that were broadcast to give this one, or else itself."""
    return _BROADCASTS.get(size, frozenset({size}))


def evaluate(size: Dimension, known: Mapping[str, int]) -> int | None:
    """The number that a size comes to, given those of its symbols."""
    if size in _BROADCASTS:
        numbers = {evaluate(source, known) for source in _BROADCASTS[size]}
        return None if None in numbers else next(iter(numbers - {1}), 1)
    if size is None or any(name not in known for names in _terms(size) for name in names):
        return None
    return sum(f * math.prod(known[name] for name in names) for names, f in _terms(size).items())


def to_shape(sizes: Iterable[Dimension]) -> ir.Shape:
    return ir.Shape([size.name if isinstance(size, Symbolic) else size for size in sizes])


def add(a: Dimension, b: Dimension) -> Dimension:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    terms = Counter(_terms(a))
    terms.update(_terms(b))
    return _from_terms(terms)


def subtract(a: Dimension, b: Dimension) -> Dimension:
    return add(a, multiply(b, -1))


def multiply(a: Dimension, b: Dimension) -> Dimension:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    terms: Counter[Monomial] = Counter()
    for left, first in _terms(a).items():
        for right, second in _terms(b).items():
            terms[tuple(sorted(left + right))] += first * second
    return _from_terms(terms)


def product(sizes: Iterable[Dimension]) -> Dimension:
    result: Dimension = 1
    for size in sizes:
        result = multiply(result, size)
    return result


def divide(a: Dimension, b: Dimension) -> Dimension:
    """Rounds towards zero, as ONNX's Div does."""
    if a is None or b is None or b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    if (exact := _exact_quotient(a, b)) is not None:
        return exact
    return _opaque("div", a, b) if is_at_least(a, 0) and is_at_least(b, 0) else None


def linear_in(a: Dimension, variable: Symbolic) -> tuple[int, int] | None:
    """`(slope, rest)` such that `a = slope * variable + rest`, with a rest that is a number."""
    slope = 0 if a is None else _terms(a).get((variable.name,), 0)
    rest = subtract(a, multiply(variable, slope))
    return (slope, rest) if isinstance(rest, int) else None


def is_at_least(a: Dimension, b: Dimension) -> bool:
    """Whether `a >= b` is certain."""
    difference = subtract(a, b)
    return difference is not None and all(factor >= 0 for factor in _terms(difference).values())


def equal(a: Dimension, b: Dimension) -> bool | None:
    if a is not None and a == b:
        return True
    return False if is_at_least(a, add(b, 1)) or is_at_least(b, add(a, 1)) else None


def less(a: Dimension, b: Dimension) -> bool | None:
    if is_at_least(a, b):
        return False
    return True if is_at_least(b, add(a, 1)) else None


def minimum(a: Dimension, b: Dimension) -> Dimension:
    if is_at_least(a, b) or is_at_least(b, a):
        return b if is_at_least(a, b) else a
    return _opaque("min", *sorted((a, b), key=str)) if _are_sizes(a, b) else None


def maximum(a: Dimension, b: Dimension) -> Dimension:
    if is_at_least(a, b) or is_at_least(b, a):
        return a if is_at_least(a, b) else b
    return _opaque("max", *sorted((a, b), key=str)) if _are_sizes(a, b) else None


def broadcast(shapes: Sequence[Sequence[Dimension]]) -> list[Dimension]:
    rank = max(map(len, shapes))
    padded: list[list[Dimension]] = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
    return [_broadcast(set(sizes) - {1}) for sizes in zip(*padded, strict=True)]


def _broadcast(sizes: set[Dimension]) -> Dimension:
    if len(sizes) <= 1:
        return next(iter(sizes), 1)
    if static := [size for size in sizes if isinstance(size, int)]:
        return max(static)
    if None in sizes:
        return None
    sources = frozenset().union(*map(broadcast_from, sizes))
    result = _opaque("broadcast", *sorted(sources, key=str))
    _BROADCASTS[result] = sources
    return result


def _are_sizes(*sizes: Dimension) -> bool:
    return all(is_at_least(size, 0) for size in sizes)


def _from_dim(dim: int | ir.SymbolicDim) -> Dimension:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if (name := dimension_name(dim)) is None else symbol(name)


def _terms(size: int | Symbolic) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Symbolic) else {(): size}


def _from_terms(terms: dict[Monomial, int]) -> Dimension:
    terms = {names: factor for names, factor in sorted(terms.items()) if factor}
    if not any(terms):
        return terms.get((), 0)
    if any(len(names) > _MAX_TERMS for names in terms):
        return None
    if len(terms) > _MAX_TERMS:
        return _opaque("sum", *map(_spelled, terms, terms.values())) if _adds_up(terms) else None
    if [(len(names), factor) for names, factor in terms.items()] == [(1, 1)]:
        return symbol(next(iter(terms))[0])
    name = "{" + " + ".join(_spelled(names, factor) for names, factor in terms.items()) + "}"
    return _POLYNOMIALS.setdefault(name, Symbolic(terms, name))


def _adds_up(terms: dict[Monomial, int]) -> bool:
    return all(factor > 0 for factor in terms.values())


def _spelled(names: Monomial, factor: int) -> str:
    factors = [name if name.isidentifier() else repr(name) for name in names]
    return "*".join(factors if factor == 1 and names else [str(factor), *factors])


def _exact_quotient(a: int | Symbolic, b: int | Symbolic) -> Dimension:
    if a == b:
        return 1
    (names, divisor), *others = _terms(b).items()
    needed = Counter(names)
    if others or any(f % divisor or needed - Counter(n) for n, f in _terms(a).items()):
        return None
    return _from_terms(
        {
            tuple(sorted((Counter(n) - needed).elements())): f // divisor
            for n, f in _terms(a).items()
        }
    )


def _opaque(function: str, *arguments: Dimension | str) -> Symbolic:
    """A result that is no polynomial. The same call always gives the same name."""
    text = ", ".join(map(str, arguments))
    if len(text) > _MAX_NAME:
        text = hashlib.sha256(text.encode()).hexdigest()[:16]
    return symbol(f"{{{function}({text})}}")

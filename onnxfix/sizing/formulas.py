"""Sizes as formulas in the inputs' axes, which can be evaluated at many sizes at once.

A formula is one of `graph.dimensions`' polynomials, whose symbols are axes or calls of functions.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxfix.graph import dimensions
from onnxfix.graph.dimensions import Symbolic, symbol

Formula = Any
"""A number, a `Symbolic`, or None for a size that depends on the data."""
Point = Mapping[str, Any]
"""A size for each axis, or an array of sizes to try."""

_DEEPEST = 48
_cached = functools.lru_cache(maxsize=1 << 14, typed=True)
add, subtract = _cached(dimensions.add), _cached(dimensions.subtract)
multiply, product = _cached(dimensions.multiply), dimensions.product

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "//": np.floor_divide,
    "div": lambda a, b: np.abs(a) // np.abs(b) * np.sign(a) * np.sign(b),
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "==": lambda a, b: np.equal(a, b) * 1,
    "<": lambda a, b: np.less(a, b) * 1,
    "where": np.where,
    "int": lambda a: np.asarray(a).astype(np.int64),
    "float": np.float32,
    "double": np.float64,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.round,
    "sqrt": np.sqrt,
    "pow": lambda a, b: np.power(np.float64(a), b),
    "+": np.add,
    "-": np.subtract,
    "*": lambda a, b: np.float64(a) * b,
    "/": lambda a, b: np.float64(a) / b,
}


class Call(NamedTuple):
    function: str
    arguments: tuple[Formula, ...]
    depth: int


_CALLS: dict[str, Call] = {}
_NAMES: dict[tuple[object, ...], str] = {}


def call(function: str, *arguments: Formula) -> Formula:
    """One of the functions above, simplified where that is easy."""
    if any(argument is None for argument in arguments):
        return None
    if not any(isinstance(argument, Symbolic) for argument in arguments):
        with np.errstate(all="ignore"):
            return np.asarray(_FUNCTIONS[function](*arguments)).item()
    if (simpler := _simplified(function, *arguments)) is not None:
        return simpler
    if (nesting := 1 + max(map(depth, arguments))) > _DEEPEST:
        return None
    key = (function, *arguments, *map(type, arguments))
    name = _NAMES.setdefault(key, f"{{call {len(_NAMES)}}}")
    _CALLS[name] = Call(function, arguments, nesting)
    return symbol(name)


def as_call(formula: Formula) -> Call | None:
    return _CALLS.get(formula.name) if isinstance(formula, Symbolic) else None


def depth(formula: Formula) -> int:
    return max((_CALLS[name].depth for name in _symbols(formula) if name in _CALLS), default=0)


@_cached
def axes_in(formula: Formula) -> frozenset[str]:
    return frozenset(
        axis
        for name in _symbols(formula)
        for inner in (map(axes_in, _CALLS[name].arguments) if name in _CALLS else [{name}])
        for axis in inner
    )


def never_negative(formula: Formula) -> bool:
    """Whether a polynomial in the axes alone has no negative term."""
    return depth(formula) == 0 and dimensions.is_at_least(formula, 0)


def isolate(axis: str, zero: Formula) -> Formula:
    """What `axis` must be for `zero` to be 0; None unless it occurs once, as a term of its own."""
    slope = zero.terms.get((axis,), 0) if isinstance(zero, Symbolic) else 0
    rest = subtract(multiply(symbol(axis), slope), zero)
    if not slope or rest is None or axis in axes_in(rest):
        return None
    found = dimensions.divide(rest, slope)
    return found if multiply(found, slope) == rest else None


def substitute(formula: Formula, axes: Mapping[str, Formula]) -> Formula:
    @functools.cache
    def of_symbol(name: str) -> Formula:
        if name not in _CALLS:
            return axes.get(name, symbol(name))
        return call(_CALLS[name].function, *map(of, _CALLS[name].arguments))

    def of(part: Formula) -> Formula:
        if not any(axis in axes for axis in axes_in(part)):
            return part
        terms = (product([factor, *map(of_symbol, names)]) for names, factor in part.terms.items())
        return functools.reduce(add, terms)

    return of(formula)


class Evaluation:
    """Formulas as numbers, at one point."""

    def __init__(self, point: Point) -> None:
        self._known = dict(point)

    def __call__(self, formula: Formula) -> Any:
        if not isinstance(formula, Symbolic):
            return formula
        if formula.name not in self._known:
            self._known[formula.name] = self._compute(formula)
        return self._known[formula.name]

    def _compute(self, formula: Symbolic) -> Any:
        if (found := _CALLS.get(formula.name)) is not None:
            with np.errstate(all="ignore"):
                result = np.asarray(_FUNCTIONS[found.function](*map(self, found.arguments)))
            return result if result.ndim else result.item()
        if list(formula.terms) == [(formula.name,)]:
            raise KeyError(formula.name)
        terms = formula.terms.items()
        return sum(f * math.prod(self(symbol(name)) for name in names) for names, f in terms)


def spell(formula: Formula, names: Mapping[str, str]) -> str:
    """For people. `names` says what each axis is called."""
    if not isinstance(formula, Symbolic):
        return str(formula)

    def of_symbol(name: str) -> str:
        if name not in _CALLS:
            return names.get(name, name)
        function, parts = _CALLS[name].function, [spell(a, names) for a in _CALLS[name].arguments]
        if function.isalpha():
            return f"{function}({', '.join(parts)})"
        return f"({f' {function} '.join(f'({p})' if ' ' in p else p for p in parts)})"

    terms = (
        "*".join([*([str(factor)] if factor != 1 or not part else []), *map(of_symbol, part)])
        for part, factor in sorted(formula.terms.items(), key=lambda term: not term[0])
    )
    return re.sub(r"\+ -(1\*)?", "- ", " + ".join(terms))


def _symbols(formula: Formula) -> list[str]:
    terms = formula.terms if isinstance(formula, Symbolic) else ()
    return [name for names in terms for name in names]


def _simplified(function: str, *arguments: Formula) -> Formula:
    if function == "where":
        truth, first, second = arguments
        if isinstance(truth, Symbolic):
            return first if first == second else None
        return first if truth else second
    if len(arguments) != 2 or any(isinstance(argument, float) for argument in arguments):
        return None
    a, b = arguments
    if function in ("//", "div", "mod"):
        quotient = dimensions.divide(a, b)
        is_exact = multiply(quotient, b) == a
        return None if not is_exact else 0 if function == "mod" else quotient
    if function in ("min", "max"):
        for larger, smaller in ((a, b), (b, a)):
            if never_negative(subtract(larger, smaller)):
                return smaller if function == "min" else larger
    return 1 if function == "==" and a == b else None

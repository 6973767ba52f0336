"""Finds the dimensions that follow from others, as a mask's length does from the cache's."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxfix.graph.dimensions import Symbolic, symbol
from onnxfix.sizing import formulas
from onnxfix.sizing.demands import Demand
from onnxfix.sizing.formulas import Evaluation, Formula, as_call, axes_in, isolate, subtract

_ARITHMETIC = {
    ast.Add: formulas.add,
    ast.Sub: subtract,
    ast.Mult: formulas.multiply,
    ast.FloorDiv: partial(formulas.call, "//"),
}
_TRIED = np.arange(1, 600)


@dataclass(frozen=True)
class Tie:
    formula: Formula
    """In the free dimensions."""
    demand: Demand | None
    """None where only the dimension's name says so."""


class Ties:
    """`order` lists the dimensions. Of two that are equal, the earlier stays free."""

    def __init__(self, order: Sequence[str]) -> None:
        self._order = order
        self.found: dict[str, Tie] = {}

    @property
    def formulas(self) -> dict[str, Formula]:
        return {name: tie.formula for name, tie in self.found.items()}

    def learn(self, demands: Sequence[Demand]) -> None:
        """Equations come first, since a bound such as `mask >= past + seq` only suggests a tie."""
        for suggest in (_from_equation, _from_bound):
            before = None
            while before != len(self.found):
                before = len(self.found)
                for demand in demands:
                    current = demand.with_axes(self.formulas)
                    if current.when != 0 and current.left != current.right:
                        names = [name for name in reversed(self._order) if name in current.axes]
                        for name, formula in suggest(current, names):
                            self.tie(name, formula, demand)
                            break

    def tie(self, name: str, formula: Formula, demand: Demand | None = None) -> None:
        for other, tie in self.found.items():
            self.found[other] = Tie(formulas.substitute(tie.formula, {name: formula}), tie.demand)
        self.found[name] = Tie(formula, demand)


def _from_equation(demand: Demand, names: list[str]) -> Iterator[tuple[str, Formula]]:
    if demand.relation != "equal" or demand.when != 1:
        return
    zero = subtract(demand.left, demand.right)
    for name in names:
        if _is_size(formula := isolate(name, zero)):
            yield name, formula
    # Two images that meet only after the same strides are meant to have one size.
    sides = {axes_in(demand.left), axes_in(demand.right)}
    is_pair = len(names) == 2 and sides == {frozenset({name}) for name in names}
    if is_pair and demand.holds(Evaluation(dict.fromkeys(names, _TRIED * 64))).all():
        yield names[0], symbol(names[1])


def _from_bound(demand: Demand, names: list[str]) -> Iterator[tuple[str, Formula]]:
    bounds = [(demand.left, demand.right)] if demand.relation == "at least" else []
    for side, other in ((demand.left, demand.right), (demand.right, demand.left)):
        cut = as_call(side) if demand.relation == "equal" else None
        if cut and cut.function == "min" and other in cut.arguments:
            bounds += [(argument, other) for argument in cut.arguments if argument != other]
    for larger, smaller in bounds if demand.when == 1 else ():
        for name in (name for name in names if name in axes_in(larger)):
            formula = isolate(name, subtract(larger, smaller))
            if isinstance(formula, Symbolic) and formulas.never_negative(formula):
                yield name, formula


def _is_size(formula: Formula) -> bool:
    if not isinstance(formula, Symbolic):
        return formula is not None and formula > 0
    return all(factor > 0 for names, factor in formula.terms.items() if names) and (
        formula.terms.get((), 0) >= 0 or formulas.depth(formula) > 0
    )


def declared_formula(text: str, known: Mapping[str, Formula]) -> Formula:
    """What a name such as `past + seq` comes to; None unless it is arithmetic on `known` ones."""

    def read(node: ast.expr) -> Formula:
        match node:
            case ast.Name(id=name):
                return known.get(name)
            case ast.Constant(value=int(number)):
                return number
            case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _ARITHMETIC:
                return _ARITHMETIC[type(operation)](read(left), read(right))  # type: ignore[operator]
        return None

    try:
        tree = ast.parse(text.strip(), mode="eval").body
        found = read(tree) if isinstance(tree, ast.BinOp) else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return found if isinstance(found, Symbolic) else None

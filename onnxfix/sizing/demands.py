"""What a node needs of the sizes that reach it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import onnx_ir as ir

from onnxfix.graph import label, operator
from onnxfix.sizing.formulas import Evaluation, Formula, axes_in, substitute

Relation = Literal["equal", "equal or 1", "at least", "multiple"]


@dataclass(frozen=True)
class Demand:
    relation: Relation
    left: Formula
    right: Formula
    node: ir.Node | None = field(default=None, compare=False)
    when: Formula = 1
    """Whether the branch that holds the node runs."""
    is_soft: bool = False
    """Generated sizes should meet it, but the model may run without."""

    @property
    def axes(self) -> frozenset[str]:
        return axes_in(self.left) | axes_in(self.right) | axes_in(self.when)

    def holds(self, number: Evaluation) -> Any:
        left, right = number(self.left), number(self.right)
        match self.relation:
            case "equal":
                met = left == right
            case "equal or 1":
                met = (left == right) | (left == 1) | (right == 1)
            case "at least":
                met = left >= right
            case "multiple":
                met = (right != 0) & (left % (right + (right == 0)) == 0)
        return met | (number(self.when) == 0)

    def with_axes(self, axes: dict[str, Formula]) -> "Demand":
        left, right, when = (substitute(part, axes) for part in (self.left, self.right, self.when))
        return replace(self, left=left, right=right, when=when)

    def complaint(self, number: Evaluation) -> str:
        left, right = number(self.left), number(self.right)
        need = {
            "at least": f"gets a size of {left} where it needs at least {right}",
            "multiple": f"cannot divide {left} by {right}",
        }.get(self.relation, f"needs two sizes to be equal, and they are {left} and {right}")
        return f"{place(self.node)} {need}"


def place(node: ir.Node | None) -> str:
    return "the model" if node is None else f"{operator(node)} node {label(node)!r}"

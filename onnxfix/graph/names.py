"""Unique names for new tensors and nodes."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph.scopes import all_values, walk


class Namer:
    """Hands out names that are not taken yet."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._next_suffix: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            suffix = self._next_suffix[stem] = self._next_suffix.get(stem, 0) + 1
            name = f"{stem}_{suffix}"
        self._taken.add(name)
        return name


@dataclass(frozen=True)
class Names:
    values: Namer
    nodes: Namer


def names_of(model: ir.Model) -> Names:
    """The model's namers. Call `forget_names` after naming things without them."""
    if "names" not in model.meta:
        values = Namer(value.name for value in all_values(model.graph))
        model.meta["names"] = Names(values, Namer(node.name for node in walk(model.graph)))
    return model.meta["names"]


def forget_names(model: ir.Model) -> None:
    model.meta.pop("names", None)

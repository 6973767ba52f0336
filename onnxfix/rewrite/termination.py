"""Tells rules that need many rounds from rules that never stop."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph import walk

PATIENCE = 32
"""How many rounds in a row may pass without progress."""
_ROUNDS_OF_NEW_WORK = 8


class Progress:
    """A round makes progress if it removes or first rewrites a node of the early rounds, or has
    fewer faults to fix than any round before it. Neither can go on for ever.
    """

    def __init__(self) -> None:
        self._rounds = self._idle_rounds = 0
        self._untouched: set[ir.Node] = set()
        self._faults: list[ir.Node | None] = []
        self._fewest_faults = math.inf

    def note(self, faults: Sequence[ir.Node | None]) -> None:
        """Where the faults were that one rewrite has fixed."""
        self._faults += faults

    def is_stuck(self, model: ir.Model) -> bool:
        """Call it after each round that changed something."""
        self._rounds += 1
        faults, self._faults = self._faults, []
        if self._rounds == _ROUNDS_OF_NEW_WORK:
            self._untouched = set(walk(model.graph))
        if self._rounds <= _ROUNDS_OF_NEW_WORK:
            return False
        left = {node for node in self._untouched.difference(faults) if node.graph is not None}
        advanced = len(left) < len(self._untouched) or len(faults) < self._fewest_faults
        self._untouched, self._fewest_faults = left, min(len(faults), self._fewest_faults)
        self._idle_rounds = 0 if advanced else self._idle_rounds + 1
        return self._idle_rounds >= PATIENCE

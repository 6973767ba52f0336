"""Of the nodes at which two models part, names the one that was changed or added."""

from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from onnxfix.diagnosis.conclusion import Culprit, Part, divergence
from onnxfix.diagnosis.models.pairing import Side
from onnxfix.graph import attribute, constant, is_constant, label, operator, subgraphs

_ADVICE = "Compare this node in the two models, and the code that exported it."
_LONGEST_INSERTION = 4
_LONGEST_SETTING = 60


@dataclass(frozen=True)
class End:
    """A tensor that the other model lacks, although it has all that this is computed from."""

    side: Side
    value: ir.Value

    @property
    def node(self) -> ir.Node:
        node = self.value.producer()
        assert node is not None
        return node

    @property
    def sources(self) -> list[ir.Value]:
        return self.side.sources(self.value)

    @property
    def onwards(self) -> list[str]:
        """The operators on one path from here to an output."""
        path = [self.node]
        while readers := [node for node in path[-1].successors() if node.graph is self.node.graph]:
            path.append(readers[0])
        return [operator(node) for node in path]


def blame(ours: list[End], theirs: list[End]) -> Culprit:
    if not ours or not theirs:
        return _added((ours or theirs)[0])
    # An end that has no partner lies in a block that was merely rewritten, beside the fault.
    partners = (([(a, b) for b in theirs if _shared(a, b)]) for a in ours)
    pairs = next(filter(None, partners), [(ours[0], theirs[0])])
    shifts = [(0, 0)]
    shifts += [shift for n in range(1, _LONGEST_INSERTION + 1) for shift in ((n, 0), (0, n))]
    paths = {end: end.onwards for pair in pairs for end in pair}
    (added_here, added_there), (a, b) = max(
        ((shift, pair) for shift in shifts for pair in pairs),
        key=lambda choice: _fit(paths[choice[1][0]], paths[choice[1][1]], *choice[0]),
    )
    if not added_here and not added_there:
        return _changed(a, b)
    # An extra node may stand where the other model has one that does nothing.
    extra, following = (a, b) if added_here else (b, a)
    if (idle := _idle_before(following)) is None or _idle_before(extra):
        return _added(extra)
    return _changed(extra, idle) if added_here else _changed(idle, extra)


def _fit(ours: list[str], theirs: list[str], added_here: int, added_there: int) -> tuple[bool, int]:
    """How far the two paths run alike, past the added nodes or else past the changed one."""
    changed = int(not added_here and not added_there)
    rests = ours[added_here + changed :], theirs[added_there + changed :]
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(*rests, strict=False))
    return rests[0] == rests[1], changed + len(list(alike))


def _shared(one: End, other: End) -> dict[str, str]:
    """The name in `one` of each tensor that both nodes read, by its name in `other`."""
    return {
        b.name or "": a.name or ""
        for b in other.sources
        for a in reversed(one.sources)
        if one.side.same(a.name, other.side, b.name)
    }


def _idle_before(end: End) -> End | None:
    side = end.side
    idle = (v for v in end.sources for u in side.sources(v) if side.same(v.name, side, u.name))
    return next((End(side, value) for value in idle), None)


def _added(end: End) -> Culprit:
    detail = "the other model has no such node, and nothing equal to what it computes"
    found = divergence(end.value, "different-node", detail, _ADVICE)
    return Culprit(found, Part(end.side.sampled, [end.node]))


def _changed(one: End, other: End) -> Culprit:
    ours, theirs = (end.side.survey[end.value.name or ""] for end in (one, other))
    error = theirs.distance(ours)
    if ours.shape != theirs.shape:
        effect = f"has shape {list(ours.shape)}, not {list(theirs.shape)}"
    else:
        effect = f"has error {error:.2g}" if np.isfinite(error) else "differs in NaN or infinity"
    detail = f"{one.value.name!r} {effect}; {_how(one, other)}"
    found = divergence(one.value, "different-node", detail, _ADVICE, error)
    return Culprit(
        replace(found, other_node=label(other.node)),
        Part(one.side.sampled, [one.node]),
        counterpart=Part(other.side.sampled, [other.node], _shared(one, other)),
    )


def _how(one: End, other: End) -> str:
    a, b = one.node, other.node
    there = f"the other model's {operator(b)} node {label(b)!r}"
    if operator(a) != operator(b):
        return f"{there} stands in its place"
    if subgraphs(a) or a.op_identifier() in one.side.sampled.file.model.functions:
        return f"the difference from {there} lies inside the node"
    for name in {**a.attributes, **b.attributes}:
        ours, theirs = (str(attribute(node, name))[:_LONGEST_SETTING] for node in (a, b))
        if ours != theirs:
            return f"its {name} is {ours}, and {theirs} in {there}"
    for position, (x, y) in enumerate(zip(a.inputs, b.inputs, strict=False)):
        if x is None or y is None:
            continue
        if is_constant(x) and is_constant(y):
            if not np.array_equal(np.asarray(constant(x)), np.asarray(constant(y))):
                return f"its constant {x.name!r} differs from {y.name!r} of {there}"
        elif not one.side.same(x.name, other.side, y.name):
            return f"its input {position} is {x.name!r}, and {there} reads {y.name!r} there"
    return f"{there} has the same inputs"

"""Lets a stand-in TensorRT try a model that holds nodes which only the target supports."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnxfix.graph import operator, runtime_inputs, walk, with_inner
from onnxfix.graph.io.load import load
from onnxfix.rewrite import Context, Stage
from onnxfix.rewrite.discovery import builtin_rules, sweep_of
from onnxfix.rewrite.runner import Rewrite, RuleFailed, run_rules
from onnxfix.runtime.model_file import ModelFile
from onnxfix.targets import Target
from onnxfix.targets.element_types import NO_BINDING
from onnxfix.targets.limit import violations

# The others fuse, protect and rename, which is no part of making a node acceptable.
_LOWERING = (Stage.PREPARE, Stage.LOWER, Stage.FALLBACK)


@dataclass
class SupportGap:
    """The nodes that the stand-in refuses or computes wrongly, and the target does not."""

    file: ModelFile
    stand_in: Target
    target: Target
    nodes: list[ir.Node]
    rules: tuple[str, ...] = ()
    """Those that made the copy."""

    def __str__(self) -> str:
        counts = Counter(map(operator, self.nodes))
        kinds = " and ".join(f"{count} {name}" for name, count in counts.items())
        return (
            f"{self.stand_in} does not support {kinds} node(s), which {self.target} is documented "
            "to accept as written"
        )

    def describe_copy(self) -> str:
        return f"a copy rewritten by {', '.join(self.rules)}"

    def lowered(self) -> ir.Model | None:
        """A copy for the stand-in, if the rules can make one. The target's own faults stay in."""
        rules = [r for r in builtin_rules() if sweep_of(r) in _LOWERING or r.name == "lower-opset"]
        faulty = [n for n in walk(self.file.model.graph) if violations(n, self.target)]
        banned = [Rewrite(rule.name, node.outputs[0].name) for node in faulty for rule in rules]
        try:
            outcome = run_rules(Context(load(self.file.path), self.stand_in), rules, banned)
        except RuleFailed:
            return None
        self.rules = tuple(dict.fromkeys(rewrite.rule for rewrite in outcome.rewrites))
        return outcome.model if self.rules else None

    def is_apart_from(self, node: ir.Node, unparsed: bool) -> bool:
        """Whether a failure at `node`, of the model or its copy, would happen without the gap.

        The builder may fail anywhere after a lowered node, because of the way it was lowered.
        """
        own = self._by_result.get(node.outputs[0].name)
        if own is None or own in self.nodes or own.op_type != node.op_type:
            return False
        if violations(own, self.target):
            return True
        if violations(node, self.stand_in):
            return False
        return unparsed or own not in self._downstream

    @property
    def outputs(self) -> list[str]:
        """The model's outputs that depend on the gap."""
        outputs = self.file.model.graph.outputs
        return [value.name or "" for value in outputs if value.producer() in self._downstream]

    @cached_property
    def _by_result(self) -> dict[str | None, ir.Node]:
        return {node.outputs[0].name: node for node in walk(self.file.model.graph)}

    @cached_property
    def _downstream(self) -> set[ir.Node]:
        """A branch or a loop counts as a whole."""
        reached: set[ir.Node] = set(self.nodes)
        for node in self.file.model.graph:
            whole = with_inner(node)
            sources = (v.producer() for part in whole for v in part.inputs if v is not None)
            if not reached.isdisjoint([*whole, *sources]):
                reached.update(whole)
        return reached


def find_gap(file: ModelFile, stand_in: Target, target: Target) -> SupportGap | None:
    graph = file.model.graph
    unbound = {
        value
        for value in (*runtime_inputs(file.model), *graph.outputs)
        if (lacking := NO_BINDING.get(value.dtype or ir.DataType.UNDEFINED))
        if stand_in.includes(lacking) and not target.includes(lacking)
    }
    nodes = [
        node
        for node in walk(graph)
        if violations(node, stand_in) or unbound.intersection((*node.inputs, *node.outputs))
        if not violations(node, target) and not target.has_plugin(node.op_type)
    ]
    return SupportGap(file, stand_in, target, nodes) if nodes else None

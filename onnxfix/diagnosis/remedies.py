"""What to do about an operator that TensorRT refuses or computes wrongly."""

from collections.abc import Collection

import onnx_ir as ir

from onnxfix.diagnosis.conclusion import Cure
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.graph import label, operator
from onnxfix.graph.io.load import load
from onnxfix.rewrite import Context
from onnxfix.rewrite.discovery import select_rules
from onnxfix.rewrite.runner import RuleFailed, run_rules
from onnxfix.settings import Settings
from onnxfix.targets.limit import violations

_RENAMING = ("name-nodes", "name-outputs")
_RULES_NAMED = 4
_REPORT = "If nothing cures it, report it to NVIDIA with a small model (--repro)."


def remedy(sampled: SampledModel, nodes: Collection[ir.Node]) -> tuple[str, Cure]:
    """`apply`, if it changes any of `nodes`. With no nodes, the fault is the whole model's."""
    target, settings = sampled.runtime.tensorrt.installation.target, Settings(unsafe=True)
    context = Context(load(sampled.file.path), target, settings)
    labels = set(map(label, nodes))
    copies = [node for node in context.model.graph if label(node) in labels]
    try:
        rewrites = run_rules(context, select_rules(settings)).rewrites
    except RuleFailed:
        rewrites = []
    changes = [c for rewrite in rewrites for c in rewrite.changes if c.rule not in _RENAMING]
    own = [change for change in changes if change.node in labels][:1]
    if not own and (not nodes or any(node.graph is None for node in copies)):
        own = changes  # it went with a neighbour, or with a change to the whole model
    if own:
        rules = ", ".join(list(dict.fromkeys(change.rule for change in own))[:_RULES_NAMED])
        flags = ("--unsafe",) if any(change.fix == "unsafe" for change in own) else ()
        return f"`onnxfix apply` rewrites it ({rules}).", Cure("apply", flags)
    known = next((limit for node in nodes for limit in violations(node, target)), None)
    operators = ", ".join(dict.fromkeys(map(operator, nodes))) or "ONNX"
    unknown = f"No rule rewrites this use of {operators}; `apply` tries general cures."
    advice = known.advice if known else unknown
    return f"{advice} {_REPORT}", Cure("diagnose", ("--repro", "repro.onnx"))

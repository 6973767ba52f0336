"""A rule's example, before and after."""

import textwrap

import onnx

from onnxfix.graph import all_values, walk
from onnxfix.graph.names import Namer
from onnxfix.graph.proto.serialize import to_proto
from onnxfix.rewrite.discovery import builtin_rules
from onnxfix.rewrite.examples import example_target, rewrite_example


def before_and_after(name: str) -> tuple[str, str] | None:
    """In ONNX's text syntax. None for a rule whose fault that syntax cannot express."""
    rule = next(rule for rule in builtin_rules() if rule.name == name)
    if not rule.example:
        return None
    fixed = rewrite_example(rule, example_target(rule)).model
    values = list(all_values(fixed.graph))
    namer = Namer(value.name for value in values)
    for value in values:  # short names, for reading
        if "/" in (value.name or ""):
            value.name = namer.fresh("c" if value.is_initializer() else "t")
    for node in walk(fixed.graph) if name != "name-nodes" else ():
        node.name = None
    fixed.metadata_props.clear()
    return textwrap.dedent(rule.example).strip(), onnx.printer.to_text(to_proto(fixed)).strip()

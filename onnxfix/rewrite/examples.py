"""The small models that rules carry."""

from functools import cache

import onnx
import onnx.parser

from onnxfix.graph.io.load import from_proto
from onnxfix.rewrite.discovery import builtin_rules
from onnxfix.rewrite.rule import Context, Rule
from onnxfix.rewrite.runner import Outcome, run_rules
from onnxfix.settings import make_settings
from onnxfix.targets.releases import TARGETS
from onnxfix.targets.target import parse_target

_DEFAULT_HEADER = '<ir_version: 8, opset_import: ["" : 17]>'


def parse_example(text: str) -> onnx.ModelProto:
    """A model from ONNX's text syntax. Without a header it has opset 17."""
    text = text.strip()
    return onnx.parser.parse_model(text if text.startswith("<") else f"{_DEFAULT_HEADER}\n{text}")


def rewrite_example(rule: Rule, target: str) -> Outcome:
    """With all the rules, but for the one that would only name the nodes."""
    settings = make_settings({"unsafe": True, **rule.example_options})
    context = Context(from_proto(parse_example(rule.example)), parse_target(target), settings)
    return run_rules(context, [r for r in builtin_rules() if r.name != "name-nodes" or r is rule])


@cache
def is_needed(rule: Rule, target: str) -> bool:
    """Whether the rule changes its example for `target`."""
    return any(rewrite.rule == rule.name for rewrite in rewrite_example(rule, target).rewrites)


def example_target(rule: Rule) -> str:
    return next(name for name in (rule.example_target, *TARGETS) if is_needed(rule, name))

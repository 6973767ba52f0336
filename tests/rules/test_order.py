"""The order of rules is the one in rules/order.py, and nothing else about it matters."""

from itertools import combinations, pairwise

import pytest

from onnxfix.graph.io.load import from_proto, load
from onnxfix.graph.proto.serialize import to_proto
from onnxfix.graph.walks import reach
from onnxfix.rewrite import Context, ModelRule
from onnxfix.rewrite.discovery import builtin_rules, in_declared_order, sweep_of
from onnxfix.rewrite.runner import run_rules
from onnxfix.settings import make_settings
from onnxfix.targets import parse_target
from onnxfix_rules.order import CHAINS
from tests.support import MODELS, ROOT, parse

RULES = {rule.name: rule for rule in builtin_rules()}
STEPS = [pair for chain in CHAINS for pair in pairwise(chain.split())]


def is_before(first, second):
    return second in reach([first], lambda name: [b for a, b in STEPS if a == name])


def claims(rule):
    return {"the model"} if isinstance(rule, ModelRule) else set(rule.operators) or {"any node"}


def outcome(model, rules, target, options):
    context = Context(model, parse_target(target), make_settings({"unsafe": True, **options}))
    done = run_rules(context, rules)
    changes = [rewrite.changes for rewrite in done.rewrites]
    return to_proto(done.model).SerializeToString(), changes, done.findings


def test_every_two_rules_that_compete_have_an_order():
    unordered = [
        (a.name, b.name)
        for a, b in combinations(builtin_rules(), 2)
        if sweep_of(a) == sweep_of(b) and claims(a) & claims(b) and not is_before(a.name, b.name)
    ]
    assert not unordered


def test_a_chain_names_rules_of_one_sweep():
    assert all(sweep_of(RULES[a]) == sweep_of(RULES[b]) for a, b in STEPS)


@pytest.mark.parametrize("target", ["8.5", "10", "rtx"])
def test_an_order_that_is_not_declared_makes_no_difference(target):
    backwards = in_declared_order(reversed(builtin_rules()))
    assert backwards != builtin_rules()
    for rule in (rule for rule in builtin_rules() if rule.example):
        usual, other = (
            outcome(from_proto(parse(rule.example)), rules, target, rule.example_options)
            for rules in (builtin_rules(), backwards)
        )
        assert usual == other, rule.name
    for path in (*MODELS.glob("*.onnx"), *(ROOT / "tests" / "cases").rglob("*.onnxtxt")):
        usual, other = (outcome(load(path), r, target, {}) for r in (builtin_rules(), backwards))
        assert usual == other, path


def test_a_declared_order_does():
    example = parse(RULES["bypass-if"].example)
    swapped = sorted(builtin_rules(), key=lambda rule: (sweep_of(rule), rule.name == "bypass-if"))
    usual, other = (outcome(from_proto(example), r, "rtx", {}) for r in (builtin_rules(), swapped))
    assert len(usual[0]) < len(other[0])

"""What every rule must do with the example and the near miss in its own file."""

import pytest

import onnxfix
from onnxfix.catalog import entries
from onnxfix.graph import walk
from onnxfix.graph.editing.builder import BUILT
from onnxfix.graph.io.load import from_proto
from onnxfix.rewrite import Lowering, NodeRule
from onnxfix.rewrite.discovery import builtin_rules
from onnxfix.rewrite.examples import example_target, is_needed
from onnxfix.targets import parse_target
from onnxfix.targets.limit import violations
from onnxfix.targets.releases import NEWEST_RTX, TARGETS
from tests.support import (
    ENGINE,
    build_failure,
    draw,
    fired,
    installation,
    operators,
    parse,
    rewrite,
)

RULES = builtin_rules()
WITH_EXAMPLES = [rule for rule in RULES if rule.example]
# These examples compute a size in a way that TensorRT 8.5 cannot.
BEYOND_8_5 = ("defer-size", "lower-float-range", "lower-onehot", "lower-range")
# No target and no plugin takes sequences or optionals, so the near miss is a form that is declined.
ONLY_DECLINED = (
    "lower-optional",
    "lower-sequence-edits",
    "lower-sequence-map",
    "lower-sequence-reads",
    "lower-split-to-sequence",
)
# Every target gets every form of its operators wrong, so it can only be shown another operator.
ALWAYS_REWRITTEN = "safe-elu"


def each(rules):
    return pytest.mark.parametrize("rule", rules, ids=lambda rule: rule.name)


def options(rule):
    return {"target": example_target(rule), **rule.example_options}


def near_miss(rule):
    """The model, and the target and plugins with which the rule has nothing to do."""
    model, plugins = parse(rule.near_miss or rule.example), rule.near_miss_plugin.split()
    if rule.near_miss_target or not rule.example:
        return model, rule.near_miss_target or rule.example_target, plugins
    if not rule.near_miss:
        if content := [name for name in TARGETS if not is_needed(rule, name)]:
            return model, content[-1], plugins
        own = {name.rpartition(".")[2] for name in rule.operators}
        plugins = sorted(own.intersection(operators(model)))
    return model, example_target(rule), plugins


def rules_found(model, rule):
    return {finding.rule for finding in onnxfix.check(model, **options(rule)).findings}


def assert_reaches(level, result):
    """TensorRT-RTX has no NonMaxSuppression, so it can only try a lowered copy."""
    assert result.proto is not None, result
    if installation().rtx and "NonMaxSuppression" in operators(result.proto):
        claim = {"build": "builds an engine from a copy", "run": "the engine matches"}[level]
        assert any(claim in step.detail for step in result.verification.steps), result
    else:
        assert (result.exit_code, result.verification.level) == (0, level), result


def test_the_catalog_lists_every_rule_with_its_documentation():
    assert sorted(entry.name for entry in entries()) == sorted(rule.name for rule in RULES)
    assert all(entry.summary.endswith(".") and "\n\n" in entry.documentation for entry in entries())


def test_only_a_fault_that_text_cannot_express_lacks_an_example():
    assert [rule.name for rule in RULES if not rule.example] == ["densify-weights"]


@each(WITH_EXAMPLES)
def test_the_example_is_found_fixed_and_verified(rule):
    model = parse(rule.example)
    assert rule.name in rules_found(model, rule)

    result = onnxfix.apply(model, unsafe=rule.unsafe, verify="build", **options(rule))

    assert rule.name in fired(result)
    assert_reaches("build", result)
    assert not rules_found(result.proto, rule)


@each([r for r in WITH_EXAMPLES if isinstance(r, Lowering) and is_needed(r, NEWEST_RTX)])
def test_the_real_builder_refuses_a_lowerings_example(rule):
    target = parse_target("rtx")
    nodes = walk(from_proto(parse(rule.example)).graph)
    limits = [limit for node in nodes for limit in violations(node, target)]
    # An engine that builds and is wrong shows only on a GPU.
    model = parse(rule.example)
    assert any(limit.silent for limit in limits) or build_failure(model, None, draw(model, 0, 3))


@each(RULES)
def test_the_near_miss_is_examined_and_left_alone(rule, monkeypatch):
    (model, target, plugins), detect, answers = near_miss(rule), rule.detect, []

    def recorded(*arguments):
        answer = detect(*arguments)
        answer = answer if isinstance(rule, NodeRule) else list(answer)
        if not isinstance(rule, NodeRule) or BUILT not in arguments[0].meta:
            answers.append(answer)
        return answer

    monkeypatch.setattr(rule, "detect", recorded)
    result = rewrite(model, target, plugin=plugins, unsafe=True, **rule.example_options)

    assert rule.name not in fired(result)
    assert bool(answers) == (rule.name != ALWAYS_REWRITTEN)
    assert any(answers) == (rule.name in ONLY_DECLINED)


@pytest.mark.gpu
@each(WITH_EXAMPLES)
def test_the_fixed_example_matches_on_an_engine(rule):
    model = parse(rule.example)
    result = onnxfix.apply(model, unsafe=rule.unsafe, verify="run", **options(rule) | ENGINE)
    assert "target" in ENGINE or rule.name in fired(result)
    if ENGINE.get("target") == "8.5" and rule.name in BEYOND_8_5:
        assert result.exit_code == 1 and any(found.blocks_build for found in result.findings)
    else:
        assert_reaches("run", result)

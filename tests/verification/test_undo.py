"""A wrong rewrite is caught, named and undone, and the other fixes are kept."""

import textwrap

import pytest

import onnxfix
from onnxfix.api.reshaping import Reshaping
from onnxfix.api.rewriting import make_rewriter
from onnxfix.graph.io.load import load
from onnxfix.settings import Settings
from onnxfix.targets import parse_target
from tests.support import assert_same, draw, fired, operators, parse, run

MODEL = parse("""
    g (float[N,8] x) => (float[N,8] y) {
        [a] h = Sigmoid(x) [b] e = Elu(x) [c] s = Sigmoid(e) [d] t = Sigmoid(h) [sum] y = Add(s, t)
    }""")
SURGEON = """
    def fix(graph):
        for node in graph.nodes:
            if node.op == "Sigmoid":
                node.op = "{}"
"""
NATIVE = """
    from onnxfix.rules import NodeRule

    class ViaTanh(NodeRule):
        name = "via-tanh"
        operators = ("Sigmoid",)

        def detect(self, node, context):
            return "Sigmoid is unwanted"

        def fix(self, node, op, context):
            return op.Tanh(op.input(0) / 2) / 2 + ({})
"""


@pytest.fixture
def apply_with(tmp_path):
    def apply(source, model=MODEL, **options):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        result = onnxfix.apply(model, rule=tmp_path / "mine.py", **options)
        assert_same(run(model, draw(model)), run(result.proto, draw(model)))
        assert "safe-elu" in fired(result)
        return result

    return apply


def undone(result):
    return [(item.rule, item.node) for item in result.undone]


@pytest.mark.parametrize("operator", ["Tanh", "NoSuchOperator", "Add"])
@pytest.mark.parametrize("verify_each", [False, True])
def test_a_wrong_graphsurgeon_function(apply_with, operator, verify_each):
    result = apply_with(SURGEON.format(operator), verify_each=verify_each)
    assert undone(result) == [("mine", None)]
    assert (result.exit_code, result.verification.status("build")) == (1, "passed")


def test_a_right_graphsurgeon_function_keeps_metadata(apply_with):
    model = parse("g (float[4] x) => (float[4] y) { [a] i = Identity(x) [b] y = Elu(i) }")
    model.metadata_props.add(key="labels", value="cat")
    model.graph.node[1].metadata_props.add(key="scope", value="head")
    result = apply_with("def bypass(graph):\n    graph.nodes[1].inputs[0] = graph.inputs[0]", model)

    assert result.ok
    assert "Identity" not in operators(result.proto)
    assert ("labels", "cat") in [(entry.key, entry.value) for entry in result.proto.metadata_props]
    assert result.proto.graph.node[-1].metadata_props[0].value == "head"


def test_only_the_wrong_application_of_a_native_rule_is_undone(apply_with):
    result = apply_with(NATIVE.format("0.501 if node.name == 'c' else 0.5"))
    assert undone(result) == [("via-tanh", "c")]
    assert operators(result.proto).count("Sigmoid") == 1


def test_a_rule_that_is_wrong_everywhere_is_undone_as_a_whole(apply_with):
    assert undone(apply_with(NATIVE.format("0.4"))) == [("via-tanh", None)]


@pytest.mark.parametrize("source", [NATIVE.format("1 / 0"), "def fix(graph):\n    1 / 0"])
def test_a_rule_that_raises(apply_with, source):
    assert "ZeroDivisionError" in apply_with(source).undone[0].reason


def test_a_rule_that_never_finishes(apply_with):
    result = apply_with(NATIVE.replace("return op.Tanh", "return op.again() # {}").format("", ""))
    assert "never stops" in result.undone[0].reason


def test_a_rewrite_that_matches_but_breaks_the_build(apply_with):
    unique = "0.5 + 0 * op.Det(op.Expand(op.ReduceMean(op.input(0)), op.vector(*[op.input(0).dim(0)] * 2)))"  # noqa: E501
    result = apply_with(NATIVE.format(f"{unique} if node.name == 'd' else 0.5"))
    assert undone(result) == [("via-tanh", "d")]
    assert result.verification.status("build") == "passed"


def test_simplify_is_a_verified_rule_that_settles():
    model = parse("g (float[4] x) => (float[4] y) { [a] i = Cast<to=1>(x) [b] y = Elu(i) }")
    result = onnxfix.apply(model, simplify=True)
    assert result.ok
    assert {"simplify", "safe-elu"} <= fired(result)
    assert "Cast" not in operators(result.proto)
    assert not onnxfix.apply(result.proto, simplify=True, verify="none").changes


@pytest.mark.parametrize("activation", ["Relu", "Elu"])
@pytest.mark.parametrize(("on_results", "blamed"), [(True, []), (False, ["name-outputs"])])
def test_a_rule_that_changes_no_arithmetic_is_not_blamed_for_results(
    write, activation, on_results, blamed
):
    path = write(f'g (float[4] x) => (float[4] "17") {{ [a] "17" = {activation}(x) }}')
    rewriter = make_rewriter(Reshaping(path, load(path), Settings(), parse_target("rtx")))

    def unlucky(model):
        return "it differs" if model.graph.outputs[0].name != "17" else None

    rewriter.bisect(rewriter.run().rewrites, unlucky, "it differs", on_results)
    assert [item.rule for item in rewriter.undone] == blamed

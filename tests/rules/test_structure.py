import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix.rewrite.discovery import builtin_rules
from tests.support import assert_fixes, build_failure, fired, operators, parse, rewrite, run


def test_a_function_that_shadows_an_operator_is_inlined():
    model = parse("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[4] x) => (float[8] y) { y = local.Relu(x) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Relu (a) => (b) { e = local.Inner<slope=0.5>(a) b = Concat<axis=0>(a, e) }
        <domain: "local", opset_import: ["" : 18]>
        Inner <slope> (a) => (b) { b = Elu<alpha: float = @slope>(a) }""")
    fixed = assert_fixes("inline-functions", model)
    assert not fixed.functions
    assert "Elu" not in operators(fixed)


def test_a_function_that_a_plugin_implements_stays():
    model = parse("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[4] x) => (float[4] y) { y = local.Mine(x) }
        <domain: "local", opset_import: ["" : 18]>
        Mine (a) => (b) { b = Neg(a) }""")
    assert operators(rewrite(model, plugin=["Mine"]).proto) == ["Mine"]


def test_a_sparse_weight_becomes_dense():
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, w) }")
    values = onnx.numpy_helper.from_array(np.array([2, 3], np.float32), "w")
    indices = onnx.numpy_helper.from_array(np.array([0, 3]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))

    assert build_failure(model)
    assert build_failure(assert_fixes("densify-weights", model)) is None


def test_a_dead_node_no_longer_stops_the_build():
    model = parse("g (float[2,2] x) => (float[2,2] y) { a = Neg(x) b = Det(a) y = Relu(x) }")
    assert build_failure(model)
    assert operators(assert_fixes("remove-dead-nodes", model)) == ["Relu"]


def test_weights_leave_the_inputs_of_an_ir_3_model():
    model = parse("""
        <ir_version: 3, opset_import: ["" : 8]>
        g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }""")
    fixed = assert_fixes("initializer-inputs", model)
    onnx.checker.check_model(fixed, full_check=True)
    assert [value.name for value in fixed.graph.input] == ["x"]


def test_a_stale_output_shape_is_corrected():
    model = parse("g (float[N,4] x) => (float[1,4] y) <int32[N,4] h> { h = Neg(x) y = Relu(h) }")
    with pytest.raises(Exception, match="Type"):
        run(model, {})

    result = onnxfix.apply(model, verify="reference")

    assert "stale-value-info" in fired(result)
    assert result.verification.level == "reference"
    assert result.proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "N"


def test_a_reassigned_name_means_its_latest_value():
    model = parse("g (float[1] x) => (float[1] y) { h = Neg(x) h = Exp(h) y = Add(h, h) }")
    (y,) = run(rewrite(model).proto, {"x": np.ones(1, np.float32)})
    np.testing.assert_allclose(y, 2 / np.e, rtol=1e-6)


@pytest.mark.parametrize("off", ["ignore", "select"])
@pytest.mark.parametrize(
    "name",
    [
        "channel-slopes",
        "mistyped-casts",
        "mistyped-integers",
        "sort-nodes",
        "stale-value-info",
        "unique-tensor-names",
    ],
)
def test_a_repair_that_loading_makes_is_reported_with_its_rule_off(name, off):
    model = parse(next(rule.example for rule in builtin_rules() if rule.name == name))
    options = {"ignore": [name]} if off == "ignore" else {"select": ["safe-elu"]}
    result = rewrite(model, **options)

    assert "with the rule off" in next(c.message for c in result.changes if c.rule == name)
    assert name not in {finding.rule for finding in onnxfix.check(model, **options).findings}
    assert [c.rule for c in rewrite(model).changes].count(name) == 1


def test_a_repair_that_loading_makes_is_reported_after_a_transform():
    model = parse("g (float[4] x) => (float[4] y) { y = Relu(h) h = Cast<to=1>(x) }")
    changes = {change.rule: change.message for change in rewrite(model, simplify=True).changes}
    assert "simplify" in changes and changes["sort-nodes"].endswith("order")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("i = Cast<to=7>(x) y = Add(x, i)", "inconsistent type"),
        ("y = Relu<slope=1>(x)", "slope"),
        ("t = Concat<axis=1>(x, x) y = Add(x, t)", "Incompatible dimensions"),
        ("y = Concat<axis=5>(x, x)", "axis"),
    ],
)
def test_check_reports_invalid_onnx(body, cause):
    model = parse(f"g (float[2,3] x) => (float[] y) {{ {body} }}")
    result = onnxfix.check(model, target="11", ignore=["name-nodes"])
    assert result.exit_code == 1
    assert cause in next(f.message for f in result.findings if f.rule == "invalid-onnx")
    ignored = onnxfix.check(model, target="11", ignore=["invalid-onnx"])
    assert "invalid-onnx" not in {finding.rule for finding in ignored.findings}


def test_a_plugin_and_a_missing_output_shape_are_not_invalid():
    model = parse("g (float[2,3] x) => (float[] y) { [p] h = Warp(x) [r] y = Relu(h) }")
    model.graph.name = ""
    assert not onnxfix.check(model, target="11", plugin=["Warp"]).findings

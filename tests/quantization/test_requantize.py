"""--requantize, on what onnxruntime's quantiser and TFLite write."""

import re

import numpy as np
import onnx
import pytest

import onnxfix
from tests.precision.graphs import normal, with_weights
from tests.quantization.models import (
    FORMS,
    SYMMETRIC,
    case,
    is_int8_throughout,
    nodes,
    quantised,
    quantised_residual,
    residual,
    sources,
    weights,
)
from tests.support import ENGINE, draw, error, fired, operators, parse, rewrite, run

ASKED = {"requantize": True, "target": "rtx-1.7"}
each_form = pytest.mark.parametrize("form", FORMS)


def requantized(model, target="rtx-1.7"):
    return rewrite(model, target, requantize=True).proto


def distance(first, second, seed=20):
    feeds = draw(first, seed)
    return error(run(first, feeds)[0], run(second, feeds)[0])


@each_form
def test_a_network_that_was_computed_in_float_runs_in_int8(form):
    model = quantised_residual(form)
    assert "Round" in operators(rewrite(model, "rtx-1.7").proto)

    result = onnxfix.apply(model, tolerance=0.03, **ASKED)

    assert (result.exit_code, result.verification.status("build")) == (0, "passed")
    assert is_int8_throughout(result.proto) and "Round" not in operators(result.proto)
    assert "rewrite-cost" not in {finding.rule for finding in result.findings}
    assert distance(residual(), result.proto) < 1.5 * distance(residual(), model)
    assert not fired(rewrite(result.proto, "rtx-1.7", requantize=True))


@each_form
def test_the_pairs_lie_where_tensorrt_fuses_them(form):
    model = requantized(quantised_residual(form), "8.5")
    (add,) = nodes(model, "Add")
    assert sources(model, add) == ["Conv", "DequantizeLinear"]
    assert [sources(model, relu) for relu in nodes(model, "Relu")] == [["Conv"], ["Conv"], ["Add"]]
    assert all(sources(model, conv)[2] is None for conv in nodes(model, "Conv"))
    for pool in nodes(model, "MaxPool", "GlobalAveragePool"):
        assert sources(model, pool) == ["DequantizeLinear"]
    read = [name for node in model.graph.node for name in node.input]
    assert {read.count(node.output[0]) for node in nodes(model, "DequantizeLinear")} == {1}


def test_tflite_int8():
    model = case("tflite-int8")
    assert not is_int8_throughout(rewrite(model, "rtx-1.7").proto)
    result = onnxfix.apply(model, tolerance=0.02, **ASKED)
    assert result.ok and result.verification.status("build") == "passed"
    assert is_int8_throughout(result.proto)


def test_a_miss_writes_nothing_and_names_a_tolerance_that_is_enough():
    model = quantised_residual()
    missed = onnxfix.apply(model, tolerance=1e-3, verify="reference", **ASKED)
    failure = missed.verification.failure
    assert (missed.exit_code, missed.proto, missed.undone) == (1, None, [])
    assert f"has error {failure.error:.2g}" in failure.detail
    assert "where 0.001 is allowed" in failure.detail

    enough = float(re.search(r"--tolerance (\S+) would accept it", failure.detail)[1])
    passed = onnxfix.apply(model, tolerance=enough, verify="reference", **ASKED)
    assert passed.ok and failure.error < enough < 1.5 * failure.error
    assert onnxfix.verify(model, passed.proto, tolerance=enough, verify="reference").ok
    assert not onnxfix.verify(model, passed.proto, tolerance=1e-3, verify="reference").ok


def test_verify_each_names_the_tolerance_too():
    result = onnxfix.apply(case("tflite-int8"), tolerance=1e-4, verify_each=True, **ASKED)
    assert result.exit_code == 1 and "would accept it" in result.undone[0].reason


def test_a_wrong_rule_cannot_hide_in_the_tolerance(tmp_path):
    (rule := tmp_path / "nudge.py").write_text("""
from onnxfix.rules import NodeRule

class Nudge(NodeRule):
    name, operators = "nudge", ("Softmax",)

    def detect(self, node, context):
        return "it is there"

    def fix(self, node, op, context):
        return op.Exp(op.LogSoftmax(op.input(0))) * 1.01
""")
    result = onnxfix.apply(case("tflite-int8"), rule=rule, tolerance=0.1, **ASKED)
    assert [undone.rule for undone in result.undone] == ["nudge"]
    assert is_int8_throughout(result.proto)


def test_an_old_opset_is_raised_for_the_scales_of_channels():
    model = product("MatMul", [[0, 0], [120, 255]], 0.5, 20, 1, [64, 2])
    model.opset_import[0].version = 11
    del model.graph.node[2].attribute[:]
    result = onnxfix.apply(model, tolerance=0.05, verify="reference", **ASKED)
    assert result.ok and {"raise-opset", "requantize"} <= fired(result)


def test_a_target_with_no_int8_convolution_says_so():
    model = quantised_residual()
    result = onnxfix.apply(model, requantize=True, target="rtx-1.4", verify="reference")
    assert result.exit_code == 1 and "requantize" not in fired(result)
    refusal = next(finding for finding in result.findings if finding.rule == "requantize")
    assert "has no INT8 convolution" in refusal.advice and "--target rtx-1.7" in refusal.advice


@pytest.mark.parametrize("model", [residual, lambda: quantised(residual(), **SYMMETRIC)])
def test_a_model_with_no_asymmetric_grid_is_left_alone(model):
    assert "requantize" not in fired(rewrite(model(), "rtx-1.7", requantize=True))


def test_it_is_not_done_unasked_even_when_unsafe():
    assert "requantize" not in fired(rewrite(quantised_residual(), "rtx-1.7", unsafe=True))


@pytest.mark.parametrize(("low", "high"), [(0, 6), (-1, 3), (-2.5, 0)])
@pytest.mark.parametrize("after", ["MatMul(c, w)", "Sin(c)"])
def test_a_clip_that_was_folded_into_the_grid_still_clips(low, high, after):
    model = with_weights(
        f"""g (float[64,16] x) => (float[64,16] y) {{
            h = MatMul(x, w) c = Clip(h, l, u) y = {after} }}""",
        w=normal(16, 16, scale=1.5),
        l=low,
        u=high,
    )
    original = quantised(model)
    assert "Clip" not in operators(original)
    assert distance(model, requantized(original)) < 2 * distance(model, original)


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize(
    "between",
    [
        "s = Sigmoid(h) t = Mul(h, s)",
        "s = LeakyRelu<alpha=0.2>(h) t = AveragePool<kernel_shape=[2,2]>(s)",
        "a, b = Split<axis=1>(h) r = Sigmoid(a) t = Concat<axis=1>(b, r)",
        "r = Relu(h) p = Pad(r, pads) t = Transpose<perm=[0,1,3,2]>(p)",
        'r = Relu(h) t = Resize<mode="nearest">(r, , twice)',
        "t = Softmax<axis=1>(h)",
        "t = ConvTranspose(h, w)",
    ],
)
def test_what_lies_between_two_convolutions(form, between):
    model = with_weights(
        f"""g (float[2,8,6,6] x) => (float[2,8,H,W] y)
            <int64[8] pads = {{0,0,1,1,0,0,1,1}}, float[4] twice = {{1,1,2,2}}> {{
            h = Conv(x, w1) {between} y = Conv(t, w2) }}""",
        **{name: normal(8, 8, 1, 1, scale=0.4, seed=n) for n, name in enumerate(["w", "w1", "w2"])},
    )
    original = quantised(model, **FORMS[form])
    result = onnxfix.apply(original, inputs=draw(model), tolerance=0.05, **ASKED)
    assert result.ok and "Round" not in operators(result.proto), result
    assert operators(result.proto).count("Relu") == between.count(" Relu(")
    convolutions = nodes(result.proto, "Conv")
    assert {name for n in convolutions for name in sources(result.proto, n)} == {"DequantizeLinear"}


def product(operator, codes, scale, zero, axis, shape):
    model = parse(f"""g (float{shape} x) => (float[] y) <float s = {{0.03}}, uint8 z = {{100}}> {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        f = DequantizeLinear<axis={axis}>(w, ws, wz) y = {operator}(d, f) }}""")
    arrays = {"w": np.uint8(codes), "ws": np.float32(scale), "wz": np.uint8(zero)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize(
    ("operator", "rank", "axis"),
    [("Conv", 4, 0), ("ConvTranspose", 4, 1), ("MatMul", 2, 1), ("Gemm<transB=1>", 2, 0)],
)
def test_a_weight_gets_its_scales_along_the_output_channels(operator, rank, axis):
    codes = np.random.default_rng(0).integers(0, 256, (8, 8, 1, 1)[:rank])
    scales, shape = np.linspace(0.01, 0.02, 8), [4, 8, 3, 3][:rank]
    model = product(operator, codes, scales, np.full(8, 128), 1 - axis, shape)
    fixed = requantized(model)
    (weight,) = (n for n in nodes(fixed, "DequantizeLinear") if n.input[0] in weights(fixed))
    assert [attribute.i for attribute in weight.attribute] == [axis]
    assert distance(model, fixed) < 0.02


def test_a_channel_that_fits_int8_keeps_its_values():
    fixed = requantized(product("MatMul", [[0, 0], [120, 255]], 0.5, 20, 1, [4, 2]))
    (weight,) = (n for n in nodes(fixed, "DequantizeLinear") if n.input[0] in weights(fixed))
    codes, scales = (weights(fixed)[name] for name in weight.input[:2])
    assert (codes * scales)[:, 0].tolist() == [-10, 50]
    np.testing.assert_allclose((codes * scales)[:, 1], [-10, 117.5], atol=scales[1] / 2)


def test_codes_at_the_interface_keep_their_grid():
    model = parse("""g (uint8[16,2] x) => (uint8[16,2] y)
        <float s = {0.02}, uint8 z = {100}, int8[2,2] w = {40, 14, -38, 27}, int8 zero = {0}> {
        d = DequantizeLinear(x, s, z) f = DequantizeLinear(w, s, zero) h = MatMul(d, f)
        y = QuantizeLinear(h, s, z) }""")
    fixed, feeds = requantized(model), {"x": np.uint8(np.arange(32) * 8).reshape(16, 2)}
    assert sources(fixed, *nodes(fixed, "MatMul")) == ["DequantizeLinear"] * 2
    (want,), (got,) = run(model, feeds), run(fixed, feeds)
    assert got.dtype == np.uint8 and np.abs(got.astype(int) - want).max() <= 1


def test_the_flag_and_the_config_key(cli, write, tmp_path):
    path = write(case("tflite-int8"))
    assert "requantize:" in cli("check", path, "--target", "11", "--requantize").stdout
    (tmp_path / "onnxfix.toml").write_text("requantize = true")
    assert "requantize:" in cli("check", path, "--target", "11").stdout
    assert "requantize:" not in cli("check", path, "--target", "11", "--no-requantize").stdout


def assert_runs_in_int8(model, **options):
    options = {"tolerance": 0.03} | options | ENGINE
    result = onnxfix.apply(model, requantize=True, verify="run", **options)
    assert result.ok, str(result.verification)
    layers = onnxfix.inspect(result.proto, **ENGINE).inspection.layers
    return [layer for layer in layers if "conv" in layer.kind.lower()], str(layers)


@pytest.mark.gpu("8.5+")
@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_the_engine_fuses_each_convolution_into_an_int8_kernel(form):
    convolutions, layers = assert_runs_in_int8(quantised_residual(form))
    assert [layer.precision for layer in convolutions[:4]] == ["int8"] * 4, layers
    assert any("sum" in layer.name for layer in convolutions), layers


@pytest.mark.gpu("8.5+")
def test_the_engine_of_tflite_int8():
    model = case("tflite-int8")
    # The inspector of 8.5 gives no types for a dynamic engine.
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 2
    convolutions, layers = assert_runs_in_int8(model)
    assert [layer.precision for layer in convolutions[:3]] == ["int8"] * 3, layers


@pytest.mark.gpu("8.5+")
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_engine_of_a_detectors_neck(precision):
    model = with_weights(
        """g (float[4,32,16,16] x) => (float[4,32,32,32] y) <float[4] twice = {1,1,2,2}> {
            h = Conv(x, w) s = Sigmoid(h) t = Mul(h, s) a, b = Split<axis=1>(t) c = Conv(b, v)
            r = Relu(c) j = Concat<axis=1>(a, r) u = Resize<mode="nearest">(j, , twice)
            y = Conv(u, w2) }""",
        w=normal(32, 32, 1, 1, scale=0.2),
        w2=normal(32, 32, 1, 1, scale=0.2, seed=1),
        v=normal(16, 16, 1, 1, scale=0.3),
    )
    options = {"precision": precision, "inputs": draw(model), "tolerance": 0.06}
    convolutions, layers = assert_runs_in_int8(quantised(model), **options)
    assert len(convolutions) == 3, layers

import numpy as np
import onnx
import pytest

import onnxfix
from tests.precision.graphs import (
    HAZARDS,
    attention,
    loud_product,
    normal,
    plain_fp16,
    with_weights,
)
from tests.support import ENGINE, MODELS, draw, error, operators, parse, run, run_engine

each_hazard = pytest.mark.parametrize("name", HAZARDS)


def converted(model, **options):
    result = onnxfix.apply(model, **{"precision": "fp16", **options})
    assert result.ok and not result.verification.notes, result
    return result


def wide_nodes(result):
    return {
        node for kept in (*result.precision.kept, *result.precision.promoted) for node in kept.nodes
    }


@each_hazard
def test_a_plain_conversion_fails_and_ours_stays_within_the_budget(name):
    model = parse(HAZARDS[name])
    plain = onnxfix.verify(model, plain_fp16(model), verify="reference")
    assert plain.verification.status("reference") == "failed"

    result = converted(model)
    assert result.verification.status("build") == "passed"
    assert result.verification.steps[0].error < 2e-3
    assert result.proto.graph.input == model.graph.input
    assert [value.type for value in result.proto.graph.output] == [model.graph.output[0].type]


@pytest.mark.gpu
@each_hazard
def test_on_an_engine_too(name):
    model = parse(HAZARDS[name])
    feeds = draw(model)
    (expected,) = run(model, feeds)
    assert error(expected, run_engine(converted(model, **ENGINE).proto, feeds)[0]) < 2e-3


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("path", sorted(MODELS.glob("*.onnx")), ids=lambda path: path.stem)
def test_the_example_models_convert_once(path, precision):
    tolerance = {"fp16": 0.01, "bf16": 0.08}[precision]  # BF16 has three bits fewer
    result = converted(path, precision=precision, tolerance=tolerance)
    assert result.verification.status("build") == "passed"
    assert result.precision.converted > 2 * len(wide_nodes(result))
    assert not onnxfix.check(result.proto).findings
    assert not onnxfix.apply(result.proto, precision=precision, verify="none").changes


def test_a_product_that_would_overflow_stays_narrow_through_a_rescale():
    result = converted(loud_product())
    assert not wide_nodes(result)
    assert "loud" in {node for group in result.precision.rescaled for node in group.nodes}
    assert "loud" in result.precision.ranges.proved
    assert operators(result.proto).count("Cast") == 2


@pytest.mark.parametrize(("join", "wide"), [("Add(x, share)", False), ("Mul(x, share)", True)])
def test_a_tiny_layer_scale_stays_narrow_only_where_a_sum_swamps_it(join, wide):
    model = with_weights(
        f"""g (float[N,64] x) => (float[N,64] y) {{
            h = MatMul(x, w) [scale] share = Mul(h, gain) joined = {join}
            y = MatMul(joined, w) }}""",
        w=normal(64, 64, scale=0.1),
        gain=np.full(64, 1e-6),
    )
    assert ("scale" in wide_nodes(converted(model))) == wide


@pytest.mark.parametrize(("join", "wide"), [("Add(x, share)", False), ("Mul(x, share)", True)])
def test_so_does_a_convolution_that_it_was_folded_into(join, wide):
    model = with_weights(
        f"""g (float[N,64,4,4] x) => (float[N,64,4,4] y) {{
            [folded] share = Conv(x, tiny) joined = {join} y = Conv(joined, w) }}""",
        w=normal(64, 64, 1, 1, scale=0.1),
        tiny=normal(64, 64, 1, 1, scale=1e-7),
    )
    assert ("folded" in wide_nodes(converted(model))) == wide


@pytest.mark.parametrize("fill", [-3.4028234e38, -1e9, -1e4])
def test_attention_stays_narrow_whatever_the_mask_holds(fill):
    result = converted(attention(fill))
    assert "softmax" not in wide_nodes(result)
    assert all(
        np.isfinite(onnx.numpy_helper.to_array(t)).all() for t in result.proto.graph.initializer
    )


def test_samples_decide_what_the_graph_cannot_prove():
    model = with_weights(
        "g (float[N,64] x) => (float[N,64] y) { [product] y = MatMul(x, w) }", w=normal(64, 64)
    )
    assert converted(model).precision.ranges.assumed == ("product",)

    samples = [{"x": normal(4, 64, scale=100, seed=seed)} for seed in range(20)]
    result = onnxfix.apply(model, precision="fp16", inputs=samples)
    assert (result.precision.ranges.sampled, result.precision.ranges.samples) == (("product",), 20)
    louder = {"x": normal(4, 64, scale=15_000, seed=99)}
    assert onnxfix.verify(model, result.proto, inputs=louder).ok


def test_interpolation_weights_do_not_take_the_size_of_their_coordinates():
    model = with_weights(
        """g (float[8,1] at, float[8,16] x) => (float[8,16] y) <float width = {500}> {
            p = Mul(at, width) whole = Floor(p) [fraction] f = Sub(p, whole)
            h = Mul(x, f) y = MatMul(h, w) }""",
        w=normal(16, 16, scale=0.3),
    )
    result = converted(model)
    assert "fraction" in wide_nodes(result)
    assert not result.precision.rescaled and not result.precision.promoted


def test_an_estimate_that_generated_inputs_refute_is_lowered():
    """Each pair of layers undoes itself, but its weights suggest a gain of 128."""
    pairs = " ".join(f"u{n} = Conv(h{n}, up) h{n + 1} = Conv(u{n}, down)" for n in range(5))
    gains = np.float32([16, 1 / 16] * 8)
    model = with_weights(
        f"g (float[1,16,8] h0) => (float[1,16,8] h5) {{ {pairs} }}",
        up=np.diag(gains)[..., None],
        down=np.diag(1 / gains)[..., None],
    )
    result = converted(model)
    assert not wide_nodes(result) and result.verification.steps[0].error < 1e-3


def sensitive_model():
    """Only the sum `shifted` loses digits."""
    return with_weights(
        """g (float[8,64] x) => (float[8,64] y) {
            a = MatMul(x, w) b = Tanh(a) [shifted] c = Add(b, big) d = Sub(c, big)
            [last] y = MatMul(d, w) }""",
        w=normal(64, 64, scale=0.1),
        big=np.full(64, 100),
    )


def test_a_missed_budget_promotes_only_the_region_at_fault():
    result = converted(sensitive_model())
    assert "shifted" in {node for kept in result.precision.promoted for node in kept.nodes}
    assert "last" not in wide_nodes(result)
    assert not converted(sensitive_model(), tolerance=0.2).precision.promoted


def test_a_budget_that_cannot_be_met_writes_nothing(tmp_path):
    output = tmp_path / "fixed.onnx"
    result = onnxfix.apply(loud_product(), output, precision="fp16", tolerance=1e-7)
    assert (result.exit_code, output.exists()) == (1, False)
    assert "--tolerance" in result.findings[-1].advice


def test_subgraphs_are_converted_and_keep_their_interfaces():
    model = with_weights(
        """g (float[4,16] x, bool c) => (float[4,16] y) <int64 n = {3}, bool go = {1}> {
            s = Loop(n, go, x) <body = b (int64 i, bool on, float[4,16] h)
                => (bool more, float[4,16] o) {
                more = Identity(on) [inner] p = MatMul(h, w) o = Tanh(p) }>
            y = If(c) <then_branch = t () => (float[4,16] u) { u = MatMul(s, w) },
                       else_branch = e () => (float[4,16] v) { v = Neg(s) }> }""",
        w=normal(16, 16, scale=0.3),
    )
    result = converted(model)
    assert result.verification.status("build") == "passed"
    assert "inner" not in wide_nodes(result)
    assert result.verification.steps[0].error > 0


def test_quantised_regions_stay_where_scales_must_be_fp32():
    model = with_weights(
        """g (float[4,16] x) => (float[4,16] y) <int8 zero = {0}> {
            q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
            [quantised] h = MatMul(d, w) r = Relu(h) [free] y = MatMul(r, w) }""",
        w=normal(16, 16, scale=0.3),
        step=0.03,
    )
    result = converted(model, target="8.6", verify="reference")
    assert "quantised" in wide_nodes(result)
    assert "free" not in wide_nodes(result)


@pytest.mark.parametrize(
    ("target", "trtexec", "polygraphy"),
    [
        ("8.5", "--precisionConstraints=obey --layerPrecisions=", "--layer-precisions"),
        ("10", "--stronglyTyped", "--strongly-typed"),
    ],
)
def test_weakly_typed_targets_get_the_flags_that_pin_the_plan(
    tmp_path, target, trtexec, polygraphy
):
    model = parse(HAZARDS["index"].replace("a = Mul", "[scale] a = Mul"))
    result = onnxfix.apply(model, tmp_path / "fixed.onnx", precision="fp16", target=target)
    assert trtexec in result.next_command
    assert polygraphy in result.precision.polygraphy_command
    assert ("scale:fp32" in result.next_command) == (target == "8.5")


def test_bf16_needs_a_target_that_has_it():
    with pytest.raises(onnxfix.InputError, match="has no BF16"):
        onnxfix.apply(loud_product(), precision="bf16", target="8.6")


def test_a_loop_body_that_tensorrt_refuses_in_fp16_goes_back_to_fp32():
    model = parse("""g (float[2] start, float[3,2] x) => (float[2] y, float[3,2] z) {
        y, z = Scan(start, x) <num_scan_inputs = 1, body = b (float[2] s, float[2] row)
            => (float[2] t, float[2] o) { t = Add(s, row) o = Identity(t) }> }""")
    assert converted(model).verification.status("build") == "passed"

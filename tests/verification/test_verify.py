import os
import signal

import numpy as np
import pytest

import onnxfix
from onnxfix.runtime.worker import Worker
from onnxfix.verification.compare import EXACT, difference
from tests.support import ENGINE, at_opset, operators, parse

PLUGIN = """
    <ir_version: 8, opset_import: ["" : 17, "acme" : 1]>
    g (float[N,4] x) => (float[N,4] y) {} {{
        [a] e = Elu(x) [p] h = acme.Warp<strength=2>(e) [b] y = Elu(h)
    }}"""


def unary(body, outputs="float[N,4] y"):
    return parse(f"g (float[N,4] x) => ({outputs}) <float zero = {{0}}> {{ {body} }}")


def statuses(result):
    return [step.status for step in result.verification.steps]


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        (unary("y = Tanh(x)"), "output 'y' has error"),
        (unary("y = Sqrt(x)"), "NaN"),
        (unary("y = ReduceMax(x)", "float[1,1] y"), "has shape [1, 1]"),
        (parse("g (float[N,4] z) => (float[N,4] y) { y = Relu(z) }"), "input 'z'"),
    ],
)
def test_a_different_model_fails_with_the_cause(candidate, cause):
    result = onnxfix.verify(unary("y = Relu(x)"), candidate)
    assert (result.exit_code, statuses(result)) == (1, ["failed", "skipped", "skipped"])
    assert cause in result.verification.failure.detail


def test_outputs_are_compared_by_name():
    outputs = ["float[N,4] a", "float[N,4] b"]
    original = unary("a = Relu(x) b = Neg(x)", ", ".join(outputs))
    assert onnxfix.verify(original, unary("a = Relu(x) b = Neg(x)", ", ".join(outputs[::-1]))).ok
    assert not onnxfix.verify(
        original, unary("b = Relu(x) a = Neg(x)", ", ".join(outputs[::-1]))
    ).ok


def test_a_fault_at_only_one_size_is_found():
    candidate = unary("y = ReduceMax<axes=[0]>(x)", "float[1,4] y")
    assert not onnxfix.verify(unary("y = Identity(x)"), candidate).ok


def test_one_wrong_element_among_millions_is_found():
    expected = np.ones(4_000_000, np.float32)
    actual = expected.copy()
    actual[7] = 1.05
    assert difference("y", expected, actual).error < EXACT
    assert difference("y", expected, actual).exceeds(EXACT)


def test_a_mask_constant_does_not_hide_an_error():
    expected = np.array([-3.4e38, 1], np.float32)
    assert difference("y", expected, np.array([-3.4e38, 2], np.float32)).error == 1


@pytest.mark.parametrize("body", ["y = Mul(x, zero)", "z = Mul(x, zero) y = Div(z, z)"])
def test_a_comparison_that_cannot_fail_is_inconclusive(body):
    result = onnxfix.verify(unary(body), unary(body))
    assert (result.exit_code, result.verification.level) == (1, "none")
    assert statuses(result)[0] == "inconclusive"


def test_a_stand_in_builder_is_named():
    result = onnxfix.apply(unary("y = Elu(x)"), target="10.8")
    assert "stood in for TensorRT 10.8" in result.verification.notes[0]


def test_what_only_the_stand_in_lacks_is_not_held_against_the_model():
    model = parse("g (float[6] x) => (int64[1,K] y) { y = NonZero(x) }")
    result = onnxfix.apply(model, target="11")
    assert (result.exit_code, result.verification.level) == (0, "reference")
    assert statuses(result)[1] == "inconclusive"


def test_a_model_is_compared_on_both_sides_of_a_plugin():
    result = onnxfix.apply(parse(PLUGIN.format("<float[N,4] h>")), plugin=["Warp"])
    (plugin,) = (node for node in result.proto.graph.node if node.op_type == "Warp")

    assert (result.exit_code, statuses(result)) == (0, ["passed", "skipped", "skipped"])
    assert "apart from the plugin" in result.verification.steps[0].detail
    assert (plugin.name, plugin.domain, plugin.attribute[0].i) == ("p", "acme", 2)
    assert "Elu" not in operators(result.proto)


def test_a_fault_before_a_plugin_is_found():
    wrong = PLUGIN.replace("e = Elu", "e = Relu").format("")
    result = onnxfix.verify(parse(PLUGIN.format("")), parse(wrong), plugin=["Warp"])
    assert "input 0 of h" in result.verification.failure.detail


def test_what_follows_a_plugin_of_unknown_shape_is_not_called_verified():
    model = parse(PLUGIN.format("").replace("y = Elu", "y = Relu"))
    assert statuses(onnxfix.apply(model, plugin=["Warp"]))[0] == "inconclusive"


def test_random_nodes_are_seeded_alike():
    model = unary("r = RandomNormalLike(x) s = Add(x, r) y = Elu(s)")
    assert onnxfix.apply(model, verify="reference").verification.level == "reference"


def test_an_endless_loop_is_cut_off():
    model = parse("""
        g (float[4] x) => (float[4] y) <bool go = {1}> {
            y = Loop(, go, x) <body = b (int64 i, bool c, float[4] a) => (bool d, float[4] o) {
                d = Identity(c) o = Neg(a)
            }>
        }""")
    result = onnxfix.verify(model, model, timeout=3, verify="reference")
    assert "no answer in 3 s" in result.verification.steps[0].detail
    assert result.exit_code == 1


def test_a_real_builder_crash_is_reported():
    model = at_opset(23, "g (float[1,2,4,8] x) => (float[1,2,4,8] y) { y = Attention(x, x, x) }")
    failure = onnxfix.verify(model, model, verify="build").verification.failure
    if failure is None:
        pytest.skip("this TensorRT does not crash on Attention(x, x, x)")
    assert "crashed" in failure.detail
    assert onnxfix.apply(unary("y = Elu(x)"), verify="build").ok


@pytest.mark.parametrize(
    ("fault", "report"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "no answer in 8 s")]
)
def test_a_builder_that_dies_or_hangs_is_reported(monkeypatch, fault, report):
    send = Worker.send

    def send_to_stricken_worker(child, action, **arguments):
        if action == "build":
            os.kill(child._process.pid, fault)
        send(child, action, **arguments)

    monkeypatch.setattr(Worker, "send", send_to_stricken_worker)
    model = parse("g (float[4] x) => (float[4] y) { [act] y = Relu(x) }")
    result = onnxfix.apply(model, timeout=8)

    assert (result.exit_code, result.verification.level) == (1, "reference")
    assert report in result.verification.failure.detail
    assert result.proto is not None


@pytest.mark.gpu
def test_tf32_is_not_mistaken_for_a_fault():
    model = parse(
        "g (float[256,256] a, float[256,256] b) => (float[256,256] y) { y = MatMul(a, b) }"
    )
    step = onnxfix.verify(model, model, verify="run", **ENGINE).verification.steps[2]
    assert step.status == "passed"
    assert step.error <= EXACT or "TF32" in step.detail


@pytest.mark.gpu
def test_an_engine_that_computes_something_else_fails_and_is_not_written(tmp_path):
    model = parse("""
        g (float[1,2,5,5] x) => (float[1,2,3,3] y) {
            y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
        }""")
    options = {"select": ["name-nodes"], "verify": "run", **ENGINE}
    result = onnxfix.apply(model, tmp_path / "out.onnx", **options)
    assert statuses(result) == ["passed", "passed", "failed"]
    assert not (tmp_path / "out.onnx").exists()

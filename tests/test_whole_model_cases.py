"""The models in cases/whole-models/: structures of detectors, decoders and tf2onnx's exports."""

import subprocess
import sys

import numpy as np
import pytest

import onnxfix
from tests.support import (
    ENGINE,
    assert_fixes,
    assert_same,
    at_opset,
    build_failure,
    draw,
    error,
    fired,
    installation,
    operators,
    parse,
    rewrite,
    run,
    run_engine,
)
from tests.test_cases import FOLDER

CASES = FOLDER / "whole-models"
REPAIRS = {
    "attention-inside-if": "expand-function",
    "crop-and-resize": "vectorize-loop",
    "if-cache-dynamic-batch": "unshare-if-sizes",
    "if-transpose-resize": "lower-resize",
    "nms-inside-if": "flatten-if",
}
# onnxruntime cannot run these as they are, or rounds more than their rewrites do.
UNLIKE_ONNXRUNTIME = {
    "int32-constant-in-shape-concat": "mistyped-integers",
    "nbits-accuracy-level-4": "lower-ms-matmul-nbits",
    "prelu-slope-per-channel-1d": "channel-slopes",
}
FIXED = REPAIRS | UNLIKE_ONNXRUNTIME
UNFIXABLE = ("binary-attribute", "invalid-loop-conv")


def case(name):
    return parse((CASES / f"{name}.onnxtxt").read_text("utf-8"))


def samples(name):
    """They take each branch."""
    drawn = draw(case(name), dynamic=3)
    match name:
        case "nms-inside-if":
            return [drawn, drawn | {"scores": -abs(drawn["scores"])}]
        case "crop-and-resize":
            boxes = np.float32([[0, 0, 1, 1], [0.7, 0.2, 0.1, 0.6], [-0.2, 0.5, 0.9, 1.3]])
            return [drawn | {"boxes": boxes}]
        case "if-transpose-resize":
            drawn["hw"] = np.array([5, 7])
    (flag,) = (name for name, array in drawn.items() if array.dtype == bool)
    return [drawn | {flag: np.full_like(drawn[flag], truth)} for truth in (True, False)]


def test_every_case_has_an_outcome():
    assert {path.stem for path in CASES.iterdir()} == {*FIXED, *UNFIXABLE}


@pytest.mark.parametrize("name", FIXED)
def test_a_rule_makes_it_build_with_no_healing(name):
    assert FIXED[name] in {finding.rule for finding in onnxfix.check(case(name)).findings}
    result = onnxfix.apply(case(name), verify="build")
    assert (result.exit_code, result.verification.level) == (0, "build"), result
    assert FIXED[name] in fired(result) and "engine-fault" not in fired(result)


@pytest.mark.parametrize(
    "name", ["attention-inside-if", "if-cache-dynamic-batch", "if-transpose-resize"]
)
def test_it_does_not_build_without_the_rule(name):
    result = onnxfix.apply(case(name), verify="build", ignore=[REPAIRS[name], "engine-fault"])
    assert result.exit_code == 1 and result.verification.level == "reference"


@pytest.mark.parametrize("name", REPAIRS)
def test_each_branch_keeps_its_results(name):
    tolerance = 1e-2 if name == "attention-inside-if" else 1e-4  # it is in FP16
    assert_fixes(REPAIRS[name], case(name), *samples(name), tolerance=tolerance)


def cannot_run(name):
    return name == "if-cache-dynamic-batch" and installation().version.startswith("1.4")


@pytest.mark.gpu("rtx")
@pytest.mark.parametrize("name", REPAIRS)
def test_each_branch_matches_on_an_engine(name):
    if cannot_run(name):
        pytest.xfail("TensorRT-RTX 1.4 builds this engine, and lacks a kernel to run it")
    fixed = rewrite(case(name)).proto
    for feeds in samples(name):
        (want,), (got,) = run(case(name), feeds), run_engine(fixed, feeds)
        assert want.shape == got.shape
        assert not want.size or error(want, got) < 3e-3


@pytest.mark.gpu("rtx")
@pytest.mark.parametrize("name", FIXED)
def test_it_is_verified_on_an_engine(name):
    result = onnxfix.apply(case(name), verify="run", **ENGINE)
    if cannot_run(name):
        found = {finding.rule: finding for finding in result.findings}
        assert (result.exit_code, found["engine-fault"].node) == (1, "present")
        assert "--bind use_cache_branch" in found["constant-input"].advice
    else:
        assert (result.exit_code, result.verification.level) == (0, "run"), result


def test_an_invalid_node_in_a_loop_is_a_finding():
    findings = onnxfix.check(case("invalid-loop-conv")).findings
    (found,) = (finding for finding in findings if finding.rule == "invalid-onnx")
    assert found.severity == "error" and "while/Conv2D" in found.message


def test_a_tensorflow_call_is_told_to_export_again():
    command = [sys.executable, "-m", "onnxfix", "check", CASES / "binary-attribute.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "Export again" in done.stdout and "--plugin" not in done.stdout


@pytest.mark.parametrize(
    ("heads", "body", "is_expanded"),
    [
        (2, "y = Attention(q, k, v)", False),
        (1, "y = Attention(q, k, v)", True),
        (
            2,
            """y = Loop(three, go, q) <body = b (int64 i, bool going, float16[] h)
                => (bool again, float16[] n) { again = Identity(going) n = Attention(h, k, v) }>""",
            True,
        ),
    ],
)
def test_attention_is_expanded_only_where_it_has_no_kernel(heads, body, is_expanded):
    kind = f"float16[1,{heads},32,16]"
    header = (
        f"g ({kind} q, {kind} k, {kind} v) => ({kind} y) <int64 three = {{3}}, bool go = {{1}}>"
    )
    model = at_opset(23, f"{header} {{ {body} }}")
    fixed = rewrite(model).proto
    assert ("Attention" not in operators(fixed)) == bool(build_failure(model)) == is_expanded
    assert build_failure(fixed) is None


BRANCH = """s = If(c) <then_branch = t () => (float[] a) { a = Neg(x) },
    else_branch = e () => (float[] b) { b = Abs(x) }>"""
RECURRENCE = """steps = Transpose<perm = [2, 0, 1]>(x) all = RNN<hidden_size = 1>(steps, w, w)
    rows = Squeeze(all, one) s = Transpose<perm = [1, 2, 0]>(rows)"""
# The shape, the scales, the mode, what comes before, and whether TensorRT-RTX fails.
RESIZES = [
    ("1,1,N", "1,1,2", "nearest", RECURRENCE, True),
    ("1,1,N", "1,1,3", "linear", BRANCH, True),
    ("1,H,W,3", "1,2,2,1", "nearest", BRANCH, True),
    ("1,1,N", "1,1,2", "nearest", "s = Neg(x)", False),
    ("N,1,5", "1,1,2", "linear", BRANCH, False),
    ("1,1,H,W", "1,1,2,2", "linear", BRANCH, False),
    ("N,1,5,6", "1,1,2,2", "cubic", BRANCH, False),
]


def resized(shape, scales, mode, before):
    rank = len(shape.split(","))
    return parse(f"""
        g (float[{shape}] x, bool c) => (float[{",".join("?" * rank)}] y)
        <float[{rank}] scales = {{{scales}}}, float[1,1,1] w = {{0.5}}, int64[1] one = {{1}}> {{
            {before} y = Resize<mode = "{mode}">(s, , scales)
        }}""")


@pytest.mark.parametrize("form", RESIZES, ids=lambda form: f"{form[0]}-{form[2]}-{form[4]}")
def test_a_resize_after_control_flow_is_lowered_only_where_it_fails(form):
    model, fails = resized(*form[:-1]), form[-1]
    sizes = draw(model), draw(model, dynamic=5)
    assert bool(build_failure(model, *sizes)) == ("lower-resize" in fired(rewrite(model))) == fails
    if fails:
        assert build_failure(assert_fixes("lower-resize", model, *sizes), *sizes) is None


@pytest.mark.gpu("rtx")
@pytest.mark.parametrize("form", RESIZES[:3], ids=lambda form: f"{form[0]}-{form[2]}")
def test_a_resize_after_control_flow_matches_on_an_engine(form):
    result = onnxfix.apply(resized(*form[:-1]), verify="run", **ENGINE)
    assert (result.exit_code, result.verification.level) == (0, "run"), result


def test_slopes_go_to_the_channels():
    text = "g (float[N,2,2,3] x) => (float[N,2,2,3] y) <float[2] k = {2, 3}> { y = PRelu(x, k) }"
    x = -np.ones((1, 2, 2, 3), np.float32)
    expected = x * np.float32([2, 3])[:, None, None]
    assert_same([expected], run(rewrite(parse(text)).proto, {"x": x}))
    assert "channel-slopes" not in fired(rewrite(parse(text.replace("2,3]", "2,W]"))))


@pytest.mark.parametrize(
    ("kind", "weight", "nodes", "expected"),
    [
        ("int64", "int32[1] k = {5}", "y = Add(k, x)", [6]),
        ("int32", "int64[1] k = {5}", "y = Add(x, k)", [6]),
        ("int64", "int32[1] k = {5}", "h = Add(k, x) y = Mul(h, k)", [30]),
        ("int32", "int64[1] k = {5000000000}", "y = Add(x, k)", None),
    ],
)
def test_a_constant_takes_the_type_beside_it_if_it_fits(kind, weight, nodes, expected):
    result = rewrite(parse(f"g ({kind}[1] x) => ({kind}[1] y) <{weight}> {{ {nodes} }}"))
    if expected is None:
        assert "invalid-onnx" in {finding.rule for finding in result.findings}
    else:
        assert_same([np.array(expected, kind)], run(result.proto, {"x": np.ones(1, kind)}))

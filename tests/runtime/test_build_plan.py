"""The printed command, and the engine that was built from the same plan."""

import shlex
import subprocess
import sys

import numpy as np
import pytest

import onnxfix
from onnxfix.api import shell
from onnxfix.runtime.tensorrt.failures import EngineFailure
from tests.support import ENGINE, ROOT, builder, draw, installation, parse, run_engine

QUANTISED = """g (float[2,4] x) => (float[2,4] y) <float s = {0.05}, int8 z = {0}> {
    q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Relu(d) }"""
HALF = "g (float16[2,4] x) => (float16[2,4] y) { y = Relu(x) }"
PRODUCT = "g (float[256,256] a, float[256,256] b) => (float[256,256] y) { y = MatMul(a, b) }"
EXPANDED = "g (float[1,1] x, int64[2] size) => (float[H,W] y) { y = Expand(x, size) }"
SIZES = [{"x": np.ones((1, 1), "f4"), "size": np.array(size)} for size in ([2, 7], [5, 3])]


@pytest.fixture
def fix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def apply(text, target=None, verify="none", **options):
        options = ENGINE | options | {"target": target, "verify": verify}
        return onnxfix.apply(parse(text), "m.onnx", **options)

    return apply


def flags(result):
    return shlex.split(result.next_command)[3:]


def own_target():
    return installation().target.name


def chain(wide, narrow):
    """`wide` FP32 nodes and then `narrow` FP16 ones, with names as long as an exporter's."""
    nodes = [f'["/encoder/layers.{n}/wide/Tanh"] a{n + 1} = Tanh(a{n})' for n in range(wide)]
    nodes += [f"b0 = Cast<to=10>(a{wide})"]
    nodes += [f'["/encoder/layers.{n}/narrow/Sin"] b{n + 1} = Sin(b{n})' for n in range(narrow)]
    return f"g (float[2,4] a0) => (float16[2,4] b{narrow}) {{ {' '.join(nodes)} }}"


@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        (QUANTISED, "8.5", ["--int8"]),
        (QUANTISED, "8.6", ["--int8"]),
        (QUANTISED, "10", ["--stronglyTyped"]),
        (QUANTISED, "11", []),
        (QUANTISED, "rtx", []),
        (HALF, "8.5", ["--fp16"]),
        (HALF, "10.8", ["--stronglyTyped"]),
        (HALF, "rtx", []),
        (PRODUCT, "10", []),
    ],
)
def test_each_release_gets_the_type_flags_that_it_has(fix, text, target, expected):
    assert flags(fix(text, target)) == expected


@pytest.mark.parametrize(("target", "program"), [("10", "trtexec"), ("rtx", "tensorrt_rtx")])
def test_the_program_is_the_targets_and_its_source_is_given(fix, target, program):
    result = fix(PRODUCT, target, "build")
    assert result.next_command.split()[0].endswith(program)
    assert result.next_note.startswith(f"{program} comes with")


def test_an_int8_input_keeps_its_type_in_trtexec_8(fix):
    text = """g (int8[4] q, float[4] x) => (float[4] y) <float s = {0.05}, int8 z = {0}> {
        d = DequantizeLinear(q, s, z) y = Add(d, x) }"""
    result = fix(text, "8.5", select=["name-nodes"])
    assert flags(result) == ["--int8", "--inputIOFormats=int8:chw,fp32:chw"]


def test_no_command_lets_trtexec_make_up_int8_ranges(fix):
    result = fix("g (int8[4] q) => (float[4] y) { y = Cast<to=1>(q) }", "8.5", select="name-nodes")
    assert result.next_command is None
    assert "made-up ranges" in result.next_note


@pytest.mark.parametrize("verify", ["none", "reference", "build"])
def test_a_shape_input_is_given_its_values(fix, verify):
    expected = ["--minShapes=size:2x3", "--optShapes=size:5x3", "--maxShapes=size:5x7"]
    assert flags(fix(EXPANDED, "10", verify, inputs=SIZES)) == expected


@pytest.mark.parametrize(
    ("body", "is_size"),
    [
        ("k = Add(n, one) y = Tile(x, k)", True),
        ("y = Slice(x, zero, n)", True),
        ("y, i = TopK(x, n)", True),
        ("p = Concat<axis=0>(n, n) y = Pad(x, p)", True),
        ("k = Squeeze(n) r = Range(first, k, first) y = Gather(x, r)", True),
        ("y = Gather(x, n)", False),
        ("s = Shape(n) y = Tile(x, s)", False),
    ],
)
def test_the_graph_and_the_parser_agree_on_shape_inputs(fix, body, is_size):
    text = f"""g (float[6] x, int64[1] n) => (float[K] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64 first = {{1}}> {{ {body} }}"""
    inputs = {"x": np.arange(6, dtype="f4"), "n": np.array([3])}
    for verify in ("none", "build"):
        assert ("--optShapes=n:3" in flags(fix(text, "10", verify, inputs=inputs))) == is_size


def test_shape_inputs_get_values_with_no_samples(fix):
    assert flags(fix(EXPANDED, "10"))[0].startswith("--minShapes=size:")


def test_a_colon_in_a_name_needs_nothing_and_a_comma_needs_polygraphy(fix):
    text = 'g (float[N] "{0}") => (float[N] y) {{ y = Relu("{0}") }}'
    assert "--optShapes=in:0:3" in flags(fix(text.format("in:0"), "10", shape={"in:0": [3]}))

    result = fix(text.format("a,b"), "10", shape={"a,b": [3]})
    assert result.next_command.startswith("polygraphy convert")
    assert {"a,b:[3]", "--tf32"} <= set(flags(result))
    assert "trtexec cannot be given the name 'a,b'" in result.next_note
    assert fix(text.format("a,b"), "rtx").next_command is None


def test_many_pins_become_a_wildcard_when_that_is_shorter(fix):
    mostly_wide = fix(chain(40, 1), "8.5", select="name-nodes")
    mostly_narrow = fix(chain(40, 60), "8.5", select="name-nodes")
    assert flags(mostly_wide)[-1] == "--layerPrecisions=*:fp32,/encoder/layers.0/narrow/Sin:fp16"
    assert flags(mostly_narrow)[-1].count("/wide/Tanh:fp32") == 40
    assert "*" not in mostly_narrow.next_command


AWKWARD = ["--onnx=my model.onnx", "--x=a:1,b:2", "$HOME", "50%", "it's", "*:fp32"]


def test_a_posix_shell_hands_over_each_word_as_it_is():
    command = shell.join(["printf", r"%s\n", *AWKWARD], "posix")
    done = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
    assert done.stdout.splitlines() == AWKWARD


@pytest.mark.parametrize(
    ("kind", "special"), [("powershell", '"`$HOME" "50%"'), ("cmd", '"$HOME" "50"^%""')]
)
def test_windows_shells_get_double_quotes(kind, special):
    expected = f'--o=C:\\m.onnx "--onnx=my model.onnx" "--x=a:1,b:2" {special} "it\'s" "*:fp32"'
    assert shell.join(["--o=C:\\m.onnx", *AWKWARD], kind) == expected


def test_a_worker_whose_engine_failed_is_replaced():
    with builder() as tensorrt:
        assert tensorrt.installation.version
        first = tensorrt.worker._process
        with pytest.raises(EngineFailure):
            tensorrt.run({})
        assert tensorrt._prepare().version
        assert first.poll() is not None and tensorrt.worker._process is not first


def test_a_missing_polygraphy_is_named():
    script = """
import sys
sys.modules["polygraphy"] = None
from tensorrt_worker import TensorRTWorker
TensorRTWorker().try_gpu()"""
    folder = ROOT / "onnxfix" / "runtime" / "workers"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True)
    assert b"needs Polygraphy 0.44 or later" in done.stderr


@pytest.mark.gpu
def test_tf32_is_off_only_when_the_proof_needs_it(fix):
    strict = fix(PRODUCT, own_target(), "run")
    loose = fix(PRODUCT, own_target(), "run", tolerance=0.01)
    assert (strict.verification.level, loose.verification.level) == ("run", "run")
    assert "--noTF32" in flags(strict)
    assert "--noTF32" not in flags(loose)


@pytest.mark.gpu
def test_tf32_goes_off_when_it_breaks_the_tolerance(fix):
    result = fix(PRODUCT, own_target(), "run", tolerance=1.1e-4)
    assert result.verification.level == "run"
    assert "--noTF32" in flags(result) or result.verification.steps[2].error <= 1.1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("text", "inputs"),
    [(QUANTISED, ()), (HALF, ()), (EXPANDED, SIZES), (chain(2, 2), ()), (chain(40, 1), ())],
    ids=["quantised", "half", "shape-input", "named-pins", "wildcard"],
)
def test_the_planned_engine_matches(fix, text, inputs):
    verification = fix(text, own_target(), "run", inputs=inputs).verification
    assert verification.level == "run", verification


@pytest.mark.gpu
def test_the_wildcard_holds_fp32_and_passes_over_shapes_and_booleans():
    model = parse("""g (float[N,4096] x) => (float[N,4096] y) <float big = {1e6}, float z = {0}> {
        a = Mul(x, big) p = Greater(a, z) n = Not(p) w = Where(n, a, big) s = Shape(x)
        r = Reshape(w, s) h = Cast<to=10>(x) [half] t = Tanh(h) f = Cast<to=1>(t)
        y = Add(r, f) }""")
    feeds = draw(model)
    (actual,) = run_engine(model, feeds, pins={"*": "fp32", "half": "fp16"}, tf32=True)
    x = feeds["x"]
    np.testing.assert_allclose(actual, np.where(x > 0, 1e6, x * 1e6) + np.tanh(x), 1e-4)

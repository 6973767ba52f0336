"""--bind, and --rename for inputs."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.shapes.networks import fixed, rules_of, shapes_of
from tests.support import assert_same, operators, parse, run

MERGED = parse("""
    g (float[batch,seq] x, float[batch,past] cache, bool[1] use_cache_branch)
    => (float[batch,?] y) {
        [choose] y = If(use_cache_branch) <
            then_branch = a () => (float[] p) { [append] p = Concat<axis=1>(cache, x) },
            else_branch = b () => (float[] q) { [start] q = Neg(x) }>
    }""")
SCALED = parse("""g (float[n,3] x, float[1,3] ratio, int32 steps) => (float[n,3] y) {
    [cast] f = Cast<to=1>(steps) [scale] s = Mul(x, ratio) [shift] y = Add(s, f) }""")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_merged_decoder_is_offered_bind():
    (found,) = (f for f in onnxfix.check(MERGED).findings if f.rule == "constant-input")
    assert found.severity == "warning" and "--bind use_cache_branch=true" in found.advice


@pytest.mark.parametrize(("word", "left"), [("true", ["Concat"]), ("False", ["Neg"])])
def test_a_bound_flag_leaves_one_branch(tmp_path, word, left):
    result, profile = fixed(MERGED, tmp_path, bind=f"use_cache_branch={word}")
    assert result.ok and not result.findings and not result.verification.notes
    assert operators(onnx.load(result.output)) == left and profile["cache"][0] == [1, 0]


@pytest.mark.parametrize("ratio", ["0.5", ".5,0.5,5e-1", "[[0.5, 0.5, 0.5]]", "ratio.npy"])
def test_a_value_is_a_number_a_list_or_a_file(cli, write, tmp_path, ratio):
    np.save(tmp_path / "ratio.npy", np.full((1, 3), 0.5))
    flags = ["--bind", f"ratio={ratio}", "--bind", "steps=2"]
    assert cli("apply", write(SCALED), "-o", "out.onnx", *flags).returncode == 0
    assert_same([X / 2 + 2], run(tmp_path / "out.onnx", {"x": X}))
    assert cli("check", "out.onnx", *flags).returncode == 0
    assert "bound value" in cli("verify", "model.onnx", "out.onnx").stdout


def test_a_config_file_finds_the_array_beside_it(cli, write, tmp_path):
    model = write(SCALED, "inner/model.onnx")
    np.save(model.parent / "ratio.npy", np.full((1, 3), 2.0))
    (model.parent / "onnxfix.toml").write_text('bind = { ratio = "ratio.npy", steps = 1 }\n')
    assert cli("apply", model, "-o", "out.onnx").returncode == 0
    assert_same([X * 2 + 1], run(tmp_path / "out.onnx", {"x": X}))
    assert "would overwrite --bind" in cli("apply", model, "-o", "inner/ratio.npy").stderr


def test_verify_needs_a_large_value_again():
    model = parse("g (float[100] x, float[100] w) => (float[100] y) { [a] y = Mul(x, w) }")
    weights = np.arange(100.0)
    bound = onnxfix.apply(model, bind={"w": weights}).proto
    with pytest.raises(onnxfix.InputError, match="pass the same --bind"):
        onnxfix.verify(model, bound)
    assert onnxfix.verify(model, bound, bind={"w": weights}).ok
    assert not onnxfix.verify(model, bound, bind={"w": weights + 1}).ok


@pytest.mark.parametrize(
    ("bind", "cause"),
    [
        ("ratio", "INPUT=VALUE"),
        ("ratio=half", "true, false, numbers"),
        ("ration=1", "Did you mean 'ratio'?"),
        ("ratio=1,2", "the model takes"),
        ("ratio=missing.npy", "cannot read"),
        ("ratio=null", "not one array of numbers"),
        ("steps=0.5", "int32 input cannot"),
        (["steps=1", "steps=2"], "two values"),
        ({"x": X, "ratio": 1, "steps": 1}, "no input"),
    ],
)
def test_a_bad_value_is_refused(bind, cause):
    with pytest.raises(onnxfix.InputError, match=cause.replace("?", r"\?")):
        onnxfix.apply(SCALED, bind=bind)


def test_a_bound_input_cannot_get_another_value():
    bound = onnxfix.apply(SCALED, bind="steps=2", verify="none").proto
    with pytest.raises(onnxfix.InputError, match="the constant 2 already"):
        onnxfix.apply(bound, bind="steps=3")


@pytest.mark.parametrize("name", ["x", "image"])
def test_sizes_and_samples_go_by_either_name(tmp_path, name):
    options = {"rename": {"x": "image", "y": "s"}, "bind": "steps=1", "max_shapes": f"{name}:9x3"}
    result, profile = fixed(SCALED, tmp_path, inputs={name: X, "ratio": X[:1]}, **options)
    graph = onnx.load(result.output).graph

    assert result.ok and profile["image"][2] == [9, 3]
    assert [*shapes_of(graph.input), *shapes_of(graph.output)] == ["image", "ratio", "s"]
    assert not rules_of(onnxfix.check(result.output, **options).findings)
    assert onnxfix.verify(SCALED, result.output).ok


@pytest.mark.parametrize("new", ["ratio", "y"])
def test_an_input_cannot_take_a_name_that_is_bound_to_another(new):
    with pytest.raises(onnxfix.InputError, match="already has an input or output"):
        onnxfix.apply(SCALED, rename={"x": new})


def test_the_html_report_follows_the_changed_inputs(cli, write, tmp_path):
    flags = ["--bind", "steps=2", "--rename", "x=image", "--report", "r.html"]
    assert cli("apply", write(SCALED), "-o", "out.onnx", *flags).returncode == 0
    assert "against the original" in (tmp_path / "r.html").read_text("utf-8")

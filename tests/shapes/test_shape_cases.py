"""The models in cases/shapes/, each with its right outcome."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.shapes.networks import admits, fixed, rules_of, shapes_of
from tests.support import ENGINE, ROOT, assert_same, build_failure, run

FOLDER = ROOT / "tests" / "cases" / "shapes"
# What each needs, for an engine that matches.
OPTIONS = {
    "anchors-baked-dynamic-size": {},
    "batch-baked-in-reshape": {},
    "batch-baked-with-wildcard": {"dynamic_batch": True},
    "float-size-input": {"unsafe": True},
    "gqa-symbolic-head-dim": {},
    "int-size-input": {},
    "leaked-normalization": {},
    "mask-length-sum": {},
    "parallel-strides": {},
    "question-mark-dims": {},
    "static-batch-wanted-dynamic": {"dynamic_batch": True},
    "volume-over-2-31": {},
}


def case(name):
    (path,) = FOLDER.glob(f"{name}.onnx*")
    return (
        onnx.parser.parse_model(path.read_text("utf-8"))
        if "txt" in path.suffix
        else onnx.load(path)
    )


def images(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def test_every_case_has_an_outcome():
    assert {path.stem for path in FOLDER.glob("*.onnx*")} == set(OPTIONS)


@pytest.mark.parametrize("name", OPTIONS)
def test_it_builds(name, tmp_path):
    result, _ = fixed(case(name), tmp_path, verify="build", **OPTIONS[name])
    assert result.ok and not any("covers only" in note for note in result.verification.notes)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIONS)
def test_the_engine_matches(name):
    result = onnxfix.apply(case(name), verify="run", **OPTIONS[name] | ENGINE)
    assert result.ok, result
    assert not any("covers only" in note for note in result.verification.notes)


def test_question_marks_get_names_of_their_own(tmp_path):
    model, feeds = case("question-mark-dims"), {"x": images(1, 3, 32, 48)}
    assert build_failure(model, feeds)
    found = onnxfix.diagnose(model, inputs=feeds).first_divergence
    assert found.node is None and "'?'" in found.detail

    result = onnxfix.apply(model, verify="none")
    assert len(set(shapes_of(result.proto.graph.input)["x"])) == 4
    assert build_failure(result.proto, feeds) is None


@pytest.mark.parametrize(
    ("name", "rule"),
    [("batch-baked-in-reshape", "baked-batch"), ("batch-baked-with-wildcard", "folded-batch")],
)
def test_a_baked_batch_is_named_and_freed(name, rule):
    model, batch = case(name), images(4, 3, 16, 16)
    checked = onnxfix.check(model)
    (found,) = checked.findings
    assert (checked.exit_code, found.rule, found.operator) == (1, rule, "Reshape")
    assert "'s' = [1, " in found.message
    assert onnxfix.check(model, dim="batch=1").ok

    freed = onnxfix.apply(model, **OPTIONS[name]).proto
    parts = [run(model, {"images": item[None]})[0] for item in batch]
    assert_same([np.concatenate(parts)], run(freed, {"images": batch}))
    assert not onnxfix.check(freed).findings


def test_a_folded_batch_is_not_repaired_unasked(tmp_path):
    result, profile = fixed(case("batch-baked-with-wildcard"), tmp_path)
    assert not result.changes and "--dynamic-batch" in result.findings[0].advice
    assert profile["images"] == [[1, 3, 16, 16]] * 3


def test_baked_anchors_are_named_and_verified_at_their_size(tmp_path):
    result, profile = fixed(case("anchors-baked-dynamic-size"), tmp_path)
    (found,) = result.findings
    assert (found.rule, found.severity) == ("baked-size", "warning")
    assert "height = 64, width = 64" in found.message and "'grid'" in found.message
    assert {tuple(row[2:]) for row in profile["images"]} == {(64, 64)}


@pytest.mark.parametrize(
    "options", [{"dim": "height=32:64:128"}, {"max_shapes": "images:1x3x128x128"}]
)
def test_baked_anchors_take_no_other_size(options):
    with pytest.raises(onnxfix.InputError, match="only at or near 64"):
        onnxfix.apply(case("anchors-baked-dynamic-size"), **options)


def test_the_values_of_a_size_input_are_printed(tmp_path):
    _, profile = fixed(case("int-size-input"), tmp_path, inputs=FOLDER / "int-size-input.npz")
    assert profile["original_size"] == [[30, 45]] * 3


@pytest.mark.parametrize("target", ["rtx", "8.5"])
def test_a_float_size_is_a_finding_with_two_cures(target):
    model, feeds = case("float-size-input"), dict(np.load(FOLDER / "float-size-input.npz"))
    found = next(f for f in onnxfix.check(model, target=target).findings if f.fix == "unsafe")
    assert "--bind original_size=" in found.message and build_failure(model, feeds)

    whole = onnxfix.apply(model, target=target, unsafe=True, inputs=feeds, verify="build")
    bound = onnxfix.apply(model, target=target, bind="original_size=30,45", verify="build")
    assert whole.ok and bound.ok
    integers = feeds | {"original_size": np.array([30, 45], np.int32)}
    assert_same(run(model, feeds), run(whole.proto, integers))
    assert_same(run(model, feeds), run(bound.proto, {"masks": feeds["masks"]}))


def test_a_tensor_past_2_31_is_named_from_shapes_alone():
    result = onnxfix.check(case("volume-over-2-31"), max_shapes="x:1x3x2560x2560")
    (found,) = result.findings
    assert result.exit_code == 1 and "'u'" in found.message
    assert "H = 1448, W = 1448" in found.advice


def test_a_sum_in_a_name_is_evaluated(tmp_path):
    _, profile = fixed(case("mask-length-sum"), tmp_path)
    rows = zip(profile["x"], profile["cache"], profile["attention_mask"], strict=True)
    assert all(x[1] + cache[1] == mask[1] for x, cache, mask in rows)


def test_a_head_size_is_inferred(tmp_path):
    _, profile = fixed(case("gqa-symbolic-head-dim"), tmp_path)
    assert [row[3] for row in profile["past_key"]] == [24] * 3
    assert admits(profile, q=(1, 1, 48), past_key=(1, 1, 9, 24), attention_mask=(1, 10))


def test_strides_of_side_branches_are_not_multiplied(tmp_path):
    _, profile = fixed(case("parallel-strides"), tmp_path)
    assert profile["x"][0] == [1, 1, 8, 8] and admits(profile, x=(1, 1, 512, 512))
    assert max(profile["x"][1]) < 128


def test_leaked_constants_are_a_warning_that_bind_cures():
    model = case("leaked-normalization")
    leaked = [f for f in onnxfix.check(model).findings if f.rule == "constant-input"]
    assert [(f.severity, "--bind" in f.advice) for f in leaked] == [("warning", True)] * 2

    names = [value.name for value in model.graph.input[1:]]
    result = onnxfix.apply(model, bind=dict.fromkeys(names, (0.4, 0.5, 0.6)))
    assert result.ok and "constant-input" not in rules_of(result.findings)
    assert [value.name for value in result.proto.graph.input] == ["image"]

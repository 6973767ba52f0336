"""The models in cases/unsound/, on which a wrong result could pass for a proved one."""

import numpy as np
import pytest

import onnxfix
from tests.support import ENGINE, assert_same, error, rewrite, run, run_engine
from tests.test_cases import FOLDER, case

# The options under which a rule might take something for granted.
KEPT_EXACT = {
    "declared-rank-nonzero": {},
    "declared-rank-norm": {},
    "mask-unknown-dims": {},
    "overridable-weight": {"ignore": ["initializer-inputs"]},
}
PAIRS = ("index0", "masked-logits", "seq-longer")


def test_every_case_has_an_outcome():
    names = {path.stem for path in FOLDER.glob("unsound/*.onnxtxt")}
    pairs = {f"{name}-{side}" for name in PAIRS for side in "ab"}
    assert names == {*KEPT_EXACT, *pairs, "squeeze-axes", "masked-logits-fp16", "false-proof"}


@pytest.mark.parametrize("target", ["8.5", "10", "11", "rtx"])
@pytest.mark.parametrize("name", KEPT_EXACT)
def test_the_rules_alone_keep_the_results(name, target):
    model, feeds = case(name)
    assert_same(run(model, feeds), run(rewrite(model, target, **KEPT_EXACT[name]).proto, feeds))


@pytest.mark.parametrize("name", KEPT_EXACT)
def test_the_result_is_verified_and_trusts_no_declaration(name):
    result = onnxfix.apply(case(name)[0], target="rtx", **KEPT_EXACT[name])
    assert (result.exit_code, result.verification.level) == (0, "build")
    # A fused norm says that its axis must not be empty, and verification confirms it.
    assert all("never empty" in f.message or "[2, 0, 3]" in f.message for f in result.findings)


@pytest.mark.parametrize("name", PAIRS)
def test_two_different_models_fail_in_either_order(name):
    first, second = (case(f"{name}-{side}")[0] for side in "ab")
    assert onnxfix.verify(first, first, verify="reference").ok
    for pair in ((first, second), (second, first)):
        assert onnxfix.verify(*pair, verify="reference").verification.failure


def test_a_squeeze_states_what_it_assumes_and_where_that_fails():
    model, _ = case("squeeze-axes")
    result = onnxfix.apply(model, target="10")
    assumed, evidence = result.findings

    assert result.ok and assumed.rule == "squeeze-axes" and "never 1" in assumed.message
    assert evidence.rule == "edge-size" and "[1, 1, 4]" in evidence.message
    assert assumed in onnxfix.check(model, target="10").findings
    assert not onnxfix.verify(model, result.proto, verify="reference").ok


def test_an_assumption_that_the_given_shapes_break_is_undone():
    shapes = {"min_shapes": "x:1x1x4", "max_shapes": "x:4x1x4"}
    result = onnxfix.apply(case("squeeze-axes")[0], target="10", verify="reference", **shapes)
    assert [undone.rule for undone in result.undone] == ["squeeze-axes"]


def test_logits_beside_a_mask_survive_fp16():
    model, feeds = case("masked-logits-fp16")
    result = onnxfix.apply(model, target="rtx", precision="fp16")
    (want,), (got,) = run(model, feeds), run(result.proto, feeds)

    assert result.ok and error(want[:, :3], got[:, :3]) < 0.01
    np.testing.assert_allclose(got[:, 3], -1e9, rtol=0.01)


def test_a_model_that_tf32_alone_ruins_is_built_without_it(tmp_path):
    model, _ = case("masked-logits-fp16")
    for level in ("reference", "build"):
        result = onnxfix.apply(model, tmp_path / "out.onnx", precision="fp16", verify=level)
        assert "--noTF32" in result.next_command
        assert any("TF32" in note and "must be off" in note for note in result.verification.notes)


@pytest.mark.gpu("8.5")
def test_logits_beside_a_mask_survive_on_an_engine():
    model, feeds = case("masked-logits-fp16")
    result = onnxfix.apply(model, precision="fp16", verify="reference", **ENGINE)
    (want,), (got,) = run(model, feeds), run_engine(result.proto, feeds)
    assert error(want[:, :3], got[:, :3]) < 0.01


@pytest.mark.gpu("8.5")
@pytest.mark.xfail(reason="some builds of TensorRT 8.5 store -1e9 as -65504", raises=AssertionError)
def test_a_mask_in_an_output_survives_on_an_engine():
    result = onnxfix.apply(case("masked-logits-fp16")[0], precision="fp16", verify="run", **ENGINE)
    assert result.verification.level == "run"


def test_a_range_that_an_input_can_leave_is_not_called_proved():
    ranges = onnxfix.apply(case("false-proof")[0], precision="fp16", verify="none").precision.ranges
    assert ranges.assumed and not ranges.proved

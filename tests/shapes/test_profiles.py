"""The printed profile, the sizes that are compared, and sizes that are refused."""

import numpy as np
import pytest

import onnxfix
from benchmarks.decoding import STEPS, decode
from tests.precision.graphs import normal, with_weights
from tests.shapes.networks import admits, decoder, fixed, rules_of, unet
from tests.support import ENGINE, parse

CACHE = "past_key_values.0.key"
RELU = parse("g (float[batch,4] x) => (float[batch,4] y) { [a] y = Relu(x) }")


def call(batch, past, seq):
    return {
        "input_ids": (batch, seq),
        "attention_mask": (batch, past + seq),
        CACHE: (batch, 1, past, 8),
    }


@pytest.mark.parametrize("verify", ["build", "none"])
def test_a_decoders_example_admits_a_prompt_and_a_step(tmp_path, verify):
    result, profile = fixed(decoder(), tmp_path, verify=verify)
    assert result.ok and "only an example: choose batch, seq, past with --dim" in result.next_note
    assert admits(profile, **call(1, 0, 100)) and admits(profile, **call(1, 100, 1))


def test_three_flags_size_every_input(tmp_path):
    result, profile = fixed(decoder(), tmp_path, dim=["batch=1:2:4", "seq=1:8:64,past=0:16:128"])
    assert result.verification.level != "reference" and "example" not in result.next_note
    assert profile["attention_mask"] == [[1, 1], [2, 24], [4, 192]]
    assert profile[CACHE] == [[1, 1, 0, 8], [2, 1, 16, 8], [4, 1, 128, 8]]


def test_a_size_for_one_input_carries_to_the_others(tmp_path):
    _, profile = fixed(decoder(), tmp_path, shape="input_ids:3x5,attention_mask:3x12")
    assert profile[CACHE] == [[3, 1, 7, 8]] * 3


def test_each_part_of_a_sum_may_take_all_of_it(tmp_path):
    result, profile = fixed(decoder(), tmp_path, dim={"past + seq": (1, 32, 100)})
    assert result.ok and profile["attention_mask"][2][1] == 100
    assert admits(profile, **call(1, 0, 100)) and admits(profile, **call(1, 99, 1))


def test_independent_maxima_are_built_as_given(tmp_path):
    given = {"input_ids": [2, 64], "attention_mask": [2, 100], CACHE: [2, 1, 100, 8]}
    result, profile = fixed(decoder(), tmp_path, max_shapes=given)
    assert result.ok and result.verification.status("build") == "passed"
    assert {name: rows[2] for name, rows in profile.items()} == given
    assert profile["attention_mask"][1][1] == profile["input_ids"][1][1] + profile[CACHE][1][2]


@pytest.mark.parametrize("verify", ["build", "none"])
def test_without_a_minimum_it_is_the_smallest_that_works(tmp_path, verify):
    _, profile = fixed(unet(), tmp_path, max_shapes="x:8x3x64x96", verify=verify)
    assert profile["x"] == [[1, 3, 8, 8], [8, 3, 64, 96], [8, 3, 64, 96]]


def test_one_shape_stays_one_shape(tmp_path):
    assert fixed(unet(), tmp_path, shape="x:2x3x16x24")[1]["x"] == [[2, 3, 16, 24]] * 3


@pytest.mark.parametrize("verify", ["build", "none"])
def test_the_profile_covers_samples_that_are_not_compared(tmp_path, verify):
    samples = [{"x": np.ones((rows, 4), np.float32)} for rows in (*[2] * 20, 50, 3)]
    result, profile = fixed(RELU, tmp_path, inputs=samples, verify=verify)
    assert (profile["x"][0], profile["x"][2]) == ([1, 4], [50, 4])
    assert "example" not in result.next_note


def test_a_minimum_that_only_onnxruntime_knows_of_is_found_by_trying(tmp_path):
    model = parse("""g (float[1,n] x) => (float[] y) <int64[1,2] at = {0, 1}> {
        [pick] y = GatherElements<axis=1>(x, at) }""")
    result, profile = fixed(model, tmp_path)
    assert result.ok and profile["x"][0] == [1, 2]


def test_a_size_at_which_a_squeeze_drops_the_batch_stays_out_of_the_profile(tmp_path):
    model = parse("g (float[N,1,4] x) => (float[N,4] y) { [a] y = Squeeze(x) }")
    result, profile = fixed(model, tmp_path, target="10", max_shapes="x:8x1x4")
    assert result.ok and profile["x"][0] == [2, 1, 4]


def test_a_candidate_that_fails_at_the_smallest_size_gets_a_narrower_profile():
    static = parse("g (float[2,4] x) => (float[2,4] y) { [a] y = Relu(x) }")
    result = onnxfix.verify(RELU, static, inputs={"x": np.ones((2, 4), np.float32)})
    assert result.ok and any("covers only" in note for note in result.verification.notes)


def scaling_up(side):
    """As a detector does, it resizes its image so that the shorter side has a fixed length."""
    text = f"""g (float[1,8,h,w] x) => (float[] y)
        <float side = {{{side}}}, int64[2] first = {{1, 8}}> {{
        sides = Shape<start=2>(x) floats = Cast<to=1>(sides) least = ReduceMin(floats)
        scale = Div(side, least) scaled = Mul(floats, scale) whole = Cast<to=7>(scaled)
        sizes = Concat<axis=0>(first, whole) large = Resize<mode="linear">(x, "", "", sizes)
        a = Conv(large, k) b = MaxPool<kernel_shape=[2,2]>(a) y = GlobalMaxPool(b) }}"""
    return with_weights(text, k=normal(2, 8, 1, 1))


@pytest.mark.parametrize(("side", "is_narrowed"), [(30, True), (8, False)])
def test_a_minimum_that_would_cost_gigabytes_stays_out_of_the_profile(tmp_path, side, is_narrowed):
    result, profile = fixed(scaling_up(side), tmp_path, target="rtx", verify="build")
    assert result.ok and (profile["x"][0] != [1, 8, 1, 1]) == is_narrowed
    assert any("GiB of GPU memory" in note for note in result.verification.notes) == is_narrowed


def test_a_match_at_lengths_of_one_is_no_proof():
    model = parse("""g (float[1,a] x, float[1,total] mask) => (float[] y) {
        at = NonZero(x) twice = Concat<axis=1>(at, at) keys = Cast<to=1>(twice)
        [hide] y = Mul(keys, mask) }""")
    result = onnxfix.verify(model, model, verify="reference")
    assert result.verification.level == "none" and "at 1" in result.verification.steps[0].detail


def test_a_large_maximum_is_compared_at_a_size_that_fits_in_memory(tmp_path):
    result, profile = fixed(unet(), tmp_path, max_shapes="x:64x3x3200x3200")
    assert result.ok and profile["x"][2] == [64, 3, 3200, 3200]
    assert any("the comparisons reach" in note for note in result.verification.notes)


@pytest.mark.parametrize(("target", "severity"), [("8.5", "error"), ("10", "warning")])
def test_from_release_10_only_some_layers_refuse_a_huge_tensor(target, severity):
    model = parse("g (float[1,n,1] x, float[1,1,n] z) => (float[] y) { [a] y = MatMul(x, z) }")
    (found,) = onnxfix.check(model, target=target, dim="n=1:8:100000").findings
    assert (found.rule, found.severity) == ("tensor-volume", severity)
    assert "n = 46340" in found.advice
    assert not onnxfix.check(model, target=target, dim="n=1:8:46340").findings


@pytest.mark.parametrize(
    ("model", "flags", "causes"),
    [
        (unet(), ["--dim", "height"], ["NAME=N"]),
        (unet(), ["--dim", "height=8:16"], ["MIN:OPT:MAX"]),
        (unet(), ["--dim", "height=-8"], ["MIN:OPT:MAX"]),
        (unet(), ["--dim", "height=64:32:8"], ["must grow"]),
        (unet(), ["--dim", "height=8", "--dim", "height=16"], ["two different sizes"]),
        (unet(), ["--dim", "hight=8"], ["Did you mean 'height'?", "'width' (a multiple of 8"]),
        (unet(), ["--dim", "height=20"], ["Add node 'skip'", "'height' (a multiple of 8"]),
        (unet(), ["--dim", "height=4:16:32"], ["AveragePool node 'deeper'", "at least 8"]),
        (unet(), ["--dim", "channels=4"], ["Conv node 'stem'", "'batch'"]),
        (unet(), ["--dim", "batch=2", "--shape", "x:1x3x8x8"], ["1 and 2", "'batch'"]),
        (unet(), ["--shape", "x:1x3x8"], ["the model takes", "'height'"]),
        (decoder(), ["--dim", "seq=4,past=2,past + seq=9"], ["'past + seq' comes to 6"]),
        (decoder(), ["--shape", "input_ids:1x4,attention_mask:2x4"], ["'batch' is 1 in"]),
        (decoder(), ["--dim", "seq=4,past=2,past + seq=1"], ["'past + seq'"]),
    ],
)
@pytest.mark.parametrize("verb", ["apply", "check"])
def test_a_bad_size_is_refused_with_the_constraint(
    cli, write, tmp_path, verb, model, flags, causes
):
    done = cli(verb, write(model), *(["-o", "out.onnx"] if verb == "apply" else []), *flags)
    assert done.returncode == 2 and not (tmp_path / "out.onnx").exists()
    assert all(cause in done.stderr for cause in causes), done.stderr


def test_check_leaves_out_shapes_that_are_meant_for_another_model():
    assert onnxfix.check(RELU, max_shapes="image:8x3x64x64").ok


@pytest.mark.parametrize(
    "written", ['"batch=1:2:4"', '{ batch = "1:2:4" }', "{ batch = [1, 2, 4] }"]
)
def test_a_config_file_gives_dimensions(cli, write, tmp_path, written):
    (tmp_path / "onnxfix.toml").write_text(f"dim = {written}\n")
    done = cli("apply", write(RELU), "-o", "out.onnx", "--verify", "none")
    assert "--minShapes=x:1x4 --optShapes=x:2x4 --maxShapes=x:4x4" in done.stdout


def test_axes_of_one_name_that_the_samples_show_to_differ_get_their_own(tmp_path):
    model = parse("""g (float[n,2] x, float[n,2] z) => (float[?,2] y) {
        [join] y = Concat<axis=0>(x, z) }""")
    sample = {"x": np.ones((2, 2), np.float32), "z": np.ones((5, 2), np.float32)}
    result, _ = fixed(model, tmp_path, inputs=sample)
    assert rules_of(result.changes) == ["distinct-dimensions"]
    assert result.verification.status("build") == "passed"
    assert not fixed(model, tmp_path)[0].changes


def test_a_mask_that_is_named_like_the_tokens_gets_its_own_name(tmp_path):
    model = parse("""g (float[1,seq] x, float[1,past] cache, float[1,seq] mask) => (float[1,?] y) {
        [join] all = Concat<axis=1>(cache, x) [hide] y = Mul(all, mask) }""")
    result, profile = fixed(model, tmp_path)
    assert rules_of(result.changes) == ["distinct-dimensions"] and result.ok
    assert admits(profile, x=(1, 1), cache=(1, 9), mask=(1, 10))


@pytest.mark.gpu
def test_an_engine_with_the_printed_profile_matches_over_a_prompt_and_eight_steps(write):
    result, errors = decode(write(decoder()), **ENGINE)
    assert result.verification.level == "run"
    assert len(errors) == 1 + STEPS and max(errors) < 3e-3


def test_a_lone_image_that_is_resized_first_is_tried_at_modest_sizes(tmp_path):
    model = parse("""
        g (float[3,H,W] x) => (float[1,3,2,2] y)
        <int64[1] first = {0}, int64[4] sizes = {1, 3, 8, 8}> {
            batch = Unsqueeze(x, first)
            square = Resize<mode = "linear">(batch, , , sizes)
            y = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(square)
        }""")
    _, profile = fixed(model, tmp_path)
    assert profile["x"] == [[3, 1, 1], [3, 64, 80], [3, 512, 512]]

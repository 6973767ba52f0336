"""A borderline selection passes, and a fault in or around a selection fails."""

import numpy as np
import pytest

import onnxfix
from tests.support import ENGINE, at_opset, rewrite
from tests.verification.detectors import changed, detector, pictures, suppressed
from tests.verification.simulated_engine import run_step

REPLAYED = "when they are replayed"
# In `NUDGED` the scores are off by a fifth of the tolerance, which takes the second over 0.5.
THRESHOLD = """g (float[6] x) => (float[K] y) <float gain = {1.0}, float least = {0.5}> {
    scores = Mul(x, gain) is_kept = Greater(scores, least) y = Compress(scores, is_kept) }"""
NUDGED = ("gain = {1.0}", "gain = {1.00002}")
SCORES = {"x": np.float32([0.9, 0.499995, 0.1, 0.7, 0.52, 0.2])}
SUPPRESSION = """g (float[1,4,4] b, float[1,1,4] s) => (int64[K,3] y)
    <float gain = {1.0}, int64[1] most = {9}, float[1] overlap = {0.5}> {
    boxes = Mul(b, gain) scores = Mul(s, gain)
    y = NonMaxSuppression(boxes, scores, most, overlap) }"""
GUARDED = f"""g (float[1,4,4] b, float[1,1,4] s) => (int64[K] y) <float gain = {{1.0}},
    int64[1] most = {{9}}, float[1] overlap = {{0.5}}, int64[1] zero = {{0}}, int64[1] one = {{1}},
    int64[1] two = {{2}}, int64[2] lane = {{0, 1}}, int64 none = {{0}}> {{
    wide = Mul(b, gain) boxes = Squeeze(wide, zero) all = Mul(s, gain) scores = Squeeze(all, lane)
    {suppressed("boxes", "scores", "overlap", "y")} }}"""
# The second box overlaps the first by 0.49999, and the fourth the third by 0.49.
BOXES = {
    "b": np.float32([[[0, 0, 1, 1], [0, 0, 1, 0.49999], [2, 2, 3, 3], [2, 2, 3, 2.49]]]),
    "s": np.float32([[[0.9, 0.8, 0.7, 0.6]]]),
}


def reference(text, changes, inputs, **options):
    original, candidate = at_opset(17, text), at_opset(17, changed(text, *changes))
    found = onnxfix.verify(original, candidate, verify="reference", inputs=inputs, **options)
    return found.verification.steps[0]


def test_a_score_within_the_error_of_its_threshold_may_go_either_way():
    step = reference(THRESHOLD, NUDGED, SCORES)
    assert step.status == "passed" and step.error < 1e-4 and REPLAYED in step.detail
    assert "compared directly, output 'y' has shape [4], not [3]" in step.detail


@pytest.mark.parametrize(
    "changes",
    [
        ("gain = {1.0}", "gain = {1.0003}"),
        ("least = {0.5}", "least = {0.53}"),
        ("least = {0.5}", "least = {0.49999}"),
        (*NUDGED, "Greater", "Less"),
        (*NUDGED, "y = Compress(scores, is_kept)", "z = Compress(scores, is_kept) y = Sqrt(z)"),
    ],
)
def test_any_other_change_at_a_threshold_fails(changes):
    assert reference(THRESHOLD, changes, SCORES).status == "failed"


def test_the_scores_are_held_to_the_tolerance_of_the_output_that_they_decide():
    changes = ("gain = {1.0}", "gain = {1.003}")
    assert reference(THRESHOLD, changes, SCORES, tolerance="y=0.01").status == "passed"
    assert reference(THRESHOLD, changes, SCORES, tolerance="y=0.001").status == "failed"


def test_a_test_of_the_inputs_themselves_is_never_borderline():
    text = changed(THRESHOLD, "Greater(scores", "Greater(x")
    assert reference(text, (*NUDGED, "Greater(x", "Greater(scores"), SCORES).status == "failed"


def test_an_empty_selection_is_judged_by_its_scores():
    low = {"x": SCORES["x"] / 10}
    step = reference(THRESHOLD, NUDGED, low)
    assert step.status == "passed" and "the selection itself was not exercised" in step.detail
    assert reference(THRESHOLD, ("gain = {1.0}", "gain = {1.1}"), low).status == "failed"


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        (("{0.5}", "{0.49998}"), None),
        (("{0.5}", "{0.48}"), "takes box 2 in place of box 1"),
        (("{9}", "{3}"), "drops box 3, which should be kept"),
    ],
)
@pytest.mark.parametrize("text", [SUPPRESSION, GUARDED], ids=["bare", "in an If"])
def test_only_an_overlap_at_the_threshold_may_go_either_way(text, changes, fault):
    inputs = BOXES if fault is None else {**BOXES, "b": BOXES["b"] ** 1.01}
    step = reference(text, changes, inputs)
    assert step.status == ("failed" if fault else "passed") and (fault or REPLAYED) in step.detail


def test_a_suppression_that_is_skipped_is_not_checked():
    kept = "big = Squeeze(all, lane) is_big = Greater(big, gain) scores = Compress(big, is_big)"
    text = changed(GUARDED, "scores = Squeeze(all, lane)", kept)
    assert reference(text, NUDGED, BOXES).status == "passed"


RANKING = """g (float[6] x, float[6] names) => (float[2] y) <int64[1] k = {2}, float gain = {1.0},
    int64[6] back = {5, 4, 3, 2, 1, 0}, int64 last = {5}> {
    scores = Mul(x, gain) best, top = TopK(scores, k) y = Gather(names, top) }"""
LAST_OF_EQUALS = (
    "best, top = TopK(scores, k)",
    "r = Gather(scores, back) best, at = TopK(r, k) top = Sub(last, at)",
)


def test_only_an_engine_may_order_equal_scores_its_own_way(write):
    inputs = {"x": np.float32([1, 5, 3, 3, 2, 0]), "names": np.arange(6, dtype="f")}
    assert reference(RANKING, LAST_OF_EQUALS, inputs).status == "failed"
    paths = write(RANKING, "a.onnx"), write(changed(RANKING, *LAST_OF_EQUALS), "b.onnx")
    assert run_step(*paths, inputs=inputs)[0].status == "passed"
    wrong = write(changed(RANKING, *LAST_OF_EQUALS, "last = {5}", "last = {4}"), "c.onnx")
    assert run_step(paths[0], wrong, inputs=inputs)[0].status == "failed"


def test_rows_with_equal_scores_may_change_places_in_the_engine_without_probes(write):
    text = changed(RANKING, "(float[2] y)", "(float[3] y, float[3] best)", "k = {2}", "k = {3}")
    paths = write(text, "a.onnx"), write(changed(text, *LAST_OF_EQUALS), "b.onnx")
    inputs = {"x": np.float32([1, 5, 3, 3, 2, 0]), "names": np.arange(6, dtype="f")}
    assert run_step(paths[0], *paths, inputs=inputs)[0].status == "passed"
    upturned = ("y = Gather(names, top)", "z = Gather(names, top) y = Gather(z, turn)")
    wrong = write(changed(text, *upturned, "int64 last", "int64[3] turn = {2,1,0}, int64 last"))
    assert run_step(paths[0], paths[0], wrong, inputs=inputs)[0].status == "inconclusive"


# As Keypoint R-CNN does, it computes from the heat maps and only then takes their maxima.
PEAKS = """g (float[200,50] x) => (float[1,200] y) <float gain = {1.0}, int64 once = {1},
    float tilt = {0.0}, bool go = {1}> {
    heat = Mul(x, gain)
    y = Loop(once, go) <body = b (int64 i, bool going) => (bool again, float[200] found) {
        again = Identity(going) ramp = CumSum(heat, once) lift = Mul(ramp, tilt)
        tilted = Add(heat, lift) at = ArgMax<axis=1, keepdims=0>(tilted)
        found = Cast<to=1>(at) }> }"""


@pytest.mark.parametrize(("tilt", "status"), [("2e-6", "passed"), ("-1e-2", "failed")])
def test_near_ties_inside_a_loop_are_measured(tilt, status):
    x = np.random.default_rng(0).uniform(0.1, 0.9, (200, 50)).astype("f")
    x[:, 30] = 1.01
    x[:3, 31] = 1.01 + np.float32([-1e-6, 3e-6, 4e-6])
    step = reference(PEAKS, ("{0.0}", f"{{{tilt}}}"), {"x": x})
    assert step.status == status and ("near ties" in step.detail) == (status == "passed")


INDEXING = """g (float[4] x, float[4000] table) => (float[4] y) <float gain = {1.0}> {
    place = Mul(x, gain) whole = Floor(place) index = Cast<to=7>(whole)
    y = Gather(table, index) }"""
HALVED = ("place = Mul(x, gain)", "h = Cast<to=10>(x) place = Cast<to=1>(h)")


@pytest.mark.parametrize(("first", "status"), [(20.999, "passed"), (3001.1, "failed")])
def test_a_rounded_number_may_cross_a_near_step_but_not_lose_its_units(first, status):
    inputs = {"x": np.float32([first, 3.5, 9.5, 50.5]), "table": np.sin(np.arange(4000, dtype="f"))}
    assert reference(INDEXING, HALVED, inputs).status == status


def test_a_cut_may_magnify_the_error_of_an_earlier_one():
    text = """g (float[4] x) => (float[K] y) <float gain = {1.0}, float least = {0.5}> {
        sides = Mul(x, gain) is_kept = Greater(sides, least) wide = Compress(sides, is_kept)
        room = Sub(wide, least) scale = Log(room) y = Floor(scale) }"""
    inputs = {"x": np.float32([0.9, 0.499995, 0.1, 7])}
    assert reference(text, NUDGED, inputs).status == "passed"
    wrong = (*NUDGED, "Log(room)", "Log(wide)")
    assert reference(text, wrong, inputs).status == "failed"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("detector") / "original.onnx"
    path.write_bytes(detector().SerializeToString())
    return path


@pytest.mark.parametrize("is_lowered", [False, True])
def test_a_noisy_engine_of_a_two_stage_detector_passes(original, write, is_lowered):
    candidate = write(rewrite(original).proto) if is_lowered else original
    step, builds = run_step(original, candidate, inputs=pictures())
    assert (step.status, builds) == ("passed", 1) and REPLAYED in step.detail


FAULTS = {
    "first overlap": (" overlap = {0.5}", " overlap = {0.45}"),
    "last overlap": ("last_overlap = {0.3}", "last_overlap = {0.33}"),
    "score threshold": ("least = {0.275}", "least = {0.28}"),
    "dropped box": ("Slice(kept, zero, shown)", "Slice(kept, one, shown)"),
    "shifted boxes": ("stretch = {1.0}", "stretch = {1.015}"),
    "labels": ("first_label = {1}", "first_label = {0}"),
    "levels": ("highest = {2}", "highest = {1}"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_engine_fails(original, write, fault):
    step, builds = run_step(original, write(detector(*FAULTS[fault])), inputs=pictures())
    assert (step.status, builds) == ("failed", 1)


@pytest.mark.parametrize(
    ("changes", "status"),
    [(FAULTS["dropped box"], "inconclusive"), (("stretch = {1.0}", "stretch = {1.5}"), "failed")],
)
def test_an_engine_that_is_right_only_with_probes_does_not_pass(original, write, changes, status):
    step, _ = run_step(original, original, write(detector(*changes)), inputs=pictures())
    assert step.status == status and "an engine with probes is right" in step.detail


@pytest.mark.parametrize(
    ("other", "status"),
    [
        ([0.9, 0.3, 0.1, 0.7, 0.6, 0.2], "passed"),
        ([0.9, 0.3, 0.1, 0.7, 0.6], "inconclusive"),
        ([0.1, 0.3, 0.1, 0.2, 0.4, 0.2], "inconclusive"),
        ([0.8, 0.499995, 0.1, 0.7, 0.6, 0.2], "inconclusive"),
    ],
    ids=["agrees", "of another shape", "selects nothing", "differs too"],
)
def test_a_flip_without_probes_needs_another_sample_on_the_same_kernels(write, other, status):
    text = changed(THRESHOLD, "float[6]", "float[N]")
    original, unprobed = write(text, "a.onnx"), write(changed(text, *NUDGED), "b.onnx")
    inputs = [SCORES, {"x": np.float32(other)}]
    step, _ = run_step(original, original, unprobed, inputs=inputs)
    assert step.status == status
    assert ("selects otherwise on 1 of the samples" in step.detail) == (status == "passed")


def test_a_detector_converts_to_fp16_and_a_faulty_one_is_caught(original, write):
    options = {"verify": "reference", "inputs": pictures(), "target": "10"}
    result = onnxfix.apply(original, precision="fp16", **options)
    assert result.ok and result.precision.converted and not result.precision.promoted
    assert REPLAYED in result.verification.steps[0].detail
    assert not any("loses its digits" in note for note in result.verification.notes)
    other = write(detector(*FAULTS["last overlap"]))
    assert onnxfix.verify(other, result.proto, **options).verification.failure


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_engine_of_a_two_stage_detector_is_verified(original, precision):
    result = onnxfix.apply(original, precision=precision, inputs=pictures(), **ENGINE)
    assert result.verification.level == "run", result.verification.steps

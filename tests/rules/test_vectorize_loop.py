"""The Loops over boxes that torchvision and tf2onnx write, cut down."""

import numpy as np
import pytest

from tests.rules.tensors import advice
from tests.support import (
    assert_fixes,
    assert_same,
    at_opset,
    build_failure,
    operators,
    rewrite,
    run,
    run_engine,
)

CONSTANTS = """int64[1] c0 = {0}, int64[1] c1 = {1}, int64[1] c2 = {2}, int64[1] c3 = {3},
    int64 zero = {0}, int64[2] front = {0, 1}, int64[2] ones = {1, 1}, int64[2] rows = {2, -1},
    int64[1] height = {9}, int64[1] width = {11}, bool go = {1}"""
# A box is its top, left, bottom and right.
START = """map = Gather(maps, i) box = Gather(boxes, i) corner = Slice(box, c0, c2)
    top = Gather(box, c0) left = Gather(box, c1) bottom = Gather(box, c2) right = Gather(box, c3)
    h = Sub(bottom, top) w = Sub(right, left) sizes = Concat<axis = 0>(c1, c2, h, w)
    image = Unsqueeze(map, c0)"""
PASTE = """planes = Gather(resized, zero) mask = Gather(planes, zero)
    y0 = Max(top, c0) x0 = Max(left, c0) y1 = Min(bottom, height) x1 = Min(right, width)
    first = Concat<axis = 0>(y0, x0) last = Concat<axis = 0>(y1, x1)
    starts = Sub(first, corner) ends = Sub(last, corner) seen = Slice(mask, starts, ends, front)
    extent = Shape(seen) across = Gather(extent, c1) lower = Sub(height, y1) rest = Sub(width, x1)
    s0 = Concat<axis = 0>(y0, across) above = ConstantOfShape(s0)
    s1 = Concat<axis = 0>(lower, across) below = ConstantOfShape(s1)
    column = Concat<axis = 0>(above, seen, below)
    s2 = Concat<axis = 0>(height, x0) before = ConstantOfShape(s2)
    s3 = Concat<axis = 0>(height, rest) after = ConstantOfShape(s3)
    result = Concat<axis = 1>(before, column, after)"""
SEARCH = """planes = Gather(resized, zero) lines = Reshape(planes, rows)
    best = {}<axis = 1, keepdims = 0>(lines) result = Cast<to = 1>(best)"""


def over_boxes(body, shape, settings='mode = "linear"'):
    """Each map is resized to its box, and the `result` of `body` is appended."""
    return at_opset(
        17,
        f"""g (float[N,2,5,6] maps, int64[N,4] boxes) => (float[N,{shape}] y)
        <{CONSTANTS}, float[0,{shape}] empty = {{}}> {{
            all = Shape(maps) trips = Gather(all, zero)
            y = Loop(trips, go, empty) <body = b (int64 i, bool going, float[K,{shape}] so_far)
                => (bool again, float[L,{shape}] longer) {{
                again = Identity(going) {START}
                resized = Resize<{settings}>(image, , , sizes) {body}
                row = Unsqueeze(result, c0) longer = Concat<axis = 0>(so_far, row) }}>
        }}""",
    )


def sample(*boxes):
    maps = np.random.default_rng(0).normal(size=(len(boxes), 2, 5, 6)).astype(np.float32)
    return {"maps": maps, "boxes": np.array(boxes, np.int64).reshape(-1, 4)}


# Inside the image, over each edge, one pixel, the size of the map, and several tiles of a search.
BOXES = sample([1, 2, 8, 6], [-3, -2, 4, 7], [5, 6, 13, 19], [4, 4, 5, 5], [0, 0, 5, 6])
SAMPLES = [BOXES, sample([-60, -9, 71, 70], [2, 2, 4, 5]), sample()]
MODELS = {
    "masks": over_boxes(PASTE, "9,11"),
    "keypoints": over_boxes(SEARCH.format("ArgMax"), "2", 'mode = "cubic"'),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_loop_over_boxes_builds(name):
    assert build_failure(MODELS[name], BOXES)
    fixed = assert_fixes("vectorize-loop", MODELS[name], *SAMPLES)
    assert "Resize" not in operators(fixed)
    assert build_failure(fixed, BOXES) is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_loop_over_boxes_matches_on_an_engine(name):
    fixed = rewrite(MODELS[name]).proto
    for feeds in SAMPLES:
        assert_same(run(MODELS[name], feeds), run_engine(fixed, feeds))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("corners", ["asymmetric", "align_corners", "pytorch_half_pixel"])
def test_each_kind_of_resize(mode, corners):
    settings = f'mode = "{mode}", coordinate_transformation_mode = "{corners}"'
    assert_fixes("vectorize-loop", over_boxes(PASTE, "9,11", settings), *SAMPLES)


@pytest.mark.parametrize("search", ["ArgMax", "ArgMin"])
def test_the_first_of_equal_extremes_wins_across_tiles(search):
    model = over_boxes(SEARCH.format(search), "2", 'mode = "nearest"')
    ties = (feeds | {"maps": np.sign(feeds["maps"])} for feeds in SAMPLES)
    assert_fixes("vectorize-loop", model, *ties)


def test_an_operator_that_needs_the_whole_box_is_declined():
    model = over_boxes("result = ReduceMean<axes = [0, 2, 3], keepdims = 0>(resized)", "2")
    assert "ReduceMean node" in advice(model, "vectorize-loop")


def test_a_loop_that_reads_its_earlier_results_is_left():
    own = SEARCH.format("ArgMax").replace("result", "own")
    body = f"{own} sum = ReduceSum<keepdims = 0>(so_far, c0) result = Add(own, sum)"
    assert [f.rule for f in rewrite(over_boxes(body, "2")).findings] == ["unroll-loop"]


def test_a_trip_count_from_an_input_may_be_zero_or_negative():
    model = at_opset(
        17,
        """g (float[2] x, int64 k) => (float[M] y) <bool go = {1}> {
            y = Loop(k, go, x) <body = b (int64 i, bool going, float[] so_far)
                => (bool again, float[] longer) {
                again = Identity(going) step = Cast<to = 1>(i) row = Mul(x, step)
                longer = Concat<axis = 0>(so_far, row) }>
        }""",
    )
    samples = [{"x": np.float32([1, 2]), "k": np.array(k)} for k in (3, 1, 0, -1)]
    assert build_failure(assert_fixes("vectorize-loop", model, *samples), samples[0]) is None

"""Faults of TensorRT-RTX 1.4 that only neighbouring nodes of a real size have."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.support import (
    assert_same,
    draw,
    error,
    fired,
    operators,
    parse,
    rewrite,
    run,
    run_engine,
)


def pointwise_pair(channels=(256, 256, 256), dtype="float16", between="Identity", stride=1):
    first, middle, last = channels
    model = parse(f"""g ({dtype}[N,{first},4,4] x) => ({dtype}[N,{last},H,W] y) {{
        h = Conv(x, a) m = {between}(h) y = Conv<strides=[{stride},{stride}]>(m, b) }}""")
    rng = np.random.default_rng(0)
    for name, shape in (("a", (middle, first, 1, 1)), ("b", (last, middle, 1, 1))):
        weights = (rng.normal(size=shape) / 16).astype("e" if dtype == "float16" else "f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def test_wide_pointwise_convolutions_are_kept_apart():
    model = pointwise_pair()
    result = rewrite(model, "rtx-1.4")
    assert "split-fusion" in fired(result) and operators(result.proto).count("ScatterND") == 1
    assert_same(run(model, draw(model)), run(result.proto, draw(model)), 1e-2)
    assert not onnxfix.check(result.proto, target="rtx-1.4").findings


def test_so_are_those_that_are_about_to_be_converted():
    result = rewrite(pointwise_pair(dtype="float"), "rtx-1.4", precision="fp16")
    assert "split-fusion" in fired(result) and operators(result.proto).count("ScatterND") == 1


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"channels": (248, 256, 256)}, {}),
        ({"channels": (256, 248, 256)}, {}),
        ({"channels": (256, 256, 248)}, {}),
        ({"between": "Relu"}, {}),
        ({"stride": 2}, {}),
        ({"dtype": "float"}, {}),
        ({"dtype": "float"}, {"precision": "bf16"}),
        ({}, {"target": "rtx-1.7"}),
        ({"dtype": "float"}, {"target": "10", "precision": "fp16"}),
    ],
)
def test_a_pair_that_is_not_merged_is_left_alone(changes, options):
    result = rewrite(pointwise_pair(**changes), **{"target": "rtx-1.4"} | options)
    assert "split-fusion" not in fired(result)


@pytest.mark.gpu("rtx-1.4")
def test_the_merged_weights_are_wrong_in_an_engine():
    model, feeds = pointwise_pair(), draw(pointwise_pair())
    (expected,) = run(model, feeds)
    assert error(expected, *run_engine(model, feeds)) > 0.03
    assert error(expected, *run_engine(rewrite(model).proto, feeds)) < 0.002


TWO_LEVELS = """g (float[1,256,H,W] x, float[N,4] near, int64[N] of_near, float[M,4] far,
    int64[M] of_far) => (float[K,256,7,7] y) {
    other = Neg(x)
    a = RoiAlign<output_height=7, output_width=7, sampling_ratio=2>(x, near, of_near)
    b = RoiAlign<output_height=7, output_width=7, sampling_ratio=2>(other, far, of_far)
    y = Concat<axis=0>(a, b) }"""


def regions(near, far):
    rng = np.random.default_rng(0)
    feeds = {"x": rng.normal(size=(1, 256, 10, 14)).astype("f")}
    for name, count in (("near", near), ("far", far)):
        corners = np.sort(rng.uniform(0, 10, (count, 2, 2)), axis=1)
        feeds |= {name: corners.reshape(-1, 4).astype("f"), f"of_{name}": np.zeros(count, "int64")}
    return feeds


@pytest.mark.parametrize("counts", [(5, 0), (0, 5), (0, 0), (2, 3)])
def test_the_spare_region_is_not_returned(counts):
    model, feeds = parse(TWO_LEVELS), regions(*counts)
    assert_same(run(model, feeds), run(rewrite(model).proto, feeds))


@pytest.mark.parametrize(("batch", "counts"), [(0, (0, 0)), (1, (5, 0))])
def test_an_empty_batch_gets_no_spare_region(batch, counts):
    model, feeds = parse(TWO_LEVELS.replace("[1,256,H,W]", "[B,256,H,W]")), regions(*counts)
    feeds["x"] = feeds["x"][:batch]
    assert_same(run(model, feeds), run(rewrite(model).proto, feeds))


@pytest.mark.gpu("rtx-1.4")
def test_a_level_with_no_regions_does_not_spoil_another():
    larger = regions(2, 3) | {"x": np.ones((1, 256, 12, 16), "f")}
    result = onnxfix.apply(parse(TWO_LEVELS), inputs=[regions(5, 0), regions(0, 5), larger])
    assert result.verification.level == "run" and "engine-fault" not in fired(result)

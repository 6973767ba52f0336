"""Faults of TensorRT-RTX 1.4 that only neighbouring nodes of a real size have."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.precision.graphs import normal, with_weights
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


HARD_SWISH = "a = Add(c, three) k = Clip(a, zero, six) m = Mul(k, sixth) h = Mul(c, m)"


def pooled_head(channels=576, dtype="float16", size=1, first="Conv(x, w)", **parts):
    """The end of tf2onnx's MobileNetV3Small."""
    between, last = parts.get("between", HARD_SWISH), parts.get("last", "Conv(h, v)")
    model = parse(f"""g ({dtype}[N,{channels},{size},{size}] x) => ({dtype}[N,K] y) {{
        c = {first} {between} d = {last} t = Transpose<perm=[0,2,3,1]>(d) y = Flatten(t) }}""")
    weights = {"three": 3, "zero": 0, "six": 6, "sixth": 1 / 6, "b": normal(1024)} | {
        "w": normal(1024, channels, 1, 1, scale=1 / 24, seed=1),
        "v": normal(1000, 1024, 1, 1, scale=1 / 32, seed=2),
    }
    for name, numbers in weights.items():
        array = np.array(numbers, "e" if dtype == "float16" else "f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize(
    ("changes", "precision"),
    [
        ({}, None),
        ({"first": "Conv(x, w, b)"}, None),
        ({"between": "h = Relu(c)"}, None),
        ({"last": "Identity(h)"}, None),
        ({"dtype": "float"}, "fp16"),
    ],
)
def test_the_first_convolution_of_a_pooled_head_becomes_a_gemm(changes, precision):
    model = pooled_head(**changes)
    fixed = rewrite(model, "rtx", precision=precision).proto
    assert next(name for name in operators(fixed) if name in ("Conv", "Gemm")) == "Gemm"
    assert_same(run(model, draw(model)), run(fixed, draw(model)), 1e-2)


@pytest.mark.parametrize(
    ("changes", "target"),
    [
        ({"channels": 248}, "rtx"),
        ({"size": 2}, "rtx"),
        ({"first": "Conv<pads=[1,0,0,0]>(x, w)"}, "rtx"),
        ({"between": "h = HardSwish(c)", "last": "Identity(h)"}, "rtx"),
        ({"dtype": "float"}, "rtx"),
        ({}, "10"),
    ],
)
def test_other_heads_stay(changes, target):
    assert "flatten-pooled-conv" not in fired(rewrite(pooled_head(**changes), target))


@pytest.mark.gpu("rtx-1.4")
def test_the_pooled_head_is_wrong_in_an_engine():
    model, feeds = pooled_head(), {"x": normal(64, 576, 1, 1).astype("e")}
    (expected,) = run(model, feeds)
    assert error(expected, *run_engine(model, feeds)) > 0.1
    assert error(expected, *run_engine(rewrite(model).proto, feeds)) < 0.002


BOTTLENECK = """g (float[1,16,H,W] image) => (float[1,16,H,W] y) {
    stem = Conv(image, w_stem) x = Relu(stem)
    a = Conv(x, w_a) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, w_c) d = Relu(c)
    [main] main = Conv(d, w_main) [shortcut] shortcut = Conv(x, w_shortcut)
    [add] sum = Add(main, shortcut) z = Relu(sum) y = Conv(z, w_y) }"""


def bottleneck(*changes, **shapes):
    """The first block of ResNet-50."""
    text = BOTTLENECK
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    shapes = {
        "w_stem": (64, 16, 1, 1),
        "w_a": (64, 64, 1, 1),
        "w_c": (64, 64, 3, 3),
        "w_main": (256, 64, 1, 1),
        "w_shortcut": (256, 64, 1, 1),
        "w_y": (16, 256, 1, 1),
    } | shapes
    weights = {
        name: normal(*shape, scale=np.prod(shape[1:]) ** -0.5, seed=seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return with_weights(text, **weights)


NORMALISED = ("shortcut = Conv(x, w_shortcut)", "s = Conv(x, w_shortcut) shortcut = Mul(s, gain)")


@pytest.mark.parametrize(
    "model",
    [
        bottleneck(),
        bottleneck(("Add(main, shortcut)", "Sub(shortcut, main)")),
        bottleneck(("Add(main", "Sum(main")),
        bottleneck(NORMALISED, gain=(256, 1, 1)),
        bottleneck(("Conv(x, w_shortcut)", "Conv(main, w_shortcut)"), w_shortcut=(256, 256, 1, 1)),
    ],
)
def test_a_shortcut_that_races_gets_a_barrier(model):
    result = rewrite(model, "rtx-1.4")
    assert "split-fusion" in fired(result) and operators(result.proto).count("ScatterND") == 1
    makers = {node.output[0]: node.op_type for node in result.proto.graph.node}
    assert makers["main"] == "Conv" and makers["shortcut"] == "Squeeze"
    assert_same(run(model, draw(model)), run(result.proto, draw(model)))
    assert not onnxfix.check(result.proto, target="rtx-1.4").findings


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (bottleneck(), "rtx-1.7"),
        (bottleneck(), "10"),
        (bottleneck(("Conv(d,", "Conv<pads=[1,1,1,1]>(d,"), w_main=(256, 64, 3, 3)), "rtx-1.4"),
        (
            bottleneck(
                ("Conv(x, w_shortcut)", "Tile(x, four)"),
                ("y) {", "y) <int64[4] four = {1,4,1,1}> {"),
            ),
            "rtx-1.4",
        ),
        (
            bottleneck(
                ("Conv(x, w_s", "Conv<strides=[2,2]>(x, w_s"),
                ("pads=", "strides=[2,2],pads="),
                ("H,W] y", "A,B] y"),
            ),
            "rtx-1.4",
        ),
        (
            bottleneck(("[shortcut] shortcut = Conv(x,", "e = Tanh(x) shortcut = Conv(e,")),
            "rtx-1.4",
        ),
    ],
)
def test_a_shortcut_that_was_not_seen_to_race_is_left_alone(model, target):
    assert "split-fusion" not in fired(rewrite(model, target))


@pytest.mark.parametrize(("kept", "barriers"), [([], 0), (["main", "shortcut", "add"], 1)])
def test_a_converted_shortcut_gets_a_barrier_only_if_it_stays_in_fp32(kept, barriers):
    result = onnxfix.apply(
        bottleneck(), target="rtx-1.4", precision="fp16", keep_fp32=kept, verify="build"
    )
    assert result.ok and operators(result.proto).count("ScatterND") == barriers
    assert ("split-fusion" in fired(result)) == bool(barriers)


@pytest.mark.gpu("rtx-1.4")
def test_the_shortcut_races_in_an_engine():
    images = [{"image": normal(1, 16, 80, width)} for width in (80, 104, 112)] * 4
    racing = onnxfix.verify(bottleneck(), bottleneck(), inputs=images).verification.failure
    assert racing.level == "run" and "vary from run to run" in racing.detail
    result = onnxfix.apply(bottleneck(), inputs=images)
    assert result.verification.level == "run" and "engine-fault" not in fired(result)
    assert "vary" not in result.verification.steps[-1].detail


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

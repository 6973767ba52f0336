"""Rules use only the sizes that are proved, and say what else they assume."""

import numpy as np
import pytest

from onnxfix.graph import Builder
from onnxfix.graph.io.load import from_proto
from onnxfix.graph.proto.serialize import to_proto
from onnxfix.rewrite.discovery import builtin_rules
from onnxfix.rewrite.examples import example_target
from tests.rules.differential import assumptions
from tests.rules.single_node import normal
from tests.rules.tensors import advice
from tests.rules.variants import usual_sizes, with_sizes
from tests.support import (
    assert_fixes,
    assert_same,
    at_opset,
    build_failure,
    fired,
    operators,
    parse,
    rewrite,
    run,
)

meaningless_names = pytest.mark.parametrize("name", ['"?"', '"-1"', '"None"', "?"])
RULES = {rule.name: rule for rule in builtin_rules()}


def assert_keeps_results(model, feeds, target="rtx", **options):
    result = rewrite(model, target, **options)
    assert_same(run(model, feeds), run(result.proto, feeds))
    return result


@meaningless_names
def test_a_mask_may_be_shorter_than_what_it_selects_from(name):
    model = parse(f"""
        g (float[{name}] x, bool[{name}] m) => (float[K] y) {{
            f = NonZero(m)
            i = Transpose(f)
            s = GatherND(x, i)
            u = Neg(s)
            y = ScatterND(x, i, u)
        }}""")
    result = assert_keeps_results(model, {"x": normal(4), "m": np.array([True])})
    assert "lower-nonzero" in fired(result)


@meaningless_names
def test_an_axis_that_is_resized_to_another_unknown_size_is_not_kept(name):
    model = at_opset(18, f"""
        g (float[1,1,{name},8] x, float[1,1,{name},3] like) => (float[] y) {{
            sizes = Shape(like)
            y = Resize<mode="linear", antialias=1>(x, , , sizes)
        }}""")  # fmt: skip
    result = assert_keeps_results(model, {"x": normal(1, 1, 6, 8), "like": normal(1, 1, 2, 3)})
    assert "lower-resize" in fired(result)


@meaningless_names
def test_statistics_that_are_reshaped_to_other_unknown_sizes_make_no_norm(name):
    model = parse(f"""
        g (float[{name},{name},4] x, float[{name},{name},1] like) => (float[] y) {{
            square = Mul(x, x)
            power = ReduceMean<axes=[-1]>(square)
            sizes = Shape(like)
            moved = Reshape(power, sizes)
            rms = Sqrt(moved)
            y = Div(x, rms)
        }}""")
    assert_keeps_results(model, {"x": normal(3, 1, 4), "like": normal(1, 3, 1)})


def test_weights_may_broadcast_the_squares_of_a_scaled_norm():
    model = parse("""
        g (float[?,4] x, float[?,4] weights) => (float[] y) {
            square = Mul(x, x)
            weighted = Mul(square, weights)
            power = ReduceMean<axes=[-1]>(weighted)
            rows = Constant<value = int64[2] {3, 2}>()
            moved = Reshape(power, rows)
            y = Sqrt(moved)
        }""")
    result = assert_keeps_results(model, {"x": normal(1, 4), "weights": abs(normal(6, 4))}, "8.5")
    assert "scale-norm" in fired(result)


@pytest.mark.parametrize("rule", ["fuse-layer-norm", "fuse-rms-norm"])
def test_the_scale_of_a_norm_may_broadcast_a_dynamic_axis(rule):
    model = parse(RULES[rule].example.replace("float[N,4] x", "float[N,C] x"))
    fixed = assert_fixes(rule, model, {"x": normal(2, 1)}, {"x": normal(2, 4)})
    assert build_failure(fixed, {"x": normal(2, 4)}) is None


def test_an_attention_mask_of_one_column_hides_nothing_when_its_width_is_dynamic():
    model = at_opset(17, """
        g (float[2,3,4] x, float[4,12] w, float[12] b, int32[2,T] mask) => (float[2,3,4] y) {
            y = com.microsoft.Attention<num_heads=2, mask_filter_value=-1e9>(x, w, b, mask)
        }""", microsoft=True)  # fmt: skip
    feeds = {"x": normal(2, 3, 4), "w": normal(4, 12), "b": normal(12)}
    assert_fixes("lower-ms-attention", model, feeds | {"mask": np.zeros((2, 1), np.int32)})


@pytest.mark.parametrize(
    ("rule", "old", "new", "fact"),
    [
        ("lower-lstm-clip", "[5,", "[T,", "the sequence is never empty"),
        ("lower-roi-align", ", sampling_ratio=2", "", "the feature map is finite"),
    ],
)
def test_an_assumption_is_stated_only_where_it_is_made(rule, old, new, fact):
    assert not assumptions(rewrite(parse(RULES[rule].example)))
    result = rewrite(parse(RULES[rule].example.replace(old, new)))
    assert assumptions(result) == [f"the rewrite assumes that {fact}"]
    assert result.exit_code == 0


EMPTY_INPUTS = {
    "lower-grid-sample": {"x": (1, 2, 4, 4), "grid": (1, 3, 0, 2)},
    "lower-max-roi-pool": {"x": (1, 2, 0, 0)},
    "lower-roi-align": {"x": (1, 0, 8, 8)},
    "lower-space-to-depth": {"x": (2, 2, 0, 6)},
    "lower-tensor-scatter": {"cache": (2, 2, 0, 3), "update": (2, 2, 0, 3)},
    "order-nms": {"boxes": (2, 20, 4), "scores": (2, 0, 20)},
}


@pytest.mark.parametrize(
    ("rule", "shapes", "is_static"),
    [
        *((*case, is_static) for case in EMPTY_INPUTS.items() for is_static in (False, True)),
        ("lower-det", {"x": (2, 0, 0)}, True),
        ("lower-dynamic-conv", {"x": (1, 2, 4, 4), "w": (0, 2, 2, 2)}, False),
        ("lower-hardmax", {"x": (2, 3, 0)}, False),
    ],
)
def test_an_empty_input_gives_the_same_result(rule, shapes, is_static):
    example = parse(RULES[rule].example)
    sizes = {(name, axis): n for name, shape in shapes.items() for axis, n in enumerate(shape)}
    free = {} if is_static else {a: None for a, n in usual_sizes(example).items() if n != sizes[a]}
    feeds = {name: normal(*shape) for name, shape in shapes.items()}
    model = with_sizes(example, sizes | free)

    result = rewrite(model, example_target(RULES[rule]))

    assert rule in fired(result)
    assert_same(run(model, feeds), run(result.proto, feeds))


def test_a_signal_of_no_samples_has_an_empty_spectrum():
    model = parse("g (float[2,N,1] x) => (float[2,N,2] y) { y = DFT(x) }")
    assert_fixes("lower-dft", model, {"x": normal(2, 0, 1)})


def test_a_sequence_of_no_steps_ends_in_zeros():
    model = parse("""
        g (float[4,2,1] x, int32[2] lengths, float[1,2,1] h) => (float[1,2,1] last)
        <float[1,4,1] w = {0.5, -1, 1, 0.3}> {
            y, last = LSTM<hidden_size=1, clip=0.5>(x, w, w, , lengths, h)
        }""")
    feeds = {"x": normal(4, 2, 1), "lengths": np.int32([0, 3]), "h": normal(1, 2, 1)}
    assert_fixes("lower-lstm-clip", model, feeds)


def test_a_scalar_int8_input_is_declined_where_nothing_can_read_it():
    model = parse("g (int8 z) => (float y) { y = Cast<to=1>(z) }")
    assert "shape [1]" in advice(model, "carry-types", "8.5")


def reshaped(opset, declared, sizes):
    """A model that gives `x` the `sizes(x, like)`."""
    text = f"g (float[{declared}] x, float[A,B,C] like) => (float[] y) {{ y = Identity(x) }}"
    model = from_proto(at_opset(opset, text))
    op = Builder(model, model.graph[0])
    x, like = map(op, model.graph.inputs)
    op.replace({model.graph.outputs[0]: x.reshape(*sizes(x, like))})
    assert model.opset_imports[""] == opset
    return to_proto(model)


@pytest.mark.parametrize("opset", [11, 13, 14])
def test_a_size_that_is_0_at_run_time_is_not_copied(opset):
    model = reshaped(opset, "M,N", lambda x, like: like.sizes())
    for shape in np.ndindex(3, 3, 3):
        x = normal(shape[0] * shape[2], shape[1])
        assert_same([x.reshape(shape)], run(model, {"x": x, "like": normal(*shape)}))
    assert build_failure(model, {"x": normal(8, 3), "like": normal(2, 3, 4)}) is None


@pytest.mark.parametrize("opset", [11, 14])
@pytest.mark.parametrize("copy", [lambda x: 0, lambda x: x.dim(0)])
def test_the_rest_is_known_beside_a_size_of_0(opset, copy):
    model = reshaped(opset, "M,N,4", lambda x, like: (copy(x), 2, -1))
    for m, n in np.ndindex(3, 3):
        x = normal(m, n, 4)
        assert_same([x.reshape(m, 2, 2 * n)], run(model, {"x": x, "like": normal(1, 1, 1)}))


def test_a_static_size_of_0_is_not_copied():
    model = reshaped(13, "3,0,2", lambda x, like: (x.dim(1) * 3, 2, x.dim(1), x.dim(1)))
    (y,) = run(model, {"x": normal(3, 0, 2), "like": normal(1, 1, 1)})
    assert y.shape == (0, 2, 0, 0)


def test_a_reshape_that_can_only_copy_a_true_0_stays_plain():
    model = reshaped(11, "M,3,4", lambda x, like: (x.dim(0) * 3, 4))
    assert operators(model) == ["Shape", "Gather", "Mul", "Concat", "Reshape"]

"""What is worked out of a model's dimensions, held against onnxruntime."""

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix.graph import runtime_inputs
from onnxfix.graph.dimensions import symbol
from onnxfix.graph.io.load import from_proto
from onnxfix.rewrite.discovery import builtin_rules
from onnxfix.sizing.description import describe
from onnxfix.sizing.dry_run import dry_run
from onnxfix.sizing.solution import solve
from tests.shapes.networks import decoder, unet, with_weights
from tests.support import at_opset, draw, parse, run


def rules(model):
    return {found.name: found.rule for found in describe(solve(from_proto(model)))}


def runs(model, **shapes):
    try:
        run(model, {name: np.ones(shape, np.float32) for name, shape in shapes.items()})
    except Exception:
        return False
    return True


def test_a_channel_count_is_fixed_and_the_sides_need_a_multiple():
    assert rules(unet()) == {
        "batch": "at least 1",
        "channels": "fixed at 3 by Conv node 'stem'",
        "height": "a multiple of 8, at least 8",
        "width": "a multiple of 8, at least 8",
    }


@pytest.mark.parametrize("name", ["past + seq", "total", "past + 1"])
def test_a_mask_is_tied_to_the_cache_whatever_it_is_called(name):
    found = rules(decoder(total=f'"{name}"'))
    assert found[name] == "tied to seq + past by Mul node 'hide'"
    assert found["past"] == "at least 0"


def test_axes_with_no_names_are_tied_by_the_graph():
    found = describe(solve(from_proto(decoder("?", "?", "?", "?"))))
    free = [dimension.name for dimension in found if dimension.kind == "free"]
    assert free == ["input_ids:0", "input_ids:1", "past_key_values.0.key:2"]


def test_a_name_ties_what_the_graph_does_not():
    model = parse('g (float[a] x, float["2*a + 1"] z) => (float[a] y) { y = Relu(x) }')
    assert rules(model)["2*a + 1"] == "tied to 2*a + 1 by its name"


def test_two_images_that_meet_after_their_strides_are_tied():
    model = parse("""g (float[1,1,h,4] x, float[1,1,k,4] z) => (float[] y) {
        a = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(z)
        [join] y = Concat<axis=1>(a, b) }""")
    assert rules(model)["k"] == "tied to h by Concat node 'join'"


LINE = "g (float[1,2,length] x) => (float[] y) <{}> {{ {} }}"
# Constants, nodes, and the rule for `length`.
LIMITED = {
    "table": (
        "int64[1] zero = {0}, int64[1] two = {2}",
        "n = Shape<start=2>(x) cut = Slice(table, zero, n, two) y = Concat<axis=1>(x, cut)",
        "from 1 to 50",
    ),
    "window": ("float unused = {0}", "y = Conv<dilations=[3]>(x, kernel)", "at least 7"),
    "heads": ("int64[3] s = {1, -1, 6}", "y = Reshape(x, s)", "a multiple of 3, at least 3"),
    "top": ("int64[1] k = {5}", "y, at = TopK(x, k)", "at least 5"),
    "odd": (
        "float unused = {0}",
        """a = Conv<strides=[2], pads=[1,1]>(x, kernel)
        b = ConvTranspose<strides=[2], pads=[1,1]>(a, kernel) y = Concat<axis=1>(x, b)""",
        "a multiple of 2 plus 1, at least 1",
    ),
    "floats": (
        "float[1] quarter = {0.25}, int64[1] four = {4}, int64[1] rest = {2}",
        """n = Shape<start=2>(x) f = Cast<to=1>(n) m = Mul(f, quarter) l = Floor(m)
        i = Cast<to=7>(l) s = Concat<axis=0>(rest, i, four) y = Reshape<allowzero=1>(x, s)""",
        "a multiple of 4, at least 4",
    ),
}


@pytest.mark.parametrize("name", LIMITED)
def test_the_sizes_that_work_are_those_that_onnxruntime_takes(name):
    constants, nodes, rule = LIMITED[name]
    model = with_weights(LINE.format(constants, nodes), table=(1, 2, 50), kernel=(2, 2, 3))
    solution = solve(from_proto(model))

    assert rules(model) == {"length": rule}
    for size in range(1, 60):
        shapes = {"x": (1, 2, size)}
        assert (solution.broken_at(shapes) is None) == runs(model, **shapes), size


def test_a_far_limit_is_found():
    model = with_weights(LINE.format(*LIMITED["table"][:2]), table=(1, 2, 20000))
    assert rules(model) == {"length": "from 1 to 20000"}


def test_a_branch_that_the_data_chooses_does_not_refuse_a_size():
    model = parse("""g (float[n] x, bool flag) => (float[] y) <int64[2] s = {2, 2}> {
        y = If(flag) <then_branch = a () => (float[] p) { p = Reshape(x, s) },
                      else_branch = b () => (float[] q) { q = Neg(x) }> }""")
    assert solve(from_proto(model)).broken_at({"x": (5,), "flag": ()}) is None
    assert "baked-size" not in {finding.rule for finding in onnxfix.check(model).findings}


def test_attention_ties_its_mask_and_fixes_its_head_size():
    model = at_opset(
        23,
        """g (float[b,s,16] q, float[b,s,8] k, bool[s,t] mask, float[b,1,p,d] past)
        => (float[] y, float[] keys, float[] values) {
        [attend] y, keys, values = Attention<q_num_heads=2, kv_num_heads=1>(
            q, k, k, mask, past, past)
    }""",
    )
    found = rules(model)
    assert found["t"].startswith("tied to p + s") and found["d"].startswith("fixed at 8")


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_dry_run_gives_the_shapes_that_every_example_has(is_symbolic):
    compared = 0
    for rule in (rule for rule in builtin_rules() if rule.example):
        proto = parse(rule.example)
        try:
            outputs = run(proto, feeds := draw(proto))
        except Exception:
            continue
        model = from_proto(onnx.ModelProto.FromString(proto.SerializeToString()))
        shapes = {value.name: feeds[value.name].shape for value in runtime_inputs(model)}
        point = {f"{n}#{a}": size for n, shape in shapes.items() for a, size in enumerate(shape)}
        if is_symbolic:
            shapes = {n: [symbol(f"{n}#{a}") for a in range(len(s))] for n, s in shapes.items()}
        found = dry_run(model, shapes, point)
        assert found.broken() is None, rule.name
        for value, array in zip(model.graph.outputs, outputs, strict=True):
            if (
                (shape := found.shape(value)) is not None
                and None not in shape
                and hasattr(array, "shape")
            ):
                assert tuple(map(found.typical, shape)) == np.shape(array), rule.name
                compared += 1
    assert compared > 80


def test_inspect_prints_the_dimensions(cli, write, tmp_path):
    done = cli("inspect", write(decoder()), "--report", "r.json", "--report", "r.html")
    assert "tied to seq + past" in done.stdout
    assert "tied to seq + past" in (tmp_path / "r.html").read_text("utf-8")
    (result,) = onnxfix.load_report(tmp_path / "r.json")
    assert [(d.name, d.kind) for d in result.dimensions][2] == ("past + seq", "tied")

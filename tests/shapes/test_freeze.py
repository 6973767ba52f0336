"""--freeze: static shapes, and nothing left that follows from them."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.shapes.networks import decoder, fixed, shapes_of, unet, with_weights
from tests.support import ENGINE, MODELS, assert_same, at_opset, draw, operators, run

CONSTANTS = """
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {99},
    int64[3] wide = {2, 2, 8}, int64[3] back = {2, 4, 4}, int64[6] none = {0, 0, 0, 0, 0, 0},
    int64[1] last = {-1}, int64[1] before = {-99}
"""
WEIGHTS = {"q": (4, 4), "k": (4, 4), "b": (4,), "c": (4,)}
# Nodes on x of shape [2, 4, 4], and what is left of them.
FOLDED = {
    "arithmetic": (
        "s = Shape(x) n = Slice(s, zero, one) t = Concat<axis=0>(n, last) y = Reshape(x, t)",
        ["Reshape"],
    ),
    "dead branch": (
        """s = Shape(x) n = Gather(s, zero) single = Equal(n, one)
        y = If(single) <then_branch = a () => (float[] p) { p = Neg(x) },
                        else_branch = e () => (float[] r) { r = Abs(x) }>""",
        ["Abs"],
    ),
    "idle nodes": (
        "a = Pad(x, none) d = Cast<to=1>(a) e = Slice(d, zero, end) f = Expand(e, back) y = Abs(f)",
        ["Abs"],
    ),
    "a flip": ("a = Slice(x, last, before, one, last) y = Abs(a)", ["Slice", "Abs"]),
    "repeats": ("a = Exp(x) d = Exp(x) y = Add(a, d)", ["Exp", "Add"]),
    "views": ("a = Reshape(x, wide) d = Flatten(a) e = Reshape(d, back) y = Abs(e)", ["Abs"]),
    "transposes": ("a = Transpose<perm=[1,0,2]>(x) y = Transpose<perm=[2,0,1]>(a)", ["Transpose"]),
    "slices": ("a = Slice(x, one, end, one, two) y = Slice(a, one, end, two, two)", ["Slice"]),
    "roll": (
        "a = Slice(x, one, end, one) d = Slice(x, zero, one, one) y = Concat<axis=1>(a, d)",
        ["Split", "Concat"],
    ),
    "overlap": (
        "a = Slice(x, one, end, one) d = Slice(x, zero, two, one) y = Concat<axis=1>(a, d)",
        ["Slice", "Slice", "Concat"],
    ),
    "layers on one input": (
        "a = MatMul(x, q) d = Add(b, a) e = MatMul(x, k) f = Add(e, c) y = Div(d, f)",
        ["MatMul", "Add", "Split", "Div"],
    ),
    "a layer between views": (
        "a = Reshape(x, back) d = MatMul(a, q) e = Add(d, b) y = Reshape(e, wide)",
        ["MatMul", "Add", "Reshape"],
    ),
}


def network(nodes):
    return with_weights(f"g (float[N,4,4] x) => (float[] y) <{CONSTANTS}> {{ {nodes} }}", **WEIGHTS)


@pytest.mark.parametrize("name", FOLDED)
def test_what_is_left_computes_the_same(name):
    nodes, left = FOLDED[name]
    model = network(nodes)
    result = onnxfix.apply(model, freeze=True, dim="N=2", verify="build")

    assert result.ok and operators(result.proto) == left
    assert all(isinstance(size, int) for size in shapes_of(result.proto.graph.output)["y"])
    assert_same(run(model, draw(model)), run(result.proto, draw(model)))
    assert not onnxfix.check(result.proto, freeze=True, dim="N=2").findings


@pytest.mark.gpu
@pytest.mark.parametrize("name", FOLDED)
def test_the_engine_matches(name):
    assert onnxfix.apply(
        network(FOLDED[name][0]), freeze=True, dim="N=2", verify="run", **ENGINE
    ).ok


def test_tied_and_fixed_dimensions_follow_and_a_range_stays(tmp_path):
    result, profile = fixed(decoder(), tmp_path, freeze=True, dim="seq=1,past=7,batch=1:2:4")
    assert result.ok and profile["attention_mask"] == [[1, 8], [2, 8], [4, 8]]
    assert shapes_of(onnx.load(result.output).graph.input)["attention_mask"] == ["batch", 8]

    frozen = onnxfix.apply(unet(), freeze=True, dim="batch=1,height=8,width=16").proto
    assert shapes_of(frozen.graph.input) == {"x": [1, 3, 8, 16]}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("nafnet", {"image": [1, 3, 30, 32]}), ("keras-elu", {"image": [2, 32, 64, 3]})],
)
def test_it_leaves_no_more_nodes_than_onnxsim(name, shape, tmp_path):
    onnxsim = pytest.importorskip("onnxsim")
    path = MODELS / f"{name}.onnx"
    result, _ = fixed(path, tmp_path, freeze=True, shape=shape, select="shapes")
    simplified, _ = onnxsim.simplify(onnx.load(path), overwrite_input_shapes=shape)
    assert result.ok and "Shapes=" not in result.next_command
    assert len(operators(onnx.load(result.output))) <= len(operators(simplified))
    assert onnxfix.verify(path, result.output, verify="reference").ok


def test_quantised_weights_and_huge_constants_are_not_stored():
    model = at_opset(
        17,
        """g (float[N,2] x) => (float[] y, float[] z)
        <int8[2,2] codes = {1, 2, 3, 4}, float scale = {0.5}, int64[3] huge = {2000, 2000, 2}> {
        w = DequantizeLinear(codes, scale) t = Transpose(w) y = MatMul(x, t)
        zeros = ConstantOfShape(huge) z = Add(x, zeros) }""",
    )
    frozen = onnxfix.apply(model, freeze=True, dim="N=1", select="shapes", verify="none").proto
    assert {"DequantizeLinear", "ConstantOfShape"} <= set(operators(frozen))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "--freeze needs one size"),
        ({"max_shapes": "x:2x3x8x8"}, "--freeze needs one size"),
        ({"shape": "x:1x3x8x8", "inputs": {"x": np.ones((2, 3, 8, 8))}}, "the model takes"),
    ],
)
def test_it_needs_sizes_that_suit_the_samples(options, cause):
    with pytest.raises(onnxfix.InputError, match=cause):
        onnxfix.apply(unet(), freeze=True, **options)

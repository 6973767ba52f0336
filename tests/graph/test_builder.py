import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxfix.errors import Declined
from onnxfix.graph import Builder, Const, Op, constant, match, parameter
from onnxfix.graph.editing.builder import NeedsOpset
from onnxfix.graph.io.load import from_proto
from onnxfix.graph.proto.serialize import to_proto
from tests.support import at_opset, run

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 9


def builder(opset=17, dtype="float"):
    model = from_proto(at_opset(opset, f"g ({dtype}[N,3,4] x) => ({dtype}[] y) {{ y = Neg(x) }}"))
    return Builder(model, model.graph[0])


@pytest.mark.parametrize("opset", [11, 13, 18, 23])
def test_one_formula_suits_every_opset(opset):
    op = builder(opset)
    x = op.input(0)
    top, _ = op.call("Split", op.Clip(2 * x - 1, None, 20), axis=2, outputs=2)
    y = op.ReduceSum(top, axes=[1], keepdims=0) / op.ReduceMax(abs(x), axes=[1, 2]).squeeze(2)
    y = y.reshape(x.dim(0), 1, 2).slice(2, None, None, -1)
    op.node.outputs[0].shape = None
    op.replace({op.node.outputs[0]: y})

    expected = np.minimum(2 * X - 1, 20)[..., :2].sum(1) / np.abs(X).max((1, 2))[:, None]
    np.testing.assert_allclose(run(to_proto(op.model), {"x": X})[0], expected[:, None, ::-1])


def test_constants_take_the_type_of_their_operand_and_results_have_shapes():
    op = builder(dtype="float16")
    result = op.Where(op.input(0) > 0, op.input(0) ** 2, 0.5).transpose([2, 0, 1])
    assert (result.dtype, result.shape) == (ir.DataType.FLOAT16, (4, None, 3))


def test_the_lowest_opset_that_has_the_call_is_asked_for():
    op = builder(11)
    with pytest.raises(NeedsOpset, match="opset 17"):
        op.LayerNormalization(op.input(0), np.ones(4))
    with pytest.raises(NeedsOpset, match="opset 13"):
        op.Softmax(op.input(0), axis=1)


def test_what_is_unknown_declines_and_a_discarded_attempt_leaves_no_trace():
    op = builder()
    before = to_proto(op.model)
    with pytest.raises(Declined, match="dynamic"):
        (op.input(0) + 1).static_dim(0)
    op.discard()
    assert len(op.input(0).value.uses()) == 1
    assert to_proto(op.model) == before


def test_a_subgraph_can_read_the_outer_graph():
    op = builder()
    x = op.input(0)
    branches = {
        "then_branch": op.subgraph([], lambda: [x + 1]),
        "else_branch": op.subgraph([], lambda: [x]),
    }
    op.replace({op.node.outputs[0]: op.If(op.ReduceMax(x, keepdims=0) > 0, **branches)})
    proto = to_proto(op.model)
    onnx.checker.check_model(proto)
    np.testing.assert_array_equal(run(proto, {"x": X})[0], X + 1)


def test_patterns_commute_capture_and_match_constants():
    model = from_proto(
        at_opset(
            17,
            """g (float[4] x, float[4] z) => (float[4] y, float[4] w) <float half = {0.5}> {
                s = Sigmoid(x) p = Mul(s, x) y = Mul(half, p) w = Mul(s, z)
            }""",
        )
    )
    y, w = model.graph.outputs
    silu = Op("Mul", "x", Op("Sigmoid", "x") | Op("Tanh", "x"))
    assert match(Op("Mul", silu, 0.5), y)["x"].name == "x"
    assert match(Op("Mul", silu, Const("k")), y)["k"].name == "half"
    assert match(Op("Mul", silu, 0.25), y) is None
    assert match(silu, w) is None


def test_constants_are_computed_through_static_dimensions_only():
    model = from_proto(
        at_opset(
            18,
            """g (float[N,3] x) => (float[] y, int64[1] n) <int64[1] a = {0}, int64[1] b = {1}> {
                s = Shape(x) n = Gather(s, a) c = Gather(s, b) axes = Div(c, c)
                y = ReduceMean(x, axes)
            }""",
        )
    )
    assert parameter(model.graph[-1], "axes") == [1]
    assert constant(model.graph.outputs[1]) is None

import onnx
import pytest

from onnxfix.errors import Declined
from onnxfix.graph.io.load import from_proto
from onnxfix.graph.opset.upgrade import raise_opset
from onnxfix.graph.proto.serialize import to_proto
from tests.support import assert_same, at_opset, draw, run

UP, DOWN = "<float[4] s = {1,1,2,1.5}, float[0] e = {}>", "<float[4] s = {1,1,0.7,0.5}>"
CHANGED = [
    (7, "", "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
    (9, UP, 'y = Upsample<mode="linear">(x, s)'),
    (10, UP, "y = Resize(x, s)"),
    (10, DOWN, "y = Resize(x, s)"),
    (10, DOWN, 'y = Resize<mode="linear">(x, s)'),
    (11, "<int64[4] s = {2,4,7,9}, float[0] e = {}>", "y = Resize(x, e, e, s)"),
    (11, UP, 'y = Resize<nearest_mode="floor", coordinate_transformation_mode="tf_half_pixel_for_nn">(x, e, s)'),  # noqa: E501
    (9, "", "y = Clip<min=-0.5>(x)"),
    (9, "", "h = Cast<to=10>(x) f = Floor(h) c = Clip<max=0.5>(f) y = Cast<to=1>(c)"),
    (9, "", "h = Cast<to=10>(x) c = Pad<pads=[0,0,1,1,0,0,2,0], value=2.0>(h) y = Cast<to=1>(c)"),
    (9, "", 'y = Pad<pads=[0,0,1,1,0,0,2,0], mode="reflect">(x)'),
    (9, "", "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
    (9, "", "y, i = TopK<k=2>(x)"),
    (9, "", "y = Dropout<ratio=0.5>(x)"),
    (9, "<int64[1,1,1,1] i = {2}, float[1,1,1,1] u = {9}>", "y = Scatter<axis=1>(x, i, u)"),
    (7, "<float[4] p = {1,2,3,4}>", "y = BatchNormalization<spatial=1>(x, p, p, p, p)"),
    (11, "", "y = Softmax(x)"),
    (11, "", "y = LogSoftmax<axis=3>(x)"),
    (11, "", "y = Hardmax<axis=2>(x)"),
    (11, "", "u = Unsqueeze<axes=[0]>(x) s = Squeeze<axes=[0]>(u) y = ReduceSum<axes=[1]>(s)"),
    (11, "", "m = ReduceMax<axes=[-1], keepdims=0>(x) y = ReduceMean(m)"),
    (11, "", "a, y = Split<axis=1, split=[1,3]>(x)"),
    (13, "", "a, y = Split<axis=1>(x)"),
    (11, "<float[1,4] r = {0,1,3,4}, int64[1] b = {1}>", "y = RoiAlign<output_height=2>(x, r, b)"),
    (16, "<float[2,1,1,2] g = {0.1,0.2,-0.4,0.6}>", 'y = GridSample<mode="bicubic">(x, g)'),
    (16, "<float[2,1,1,2] g = {0.1,0.2,-0.4,0.6}>", 'y = GridSample<mode="bilinear">(x, g)'),
    (17, "<int64[3] s = {6,40,1}>", "r = Reshape(x, s) y = DFT(r)"),
    (18, "<float[2] p = {2,3}>", "y = GroupNormalization<num_groups=2>(x, p, p)"),
    (11, "<bool c = {1}>", "y = If(c) <then_branch = t () => (float[] a) { a = Softmax(x) }, else_branch = e () => (float[] b) { b = Neg(x) }>"),  # noqa: E501
]  # fmt: skip


@pytest.mark.parametrize(("opset", "constants", "body"), CHANGED)
def test_every_changed_operator_keeps_its_results(opset, constants, body):
    original = at_opset(opset, f"g (float[2,4,5,6] x) => (float[] y) {constants} {{ {body} }}")
    feeds = draw(original)
    highest = 21 if "RoiAlign" in body else 23
    for newer in (n for n in (11, 13, 17, 18, highest) if n > opset):
        model = from_proto(onnx.ModelProto.FromString(original.SerializeToString()))
        raise_opset(model, newer)
        raised = to_proto(model)
        onnx.shape_inference.infer_shapes(raised, check_type=True, strict_mode=True)
        assert raised.opset_import[0].version == newer
        assert_same(run(original, feeds), run(raised, feeds))


def test_a_node_with_no_newer_form_leaves_the_model_untouched():
    model = from_proto(
        at_opset(
            11,
            """g (float[1,1,4,4] x) => (float[] y) <float[4] s = {1,1,2,2}, float[0] e = {}> {
                p = Softmax(x)
                y = Resize<mode="linear", coordinate_transformation_mode="tf_half_pixel_for_nn">(p, e, s)
            }""",  # noqa: E501
        )
    )
    before = to_proto(model)
    with pytest.raises(Declined, match=r"Resize node .* tf_half_pixel_for_nn"):
        raise_opset(model, 17)
    assert to_proto(model) == before

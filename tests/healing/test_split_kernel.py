import numpy as np
import onnx
import pytest

from onnxfix.errors import InputError
from tests.support import assert_same, build_failure, draw, operators, parse, rewrite, run


def convolution(kernel, attributes, sizes, group=4, bias=True):
    spare = ",".join("?" for _ in kernel)
    model = parse(f"""g (float[N,4,{sizes}] x) => (float[N,8,{spare}] y) {{
        y = Conv<group={group}{attributes}>(x, w{", b" * bias}) }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"w": (8, 4 // group, *kernel), "b": (8,)}.items():
        array = rng.normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize(
    ("kernel", "attributes", "sizes"),
    [
        ((5, 5), ", pads=[2,2,2,2]", "H,W"),
        ((7, 7), ", strides=[2,2], pads=[0,1,3,2]", "H,W"),
        ((4, 2), ", strides=[3,1], dilations=[2,3], kernel_shape=[4,2]", "H,W"),
        ((4, 5), ', auto_pad="SAME_UPPER"', "H,W"),
        ((4, 5), ', auto_pad="SAME_LOWER", strides=[2,3]', "12,13"),
        ((5, 5), ', auto_pad="VALID"', "H,W"),
        ((9,), ", pads=[8,0]", "T"),
    ],
)
def test_the_parts_add_up_to_the_convolution(kernel, attributes, sizes):
    model = convolution(kernel, attributes, sizes, bias=len(kernel) > 1)
    cured = rewrite(model, cure=["split-kernel:y"]).proto
    assert operators(cured).count("Conv") > 1
    for size in (9, 10, 11):
        feeds = draw(model, dynamic=size)
        assert_same(run(model, feeds), run(cured, feeds))
    assert build_failure(cured, feeds) is None


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (convolution((3, 3), "", "H,W"), "no node that it suits"),
        (convolution((5, 5), "", "H,W", group=1), "no node that it suits"),
        (convolution((5, 5), ', auto_pad="SAME_UPPER", strides=[2,2]', "H,W"), "dynamic"),
    ],
)
def test_it_declines(model, reason):
    with pytest.raises(InputError, match=reason):
        rewrite(model, cure=["split-kernel:y"])

import numpy as np
import onnx
import pytest

from onnxfix.errors import InputError
from tests.support import assert_same, build_failure, draw, operators, parse, rewrite, run


def convolution(weights, groups, attributes="", bias=True):
    sizes = ",".join("HW"[: len(weights) - 2])
    model = parse(f"""g (float[N,{weights[1] * groups},{sizes}] x) => (float[] y) {{
        y = Conv<group={groups}{attributes}>(x, w{", b" * bias}) }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"w": weights, "b": weights[:1]}.items():
        array = rng.normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize(
    "model",
    [
        convolution((96, 1, 5, 5), 96, ", pads=[2,2,2,2]"),
        convolution((24, 2, 7, 2), 8, ", strides=[2,3], pads=[0,1,3,2], dilations=[1,2]"),
        convolution((6, 1, 4, 5), 6, ', auto_pad="SAME_LOWER", strides=[2,3]', bias=False),
        convolution((10, 1, 9), 10),
    ],
)
def test_the_parts_make_up_the_convolution(model):
    cured, feeds = rewrite(model, cure=["split-groups:y"]).proto, draw(model, dynamic=10)
    assert operators(cured).count("Conv") == 2
    assert_same(run(model, feeds), run(cured, feeds))
    assert build_failure(cured, feeds) is None


@pytest.mark.parametrize("model", [convolution((8, 1, 3, 3), 8), convolution((8, 8, 5, 5), 1)])
def test_it_leaves_small_kernels_and_dense_convolutions(model):
    with pytest.raises(InputError, match="no node that it suits"):
        rewrite(model, cure=["split-groups:y"])

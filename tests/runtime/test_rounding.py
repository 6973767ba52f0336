import numpy as np
import pytest

from onnxfix.graph.io.load import from_proto
from onnxfix.graph.proto.serialize import to_proto
from onnxfix.runtime.simulation.rounding import TF32_BITS, round_operands
from tests.support import draw, error, parse, run

DROPPED = np.uint32(2**13 - 1)


@pytest.mark.parametrize(
    ("product", "offset"),
    [("Conv(x, one)", 0), ("MatMul(one, x)", 2**12)],
    ids=["a convolution truncates", "a matrix product rounds"],
)
def test_simulated_tf32_is_exact_to_the_bit(product, offset):
    model = from_proto(
        parse(f"""g (float[1,1,N] x) => (float[1,1,N] y) <float[1,1,1] one = {{1}}>
            {{ y = {product} }}""")
    )
    round_operands(model, TF32_BITS)
    rng = np.random.default_rng(0)
    x = np.float32([*(rng.normal(size=9999) * 10.0 ** rng.integers(-9, 9, 9999)), 0, 1, 0.99999])
    x = x[x.view(np.uint32) & DROPPED != 2**12]  # ties may go either way

    (y,) = run(to_proto(model), {"x": x[None, None]})
    expected = (x.view(np.uint32) + np.uint32(offset)) & ~DROPPED
    np.testing.assert_array_equal(y.ravel(), expected.view(np.float32))


def test_a_transform_that_tensorrt_makes_a_convolution_is_rounded_too():
    proto = parse("""g (float[1,16,1] x) => (float[1,4,3,2] y)
        <int64 step = {4}, float[4] window = {1,2,2,1}> { y = STFT(x, step, window) }""")
    round_operands(model := from_proto(proto), TF32_BITS)
    feeds = draw(proto)
    assert 1e-5 < error(*run(proto, feeds), *run(to_proto(model), feeds)) < 1e-3

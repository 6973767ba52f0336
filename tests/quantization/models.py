"""Small networks, as onnxruntime's static quantiser writes them."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime import quantization

from tests.precision.graphs import normal, with_weights
from tests.support import draw
from tests.test_cases import FOLDER

FORMS = {
    "qdq": {},
    "uint8-weights": {"activation_type": "QUInt8", "weight_type": "QUInt8", "per_channel": False},
    "qoperator": {"activation_type": "QUInt8", "quant_format": quantization.QuantFormat.QOperator},
}
SYMMETRIC = {"extra_options": {"ActivationSymmetric": True}}


def case(name):
    return onnx.load(FOLDER / "precision" / f"{name}.onnx")


def int8_plus_fp16():
    model = with_weights(
        """g (float[N,32] x) => (float[N,32] y) <int8 z = {0}> {
            q = QuantizeLinear(x, sx, z) d = DequantizeLinear(q, sx, z)
            f = DequantizeLinear(w, sw, z) a = MatMul(d, f) b = Softmax(a) c = MatMul(b, w2)
            e = Tanh(c) q2 = QuantizeLinear(e, sx, z) d2 = DequantizeLinear(q2, sx, z)
            y = MatMul(d2, f) }""",
        sx=0.03,
        sw=0.002,
        w2=normal(32, 32),
    )
    codes = np.random.default_rng(0).integers(-127, 128, (32, 32), np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(codes, "w"))
    return model


def residual():
    """A stem, a pool, a residual block with a projection, and a head."""
    same = "<pads=[1,1,1,1]>"
    return with_weights(
        f"""g (float[8,32,16,16] x) => (float[8,16] y) {{
            [stem] a = Conv{same}(x, w1, b) r = Relu(a)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            [inner] d = Conv{same}(p, w2, b) e = Relu(d) [last] c = Conv{same}(e, w3, b)
            [side] s = Conv(p, w4, b) [sum] f = Add(c, s) h = Relu(f)
            m = GlobalAveragePool(h) v = Flatten(m) [head] y = Gemm<transB=1>(v, w5) }}""",
        **{f"w{n}": normal(32, 32, 3, 3, scale=0.12, seed=n) for n in (1, 2, 3)},
        w4=normal(32, 32, 1, 1, scale=0.1, seed=4),
        w5=normal(16, 32, scale=0.2, seed=5),
        b=normal(32, scale=0.1),
    )


def encoder():
    """Products with a norm and a Softmax between them."""
    return with_weights(
        """g (float[4,32,64] x) => (float[4,32,64] y) <float eps = {1e-5}> {
            [first] a = MatMul(x, w) h = Add(a, x) q2 = Mul(h, h) m = ReduceMean<axes=[-1]>(q2)
            e = Add(m, eps) [root] r = Sqrt(e) n = Div(h, r) [second] b = MatMul(n, w2)
            [softmax] p = Softmax(b) t = Sigmoid(p) [third] y = MatMul(t, w3) }""",
        **{name: normal(64, 64, scale=0.12, seed=n) for n, name in enumerate(["w", "w2", "w3"])},
    )


def quantised(model, **options):
    """Calibrated on N(0, 1), with weights that have a scale for each channel."""
    types = {k: quantization.QuantType[v] for k, v in options.items() if k.endswith("_type")}
    feeds = (draw(model, seed) for seed in range(8))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder) / "float.onnx", Path(folder) / "int8.onnx"
        onnx.save(model, source)
        options = {"per_channel": True} | options | types
        quantization.quantize_static(source, result, reader, **options)
        return onnx.load(result)


@functools.cache
def quantised_residual(form="qdq"):
    return quantised(residual(), **FORMS[form])


@functools.cache
def quantised_encoder():
    """Only the operands of its products are quantised, as NVIDIA's tools do it."""
    extra = {"ActivationSymmetric": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    return quantised(encoder(), op_types_to_quantize=["MatMul"], extra_options=extra)


def sources(model, node):
    """The operator that makes each input of a node, or None for a weight or an input."""
    makers = {name: other.op_type for other in model.graph.node for name in other.output}
    return [makers.get(name) for name in node.input]


def nodes(model, *operators):
    return [node for node in model.graph.node if node.op_type in operators]


def weights(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def is_int8_throughout(model):
    """Whether every product reads two DequantizeLinear nodes, and every zero point is 0."""
    products, stored = nodes(model, "Conv", "ConvTranspose", "Gemm", "MatMul"), weights(model)
    zeros = (stored[n.input[2]] for n in nodes(model, "QuantizeLinear", "DequantizeLinear"))
    return (
        bool(products)
        and all(sources(model, node)[:2] == ["DequantizeLinear"] * 2 for node in products)
        and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    )

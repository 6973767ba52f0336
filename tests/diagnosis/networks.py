"""A residual network with long skips, and ways to plant a fault in it."""

import copy

import numpy as np
import onnx

from tests.precision.graphs import with_weights
from tests.support import parse

FUNCTION = """
<domain: "local", opset_import: ["" : 20]>
Relu (p) => (q) { q = Concat<axis=0>(p, p) }
"""


def network(middle="b = Identity(a)", blocks=50, at=31, weights="", opset=20, conv_every=1):
    """Four nodes a block. `middle` turns `a` into `b`, both float[1,2,5,5], before block `at`."""
    rng = np.random.default_rng(0)
    constants = ["float gain = {0.2}", *filter(None, [weights])]
    lines = ["[first] h0 = Sin(x)"]
    for n in range(blocks):
        numbers = ",".join(f"{number:.3f}" for number in rng.normal(0, 0.3, 36))
        constants += [f"float[2,2,3,3] w{n} = {{{numbers}}}"] * (n % conv_every == 0)
        h = f"h{n}"
        if n == at:
            lines += [f"[before] a = Neg({h})", middle]
            h = "b"
        skip = f", t{blocks - 1 - n}" if n > blocks // 2 and n % 4 == 0 else ""
        lines += [
            f"[conv{n}] c{n} = Conv<pads=[1,1,1,1]>({h}, w{n})"
            if n % conv_every == 0
            else f"[wave{n}] c{n} = Cos({h})",
            f"[tanh{n}] t{n} = Tanh(c{n})",
            f"[scale{n}] s{n} = Mul(t{n}, gain)",
            f"[sum{n}] h{n + 1} = Sum({h}, s{n}{skip})",
        ]
    local = "local." in middle
    domains = f'"" : {opset}' + ', "local" : 1' * local
    body = "\n".join(lines)
    return parse(f"""<ir_version: 10, opset_import: [{domains}]>
        g (float[1,2,5,5] x) => (float[1,2,5,5] y) <{", ".join(constants)}>
        {{ {body} [last] y = Neg(h{blocks}) }} {FUNCTION * local}""")


def renamed(model):
    """With no name in common with `model`."""
    model = copy.deepcopy(model)
    graph = model.graph
    for item in (*graph.input, *graph.output, *graph.initializer, *graph.value_info, *graph.node):
        item.name = f"other/{item.name}"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and f"other/{name}" for name in names]
    return model


def with_scaled_weight(model, node_name, factor=1.1):
    model = copy.deepcopy(model)
    node = next(node for node in model.graph.node if node.name == node_name)
    weight = next(w for w in model.graph.initializer if w.name == node.input[1])
    array = onnx.numpy_helper.to_array(weight) * np.float32(factor)
    weight.CopyFrom(onnx.numpy_helper.from_array(array, weight.name))
    return model


def rival_convolutions():
    """They are depthwise, and differ only in their kernels."""
    rng = np.random.default_rng(0)
    return with_weights(
        """g (float[N,480,14,14] x) => (float[N,480,14,14] y) {
            a = Conv<group=480, pads=[1,1,1,1]>(x, small) [sine] b = Sin(a)
            c = Conv<group=480, pads=[2,2,2,2]>(b, large) y = Sin(c) }""",
        small=rng.normal(0, 0.1, (480, 1, 3, 3)),
        large=rng.normal(0, 0.1, (480, 1, 5, 5)),
    )


def with_operator(model, node_name, op_type):
    model = copy.deepcopy(model)
    next(node for node in model.graph.node if node.name == node_name).op_type = op_type
    return model


def with_extra_node(model, after, op_type="Softsign"):
    """The new node is called `planted`, and takes over the name of the tensor."""
    model = copy.deepcopy(model)
    position, node = next(p for p in enumerate(model.graph.node) if p[1].name == after)
    extra = onnx.helper.make_node(op_type, ["unplanted"], [node.output[0]], "planted")
    node.output[0] = "unplanted"
    model.graph.node.insert(position + 1, extra)
    return model


# Each builds, and TensorRT-RTX 1.4 computes something else. The node at fault is `culprit`.
MISCOMPILED = {
    "gridsample": {
        "middle": """e = Tanh(a) grid = Transpose<perm=[0,2,3,1]>(e)
            [culprit] b = GridSample<mode="linear">(a, grid)"""
    },
    "reducel1": {"middle": "[culprit] b = ReduceL1<noop_with_empty_axes=1>(a)"},
    "convtranspose": {
        "middle": """[culprit] e = ConvTranspose<strides=[2,2], output_shape=[10,10]>(a, w0)
            b = AveragePool<kernel_shape=[2,2], strides=[2,2]>(e)"""
    },
    "uint8": {
        "middle": "q = QuantizeLinear(a, step, zero) [culprit] b = DequantizeLinear(q, step, zero)",
        "weights": "float step = {0.005}, uint8 zero = {0}",
    },
    "loop": {
        "middle": """[culprit] rows = Loop(five, go) <body = body (int64 i, bool on) =>
            (bool more, float[1,2,5,5] row) { more = Less(i, one) row = Tanh(a) }>
            b = ReduceMean<keepdims=0>(rows, axis)""",
        "weights": "int64 five = {5}, int64 one = {1}, bool go = {1}, int64[1] axis = {0}",
    },
    "maxpool": {
        "middle": """[culprit] e = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1],
            ceil_mode=1>(a) b = Resize(e, , , size)""",
        "weights": "int64[4] size = {1,2,5,5}",
    },
    "function": {
        "middle": "[culprit] e = local.Relu(a) b = ReduceSum(e, axis)",
        "weights": "int64[1] axis = {0}",
    },
}

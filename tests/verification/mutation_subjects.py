"""The models that faults are planted in, each with a source of valid inputs.

Those inputs decide whether a fault changes the results. They owe nothing to onnxfix's generator.
"""

import numpy as np
import onnx

from onnxfix.graph.io.load import load
from onnxfix.graph.proto.serialize import to_proto
from onnxfix.runtime.simulation.rounding import widen
from tests.support import MODELS, parse

NUMBERS = """int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1},
    int64[1] third = {2}, int64[1] last = {-1}, float low = {-1e9}, float nought = {0}"""
DECODER = f"""
    g (int64[B,S] ids, int64[B,S] attention_mask, int64[B] pick, bool causal, bool normalise)
    => (float[B,S,20] logits, float[B,8] picked)
    <{NUMBERS}, bool[20] allowed = {{{"1," * 19} 0}}> {{
        words = Gather(table, ids)
        counted = CumSum(attention_mask, one) shifted = Sub(counted, one) at = Max(shifted, zero)
        places = Gather(positions, at) x = Add(words, places)
        q = MatMul(x, wq) k = MatMul(x, wk) kt = Transpose<perm=[0,2,1]>(k) scores = MatMul(q, kt)
        size = Shape(ids) length = Gather(size, one) steps = Range(zero, length, one)
        rows = Unsqueeze(steps, second) earlier = LessOrEqual(steps, rows)
        open = Not(causal) seen = Or(earlier, open)
        real = Cast<to=9>(attention_mask) keys = Unsqueeze(real, second) visible = And(seen, keys)
        masked = Where(visible, scores, low) weights = Softmax<axis=2>(masked)
        mixed = MatMul(weights, x) sum = Add(x, mixed)
        h = If(normalise) <
            then_branch = a () => (float[] n) {{ n = LpNormalization<axis=2>(sum) }},
            else_branch = b () => (float[] t) {{ t = Tanh(sum) }}>
        raw = MatMul(h, head) logits = Where(allowed, raw, low)
        column = Unsqueeze(pick, second) picked = GatherND<batch_dims=1>(h, column)
    }}"""
ROUTER = f"""
    g (float[N,T,8] x, int64 mode) => (float[N,8] y)
    <{NUMBERS}, float loud = {{40}}, int64 special = {{7}}, int64 long = {{100}}> {{
        size = Shape(x) length = Gather(size, one) is_single = Equal(length, one)
        pooled = If(is_single) <
            then_branch = a () => (float[] s) {{ only = Squeeze(x, second) s = Tanh(only) }},
            else_branch = b () => (float[] p) {{
                is_long = Greater(length, long)
                p = If(is_long) <
                    then_branch = c () => (float[] m) {{ m = ReduceMax<axes=[1], keepdims=0>(x) }},
                    else_branch = d () => (float[] v) {{ v = ReduceMean<axes=[1], keepdims=0>(x) }}>
            }}>
        peak = ReduceMax<keepdims=0>(x) is_loud = Greater(peak, loud)
        levelled = If(is_loud) <
            then_branch = e () => (float[] l) {{ l = Div(pooled, peak) }},
            else_branch = f () => (float[] u) {{ u = Identity(pooled) }}>
        is_special = Equal(mode, special)
        y = If(is_special) <
            then_branch = h () => (float[] o) {{ o = MatMul(levelled, wq) }},
            else_branch = i () => (float[] w) {{ r = MatMul(levelled, wk) w = Sub(levelled, r) }}>
    }}"""
GRAPH_NETWORK = f"""
    g (float[V,8] nodes, int64[E] source, int64[E] target, bool[E] live) => (float[V,20] classes)
    <{NUMBERS}, float sharp = {{300}}> {{
        sent = Gather(nodes, source) received = Gather(nodes, target) gap = Sub(sent, received)
        messages = MatMul(gap, wq) on = Unsqueeze(live, second) kept = Where(on, messages, nought)
        at = Unsqueeze(target, second) sums = ScatterND<reduction="add">(nodes, at, kept)
        scores = MatMul(sums, head) sharpened = Mul(scores, sharp)
        classes = Softmax<axis=1>(sharpened)
    }}"""
WEIGHTS = {"table": (20, 8), "positions": (64, 8), "wq": (8, 8), "wk": (8, 8), "head": (8, 20)}


def written(text):
    model, rng = parse(text), np.random.default_rng(0)
    for name in (name for name in WEIGHTS if name in text):
        weight = rng.normal(0, 0.5, WEIGHTS[name]).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def floats(rng, shape):
    values = rng.normal(size=shape) if rng.random() < 0.7 else rng.random(shape)
    return (values * rng.choice([0.01, 1, 1, 1, 100])).astype(np.float32)


def decoder_inputs(rng):
    batch, length = rng.integers(1, 4), rng.choice([1, 2, 5, 13])
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return {
        "ids": rng.integers(0, 20, (batch, length)),
        "attention_mask": mask[:, :: rng.choice([1, -1])].astype(np.int64),
        "pick": rng.integers(-length, length, batch),
        "causal": np.array(rng.random() < 0.5),
        "normalise": np.array(rng.random() < 0.5),
    }


def router_inputs(rng):
    shape = (rng.integers(1, 4), rng.choice([1, 1, 2, 9, 100, 101, 150]), 8)
    return {"x": floats(rng, shape), "mode": np.array(rng.choice([0, 6, 7, 7, 8]))}


def graph_inputs(rng):
    nodes, edges = rng.choice([1, 3, 10], 2)
    source, target = rng.integers(-nodes, nodes, (2, edges))
    live = rng.random(edges) < 0.6
    return {"nodes": floats(rng, (nodes, 8)), "source": source, "target": target, "live": live}


def exported(name):
    model = load(MODELS / f"{name}.onnx")
    widen(model)  # rope-attention overflows in FP16, and so would fail against itself

    def inputs(rng):
        batch = rng.integers(1, 4)
        return {
            value.name: floats(
                rng,
                [
                    size if isinstance(size, int) else rng.integers(1, 40) if axis else batch
                    for axis, size in enumerate(value.shape)
                ],
            )
            for value in model.graph.inputs
        }

    return to_proto(model), inputs


def subjects():
    return {
        **{path.stem: exported(path.stem) for path in sorted(MODELS.glob("*.onnx"))},
        "decoder": (written(DECODER), decoder_inputs),
        "router": (written(ROUTER), router_inputs),
        "graph-network": (written(GRAPH_NETWORK), graph_inputs),
    }

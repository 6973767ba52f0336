"""Small models with the shapes of real ones, and what tests ask of a printed profile."""

import numpy as np
import onnx

import onnxfix
from benchmarks.decoding import printed_profile
from tests.support import parse

__all__ = ["printed_profile"]


def with_weights(text, **shapes):
    model, rng = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = rng.normal(0, 0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def decoder(total='"past + seq"', batch="batch", past="past", seq="seq"):
    """One head with a cache. The mask is cut to the keys' length, as transformers does."""
    cache = f"float[{batch},1,{past},8]"
    return with_weights(
        f"""g (int64[{batch},{seq}] input_ids, int64[{batch},{total}] attention_mask,
               {cache} "past_key_values.0.key")
            => (float[{batch},?,16] logits, float[{batch},1,?,8] "present.0.key")
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] three = {{3}},
         int64[2] heads = {{1, 2}}> {{
            [embed] x = Gather(table, input_ids)
            [head] q = Unsqueeze(x, one)
            [append] "present.0.key" = Concat<axis=2>("past_key_values.0.key", q)
            [turn] keys = Transpose<perm=[0,1,3,2]>("present.0.key")
            [score] scores = MatMul(q, keys)
            [measure] shape = Shape(keys)
            [pick] length = Gather(shape, three)
            [cast] mask = Cast<to=1>(attention_mask)
            [spread] spread = Unsqueeze(mask, heads)
            [cut] cut = Slice(spread, zero, length, three)
            [soft] weights = Softmax(scores)
            [hide] kept = Mul(weights, cut)
            [mix] mixed = MatMul(kept, "present.0.key")
            [merge] merged = Squeeze(mixed, one)
            [project] logits = MatMul(merged, out)
        }}""",
        table=(16, 8),
        out=(8, 16),
    )


def unet(shape="batch,channels,height,width"):
    """It halves the image three times, and adds the result back."""
    return with_weights(
        f"""g (float[{shape}] x) => (float[?,?,?,?] y) <float[4] up = {{1, 1, 8, 8}}> {{
            [stem] a = Conv<pads=[1,1,1,1]>(x, w)
            [down] b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
            [deeper] c = AveragePool<kernel_shape=[4,4], strides=[4,4]>(b)
            [grow] d = Resize(c, , up)
            [skip] y = Add(a, d)
        }}""",
        w=(2, 3, 3, 3),
    )


def fixed(model, folder, **options):
    """The result, and its printed profile."""
    result = onnxfix.apply(model, folder / "fixed.onnx", **{"target": "rtx"} | options)
    return result, printed_profile(result.next_command or "")


def admits(profile, **shapes):
    return all(
        low <= size <= high
        for name, shape in shapes.items()
        for low, size, high in zip(profile[name][0], shape, profile[name][2], strict=True)
    )


def shapes_of(values):
    sizes = ((v.name, v.type.tensor_type.shape.dim) for v in values)
    return {name: [d.dim_param or d.dim_value for d in shape] for name, shape in sizes}


def rules_of(findings):
    return [finding.rule for finding in findings]

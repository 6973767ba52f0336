"""--dynamic-batch, held against the original run on each part."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.shapes.networks import fixed, rules_of, shapes_of, with_weights
from tests.support import ENGINE, MODELS, assert_same, at_opset, draw, parse, run

CONSTANTS = """
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] rest = {-1},
    int64 first = {0}, int64[3] heads = {2, 3, 2}, int64[3] back = {1, 3, 4},
    int64[3] turned = {3, 1, 4}, int64[2] rows = {3, 4}, int64[2] flat = {1, -1},
    int64[4] image = {1, 1, 3, 4}, int64[4] larger = {1, 1, 6, 8}, int64[1,2] picks = {2, -3},
    int64[1,2,2] places = {0, 0, 0, -1}, int64[3] twice = {2, 3, 4}, int64[3] tiles = {1, 2, 1}
"""
WEIGHTS = {
    "token": (1, 1, 4),
    "w": (4, 4),
    "bias": (2, 3, 1),
    "cell": (1, 8, 4),
    "loop": (1, 8, 2),
    "state": (1, 1, 2),
}
# What exporters write for a batch of 1, from x of shape [1, 3, 4].
FREED = {
    "flatten": "y = Reshape(x, flat)",
    "class token": "y = Concat<axis=1>(token, x)",
    "rows": "a = Reshape(x, rows) b = Gemm(a, w) y = Reshape(b, back)",
    "heads on the batch's axis": "a = Reshape(x, heads) b = Add(a, bias) y = Reshape(b, back)",
    "sequence first": """a = Transpose<perm=[1,0,2]>(x) b = Reshape(a, rows) c = MatMul(b, w)
        d = Reshape(c, turned) y = Transpose<perm=[1,0,2]>(d)""",
    "a transposing reshape": """a = Reshape(x, turned)
        all, h = LSTM<hidden_size=2>(a, cell, loop, , , state)
        y = Squeeze(h, zero)""",
    "squeezed and restored": "a = Squeeze(x, zero) b = Relu(a) y = Unsqueeze(b, zero)",
    "computed shape": """s = Shape(x) n = Slice(s, zero, one) t = Concat<axis=0>(n, rest)
        y = Reshape(x, t)""",
    "resize": 'a = Reshape(x, image) y = Resize<mode="linear">(a, , , larger)',
    "slice of everything": "a = Slice(x, zero, one, zero) y = Tile(a, tiles)",
    "expand": "a = Expand(x, twice) b = Mul(a, bias) y = Reshape(b, flat)",
    "gather from a flat tensor": "a = Reshape(x, rest) y = Gather(a, picks)",
    "gather by coordinates": "y = GatherND(x, places)",
    "assignment": "a = GatherND(x, places) b = Neg(a) y = ScatterND(x, places, b)",
    "per-item indices": """a = ReduceSum<keepdims=0>(x, two) at = ArgMax<axis=1, keepdims=0>(a)
        b = Reshape(x, rows) y = Gather(b, at)""",
    "einsum": 'y = Einsum<equation="bij,bkj->bik">(x, x)',
    "output of rows": "y = Reshape(x, rows)",
}
MIXING = {
    "mean": "[culprit] m = ReduceMean<axes=[0]>(x) y = Sub(x, m)",
    "mean of everything": "[culprit] m = ReduceMean(x) y = Sub(x, m)",
    "softmax": "[culprit] y = Softmax<axis=0>(x)",
    "running sum": "[culprit] y = CumSum(x, first)",
    "first item": "[culprit] y = Gather(x, first)",
    "longer batch": "[culprit] y = Concat<axis=0>(x, x)",
    "quantisation": "[culprit] q, y, z = DynamicQuantizeLinear(x)",
    "items against items": "a = Reshape(x, rows) b = Transpose(a) [culprit] y = MatMul(a, b)",
    "positions of maxima": "[culprit] a, y = MaxPool<kernel_shape=[2]>(x)",
    "selection": "[culprit] at = NonZero(x) y = Cast<to=1>(at)",
}


def network(nodes, shape="1,3,4"):
    return with_weights(
        f"g (float[{shape}] x) => (float[] y) <{CONSTANTS}> {{ {nodes} }}", **WEIGHTS
    )


def assert_equals_parts(model, freed, count, size=1):
    parts = [draw(model, seed, dynamic=5) for seed in range(count)]
    batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    assert len(next(iter(batch.values()))) == count * size
    results = zip(*(run(model, part) for part in parts), strict=True)
    assert_same([np.concatenate(outputs) for outputs in results], run(freed, batch))


@pytest.mark.parametrize("name", FREED)
def test_a_batch_equals_the_original_on_each_part(name):
    model = network(FREED[name])
    result = onnxfix.apply(model, dynamic_batch=True, target="rtx", verify="build")
    assert result.ok, result
    assert_equals_parts(model, result.proto, 3)
    assert not onnxfix.check(result.proto, dynamic_batch=True, target="rtx").findings


@pytest.mark.gpu
@pytest.mark.parametrize("name", FREED)
def test_the_engine_matches(name):
    result = onnxfix.apply(network(FREED[name]), dynamic_batch=True, verify="run", **ENGINE)
    assert result.ok, result


@pytest.mark.parametrize("name", MIXING)
def test_a_node_that_mixes_items_is_named_and_nothing_is_written(name, tmp_path):
    result, _ = fixed(network(MIXING[name]), tmp_path, dynamic_batch=True, dim="batch=1:2:4")
    (found,) = result.findings
    assert (result.exit_code, found.rule, found.node) == (1, "dynamic-batch", "culprit")
    assert not list(tmp_path.iterdir())


def test_other_axes_stay_dynamic():
    nodes = """s = Shape(x) n = Slice(s, one, two) t = Concat<axis=0>(one, n, two, two)
        a = Reshape(x, t) b = Softmax(a) c = Reshape(b, s) y = Concat<axis=1>(token, c)"""
    model = network(nodes, "1,length,4")
    result = onnxfix.apply(model, dynamic_batch=True)
    assert result.ok and shapes_of(result.proto.graph.input) == {"x": ["batch", "length", 4]}
    assert_equals_parts(model, result.proto, 3)


@pytest.mark.parametrize(("offsets", "is_freed"), [("1, 2, 1, 2", True), ("1, 2, 3, 4", False)])
def test_a_larger_batch_is_freed_if_its_constants_are_alike_for_each_item(offsets, is_freed):
    model = parse(f"""g (float[2,1,2] x) => (float[2,2] y)
        <int64[2] flat = {{2, 2}}, float[2,2] offsets = {{{offsets}}}> {{
        [flat] a = Reshape(x, flat) [shift] y = Add(a, offsets) }}""")
    result = onnxfix.apply(model, dynamic_batch=True)
    if is_freed:
        assert result.ok and shapes_of(result.proto.graph.output) == {"y": ["batch", 2]}
        assert_equals_parts(model, result.proto, 3, size=2)
    else:
        assert result.proto is None and result.findings[0].node == "shift"


def test_an_example_model_is_freed_and_verify_follows_it(tmp_path):
    original = MODELS / "resnet-fpn.onnx"
    result, profile = fixed(original, tmp_path, dynamic_batch=True, dim="batch=1:3:8")
    assert result.ok and [row[0] for row in profile["image"]] == [1, 3, 8]
    assert_equals_parts(onnx.load(original), onnx.load(result.output), 3)
    assert onnxfix.verify(original, result.output, verify="reference").ok


def test_verify_catches_a_freed_model_that_mixes_items():
    model = network("y = Relu(x)")
    freed = onnxfix.apply(model, dynamic_batch=True, verify="none").proto
    wrong = network("m = ReduceMax<axes=[0]>(x) a = Max(x, m) y = Relu(a)", "batch,3,4")
    wrong.metadata_props.extend(freed.metadata_props)
    assert onnxfix.verify(model, freed, verify="reference").ok
    assert onnxfix.verify(model, wrong, verify="reference").verification.failure


def test_real_samples_of_one_item_are_not_the_whole_proof(tmp_path):
    model = network("y = Reshape(x, flat)")
    result, profile = fixed(model, tmp_path, dynamic_batch=True, inputs=draw(model))
    assert result.verification.inputs == "real and generated" and profile["x"][2][0] >= 3


def test_a_baked_batch_that_cannot_be_freed_is_a_warning_and_is_built_at_its_size(tmp_path):
    model = network("a = Reshape(x, twice) y = Softmax<axis=0>(a)", "batch,3,4")
    result, profile = fixed(model, tmp_path)
    assert result.ok and rules_of(result.findings) == ["baked-batch"]
    assert profile["x"] == [[2, 3, 4]] * 3


def test_a_flatten_before_a_linear_layer_is_blamed_and_repaired():
    model = with_weights(
        """g (float[batch,2,2] x) => (float[batch,4] y) <int64[2] flat = {1, -1}> {
        [view] a = Reshape(x, flat) [linear] y = Gemm(a, w) }""",
        w=(4, 4),
    )
    (found,) = onnxfix.check(model).findings
    assert (found.rule, found.node, found.fix) == ("baked-batch", "view", "safe")
    assert onnxfix.apply(model).ok


def test_a_batch_that_is_flattened_on_purpose_is_no_finding():
    model = parse(
        "g (float[batch,4] x) => (float[?] y) <int64[1] s = {-1}> { [a] y = Reshape(x, s) }"
    )
    assert not onnxfix.check(model).findings


@pytest.mark.parametrize(
    "body",
    [
        FREED["flatten"],
        FREED["class token"],
        "y = Slice<starts=[0, 1], ends=[1, 3], axes=[0, 1]>(x)",
    ],
)
def test_an_old_opset_is_raised(body):
    constants = f"{CONSTANTS}, float[1,1,4] token = {{1, 2, 3, 4}}"
    model = at_opset(9, f"g (float[1,3,4] x) => (float[] y) <{constants}> {{ {body} }}")
    result = onnxfix.apply(model, dynamic_batch=True)
    assert result.ok and "raise-opset" in rules_of(result.changes)
    assert_equals_parts(model, result.proto, 3)


@pytest.mark.parametrize(
    ("last", "changes"),
    [("Relu(a)", {"raise-opset", "baked-batch"}), ("Softmax<axis=0>(a)", set())],
)
def test_an_old_opset_is_raised_only_if_a_baked_batch_can_be_freed(last, changes):
    text = f"""g (float[batch,6] x) => (float[batch,2,3] y) <int64[3] shape = {{1, 2, 3}}> {{
        [split] a = Reshape(x, shape) [last] y = {last} }}"""
    result = onnxfix.apply(at_opset(9, text))
    assert result.ok and set(rules_of(result.changes)) == changes

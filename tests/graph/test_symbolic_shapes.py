"""Whatever symbolic inference claims of a tensor must hold when onnxruntime runs the model."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxfix.errors import InputError
from onnxfix.graph import constant, dims
from onnxfix.graph.dimensions import Symbolic, sizes_of
from onnxfix.graph.io.load import from_proto
from tests.support import MODELS, draw, parse, run

CONSTANTS = """<int64[1] c0 = {0}, int64[1] c1 = {1}, int64[1] c2 = {2}, int64[1] c3 = {3},
    int64[1] m1 = {-1}, int64[1] m2 = {-2}, int64[1] far = {9223372036854775807},
    int64 zero = {0}, int64 one = {1}, int64 three = {3}, bool go = {1}>"""
# Each turns a matrix `$x`, whose dimensions are `$a` and `$b`, into a matrix `$y`.
STEPS = (
    "$s = Concat<axis=0>($b, m1) $y = Reshape($x, $s)",
    "$p = Mul($a, $b) $s = Concat<axis=0>(m1, $p) $y = Reshape($x, $s)",
    "$s = Concat<axis=0>(c0, m1) $y = Reshape($x, $s)",
    "$y = Concat<axis=-1>($x, $x)",
    "$y = Transpose($x)",
    "$y = Slice($x, c0, $b, c0)",
    "$y = Slice($x, m2, far, m1)",
    "$p = Add($a, c1) $h = Div($p, c2) $y = Slice($x, c0, $h)",
    "$r = Slice($x, c1, far) $y = Concat<axis=0>($r, $x)",
    "$h = Mod($a, c2) $s = Concat<axis=0>($h, c0, c1, c2) $y = Pad($x, $s)",
    "$s = Concat<axis=0>(c2, c1) $y = Tile($x, $s)",
    "$p = Mul($b, c2) $s = Concat<axis=0>($a, $p) $y = Resize($x, , , $s)",
    "$n = Squeeze($a) $r = Range(zero, $n, one) $y = Gather<axis=0>($x, $r)",
    "$r = ReduceMax<axes=[1]>($x) $w = Concat<axis=0>(m1, $a) $e = Equal($w, m1)"
    " $s = Where($e, c1, $w) $y = Expand($r, $s)",
    "$u = Unsqueeze($x, c1) $y = Flatten<axis=2>($u)",
    "$e = Greater($a, $b) $y = If($e) <then_branch = t () => (float[] $p) { $p = Transpose($x) },"
    " else_branch = e () => (float[] $q) { $q = Neg($x) }>",
    "$y = Loop(three, go, $x) <body = b (int64 $i, bool $c, float[] $p) => (bool $d, float[] $q)"
    " { $d = Identity($c) $q = Transpose($p) }>",
    "$y = Loop(three, go, $x) <body = b (int64 $i, bool $c, float[] $p) => (bool $d, float[] $q)"
    " { $d = Identity($c) $q = Concat<axis=0>($p, $x) }>",
)


def chain(first, steps):
    lines = []
    for n, step in enumerate(steps):
        text = f"$t = Shape($x) $a = Gather($t, c0) $b = Slice($t, m1, far) {step}"
        lines.append(text.replace("$x", f"x{n}").replace("$y", f"x{n + 1}").replace("$", f"v{n}_"))
    return parse(
        f"g (float[{first}] x0) => (float[] x{len(steps)}) {CONSTANTS} {{{' '.join(lines)}}}"
    )


def inferred(proto):
    return {value.name: value for node in from_proto(proto).graph for value in node.outputs}


def assert_claims_hold(proto, feeds):
    values = inferred(proto)
    probe = onnx.ModelProto.FromString(proto.SerializeToString())
    probe.graph.ClearField("output")
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in values)
    named = {}
    for value, actual in zip(values.values(), run(probe, feeds), strict=True):
        for claimed, size in zip(sizes_of(value), actual.shape, strict=True):
            known = named.setdefault(claimed, size) if isinstance(claimed, Symbolic) else claimed
            assert known in (size, None), (value.name, claimed)
        if actual.dtype.kind != "f" and (array := constant(value)) is not None:
            np.testing.assert_array_equal(array, actual, value.name)
    for size, actual in named.items():
        factors = [[named.get(Symbolic({}, name)) for name in names] for names in size.terms]
        if not any(None in group for group in factors):
            assert np.dot(list(map(np.prod, factors)), list(size.terms.values())) == actual, size


@settings(max_examples=max(60, settings().max_examples))
@given(
    st.sampled_from(["N,M", "N,3", "2,M", "2,3"]),
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_claims_hold_on_random_shape_arithmetic(first, steps, n, m):
    shape = [{"N": n, "M": m}.get(size) or int(size) for size in first.split(",")]
    assert_claims_hold(chain(first, steps), {"x0": np.ones(shape, np.float32)})


@pytest.mark.parametrize("name", ["rope-attention", "unet-decoder"])
def test_claims_hold_on_exports(name):
    proto = onnx.load(MODELS / f"{name}.onnx")
    assert_claims_hold(proto, draw(proto, dynamic=16))


@pytest.mark.parametrize(
    ("first", "steps", "expected"),
    [
        ("N,M", [1], (1, None)),
        ("N,3", [3, 2], (None, 6)),
        ("3,M", [13], (3, 3)),
        ("N,3", [11], (None, 6)),
        ("N,3", [17], (None, 3)),
        ("2,3", [15], (2, 3)),
    ],
)
def test_dimensions_behind_computed_shapes_are_known(first, steps, expected):
    values = inferred(chain(first, [STEPS[step] for step in steps]))
    assert dims(values[f"x{len(steps)}"]) == expected


def test_a_shape_that_a_loop_changes_is_not_taken_for_a_constant():
    model = from_proto(
        parse(f"""g (float[2] x) => (float[] y) {CONSTANTS} {{
            y = Loop(three, go, x) <body = b (int64 i, bool c, float[2] p) => (bool d, float[] q) {{
                d = Identity(c) size = Shape(p) q = Concat<axis=0>(p, x) }}> }}""")
    )
    assert constant(model.graph[0].attributes["body"].value[1].outputs[0]) is None


@pytest.mark.parametrize(
    "node", ["Loop(three, go, x)", "Loop(three, go, x) <body = 1>", "If(go)", "Scan(x)"]
)
def test_control_flow_without_its_subgraphs_is_bad_input(node):
    with pytest.raises(InputError):
        from_proto(parse(f"g (float[2] x) => (float[2] y) {CONSTANTS} {{ y = {node} }}"))

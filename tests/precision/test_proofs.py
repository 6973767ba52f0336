"""What the range analysis calls proved must hold in onnxruntime, whatever the input."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxfix
from onnxfix.graph.io.load import from_proto
from onnxfix.precision.operators import is_float
from onnxfix.precision.ranges import Ranges
from tests.precision.graphs import attention, normal, with_weights
from tests.support import at_opset, run

UNOPTIMISED = ort.SessionOptions()
UNOPTIMISED.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
UNOPTIMISED.intra_op_num_threads, UNOPTIMISED.log_severity_level = 1, 4

INPUTS = "float[N,4] x, float[4] v, bool[4] pick"
CONSTANTS = """float e = {1e-6}, float zero = {0}, float one = {1}, float two = {2},
    float three = {3}, float half = {-0.5}, float minus = {-1}, float most = {0.9},
    float[4] k = {-3, 0.5, 2, 7}, float[4] p = {1, 2, 0.01, 4}, float[1] unit = {1},
    float[4,4] w = {9,1,1,-2, 1,-5,1,3, 1,1,0.1,4, 1,1,1,5}, float[1,1,3] taps = {1, -2, 3},
    float[4,4] ones = {1,1,1,1, 1,1,1,1, 1,1,1,1, 1,1,1,1},
    int64[1] c0 = {0}, int64[1] c1 = {1}, int64[1] c2 = {2}, int64[1] c4 = {4},
    int64[4] pads = {0, 1, 0, 1}, float[2] wider = {1, 2},
    int64[4] order = {3, 3, 0, 1}, bool yes = {1}, int64 trips = {3}"""
# Each block reads the tensors {a} and {b} of shape [N,4], and writes one to {y}.
SQUARES = "{y}s = Mul({a}, {a}) {y}m = ReduceMean<axes = [-1]>({y}s) {y}e = Add({y}m, e) "
ROOT = SQUARES + "{y}r = Sqrt({y}e) "
SOFT = "{y}p = Softmax({a}) {y}t = Tanh({b}) "
COLUMN = "{y}c = Slice({a}, c0, c1, c1) "
SPREAD = " {y}z = Mul({y}t, zero) {y} = Add({y}z, {y}o)"
NORMS = [
    ROOT + "{y} = Div({a}, {y}r)",
    ROOT + "{y}i = Reciprocal({y}r) {y} = Mul({y}i, {a})",
    ROOT + "{y}i = Max({y}r, e) {y} = Div({a}, {y}i)",
    SQUARES + "{y}r = Pow({y}e, half) {y} = Mul({a}, {y}r)",
    "{y}r = ReduceL2<axes = [1]>({a}) {y}c = Clip({y}r, e) {y} = Div({a}, {y}c)",
    "{y} = LayerNormalization({a}, k, p)",
]
TRAPS = {
    "added to the inverse root": SQUARES
    + "{y}r = Pow({y}e, half) {y}g = Add({y}r, one) {y} = Mul({a}, {y}g)",
    "inverted twice": SQUARES
    + "{y}r = Pow({y}e, half) {y}g = Reciprocal({y}r) {y} = Mul({a}, {y}g)",
    "inverted before the root": SQUARES
    + "{y}i = Div(one, {y}e) {y}r = Sqrt({y}i) {y} = Div({a}, {y}r)",
    "squared twice": SQUARES + "{y}q = Mul({y}e, {y}e) {y}r = Sqrt({y}q) {y} = Div({a}, {y}r)",
    "truncated": SQUARES
    + """{y}i = Cast<to = 7>({y}e) {y}f = Cast<to = 1>({y}i)
        {y}g = Add({y}f, e) {y}r = Sqrt({y}g) {y} = Div({a}, {y}r)""",
    "negative epsilon": "{y} = LayerNormalization<epsilon = -0.16>({a}, k)",
    "broadcast row": COLUMN
    + """{y}q = Mul({y}c, {y}c) {y}m = ReduceMean<axes = [1]>({y}q)
        {y}e = Add({y}m, e) {y}r = Sqrt({y}e) {y}n = Div({y}c, {y}r) {y}l = Shape({a})
        {y}u = ConstantOfShape<value = float[1] {{1}}>({y}l) {y}g = Mul({y}n, {y}u)
        {y} = MatMul({y}g, ones)""",
    "given slope": "{y}t = Tanh({a}) {y} = PRelu({y}t, v)",
    "given statistics": "{y}t = Tanh({a}) {y} = BatchNormalization({y}t, k, v, k, p)",
    "batch statistics": """{y}t = Tanh({a}) {y}l = Mul(p, three) {y}h = Exp({y}l)
        {y}, {y}u, {y}v = BatchNormalization<training_mode = 1>({y}t, p, p, k, {y}h)""",
    "sum of a dynamic axis": "{y}t = Sigmoid({a}) {y}o = ReduceSum<keepdims = 0>({y}t)" + SPREAD,
    "two softmaxes": SOFT
    + """{y}n = Neg({a}) {y}q = Softmax({y}n)
        {y}w = Where(pick, {y}p, {y}q) {y}h = Tanh(ones) {y}l = Mul({y}h, v) {y}g = Sigmoid({y}l)
        {y} = MatMul({y}w, {y}g)""",
    "broadcast softmax": COLUMN
    + """{y}p = Softmax({y}c) {y}w = Where(pick, {y}p, zero)
        {y}l = Mul(ones, v) {y}g = Sigmoid({y}l) {y} = MatMul({y}w, {y}g)""",
    "training": "{y}t = Tanh({a}) {y} = Dropout({y}t, most, yes)",
    "negative alpha": "{y}t = Tanh({a}) {y}u = Mul({y}t, k) {y} = Celu<alpha = -1.0>({y}u)",
    "logarithm of zero": "{y}t = Tanh({a}) {y}r = Relu({y}t) {y} = Log({y}r)",
    "extrapolation": """{y}t = Tanh({a}) {y}b = Constant<value = float[4] {{0, -1, 1, 2}}>()
        {y}r = Resize<mode = "linear", extrapolation_value = 99.0,
            coordinate_transformation_mode = "tf_crop_and_resize">({y}t, {y}b, wider)
        {y} = Slice({y}r, c0, c4, c1)""",
    "steep cubic": """{y}t = Sign({a})
        {y}r = Resize<mode = "cubic", cubic_coeff_a = -20.0>({y}t, , wider)
        {y} = Slice({y}r, c0, c4, c1)""",
}
UNARY = """Abs Atan Ceil Celu Cos Elu Erf Exp Floor HardSigmoid HardSwish Identity LeakyRelu Log
    LogSoftmax Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Softmax Softplus Softsign Sqrt Tanh
    ThresholdedRelu Trilu"""
BLOCKS = [
    *NORMS * 4,
    *TRAPS.values(),
    *(f"{{y}} = {name}({{a}})" for name in UNARY.split()),
    *(
        f"{{y}} = {name}({{a}}, {other})"
        for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")
        for other in ("{b}", "k", "v")
    ),
    *(f"{{y}} = Pow({{a}}, {exponent})" for exponent in ("two", "three", "half", "minus")),
    *["{y} = MatMul({a}, w)", "{y} = Gemm<transB = 1, alpha = -2.0>({a}, w, {b})"] * 4,
    "{y} = Clip({a}, minus, three)",
    "{y} = Clip({a}, one)",
    "{y} = Where(pick, {a}, {b})",
    "{y} = Gather<axis = 1>({a}, order)",
    "{y} = CumSum({a}, c1)",
    "{y} = BatchNormalization({a}, k, p, k, p)",
    "{y} = LayerNormalization({a}, v)",
    "{y} = LayerNormalization<axis = 0>({a}, k)",
    "{y}g = Max({a}, e) {y} = Log({y}g)",
    "{y}p = Pad({a}, pads, three) {y} = Slice({y}p, c0, c4, c1)",
    "{y}l = Slice({a}, c0, c2, c1) {y}r = Slice({b}, c2, c4, c1) {y} = Concat<axis=1>({y}r, {y}l)",
    "{y}u = Unsqueeze({a}, c1) {y}c = Conv<pads = [1, 1]>({y}u, taps) {y} = Squeeze({y}c, c1)",
    "{y}u = Unsqueeze({a}, c1) {y}c = ConvTranspose<pads = [1, 1]>({y}u, taps) "
    "{y} = Squeeze({y}c, c1)",
    # onnxruntime's kernel loses all its digits on a row of large and equal numbers.
    "{y}l = Clip({a}, minus, three) {y}u = Unsqueeze({y}l, c1) "
    "{y}c = InstanceNormalization({y}u, unit, unit) {y} = Squeeze({y}c, c1)",
    "{y}t = Transpose({b}) {y}s = MatMul({a}, {y}t) {y}p = Softmax({y}s) {y} = MatMul({y}p, {b})",
    *(
        f"{{y}}o = {reduction} {{y}} = Add({{b}}, {{y}}o)"
        for reduction in (
            "ReduceSum({a}, c0)",
            "ReduceSum({a}, c1)",
            "ReduceMean<axes = [0]>({a})",
            "ReduceMax<axes = [1]>({a})",
        )
    ),
    """{y}h = ReduceSum<keepdims = 0>(v) {y}c = Less({y}h, zero) {y} = If({y}c) <
        then_branch = {y}T () => (float[N,4] {y}p) {{ {y}p = Neg({a}) }},
        else_branch = {y}E () => (float[N,4] {y}q) {{ {y}q = Mul({b}, k) }}>""",
    """{y} = Loop(trips, yes, {a}) <body = {y}B (int64 {y}i, bool {y}g, float[N,4] {y}h)
        => (bool {y}m, float[N,4] {y}n) {{ {y}m = Identity({y}g) {y}n = Add({y}h, {b}) }}>""",
]


def chain(blocks, reads=()):
    """Each block reads the one before it, and another that `reads` picks."""
    names, nodes = ["x"], []
    for number, block in enumerate(blocks):
        other = names[reads[number] % len(names)] if reads else "x"
        nodes.append(block.format(a=names[-1], b=other, y=f"t{number}"))
        names.append(f"t{number}")
    return at_opset(
        17, f"g ({INPUTS}) => (float[N,4] {names[-1]}) <{CONSTANTS}> {{ {' '.join(nodes)} }}"
    )


def extreme_inputs():
    rng = np.random.default_rng(0)
    for scale in (0, 1e-3, 0.45, 1, 255, 1e4, 1e8):
        for rows in (1, 64):
            signs = rng.choice([-1, 1], (rows, 4))
            for x in (signs, signs * rng.integers(0, 2, (rows, 4)), rng.normal(size=(rows, 4))):
                v, pick = rng.choice([-1e4, 0.1, 1e4], 4), rng.random(4) < 0.6
                yield {"x": np.float32(x * scale), "v": np.float32(v), "pick": pick}


def checked_proofs(model):
    """The tensors that are proved. Each has stayed within its bounds, to FP32's rounding."""
    graph = from_proto(model)
    ranges = Ranges(graph)
    floats = [value for node in graph.graph for value in node.outputs if is_float(value)]
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in floats)
    session = ort.InferenceSession(
        exposed.SerializeToString(), UNOPTIMISED, ["CPUExecutionProvider"]
    )
    for feeds in extreme_inputs():
        for value, array in zip(floats, session.run(None, feeds), strict=True):
            known = ranges[value]
            if known.proved and known.peak < 1e18:
                slack = 1e-3 * known.peak + 1e-5
                outside = (array < known.low - slack) | (array > known.high + slack)
                assert not outside.any(), (value.name, array[outside][0], known)
            if not np.all(np.abs(array) < 1e18):
                break  # FP32 itself has failed, or would in a square
    return {value.name for value in floats if ranges[value].proved}


@settings(max_examples=15 * settings().max_examples)
@given(st.lists(st.tuples(st.sampled_from(BLOCKS), st.integers(0, 5)), min_size=1, max_size=6))
def test_every_proved_interval_holds(steps):
    checked_proofs(chain(*zip(*steps, strict=True)))


@pytest.mark.parametrize("name", TRAPS)
def test_what_only_looks_bounded(name):
    checked_proofs(chain([TRAPS[name]]))


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_bounds_whatever_goes_in(norm):
    assert {"t0", "t1"} <= checked_proofs(chain([norm, "{y} = MatMul({a}, w)"]))


def evidence(model, **options):
    options = {"precision": "fp16", "verify": "none", "target": "rtx", **options}
    return onnxfix.apply(model, **options).precision.ranges


def test_a_gain_beside_an_inverse_root_is_no_norm():
    model = with_weights(
        """g (float[N,4] x) => (float[N,1] y) {
            square = Mul(x, x) power = ReduceMean<axes = [-1]>(square) padded = Add(power, e)
            r = Pow(padded, half) gain = Add(r, one) n = Mul(x, gain) y = MatMul(n, w) }""",
        e=1e-6,
        one=1,
        half=-0.5,
        w=np.full((4, 1), 100),
    )
    loud = {"x": np.full((1, 4), 255, np.float32)}
    assert run(model, loud)[0].item() > 65504
    assert not evidence(model).proved
    result = onnxfix.apply(model, precision="fp16", inputs=loud, verify="reference")
    assert result.ok and not result.precision.ranges.proved


def test_the_fill_of_an_old_pad_counts():
    model = at_opset(
        10,
        """g (float[N,4] x) => (float[N,6] y) {
            t = Tanh(x) y = Pad<pads = [0, 1, 0, 1], value = 1e6>(t) }""",
    )
    loaded = from_proto(model)
    assert Ranges(loaded)[loaded.graph.outputs[0]].peak == 1e6


def test_the_declared_shape_of_a_plugins_result_proves_nothing():
    def is_proved(source):
        model = at_opset(
            17,
            f"""g (float[N,4] x) => (float[N,1] y) <int64[1] last = {{1}}, float[N,4] h> {{
                h = {source}(x) t = Tanh(h) y = ReduceSum(t, last) }}""",
        )
        model.opset_import.add(domain="mine", version=1)
        loaded = from_proto(model)
        return Ranges(loaded)[loaded.graph.outputs[0]].proved

    assert is_proved("Neg") and not is_proved("mine.Widen")


def test_a_mask_must_fit_beside_the_scores():
    model = attention(-3.4028234e38)
    assert "softmax" in evidence(model).proved
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == "w")
    weight.CopyFrom(onnx.numpy_helper.from_array(np.float32(np.eye(16) * 150), "w"))
    assert "softmax" in evidence(model).assumed  # 16 * 4 * 600 and the mask pass 65504


def test_a_mask_does_not_hide_what_is_added_to_it():
    model = with_weights(
        """g (float[4,4] x, float[4,4] bias) => (float[4,4] y) {
            t = Tanh(x) s = MatMul(t, w) both = Add(bias, mask) u = Add(s, both)
            [softmax] p = Softmax(u) y = MatMul(p, w) }""",
        w=normal(4, 4),
        mask=[0, 0, 0, -1e9],
    )
    assert "softmax" in evidence(model).assumed


def test_a_mask_that_is_held_scaled_is_still_made_finite():
    model = with_weights(
        """g (float[4,4] x, float[4,4] mask) => (float[4,4] y) {
            s = MatMul(x, w) gap = Sub(one, mask) a = Mul(gap, fill) u = Add(s, a)
            p = Softmax(u) y = MatMul(p, w) }""",
        w=normal(4, 4, scale=0.1),
        one=1,
        fill=-1e6,
    )
    masked = {"x": normal(4, 4) / 100, "mask": np.zeros((4, 4), np.float32)}
    converted = onnxfix.apply(model, precision="fp16", verify="none", target="rtx").proto
    assert onnxfix.verify(model, converted, inputs=masked, verify="reference").ok


def test_a_weight_that_a_caller_may_override_proves_nothing():
    model = with_weights(
        """g (float[N,4] x, float[4,4] w) => (float[N,4] y) {
            t = Tanh(x) [product] y = MatMul(t, w) }""",
        w=normal(4, 4),
    )
    assert "product" in evidence(model, ignore=["initializer-inputs"]).assumed
    assert "product" in evidence(model).proved  # it is an input no longer

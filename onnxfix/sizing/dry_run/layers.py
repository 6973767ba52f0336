"""The sizes that layers of arithmetic give and need."""

import onnx_ir as ir

from onnxfix.graph import operator
from onnxfix.graph.operators.einsum import parse_equation
from onnxfix.graph.operators.microsoft import LIKE_INPUT
from onnxfix.graph.operators.windows import Window, windows
from onnxfix.graph.traits import ELEMENTWISE, POOLS, RECURRENT, REDUCTIONS, operator_set
from onnxfix.sizing.dry_run.visit import Rule, Shape, Visit
from onnxfix.sizing.formulas import Formula, add, call, multiply

_SAME_SHAPE = operator_set(
    "CastLike Clip CumSum Dropout Identity LogSoftmax ScatterElements Softmax Trilu"
)


def _elementwise(visit: Visit) -> list[Shape]:
    return [visit.shape() if len(visit.node.inputs) == 1 else visit.broadcast(*visit.shapes())]


def _matmul(visit: Visit) -> list[Shape]:
    left, right = visit.shape(0), visit.shape(1)
    visit.equal(left[-1], right[-min(len(right), 2)])
    columns = right[-1:] if len(right) > 1 else []
    return [[*visit.broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns]]


def _gemm(visit: Visit) -> list[Shape]:
    rows, inner = visit.shape(0)[:: -1 if visit.setting("transA") else 1]
    other, columns = visit.shape(1)[:: -1 if visit.setting("transB") else 1]
    visit.equal(inner, other)
    return [visit.broadcast([rows, columns], visit.shape(2) if visit.has(2) else [])]


def _einsum(visit: Visit) -> list[Shape]:
    shapes = visit.shapes()
    equation = parse_equation(visit.setting("equation"), [*map(tuple, shapes)])
    sizes: dict[str, list[Formula]] = {}
    for labels, shape in zip(equation.inputs, shapes, strict=True):
        for name, size in zip(labels, shape, strict=True):
            sizes[name] = visit.broadcast(sizes.get(name, [1]), [size])
    return [[sizes[name][0] for name in equation.output]]


def _reduce(visit: Visit) -> list[Shape]:
    shape, is_arg = visit.shape(), visit.node.op_type.startswith("Arg")
    axes = visit.items("axis" if is_arg else "axes", [])
    everything = () if visit.setting("noop_with_empty_axes") else range(len(shape))
    reduced = {axis % len(shape) for axis in axes or everything}
    if visit.setting("keepdims"):
        return [[1 if axis in reduced else size for axis, size in enumerate(shape)]]
    return [[size for axis, size in enumerate(shape) if axis not in reduced]]


def _slid(visit: Visit, size: Formula, window: Window) -> Formula:
    if window.same:
        reach = add(size, window.stride - 1)
    else:
        reach = add(size, window.before + window.floor_after - window.span + window.stride)
    result = call("//", reach, window.stride)
    visit.demand("at least", result, 1)
    if window.stride > 1:
        visit.run.downsampled.add(result)
    return result


def _pool(visit: Visit) -> list[Shape]:
    shape = visit.shape()
    slid = [_slid(visit, shape[window.axis], window) for window in windows(visit.node)]
    return [[*shape[:2], *slid]] * 2


def _conv(visit: Visit) -> list[Shape]:
    shape, weight = visit.shape(), visit.shape(3 if visit.node.op_type == "QLinearConv" else 1)
    visit.equal(shape[1], multiply(weight[1], visit.setting("group", 1)))
    slid = [_slid(visit, shape[w.axis], w) for w in windows(visit.node, weight[2:])]
    return [[shape[0], weight[0], *slid]]


def _conv_transpose(visit: Visit) -> list[Shape]:
    shape, weight = visit.shape(), visit.shape(1)
    visit.equal(shape[1], weight[0])
    extra = visit.setting("output_padding") or [0] * len(shape)
    grown = []
    for w, more in zip(windows(visit.node), extra, strict=False):
        overhang = w.span - w.stride + more - w.before - w.after
        grown.append(
            add(multiply(shape[w.axis], w.stride), min(overhang, 0) if w.same else overhang)
        )
    stated = visit.setting("output_shape", grown)[-len(grown) :]
    return [[shape[0], multiply(weight[1], visit.setting("group")), *stated]]


def _channel_norm(visit: Visit) -> list[Shape]:
    shape = visit.shape()
    if len(shape) > 1:
        shape[1] = visit.equal(shape[1], visit.shape(1)[0])
    return [shape]


def _recurrent(visit: Visit) -> list[Shape]:
    shape, is_batch_first = visit.shape(), visit.setting("layout", 0)
    visit.equal(shape[2], visit.shape("W")[2])
    for state in filter(visit.has, ("initial_h", "initial_c")):
        visit.equal(shape[1 - is_batch_first], visit.shape(state)[1 - is_batch_first])
        visit.equal(visit.shape(state)[2], visit.shape("R")[2])
    if visit.has("sequence_lens"):
        visit.equal(shape[1 - is_batch_first], visit.shape("sequence_lens")[0])
    return []


def _top_k(visit: Visit) -> list[Shape]:
    shape, axis = visit.shape(), visit.setting("axis")
    (count,) = visit.items("K" if visit.has("K") else "k")
    visit.demand("at least", shape[axis], count)
    shape[axis] = count
    return [shape, shape]


def _like_input(visit: Visit) -> list[Shape]:
    alike = LIKE_INPUT[operator(visit.node)].outputs
    return [
        visit.shape() if n in alike else [None] * len(visit.shape()) for n in range(max(alike) + 1)
    ]


def _packed_gather(visit: Visit) -> list[Shape]:
    table, data = visit.shape(), visit.node.inputs[0]
    if data is not None and data.dtype == ir.DataType.UINT8:
        table[-1] = multiply(table[-1], 8 // visit.setting("bits", 4))
    axis = visit.setting("gather_axis", 0) % len(table)
    return [[*table[:axis], *visit.shape(1), *table[axis + 1 :]]]


def _packed_matmul(visit: Visit) -> list[Shape]:
    *rows, inner = visit.shape()
    visit.equal(inner, visit.setting("K"))
    return [[*rows, visit.setting("N")]]


RULES: dict[str, Rule] = {
    **{name: _like_input for name, result in LIKE_INPUT.items() if result.shape == "same"},
    **dict.fromkeys(ELEMENTWISE | {"PRelu"}, _elementwise),
    **dict.fromkeys(_SAME_SHAPE, lambda visit: [visit.shape()]),
    **dict.fromkeys(REDUCTIONS | {"ArgMax", "ArgMin"}, _reduce),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(RECURRENT, _recurrent),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv"), _conv),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _channel_norm),
    "LayerNormalization": lambda visit: [visit.broadcast(visit.shape(), visit.shape(1))],
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "TopK": _top_k,
    "com.microsoft.GatherBlockQuantized": _packed_gather,
    "com.microsoft.MatMulNBits": _packed_matmul,
}

"""Whether inputs that onnxruntime accepted are valid. It accepts more than the standard does."""

from collections.abc import Callable

import numpy as np
import onnx

from tests.rules.runtimes import Failed, Feeds, Runtimes, assert_close
from tests.rules.variants import Sizes, with_sizes

_OTHER_FILL = 192
_NUDGES = 16


def _is_in_table(node: dict, table: np.ndarray, indices: np.ndarray, *_: np.ndarray) -> bool:
    return bool((indices < table.shape[node.get("gather_axis", 0)]).all())


def _skip_fits(node: dict, x: np.ndarray, skip: np.ndarray, *_: np.ndarray) -> bool:
    return skip.shape in (x.shape, x.shape[1:], (1, *x.shape[1:]))


def _window_fits(node: dict, x: np.ndarray) -> bool:
    spans = (np.array(node["kernel_shape"]) - 1) * node.get("dilations", 1) + 1
    padding = np.reshape(node.get("pads", [0, 0]), (2, -1)).sum(0)
    return node.get("auto_pad", b"").startswith(b"SAME") or all(spans <= padding + x.shape[2:])


def _has_positions(node: dict, ids: np.ndarray, *others: np.ndarray) -> bool:
    table, given = others[2], others[7:]
    return bool(given) or ids.shape[1] <= len(table)


def _can_be_joined(node: dict, items: list[np.ndarray]) -> bool:
    across = [] if node.get("new_axis") else node["axis"]
    return len({tuple(np.delete(item.shape, across)) for item in items}) == 1


# What an operator needs for its result to be defined, and neither inference nor its kernel checks.
_DEMANDS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _window_fits),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_fits),
    "BatchNormalization": lambda node, x, *_: x.size > 0 or not node.get("training_mode"),
    "ConcatFromSequence": _can_be_joined,
    "DeformConv": lambda node, x, w, offsets, *_: all(offsets.shape[2:]),  # a window fits
    "EmbedLayerNormalization": _has_positions,
    "GatherBlockQuantized": _is_in_table,
    "Inverse": lambda node, x: x.shape[-1] == x.shape[-2],
    "RotaryEmbedding": lambda node, x, *_: x.shape[-1] > 0,
    "RoiAlign": lambda node, x, *_: all(x.shape[2:]),
}


def is_valid(
    model: onnx.ModelProto, sizes: Sizes, feeds: Feeds, outputs: list, runtimes: Runtimes
) -> bool:
    return (
        _meets_demands(model, feeds)
        and _fits_inference(with_sizes(model, sizes), outputs)
        and _is_determined(model.SerializeToString(), feeds, outputs, runtimes)
    )


def _meets_demands(model: onnx.ModelProto, feeds: Feeds) -> bool:
    known = feeds | {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "SequenceConstruct" and known.keys() >= set(node.input):
            known[node.output[0]] = [known[name] for name in node.input]
    return all(
        _DEMANDS[node.op_type](
            {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
            *map(known.get, node.input),
        )
        for node in model.graph.node
        if node.op_type in _DEMANDS and node.input[0] in known
    )


def _fits_inference(static: onnx.ModelProto, outputs: list) -> bool:
    """ONNX's strict inference allows these sizes, and finds the shapes that onnxruntime gave."""
    try:
        inferred = onnx.shape_inference.infer_shapes(static, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return all(
        not dim.HasField("dim_value") or dim.dim_value == size
        for value, array in zip(inferred.graph.output, outputs, strict=False)
        for dim, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=False)
    )


def _is_determined(model: bytes, feeds: Feeds, outputs: list, runtimes: Runtimes) -> bool:
    """The results depend neither on what new memory holds, nor on the inputs' last bits."""
    rng = np.random.default_rng(0)
    try:
        assert_close(outputs, runtimes.run(model, feeds, _OTHER_FILL), share=0)
        for _ in range(_NUDGES):
            nudged = {name: _nudged(array, rng) for name, array in feeds.items()}
            assert_close(outputs, runtimes.run(model, nudged), share=0.5)
    except (AssertionError, Failed):
        return False
    return True


def _nudged(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if array.dtype != np.float32:
        return array
    return np.asarray(array + np.spacing(array) * rng.integers(-1, 2, array.shape), np.float32)

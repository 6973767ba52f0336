"""Operands that the parser needs as initializers, and other limits on inputs and outputs."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxfix.graph.constants import is_constant, scalar, stored
from onnxfix.graph.nodes import HALVES, attribute, named_input, producer
from onnxfix.graph.walks import behind, search_back, sources_of
from onnxfix.targets.limit import Limit

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_REDUCE = tuple(f"Reduce{name}" for name in _REDUCTIONS)
# Or what is left of such an operator once it is lowered.
_SIZED_BY_DATA = ("Compress", "CumSum", "NonMaxSuppression", "NonZero", "TopK", "Unique")
_PARSER = "the importers and docs/operators.md of onnx-tensorrt, 8.5 to 10.1"
_UNTIL_CHANGELOG = f"{_PARSER}; the changelog of NVIDIA/TensorRT for its end"
_MEASURED = "builds with TensorRT-RTX 1.7"


def _is_stored(value: ir.Value) -> bool:
    return stored(value) is not None


def _is_cast_of_stored(value: ir.Value) -> bool:
    return _is_stored(behind(value, "Cast", "Identity") or value)


def _operand(
    operators: tuple[str, ...],
    name: str,
    releases: str,
    accepts: Callable[[ir.Value], bool] = _is_stored,
    source: str = _PARSER,
    run_on: str = "",
) -> Limit:
    subject = "a reduction" if operators == _REDUCE else " and ".join(operators)
    return Limit(
        name="constant-operand",
        operators=operators,
        releases=releases,
        reason=f"needs the {name} input of {subject} to be stored in the model",
        source=source,
        run_on=run_on,
        applies=lambda node: (value := named_input(node, name)) is not None and not accepts(value),
        advice=f"Export with {name} as a constant.",
    )


def _may_train(node: ir.Node) -> bool:
    """Even an empty name in the place of training_mode is refused."""
    if len(node.inputs) < 3:
        return False
    training = node.inputs[2]
    return training is None or not _is_stored(training) or bool(scalar(training))


def counted_to(node: ir.Node) -> ir.Value | None:
    """The integer behind the limit of a float Range that starts and steps by whole numbers."""
    start, limit, delta = node.inputs
    cast, numbers = producer(limit, "Cast"), (scalar(start), scalar(delta))
    if cast is None or not all(isinstance(n, float) and n.is_integer() for n in numbers):
        return None
    source = cast.inputs[0]
    return source if source and source.dtype in (ir.DataType.INT32, ir.DataType.INT64) else None


def _counts_to_computed_size(node: ir.Node) -> bool:
    return search_back(counted_to(node), sources_of, _is_sized_by_data) is not None


def _is_sized_by_data(value: ir.Value) -> bool:
    return producer(value, *_SIZED_BY_DATA) is not None


def _is_measured(value: ir.Value | None) -> bool:
    """Whether a number is computed from floating-point data, and not from shapes or integers."""
    return search_back(value, _measured_from, _is_float_input) is not None


def _measured_from(value: ir.Value) -> Iterable[ir.Value | None]:
    ends = producer(value, "Shape", "Size", "TopK", "Loop", "If", "NonZero")
    return () if ends or is_constant(value) else sources_of(value)


def _is_float_input(value: ir.Value) -> bool:
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    return is_float and value.producer() is None and not is_constant(value)


LIMITS = (
    _operand(_REDUCE, "axes", "8.5+", run_on="8.5"),
    _operand(_REDUCE, "axes", "rtx", _is_cast_of_stored, _MEASURED, run_on="rtx-1.7"),
    _operand(("Squeeze", "Unsqueeze"), "axes", "8.5-10.6", source=_UNTIL_CHANGELOG, run_on="8.5"),
    _operand(
        ("Squeeze", "Unsqueeze"), "axes", "10.7+, rtx", is_constant, _MEASURED, run_on="rtx-1.7"
    ),
    _operand(("Slice",), "axes", "8.5-10.2", source=_UNTIL_CHANGELOG, run_on="8.5"),
    _operand(("Pad",), "axes", "10.0-10.3", source=_UNTIL_CHANGELOG),
    _operand(("CumSum",), "axis", "8.5-10.7", source=_UNTIL_CHANGELOG, run_on="8.5"),
    _operand(("InstanceNormalization",), "scale", "8.5"),
    _operand(("InstanceNormalization",), "B", "8.5"),
    # Exporters compute these through 2-D tensors, which are not shape tensors before 10.
    _operand(
        ("Pad",),
        "pads",
        "8.5-8.6",
        lambda value: _is_stored(value) or not is_constant(value),
        "https://github.com/NVIDIA/TensorRT/issues/2755, for 8.4",
    ),
    Limit(
        name="dropout-training",
        operators=("Dropout",),
        releases="all",
        reason="has no Dropout in training mode",
        source=f"{_PARSER}, and {_MEASURED}",
        run_on="8.5, rtx-1.7",
        applies=_may_train,
        advice="Call eval() on the model before exporting it.",
    ),
    Limit(
        name="range-of-data",
        operators=("Range",),
        releases="rtx",
        reason="cannot take the length of a Range from floating-point data",
        source=_MEASURED,
        run_on="rtx-1.7",
        applies=lambda node: any(map(_is_measured, node.inputs)),
    ),
    Limit(
        name="range-of-halves",
        operators=("Range",),
        releases="8.5-10",
        reason="has no Range of 16-bit floats",
        source=_PARSER,
        applies=lambda node: node.outputs[0].dtype in HALVES,
    ),
    Limit(
        name="float-range-of-size",
        operators=("Range",),
        releases="all",
        reason="cannot bound a float Range up to a size that depends on the data",
        source=_MEASURED,
        run_on="8.5, rtx-1.7",
        applies=_counts_to_computed_size,
    ),
    Limit(
        name="window-type",
        operators=("BlackmanWindow", "HammingWindow", "HannWindow"),
        releases="all",
        reason="computes windows only as float32",
        source=_MEASURED,
        run_on="rtx-1.7",
        applies=lambda node: attribute(node, "output_datatype") != ir.DataType.FLOAT,
    ),
    Limit(
        name="empty-output-name",
        operators=("GRU", "LSTM", "RNN"),
        releases="8.5-8.6",
        reason="takes the empty names of omitted outputs for one tensor that is written twice",
        source="https://github.com/onnx/onnx-tensorrt/issues/949",
        applies=lambda node: not all(value.name for value in node.outputs),
    ),
    Limit(
        name="omitted-last-input",
        operators=("Clip", "Conv", "ConvTranspose", "Gemm", "Slice", "Split", "Squeeze", "Trilu"),
        releases="8.5-8.6",
        reason="takes the empty name of an omitted last input for a tensor",
        source="the importers of onnx-tensorrt 8.5 and 8.6",
        applies=lambda node: node.inputs[-1] is None,
    ),
    Limit(
        name="dropout-mask",
        operators=("Dropout",),
        releases="8.5",
        reason="renames the input of a Dropout that has a mask",
        source="the Dropout importer of onnx-tensorrt 8.5",
        run_on="8.5",
        applies=lambda node: len(node.outputs) > 1,
    ),
    Limit(
        name="constant-integers",
        operators=("Constant",),
        releases="8.5-8.6",
        reason="reads the value_int of a Constant as 0, and its value_ints as empty",
        source="the Constant importer of onnx-tensorrt 8.5 and 8.6",
        run_on="8.5",
        applies=lambda node: "value_int" in node.attributes or "value_ints" in node.attributes,
        silent=True,
    ),
)

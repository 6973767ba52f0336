"""Range."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.graph import HALVES, is_constant, producer, scalar
from onnxfix.graph.traits import SIZED_BY_DATA
from onnxfix.graph.walks import search_back, sources_of
from onnxfix.targets.limit import BUILDS, Limit

# Or what is left of such an operator once it is lowered.
_SIZED_BY_DATA = SIZED_BY_DATA | {"CumSum", "TopK"}
_PARSER = "the importers and docs/operators.md of onnx-tensorrt, 8.5 to 10.1"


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
    Limit(
        name="range-of-data",
        operators=("Range",),
        releases="rtx",
        reason="cannot take the length of a Range from floating-point data",
        source=BUILDS,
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
        reason="cannot bound a float Range up to a size that depends on the data",
        source=BUILDS,
        run_on="8.5, rtx-1.7",
        applies=_counts_to_computed_size,
    ),
)

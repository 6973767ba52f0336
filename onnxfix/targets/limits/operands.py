"""Operands that the parser needs as initializers."""

from collections.abc import Callable, Collection

import onnx_ir as ir

from onnxfix.graph import is_constant, named_input, stored
from onnxfix.graph.traits import REDUCTIONS
from onnxfix.graph.walks import behind
from onnxfix.targets.limit import Limit

_PARSER = "the importers and docs/operators.md of onnx-tensorrt, 8.5 to 10.1"
_UNTIL_CHANGELOG = f"{_PARSER}; the changelog of NVIDIA/TensorRT for its end"
_MEASURED = "builds with TensorRT-RTX 1.7"


def _is_stored(value: ir.Value) -> bool:
    return stored(value) is not None


def _is_cast_of_stored(value: ir.Value) -> bool:
    return _is_stored(behind(value, "Cast", "Identity") or value)


def _operand(
    operators: Collection[str],
    name: str,
    releases: str,
    accepts: Callable[[ir.Value], bool] = _is_stored,
    source: str = _PARSER,
    run_on: str = "",
) -> Limit:
    subject = "a reduction" if operators == REDUCTIONS else " and ".join(operators)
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


LIMITS = (
    _operand(REDUCTIONS, "axes", "8.5+", run_on="8.5"),
    _operand(REDUCTIONS, "axes", "rtx", _is_cast_of_stored, _MEASURED, run_on="rtx-1.7"),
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
)

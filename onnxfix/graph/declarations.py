"""What a model says of itself, and its graph does not prove.

Rules rely on none of it unless the model was loaded as `trusted`.
"""

from collections import Counter

import onnx_ir as ir

from onnxfix.graph.values import is_model_input

_TRUSTED = "trusts declarations"
_FIXED_WEIGHTS = "has fixed weights"
_FIRST_IR_WITH_OVERRIDES = 4
_NO_NAME = frozenset({None, "", "?", "-1", "None"})


def set_trust(model: ir.Model, trusted: bool) -> None:
    model.graph.meta[_TRUSTED] = trusted
    model.graph.meta[_FIXED_WEIGHTS] = trusted or model.ir_version < _FIRST_IR_WITH_OVERRIDES


def is_trusted(graph: ir.Graph) -> bool:
    return bool(graph.meta.get(_TRUSTED))


def is_overridable(value: ir.Value) -> bool:
    """Whether a weight is also an input, so that a caller may replace it."""
    if value.const_value is None or value.graph is None or not is_model_input(value):
        return False
    return not value.graph.meta.get(_FIXED_WEIGHTS)


def dimension_name(dim: int | ir.SymbolicDim) -> str | None:
    """None for a number, and for placeholders such as `?`."""
    return None if isinstance(dim, int) or dim.value in _NO_NAME else str(dim.value)


def shared_names(model: ir.Model) -> list[str]:
    """The names that several axes of the inputs have. onnxruntime lets their sizes differ."""
    names = Counter(dimension_name(dim) for v in model.graph.inputs for dim in v.shape or ())
    return [name for name, count in names.items() if name and count > 1]


def axis_symbol(value: ir.Value, axis: int) -> str:
    """The symbol for a dynamic axis of a model's input. Only the first to have a name keeps it."""
    assert value.shape is not None and value.graph is not None
    name = dimension_name(value.shape[axis])
    holders = (
        (other, position)
        for other in value.graph.inputs
        for position, dim in enumerate(other.shape or ())
        if dimension_name(dim) == name
    )
    if name is not None and (is_trusted(value.graph) or next(holders) == (value, axis)):
        return name
    return f"{{{value.name}:{axis}}}"

"""Lines a candidate's inputs and outputs up with the original's."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxfix.graph import runtime_inputs
from onnxfix.graph.io.stamp import recorded_renames


def original_output_names(original: ir.Model, candidate: ir.Model) -> tuple[dict[str, str], bool]:
    """The original's name for each renamed output, and whether position had to decide any."""
    before = [value.name or "" for value in original.graph.outputs]
    after = [value.name or "" for value in candidate.graph.outputs]
    renames = recorded_renames(candidate)[len(recorded_renames(original)) :]
    latest = {rename.position: rename.new for rename in renames if rename.position < len(before)}
    names = {new: before[position] for position, new in latest.items() if new in after}
    guessed = {
        new: old
        for old, new in zip(before, after, strict=False)
        if len(before) == len(after) and new not in (*before, *names) and old not in after
    }
    return names | guessed, bool(guessed)


def interface_change(
    original: ir.Model,
    candidate: ir.Model,
    names: dict[str, str],
    types_may_change: bool,
    input_names: Mapping[str, str],
) -> str | None:
    """`names` and `input_names` give the original's name for the candidate's outputs and inputs."""
    own = {value.name: value for value in runtime_inputs(original)}
    inputs = own | {new: own[old] for new, old in input_names.items()}
    outputs = {value.name: value for value in original.graph.outputs}
    for value in runtime_inputs(candidate):
        if value.name not in inputs:
            return f"it has an input {value.name!r} that the original lacks"
    pairs = [(inputs[value.name], value) for value in runtime_inputs(candidate)]
    pairs += [
        (old, value)
        for value in candidate.graph.outputs
        if (old := outputs.get(names.get(value.name or "", value.name))) is not None
    ]
    for old, new in pairs if not types_may_change else ():
        if old.dtype is not None and new.dtype is not None and old.dtype != new.dtype:
            return f"{new.name!r} has type {new.dtype}, not {old.dtype}"
    return None

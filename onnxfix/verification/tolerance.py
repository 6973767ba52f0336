"""The error that each output may have."""

import onnx_ir as ir

from onnxfix.errors import InputError, did_you_mean
from onnxfix.graph.io.stamp import recorded_renames
from onnxfix.settings import Settings
from onnxfix.verification.interface import original_output_names


def output_tolerances(
    settings: Settings, original: ir.Model, candidate: ir.Model | None = None
) -> dict[str, float]:
    """Those of `--tolerance OUTPUT=X`, by the original's names.

    An output also goes by the name that it once had, is about to get, or has in `candidate`.
    """
    if not settings.output_tolerances:
        return {}
    outputs = [value.name or "" for value in original.graph.outputs]
    known = {
        r.old: outputs[r.position] for r in recorded_renames(original) if r.position < len(outputs)
    }
    known |= {new: old for old, new in settings.rename.items() if old in outputs}
    known |= original_output_names(original, candidate)[0] if candidate else {}
    known |= {name: name for name in outputs}
    for name in (name for name in settings.output_tolerances if name not in known):
        raise InputError(
            f"--tolerance: the model has no output {name!r}; it has "
            f"{', '.join(map(repr, outputs))}.{did_you_mean(name, known)}"
        )
    return {known[name]: allowed for name, allowed in settings.output_tolerances.items()}

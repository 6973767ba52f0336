"""Whether an output responds to the inputs. A match on one that does not proves little."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, runtime_inputs, with_inner
from onnxfix.graph.traits import SIZE_READERS
from onnxfix.verification.compare import EXACT, container_of, difference

_READS_ONLY_SHAPES = SIZE_READERS | {"EyeLike", "RandomNormalLike", "RandomUniformLike"}
_MOSTLY = 0.9


def data_outputs(model: ir.Model, names: Iterable[str]) -> list[str]:
    """Those of `names` that the graph computes from the values of its inputs, not only sizes."""
    reached: set[ir.Value | None] = set(runtime_inputs(model))
    for node in model.graph:
        readers = (each for each in with_inner(node) if each.op_type not in _READS_ONLY_SHAPES)
        if any(reached.intersection(reader.inputs) for reader in readers):
            reached.update(node.outputs)
    fixed = {value.name for value in model.graph.outputs if value not in reached}
    return [name for name in names if not {name, container_of(name)} & fixed]


def responsiveness(first: Array, other: Array | None) -> int:
    """0 if two results are the same, 1 if `other` is saturated, like a one-hot softmax, else 2."""
    if not difference("", first, other).exceeds(EXACT):
        return 0
    return 1 if other is not None and is_saturated(other) else 2


def is_saturated(array: Array) -> bool:
    """Whether it is mostly 1, 0 or -1, as after a softmax of huge logits."""
    if array.dtype.kind != "f" or not np.isfinite(array).all() or not array.size:
        return False
    flat = np.abs(array - np.clip(array.round(), -1, 1)) < EXACT
    return bool(flat.mean() > _MOSTLY and abs(np.abs(array).max() - 1) < EXACT)

"""The largest magnitude of every tensor, over any number of samples, one at a time."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.graph import all_values, is_constant
from onnxfix.precision.operators import computed_from, is_float
from onnxfix.runtime.inputs.samples import Feeds
from onnxfix.runtime.runtime import Runtime
from onnxfix.runtime.simulation.probes import PEAKS, Probes
from onnxfix.runtime.substitutes import plugin_nodes
from onnxfix.runtime.worker import WorkerDied, WorkerError


def measure_peaks(
    runtime: Runtime, model: ir.Model, samples: Iterable[Feeds]
) -> tuple[dict[str, float], int]:
    """Each tensor's peak by its name, and how many samples were run."""
    names: list[str] = []
    # On a CPU plugins have stand-ins, so what follows them is not real.
    fictitious = {value.name for value in computed_from(plugin_nodes(model), model)}

    def instrument(copy: ir.Model) -> None:
        values = (v for v in all_values(copy.graph) if is_float(v) and v.name not in fictitious)
        varying = [value for value in values if value.name and not is_constant(value)]
        names.extend(value.name or "" for value in Probes(copy).add_peaks(varying))

    try:
        with runtime.staged(model) as file:
            session = runtime.session(file, edit=instrument)
    except WorkerError:
        return {}, 0  # verification says why the model does not run
    peaks, count = np.zeros(len(names)), 0
    for count, feeds in enumerate(samples if names else (), 1):
        try:
            peaks = np.fmax(peaks, session.run(feeds)[PEAKS])
        except WorkerDied:
            return {}, 0
        except WorkerError as error:
            raise InputError(f"the model fails on sample {count}: {error}") from None
    session.discard()
    return dict(zip(names, peaks.tolist(), strict=True)), count

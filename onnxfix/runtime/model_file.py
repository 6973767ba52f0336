"""A model on disk, as the workers read it."""

from pathlib import Path

import onnx_ir as ir

from onnxfix.graph.io.load import is_text, repairs_of
from onnxfix.runtime.saturation import saturating_nodes
from onnxfix.runtime.simulation.rounding import has_reduced_precision
from onnxfix.runtime.substitutes import plugin_nodes, random_nodes, rounding_nodes


class ModelFile:
    """A model file, and what verification needs to know of it."""

    def __init__(self, path: Path, model: ir.Model) -> None:
        self.path, self.model = path, model
        self.reduced = has_reduced_precision(model)
        self.random = bool(random_nodes(model))
        self.plugins = sorted({node.op_type for node in plugin_nodes(model)})
        needs_edits = self.reduced or self.random or self.plugins or rounding_nodes(model)
        needs_edits = needs_edits or saturating_nodes(model)
        # onnxruntime loads these, and goes wrong only when it runs them.
        is_mended = repairs_of(model).unnamed_outputs or repairs_of(model).channel_slopes
        self.runs_as_is = not (needs_edits or is_text(path) or is_mended)

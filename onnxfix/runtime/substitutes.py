"""Makes a model comparable although it has random or plugin nodes."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Expr,
    attribute,
    dims,
    is_constant,
    named_input,
    operator,
    schema,
    walk,
    with_inner,
)
from onnxfix.graph.editing.edit import remove_if_dead, unused_values
from onnxfix.graph.traits import RANDOM, operator_set

# Not in the standard, yet onnxruntime or the reference worker can run them.
_RUNNABLE = operator_set("""
    Affine Crop DynamicSlice Erfc ImageScaler LayerNormalization ParametricSoftplus Scale ScaledTanh
    SimplifiedLayerNormalization
""")


def rounding_nodes(model: ir.Model) -> list[ir.Node]:
    """Those that allow onnxruntime to round their input, which would hide a wrong rewrite."""
    products = (node for node in walk(model.graph) if operator(node) == "com.microsoft.MatMulNBits")
    return [node for node in products if attribute(node, "accuracy_level", 0) > 1]


def random_nodes(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in walk(model.graph)
        if node.op_type in RANDOM
        or (node.op_type == "Dropout" and named_input(node, "training_mode") is not None)
    ]


def seed_random_nodes(model: ir.Model, seed: int) -> None:
    for node in random_nodes(model):
        make = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
        node.attributes["seed"] = make("seed", seed)


def plugin_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes of the main graph that nothing on a CPU can run."""
    return [
        node
        for node in model.graph
        if schema(node) is None
        and node.op_identifier() not in model.functions
        and not node.domain.startswith("com.microsoft")
        and (node.domain or node.op_type not in _RUNNABLE)
    ]


def cut_out_plugins(model: ir.Model, original_names: Mapping[str, str]) -> list[str]:
    """Make each plugin's inputs outputs of the model, and feed made-up results past it.

    Returns the outputs that had to be dropped, because a plugin's result has no known shape.
    """
    graph = model.graph
    lost: set[ir.Value] = set()
    probes: list[ir.Value] = []
    plugins = plugin_nodes(model)
    results = {value.name for node in plugins for value in node.outputs}
    for node in list(graph):
        read = [v for reader in with_inner(node) for v in reader.inputs]
        if not lost.isdisjoint(read):
            lost.update(node.outputs)
        elif node in plugins:
            op = Builder(model, node)
            first = node.outputs[0].name or ""
            for position, value in enumerate(node.inputs):
                if value is not None and not is_constant(value):
                    probes.append(probe := op.Identity(value).value)
                    probe.name = f"input {position} of {original_names.get(first, first)}"
                    graph.outputs.append(probe)
            made_up = {value: _made_up(value, op) for value in node.outputs}
            lost.update(value for value, result in made_up.items() if result is None)
            op.replace({value: result for value, result in made_up.items() if result is not None})
    dropped = [value for value in graph.outputs if value in lost]
    for value in dropped:
        graph.outputs.remove(value)
    remove_if_dead(unused_values(graph))
    return [value.name or "" for value in dropped if value.name not in results]


def _made_up(value: ir.Value, op: Builder) -> Expr | None:
    shape, source = dims(value), named_input(op.node, 0)
    if shape is None or value.dtype is None or not value.uses():
        return None
    if source is not None and (source.dtype, source.shape) == (value.dtype, value.shape):
        return op.Identity(source)
    if None in shape:
        return None
    return op.constant(np.random.default_rng(0).uniform(0, 1, [n or 0 for n in shape]), value.dtype)

"""Folds what has become known, now that an input is a constant or a size is static."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, constant, dims, is_constant, is_used, scalar, stored, walk
from onnxfix.graph.editing.builder import FIRST_IR_WITH_FREE_INITIALIZERS
from onnxfix.graph.editing.edit import remove_if_dead, take_over, unused_values
from onnxfix.graph.inference.shapes import infer
from onnxfix.graph.io.load import sort
from onnxfix.graph.names import forget_names
from onnxfix.graph.operators.branches import branches, is_container
from onnxfix.graph.traits import QUANTIZERS
from onnxfix.graph.walks import forget_all
from onnxfix.sizing.solution import forget_solutions

from .._lib.branches import inline_branch

_LARGEST_MADE = 1 << 22
_KEPT = QUANTIZERS | {"DequantizeLinear"}


def refresh(model: ir.Model) -> None:
    """After a change of the inputs, or of the graph by hand."""
    forget_names(model)
    forget_all()
    forget_solutions(model)
    sort(model)
    infer(model)


def inline_decided_ifs(model: ir.Model) -> None:
    while decided := [n for n in walk(model.graph) if _taken_branch(n) is not None]:
        for node in decided:
            if node.graph is not None and (branch := _taken_branch(node)) is not None:
                op = Builder(model, node)
                results = inline_branch(node, branch, op)
                op.replace(dict(zip(node.outputs, results, strict=True)))
                for result in results:
                    _name_as_output(result.value)
        remove_if_dead(unused_values(model.graph))
        refresh(model)


def _name_as_output(value: ir.Value) -> None:
    """A branch's result that only an Identity hands to the outputs takes that one's place."""
    copies = (node.outputs[0] for node in value.consumers() if node.op_type == "Identity")
    output = next((copy for copy in copies if copy.is_graph_output()), None)
    is_inner = value.producer() is not None and not value.is_graph_output()
    if output is not None and is_inner and output.graph is value.graph:
        take_over(output, value)
        remove_if_dead([output])


def can_fold(model: ir.Model) -> bool:
    nodes = walk(model.graph)
    return any(_foldable(model)) or any(_taken_branch(node) is not None for node in nodes)


def fold_constants(model: ir.Model) -> None:
    """Each constant that the rest of the graph reads becomes a weight of the same name."""
    folded = list(_foldable(model))
    for value, tensor in folded:
        graph = value.graph
        assert graph is not None
        weight = ir.Value(
            name=value.name,
            type=value.type,
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        value.replace_all_uses_with(weight)
        graph.register_initializer(weight)
    remove_if_dead([value for value, _ in folded])
    remove_if_dead(unused_values(model.graph))
    model.ir_version = max(model.ir_version, FIRST_IR_WITH_FREE_INITIALIZERS)


def _taken_branch(node: ir.Node) -> ir.Graph | None:
    truth = scalar(node.inputs[0]) if node.op_type == "If" and not node.domain else None
    return None if truth is None else branches(node)[0 if truth else 1]


def _foldable(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """From the outputs backwards, so that what only feeds another constant is never stored."""
    nodes, kept = list(walk(model.graph)), set[ir.Node | None]()
    for node in nodes:
        is_after = any(value.producer() in kept for value in node.inputs if value is not None)
        if node.op_type in _KEPT or (is_after and node.op_type not in ("Shape", "Size")):
            kept.add(node)
    gone: set[ir.Node] = set()
    for node in reversed(nodes):
        needed = [v for v in node.outputs if v.is_graph_output() or set(v.consumers()) - gone]
        tensors = [None if node in kept else _stored_form(value) for value in needed]
        if None not in tensors and (needed or any(map(is_used, node.outputs))):
            gone.add(node)
            yield from zip(needed, tensors, strict=True)


def _stored_form(value: ir.Value) -> ir.TensorProtocol | None:
    node, dtype = value.producer(), value.dtype
    if value.is_graph_output() or is_container(value) or dtype in (None, ir.DataType.STRING):
        return None
    if node is None or node.op_type == "Identity" or not is_constant(value):
        return None  # an Identity of a weight is dropped, rather than stored twice
    if (tensor := stored(value)) is not None:
        return tensor
    if _bytes(value) > max(_LARGEST_MADE, sum(map(_bytes, filter(None, node.inputs)))):
        return None
    array = constant(value)
    return None if array is None else ir.Tensor(array.copy(), dtype)


def _bytes(value: ir.Value) -> float:
    width = 1 if value.dtype in (None, ir.DataType.STRING) else value.dtype.itemsize
    return math.prod(size or 1 for size in dims(value) or ()) * width

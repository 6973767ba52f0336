"""Plants one small fault at a time in a model."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxfix.graph import all_values
from onnxfix.graph.io.load import from_proto

OPPOSITES = {"Add": "Sub", "Less": "Greater", "And": "Or", "Min": "Max", "Sin": "Cos"}
OPPOSITES |= {"LessOrEqual": "Less", "GreaterOrEqual": "Greater", "Neg": "Identity"}
OPPOSITES |= {"Sub": "Add", "Greater": "Less", "Or": "And", "Max": "Min", "Not": "Identity"}


def mutants(model):
    """The kind, the place, and a function that makes the faulty model."""
    typed = all_values(from_proto(copy_of(model)).graph)
    floats = {value.name for value in typed if value.dtype and value.dtype.is_floating_point()}
    for number, (_, node) in enumerate(nodes_of(model.graph)):
        for kind, edit in faults_at(node, floats):
            yield kind, f"{node.op_type} {node.output[0]}", planter(model, nodes_of, number, edit)
    for number, (_, tensor) in enumerate(small_constants(model.graph)):
        for kind, edit in faults_in(numpy_helper.to_array(tensor)):
            yield kind, f"constant {number}", planter(model, small_constants, number, edit)


def planter(model, sites, number, edit):
    def plant():
        mutant = copy_of(model)
        edit(*list(sites(mutant.graph))[number])
        return mutant

    return plant


def copy_of(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def nodes_of(graph):
    for node in graph.node:
        yield graph, node
        for attribute in (a for a in node.attribute if a.HasField("g")):
            yield from nodes_of(attribute.g)


def small_constants(graph):
    stored = [n.attribute[0].t for _, n in nodes_of(graph) if n.op_type == "Constant"]
    tensors = (t for t in (*graph.initializer, *stored) if 0 < np.prod(t.dims) <= 4)
    return [(graph, tensor) for tensor in tensors if tensor.data_type]


def faults_in(array):
    def changed(position, number):
        def edit(_, tensor):
            new = array.copy()
            new.flat[position] = number
            tensor.CopyFrom(numpy_helper.from_array(new, tensor.name))

        return edit

    for position, item in enumerate(array.flat):
        if array.dtype.kind == "f" and item and position == 0:
            yield "sign", changed(position, -item)
        elif array.dtype.kind == "i" and abs(int(item)) < 2**30:
            yield from (("index", changed(position, item + step)) for step in (1, -1))


def faults_at(node, floats):
    if node.op_type in OPPOSITES:
        yield "sign", lambda _, n: setattr(n, "op_type", OPPOSITES[n.op_type])
    if node.output[0] in floats and node.op_type != "Constant":
        yield "sign", negate
    for position, attribute in enumerate(node.attribute):
        if attribute.name in ("axis", "axes"):
            yield from (("axis", move_axis(position, step)) for step in (1, -1))
        elif attribute.name == "perm":
            yield from (("axis", swap_axes(position, a)) for a in range(len(attribute.ints) - 1))
    if node.op_type.startswith(("Gather", "Scatter")):
        yield "index", through(1, "Mul", 0)
        yield "index", through(1, "Sub", 1)
        yield "index", through(1, "Max", 0)
        yield "index", through(1, "Min", 2)
    if node.op_type in ("If", "Where"):
        yield "branch", through(0, "Not")
        yield "branch" if node.op_type == "If" else "mask", through(0, "Or", True)
        yield "branch" if node.op_type == "If" else "mask", through(0, "And", False)
    if node.op_type in ("Add", "Mul", "And", "Or"):
        yield from (("mask", keep_only(position)) for position in (0, 1))


def insert(graph, before, *nodes):
    position = next(i for i, node in enumerate(graph.node) if node.output == before.output)
    for node in reversed(nodes):
        graph.node.insert(position, node)


def negate(graph, node):
    name, original = node.output[0], helper.make_node("Identity", [], [])
    original.CopyFrom(node)
    original.output[0] = "planted"
    node.CopyFrom(helper.make_node("Neg", ["planted"], [name]))
    insert(graph, node, original)


def through(position, op_type, number=None):
    def edit(graph, node):
        operands, added = [node.input[position]], []
        if number is not None:
            value = numpy_helper.from_array(np.array(number))
            added.append(helper.make_node("Constant", [], ["planted_number"], value=value))
            operands.append("planted_number")
        node.input[position] = "planted"
        insert(graph, node, *added, helper.make_node(op_type, operands, ["planted"]))

    return edit


def move_axis(position, step):
    def edit(_, node):
        attribute = node.attribute[position]
        if attribute.ints:
            attribute.ints[0] += step
        else:
            attribute.i += step

    return edit


def swap_axes(position, first):
    def edit(_, node):
        order = node.attribute[position].ints
        order[first], order[first + 1] = order[first + 1], order[first]

    return edit


def keep_only(position):
    return lambda _, n: n.CopyFrom(helper.make_node("Identity", [n.input[position]], n.output))

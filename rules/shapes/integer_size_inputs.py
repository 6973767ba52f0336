from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import attribute, dims, named_input, runtime_inputs, walk
from onnxfix.graph.traits import SELECTIONS, SIZE_INPUTS
from onnxfix.graph.walks import reach
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.targets.limit import violations
from onnxfix.targets.limits.selection import FLOAT_SIZE_LIMITS, traced_sources

from ._folding import refresh

_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


class IntegerSizeInputs(ModelRule):
    """Make a float input that holds sizes an INT32 one.

    TensorRT takes sizes only from integer inputs. Segment Anything's `orig_im_size` is a float,
    which the model casts to integers. Callers have to convert it and can pass no fractions, which
    makes the rule unsafe. For an input that is always the same, --bind is the other cure.
    """

    name = "integer-size-inputs"
    stage = Stage.START
    unsafe = blocks_build = True
    example = """
        g (float[1,1,4,4] x, float[2] size) => (float[1,1,H,W] y) <int64[2] ones = {1, 1}> {
            whole = Cast<to=7>(size)
            sizes = Concat<axis=0>(ones, whole)
            y = Resize<mode="linear">(x, , , sizes)
        }
    """
    near_miss = example.replace("float[2] size", "int32[2] size")

    def detect(self, context: Context) -> Iterator[Fault]:
        for value in _float_sizes(context):
            yield Fault(
                f"input {value.name!r} holds sizes as floats, which {context.target} cannot take; "
                f"it can become INT32, or a constant with --bind {value.name}=VALUE"
            )

    def fix(self, context: Context) -> None:
        graph = context.model.graph
        for value in _float_sizes(context):
            readers = list(value.uses())
            cast = ir.node("Cast", [value], {"to": value.dtype})
            graph.insert_before(graph[0], cast)
            for reader, position in readers:
                if not _makes_integers(reader):
                    reader.replace_input_with(position, cast.outputs[0])
            value.dtype = ir.DataType.INT32
            if not cast.outputs[0].uses():
                graph.remove(cast, safe=True)
        refresh(context.model)


def _float_sizes(context: Context) -> list[ir.Value]:
    candidates = [value for value in runtime_inputs(context.model) if _is_read_as_integers(value)]
    nodes = (n for n in walk(context.model.graph) if n.op_type in SIZE_INPUTS) if candidates else ()
    sizes = (
        named_input(node, position)
        for node in nodes
        if any(limit.name in FLOAT_SIZE_LIMITS for limit in violations(node, context.target))
        for position in SIZE_INPUTS[node.op_type]
    )
    sources = set(reach(sizes, traced_sources))
    return [value for value in candidates if value in sources]


def _is_read_as_integers(value: ir.Value) -> bool:
    shape = dims(value)
    if shape is None or None in shape or len(shape) > 2 or value.is_graph_output():
        return False
    if value.dtype is None or not value.dtype.is_floating_point():
        return False
    parts = reach([value], _selected_from)
    return any(_makes_integers(reader) for part in parts for reader in part.consumers())


def _selected_from(value: ir.Value) -> Iterator[ir.Value]:
    return (out for node in value.consumers() if node.op_type in SELECTIONS for out in node.outputs)


def _makes_integers(node: ir.Node) -> bool:
    return node.op_type == "Cast" and attribute(node, "to") in _INTEGERS

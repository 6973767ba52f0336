import onnx_ir as ir

from onnxfix.graph import Builder, attribute, operator, producer
from onnxfix.graph.editing.edit import remove_if_dead
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.graph.traits import SIZE_READERS, VIEWS
from onnxfix.rewrite import Context, Declined, Lowering

from .._lib.types.retype import retype_source

_BOOL = ir.DataType.BOOL
_MOVES = VIEWS | {"Gather"}


class DelayBoolCast(Lowering):
    """Index a mask while it still holds integers, and cast it to bool afterwards.

    transformers casts the attention mask to bool and picks from it with `mask[batch, key]`, which
    the TorchScript exporter writes as Flatten and Gather. With a dynamic batch and a static length,
    TensorRT 8.5 finds "no supported formats" for that Flatten.
    """

    name = "delay-bool-cast"
    operators = ("Flatten",)
    limits = ("flattened-mask",)
    example = """
        g (int32[N,4] mask) => (bool[2,1] y) <int64[2] at = {0, 3}> {
            seen = Cast<to=9>(mask)
            column = Flatten<axis=2>(seen)
            y = Gather(column, at)
        }
    """
    near_miss = example.replace("[N,4]", "[1,4]")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> None:
        cast = producer(node.inputs[0], "Cast")
        if cast is None or (integers := cast.inputs[0]) is None or integers.dtype is None:
            raise Declined("the mask does not come from a Cast")
        node.replace_input_with(0, integers)
        moved = [node]
        for mover in moved:
            moved += _retype(context.model, mover, integers.dtype)
        remove_if_dead([cast.outputs[0]])


def _retype(model: ir.Model, mover: ir.Node, dtype: ir.DataType) -> list[ir.Node]:
    """Returns the readers that go on moving the integers. Those that need bool get a Cast."""
    value, graph = mover.outputs[0], mover.graph
    readers = list(dict.fromkeys(use.node for use in value.uses()))
    movers = [reader for reader in readers if operator(reader) in _MOVES and reader.graph is graph]
    keep = [*movers, *filter(_ignores_type, readers)]
    if len(keep) < len(readers) or value.is_graph_output():
        retype_source(model, value, dtype)
        for reader in keep:
            reader.replace_input_with(0, value)
    else:
        value.type = ir.TensorType(dtype)
        value.meta.pop(DECLARED, None)
    return movers


def _ignores_type(reader: ir.Node) -> bool:
    is_cast = operator(reader) == "Cast" and attribute(reader, "to") == _BOOL
    return is_cast or operator(reader) in SIZE_READERS

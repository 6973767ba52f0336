from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import stored
from onnxfix.graph.editing.edit import take_over
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.targets.element_types import T

from .._lib.types.retype import make_cast, prepend


class CastConstantOutputs(ModelRule):
    """Put a Cast between an 8-bit constant and the output that it is.

    An engine can have a UINT8 or INT8 output, but no constant of those types. With a Cast in
    between, carry-types stores the constant in a wider type, and the output keeps its own.
    """

    name = "cast-constant-outputs"
    stage = Stage.FALLBACK
    example = """
        g (float[2] x) => (float[2] y, uint8[2] w) <uint8[2] w = {1, 200}> { y = Relu(x) }
    """
    near_miss = example.replace("uint8", "int32")

    def detect(self, context: Context) -> Iterator[Fault]:
        for value in _constant_outputs(context.model):
            yield Fault(f"output {value.name!r} is an 8-bit constant, which {context.target} lacks")

    def fix(self, context: Context) -> None:
        for value in _constant_outputs(context.model):
            assert value.dtype is not None
            cast = make_cast(context.model, value, value.dtype)
            if (source := value.producer()) is None:
                prepend(context.model.graph, cast)
            else:
                context.model.graph.insert_after(source, cast)
            take_over(value, cast.outputs[0])
            cast.replace_input_with(0, value)


def _constant_outputs(model: ir.Model) -> list[ir.Value]:
    outputs = dict.fromkeys(model.graph.outputs)
    return [v for v in outputs if v.dtype in (T.INT8, T.UINT8) and stored(v) is not None]

from collections.abc import Iterator

from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.targets.element_types import T

from .._lib.types.doubles import doubles_to_floats
from ._bindings import bindings, describe


class DoubleInterface(ModelRule):
    """Make DOUBLE inputs and outputs float32, as the engine will bind them.

    TensorRT builds such a model without a word, and a caller that passes 8-byte floats gets
    garbage. The fix turns every DOUBLE in the model into float32, which loses precision and
    changes the interface.
    """

    name = "double-interface"
    stage = Stage.PREPARE
    unsafe = True
    example = "g (double[2,3] x) => (double[2,3] y) <double k = {2.5}> { y = Mul(x, k) }"
    near_miss = "g (float[2,3] x) => (float[2,3] y) <float k = {2.5}> { y = Mul(x, k) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        for value in bindings(context.model):
            if value.dtype == T.DOUBLE:
                yield Fault(f"{describe(value)} is DOUBLE, and {context.target} binds it as FLOAT")

    def fix(self, context: Context) -> None:
        doubles_to_floats(context.model)

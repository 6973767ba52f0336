from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.targets.capabilities import INT8_BINDING_REASON
from onnxfix.targets.element_types import NO_BINDING, T

from ._bindings import bindings, describe_widening, widen


class Int8Interface(ModelRule):
    """Warn of INT8 inputs and outputs when only some releases of the target can bind them.

    TensorRT-RTX 1.7 can and 1.4 cannot. Name one release, as in --target rtx-1.7, for a definite
    answer. With --unsafe they become INT32, which suits both.
    """

    name = "int8-interface"
    stage = Stage.PREPARE
    unsafe = True
    severity = "warning"
    example = "g (int8[4] x) => (float[4] y) { y = Cast<to=1>(x) }"
    near_miss = "g (uint8[4] x) => (float[4] y) { y = Cast<to=1>(x) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        for value in _in_doubt(context):
            yield Fault(f"{INT8_BINDING_REASON}: {describe_widening(value)}")

    def fix(self, context: Context) -> None:
        widen(context.model, _in_doubt(context))


def _in_doubt(context: Context) -> list[ir.Value]:
    target, releases = context.target, NO_BINDING[T.INT8]
    if not target.includes(releases) or target.is_among(releases):
        return []
    return [value for value in bindings(context.model) if value.dtype == T.INT8]

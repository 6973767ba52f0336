from collections.abc import Iterator

from onnxfix.graph import is_constant, runtime_inputs, walk
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.targets.element_types import T

from .._lib.types.doubles import doubles_to_floats


class DoubleAsFloat(ModelRule):
    """Say where the model computes in DOUBLE, which TensorRT silently runs as float32.

    The engine builds, with about 7 digits where the model has 16. With --unsafe the model itself
    is changed to float32, so that verification on a CPU shows what that costs.
    """

    name = "double-as-float"
    stage = Stage.PROTECT
    unsafe = True
    severity = "warning"
    example = "g (float[4] x) => (float[4] y) { d = Cast<to=11>(x) s = Sin(d) y = Cast<to=1>(s) }"
    near_miss = "g (float[4] x) => (float[4] y) { y = Sin(x) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        model = context.model
        if any(value.dtype == T.DOUBLE for value in (*runtime_inputs(model), *model.graph.outputs)):
            return  # double-interface reports it
        nodes = [
            node
            for node in walk(model.graph)
            if node.outputs[0].dtype == T.DOUBLE and not is_constant(node.outputs[0])
        ]
        if nodes:
            message = f"{context.target} computes {len(nodes)} DOUBLE node(s) in float32"
            yield Fault(message, nodes[0])

    def fix(self, context: Context) -> None:
        doubles_to_floats(context.model)

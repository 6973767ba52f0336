from collections.abc import Iterator

from onnxfix.graph import runtime_inputs
from onnxfix.graph.inference.shapes import infer
from onnxfix.graph.io.load import repairs_of
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class InitializerInputs(ModelRule):
    """Stop listing weights as graph inputs.

    Old exporters and keep_initializers_as_inputs=True list them. TensorRT treats them as
    constants and makes no binding for them, while other tools treat them as inputs, so the two
    disagree about the model's interface. The engine's bindings do not change. With this rule
    ignored, a caller may still replace the weights, so no rewrite takes them for constants.
    """

    name = "initializer-inputs"
    stage = Stage.PREPARE
    changes_arithmetic = False
    example = "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }"
    near_miss = "g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        if count := len(context.model.graph.inputs) - len(runtime_inputs(context.model)):
            yield Fault(f"{count} weight(s) are listed as graph inputs")

    def fix(self, context: Context) -> None:
        model = context.model
        kept = runtime_inputs(model)
        model.graph.inputs.clear()
        model.graph.inputs.extend(kept)
        model.ir_version = max(model.ir_version, 4)  # before 4, the listing was required
        repairs_of(model).stale += infer(model)  # the weights are constants now

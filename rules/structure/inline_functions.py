from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from onnxfix.errors import first_line
from onnxfix.graph import opset_of
from onnxfix.graph.inference.shapes import infer
from onnxfix.rewrite import Context, Declined, Fault, ModelRule, Stage


class InlineFunctions(ModelRule):
    """Replace calls of model-local functions with their bodies.

    TensorRT 8 has no functions. Later releases refuse a call that omits an optional input, and
    silently run the standard operator when a function shares its name. Inlining also lets the
    other rules see inside. A function named with --plugin stays, as the plugin's reference.
    """

    name = "inline-functions"
    stage = Stage.PREPARE
    example = """
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[4] x) => (float[4] y) <float zero = {0}> { y = local.Limit(x, zero) }
        <domain: "local", opset_import: ["" : 18]>
        Limit (a, low, high) => (b) { b = Clip(a, low, high) }
    """
    near_miss = "g (float[4] x) => (float[4] y) <float zero = {0}> { y = Clip(x, zero) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        if count := len(_inlinable(context)):
            yield Fault(f"the model has {count} local function(s)")

    def fix(self, context: Context) -> None:
        model, functions = context.model, _inlinable(context)
        for function in functions:
            _adopt_opset(function, opset_of(model))
        try:
            InlinePass(lambda function: function in functions)(model)
        except ir.passes.PreconditionError as error:
            raise Declined(first_line(error)) from None
        for function in functions:
            model.functions.pop(function.identifier(), None)
        NameFixPass()(model)
        infer(model)


def _inlinable(context: Context) -> list[ir.Function]:
    return [f for f in context.model.functions.values() if not context.target.has_plugin(f.name)]


def _adopt_opset(function: ir.Function, opset: int) -> None:
    """ONNX lets a function name another opset, as long as its operators are the same in both."""
    if "" in function.opset_imports:
        function.opset_imports[""] = opset

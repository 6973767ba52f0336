from collections.abc import Iterator
from typing import ClassVar

import onnx_ir as ir

from onnxfix.graph import runtime_inputs
from onnxfix.graph.editing.builder import FIRST_IR_WITH_FREE_INITIALIZERS
from onnxfix.graph.io.stamp import record_reshaping, recorded_reshaping
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.settings import Options
from onnxfix.sizing.binding import bound_values

from ._folding import inline_decided_ifs, refresh

_MOST_SHOWN = 8


class BindInputs(ModelRule):
    """Make an input the constant that --bind gives it.

    An If that the constant decides is replaced by the branch that it takes. That cures a merged
    decoder's `use_cache_branch`, a float input that sets a size, and constants that tf2onnx left as
    inputs. Other inputs stay, even if only the other branch read them.
    """

    name = "bind-inputs"
    stage = Stage.START
    example = """
        g (float[4] x, bool flag) => (float[] y) <int64[1] zero = {0}> {
            y = If(flag) <
                then_branch = a () => (float[] p) { p = Neg(x) },
                else_branch = b () => (float[] q) { q = Unsqueeze(x, zero) }>
        }
    """
    example_options: ClassVar[Options] = {"bind": {"flag": True}}
    near_miss = """
        <ir_version: 8, opset_import: ["" : 17],
         metadata_props: ["onnxfix" : "{\\"bound_inputs\\": {\\"flag\\": true}}"]>
        g (float[4] x) => (float[4] y) { y = Neg(x) }
    """

    def detect(self, context: Context) -> Iterator[Fault]:
        for name, array in bound_values(context.model, context.settings).items():
            shown = array.tolist() if array.size <= _MOST_SHOWN else f"{array.size} numbers"
            yield Fault(f"input {name!r} is to be a constant: {shown}")

    def fix(self, context: Context) -> None:
        model, arrays = context.model, bound_values(context.model, context.settings)
        record = recorded_reshaping(model)
        for value in (value for value in runtime_inputs(model) if value.name in arrays):
            array = arrays[value.name or ""]
            model.graph.inputs.remove(value)
            value.const_value, value.shape = ir.tensor(array, value.dtype), ir.Shape(array.shape)
            model.graph.register_initializer(value)
            record.bind(value.name or "", array)
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_FREE_INITIALIZERS)
        record_reshaping(model, record)
        refresh(model)
        inline_decided_ifs(model)

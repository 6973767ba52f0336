from collections.abc import Iterator
from typing import ClassVar

import onnx_ir as ir

from onnxfix.graph import runtime_inputs
from onnxfix.rewrite import Context, Declined, Fault, ModelRule, Stage
from onnxfix.settings import Options


class InputRank(ModelRule):
    """Declare the shape of an input that has none.

    TensorRT silently builds such an input as a scalar. The shape comes from --shape. With
    --min-shapes and --max-shapes, the axes on which they differ stay dynamic.
    """

    name = "input-rank"
    stage = Stage.PREPARE
    unsafe = True
    example = "g (float[] x) => (float[] y) { y = Relu(x) }"
    example_options: ClassVar[Options] = {"shape": {"x": (2, 3)}}
    near_miss = example.replace("[]", "[N,3]")

    def detect(self, context: Context) -> Iterator[Fault]:
        for value in _without_rank(context.model):
            shape = _given_shape(value, context)
            wanted = f"pass --shape {value.name}:1x3x..." if shape is None else f"it is {shape}"
            yield Fault(
                f"input {value.name!r} declares no shape, and {context.target} would take it for "
                f"a scalar; {wanted}"
            )

    def fix(self, context: Context) -> None:
        shapes = {value: _given_shape(value, context) for value in _without_rank(context.model)}
        for value, shape in shapes.items():
            if shape is None:
                raise Declined(f"pass --shape for {value.name!r}")
        for value, shape in shapes.items():
            value.shape = shape


def _without_rank(model: ir.Model) -> list[ir.Value]:
    tensors = (value for value in runtime_inputs(model) if isinstance(value.type, ir.TensorType))
    return [value for value in tensors if value.shape is None]


def _given_shape(value: ir.Value, context: Context) -> ir.Shape | None:
    settings, name = context.settings, value.name or ""
    options = settings.shape, settings.min_shapes, settings.opt_shapes, settings.max_shapes
    given = [shapes[name] for shapes in options if name in shapes]
    if not given:
        return None
    axes = enumerate(zip(*given, strict=False))
    return ir.Shape([sizes[0] if len(set(sizes)) == 1 else f"{name}_{n}" for n, sizes in axes])

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import all_values, runtime_inputs
from onnxfix.graph.declarations import dimension_name
from onnxfix.graph.names import Namer
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.sizing.naming import wrongly_shared
from onnxfix.sizing.solution import Axis

from ._folding import refresh


class DistinctDimensions(ModelRule):
    """Give input axes that wrongly share a name one each.

    TensorRT takes axes of one name to have one size, and onnxruntime does not. PaddlePaddle calls
    every dynamic axis `?`, so the engine wants a batch as large as the image is high. A name is
    wrong if it is such a placeholder, if it stands for both the batch and a side of an image, if
    the graph needs the sizes to differ, or if they differ in the shapes or samples that you give.
    Axes that the graph ties keep one name.
    """

    name = "distinct-dimensions"
    stage = Stage.START
    changes_arithmetic = False
    blocks_build = True
    example = 'g (float["?",2,"?","?"] x) => (float["?",2,"?","?"] y) { y = Relu(x) }'
    near_miss = "g (float[N,2,S,S] x) => (float[N,2,S,S] y) { y = Relu(x) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        for name, groups in _groups(context).items():
            axes = (f"axis {axis} of {holder!r}" for (holder, axis), *_ in groups[:4])
            yield Fault(
                f"{context.target} takes all axes called {name!r} to be equal, but these are not: "
                f"{', '.join(axes)}"
            )

    def fix(self, context: Context) -> None:
        model, groups = context.model, _groups(context)
        inputs = {value.name: value for value in runtime_inputs(model)}
        namer = Namer(dimension_name(dim) for v in inputs.values() for dim in v.shape or ())
        for group in (group for parts in groups.values() for group in parts):
            stem = "".join(c if c.isalnum() else "_" for c in group[0][0])
            name = namer.fresh(f"{stem}_{group[0][1]}")
            for holder, axis in group:
                sizes = list(inputs[holder].shape or ())
                inputs[holder].shape = ir.Shape([*sizes[:axis], name, *sizes[axis + 1 :]])
        for value in all_values(model.graph):
            kind, shape = value.meta.get(DECLARED, (None, None))
            if shape is not None:
                kept = (None if getattr(dim, "value", None) in groups else dim for dim in shape)
                value.meta[DECLARED] = kind, ir.Shape(list(kept))
        refresh(model)


def _groups(context: Context) -> dict[str, list[list[Axis]]]:
    return wrongly_shared(context.model, context.settings, context.sample_shapes)

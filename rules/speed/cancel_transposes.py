from collections.abc import Iterable

from onnxfix.graph import walk
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.rewrite.rule import SpeedRule

from ._layout import Region, regions


class CancelTransposes(ModelRule, SpeedRule):
    """Run the nodes between two opposite Transposes in the outer layout, so that both go.

    tf2onnx wraps each convolution of a channels-last model in Transposes, and its own optimiser
    leaves many. They stand between a convolution and the bias and activation that TensorRT would
    fuse into it. Element-wise nodes, Pad, Concat, Split and reductions that keep their axes work in
    any layout. A group of them that follows a convolution is moved if fewer Transposes remain.
    """

    name = "cancel-transposes"
    stage = Stage.FALLBACK
    example = """
        g (float[N,1,4,5] x) => (float[N,3,4,5] y)
        <float[3] bias = {1, 2, 3}, float[3,1,1,1] w = {1, -2, 4}> {
            filtered = Conv(x, w)
            last = Transpose<perm=[0,2,3,1]>(filtered)
            shifted = Add(last, bias)
            active = Relu(shifted)
            y = Transpose<perm=[0,3,1,2]>(active)
        }
    """
    near_miss = example.replace("Relu(shifted)", "CumSum(shifted, axis)").replace(
        "<float[3]", "<int64 axis = {1}, float[3]"
    )

    def detect(self, context: Context) -> Iterable[Fault]:
        for region in _worthwhile(context):
            yield Fault("Transposes that cancel keep layers from being fused", region.start)

    def fix(self, context: Context) -> None:
        for region in _worthwhile(context):
            region.move(context.model)


def _worthwhile(context: Context) -> Iterable[Region]:
    found = regions(list(walk(context.model.graph)))
    return (region for region in found if region.follows_convolution and region.pays)

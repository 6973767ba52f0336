from collections.abc import Iterator

from onnxfix.graph.io.load import repairs_of
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class ChannelSlopes(ModelRule):
    """Reshape a PRelu's slopes from [C] to [C, 1, 1].

    Converters from Caffe and MXNet write one slope for each channel as a vector, which ONNX lines
    up with the last axis. Where that axis has another static size, nothing can run the model, and
    loading moves the slopes to axis 1. The original is compared in that form too.
    """

    name = "channel-slopes"
    blocks_build = True
    stage = Stage.PREPARE
    example = """
        g (float[1,2,3,3] x) => (float[1,2,3,3] y) <float[2] slope = {0.1, 0.5}> {
            y = PRelu(x, slope)
        }
    """
    near_miss = example.replace("1,2,3,3", "1,2,3,2")

    def detect(self, context: Context) -> Iterator[Fault]:
        if nodes := repairs_of(context.model).channel_slopes:
            yield Fault(
                f"the slopes of {len(nodes)} PRelu node(s) do not broadcast, such as {nodes[0]!r}"
            )

    def fix(self, context: Context) -> None:
        context.assume("each slope is meant for one channel, on axis 1")
        repairs_of(context.model).channel_slopes.clear()

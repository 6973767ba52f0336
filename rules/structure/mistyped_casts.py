from collections.abc import Iterator

from onnxfix.graph.io.load import repairs_of
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class MistypedCasts(ModelRule):
    """Make a Cast give the 16-bit type that the rest of the model takes from it.

    onnxconverter-common declares every float tensor FP16 and leaves `Cast(to=FLOAT)` as it is, so
    onnxruntime and TensorRT refuse the model. Loading retypes those Casts. Where FP16 is too narrow
    for what follows, fp16-hazard then moves it to FP32.
    """

    name = "mistyped-casts"
    blocks_build = True
    stage = Stage.PREPARE
    example = """
        g (bool[4] mask, float16[4] x) => (float16[4] y) <float16[4] f> {
            f = Cast<to=1>(mask)
            y = Add(x, f)
        }
    """
    near_miss = example.replace("to=1>", "to=10>")

    def detect(self, context: Context) -> Iterator[Fault]:
        if casts := repairs_of(context.model).mistyped_casts:
            yield Fault(
                f"{len(casts)} Cast(s) give FP32 where 16 bits are declared, such as {casts[0]!r}"
            )

    def fix(self, context: Context) -> None:
        repairs_of(context.model).mistyped_casts.clear()

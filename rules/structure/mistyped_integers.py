from collections.abc import Iterator

from onnxfix.graph.io.load import repairs_of
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class MistypedIntegers(ModelRule):
    """Give an integer constant the type of the operands beside it.

    A graph editor may put an INT32 constant beside an INT64 shape. TensorRT 8 has one integer type
    and takes that; onnxruntime and later releases refuse it. Loading casts such a constant, if its
    values fit.
    """

    name = "mistyped-integers"
    blocks_build = True
    stage = Stage.PREPARE
    example = """
        g (float[N,8] x) => (float[N,2,4] y) <int32[2] tail = {2, 4}> {
            batch = Shape<end = 1>(x)
            shape = Concat<axis = 0>(batch, tail)
            y = Reshape(x, shape)
        }
    """
    near_miss = example.replace("int32", "int64")

    def detect(self, context: Context) -> Iterator[Fault]:
        if nodes := repairs_of(context.model).mistyped_integers:
            yield Fault(f"{len(nodes)} node(s) mix INT32 with INT64, such as {nodes[0]!r}")

    def fix(self, context: Context) -> None:
        repairs_of(context.model).mistyped_integers.clear()

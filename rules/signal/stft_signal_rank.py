import onnx_ir as ir

from onnxfix.graph import Builder, Expr, rank_of
from onnxfix.rewrite import Context, NodeRule, Stage


class StftSignalRank(NodeRule):
    """Give STFT's signal the last axis that ONNX requires.

    PyTorch's exporter leaves out the axis that says whether the signal is real or complex.
    Runtimes overlook that, but ONNX's checker refuses it, and no shape after it can be inferred.
    """

    name = "stft-signal-rank"
    operators = ("STFT",)
    stage = Stage.PREPARE
    changes_arithmetic = False
    example = """
        g (float[N,16] x) => (float[N,4,3,2] y) <int64 step = {4}, float[4] window = {1,2,2,1}> {
            y = STFT(x, step, window)
        }
    """
    near_miss = example.replace("N,16", "N,16,1")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        return "the signal of STFT has rank 2, and ONNX needs 3" if rank_of(node) == 2 else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        return op.again(op.input(0).unsqueeze(2))

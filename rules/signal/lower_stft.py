import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limit import MISSING_OPERATOR

from .._lib import folded, in_float
from ._fourier import basis, check_size


class LowerStft(Lowering):
    """Compute STFT as a strided Conv with the windowed Fourier matrix.

    Older releases have no STFT, and newer ones want a real signal and a stored window. The frame's
    length and step must be constant. A matrix of over 2^25 elements (frames of about 5,800 samples,
    one side) is declined.
    """

    name = "lower-stft"
    operators = ("STFT",)
    limits = (MISSING_OPERATOR, "stft-complex", "stft-window")
    example = """
        g (float[N,16,1] x, float[8] window) => (float[N,3,5,2] y) <int64 step = {4}> {
            y = STFT(x, step, window)
        }
    """
    near_miss = """
        g (float[N,16,1] x) => (float[N,4,3,2] y) <int64 step = {4}, float[4] window = {1,2,2,1}> {
            y = STFT(x, step, window)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, window = op.input(0), op.optional_input("window")
        signal = in_float(x.unsqueeze(2) if x.rank == 2 else x)
        length, parts = _frame_length(op, window), signal.static_dim(2)
        bins = length // 2 + 1 if attribute(node, "onesided") else length
        check_size(length, parts, bins, 2)
        kernel = basis(op, length, length, parts, bins, inverse=False).cast(signal.dtype)
        kernel = folded(kernel.transpose([2, 3, 1, 0]).reshape(2 * bins, parts, length))
        if window is not None:
            kernel = folded(kernel * in_float(window).reshape(length))
        step = op.input("frame_step").numpy().item()
        y = op.Conv(signal.transpose([0, 2, 1]), kernel, strides=[step])
        return y.transpose([0, 2, 1]).reshape(0, 0, bins, 2).cast(x.dtype)


def _frame_length(op: Builder, window: Expr | None) -> int:
    if window is not None and op.optional_input("frame_length") is None:
        return folded(window).static_dim(0)
    if window is not None and (length := window.shape[0]) is not None:
        return length
    given = op.optional_input("frame_length")
    return op.input(0).static_dim(1) if given is None else int(given.numpy().item())

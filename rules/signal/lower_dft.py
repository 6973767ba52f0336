import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, parameter
from onnxfix.rewrite import Context, Lowering

from .._lib import Size, folded, in_float, iota, quotient, real
from ._fourier import basis, check_size, size_from


class LowerDft(Lowering):
    """Compute DFT as a product with the Fourier matrix.

    TensorRT has no DFT. The rewrite covers real and complex, forward and inverse and one-sided
    transforms along any axis. Its cost is quadratic in the length, so a matrix known to exceed
    2^25 elements (a real signal of 4,096 samples, both sides) is declined. For a dynamic length the
    engine computes the matrix, and the profile's largest shape must keep it affordable.
    """

    name = "lower-dft"
    operators = ("DFT",)
    example = "g (float[N,16,1] x) => (float[N,9,2] y) { y = DFT<onesided=1>(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x = op.input(0)
        axis, parts = parameter(node, "axis", -2) % x.rank, x.static_dim(-1)
        inverse, onesided = attribute(node, "inverse"), attribute(node, "onesided")
        to_real, size = inverse and onesided, x.dim(axis)
        given = op.optional_input("dft_length")
        length = size_from(given) if given is not None else 2 * (size - 1) if to_real else size
        half = quotient(length, 2) + 1
        bins = half if onesided and not inverse else length
        signal, samples = in_float(x), size
        if given is not None:  # cut to length; padding with zeros would add nothing
            samples = size_from(op.Min(op.vector(size), op.vector(half if to_real else length)))
            signal = signal.slice(axis, 0, samples)
        check_size(samples, parts, bins, 2)
        matrix = basis(op, length, samples, parts, bins, inverse)
        if to_real:
            matrix = matrix.slice(3, 0, 1) * _mirrored(op, samples, length).cast(matrix.dtype)
        matrix = matrix / real(op, length) if inverse else matrix
        matrix = matrix.reshape(samples * parts, -1, rest=bins if to_real else 2 * bins)
        matrix = folded(matrix.cast(signal.dtype))
        order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
        outer = [0] * (x.rank - 2)
        y = signal.transpose(order).reshape(*outer, samples * parts) @ matrix
        y = y.reshape(*outer, bins, 1 if to_real else 2)
        return y.transpose([order.index(a) for a in range(x.rank)]).cast(x.dtype)


def _mirrored(op: Builder, samples: Size, length: Size) -> Expr:
    """A bin of a one-sided spectrum also stands for its mirror image, unless it is its own."""
    index = iota(op, samples).unsqueeze(1, 2, 3)
    return ((index > 0) & (index * 2 < length)).cast(ir.DataType.FLOAT) + 1

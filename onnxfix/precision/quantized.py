"""Precision round Q/DQ nodes, whose scales have the type of the floats beside them."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, stored
from onnxfix.graph.analysis.quantized import (
    QDQ,
    dequantizer,
    fused_nodes,
    holds_codes,
    is_quantized_product,
)
from onnxfix.graph.traits import LINEAR_LAYERS
from onnxfix.graph.walks import reach
from onnxfix.precision.interval import Interval, bounded

# FP16's rounding of a normal number. A subnormal scale, or one in BF16, would move the grid more.
_SCALE_ERROR = 2.0**-11
# Calibration puts the ends of a grid about this many root mean squares from zero.
_CREST_FACTOR = 4


def has_narrow_scale(node: ir.Node, dtype: ir.DataType) -> bool:
    """Whether a Q or DQ keeps its grid, to within rounding, with its scale in `dtype`."""
    scale = node.inputs[1] if node.op_type in QDQ and len(node.inputs) > 1 else None
    if scale is None or (tensor := stored(scale)) is None or holds_codes(node):
        return False
    if attribute(node, "precision") or (node.op_type == QDQ[1] and attribute(node, "output_dtype")):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        exact = tensor.numpy().astype(np.float64).ravel()
        rounded = exact.astype(dtype.numpy()).astype(np.float64)
        is_near = np.linalg.norm(rounded - exact) <= _SCALE_ERROR * np.linalg.norm(exact)
    return bool(is_near and rounded.all())


def scales_channels(node: ir.Node) -> bool:
    """Whether it is an INT8 matrix product with more than one scale for an operand."""
    if node.op_type not in ("Gemm", "MatMul") or not is_quantized_product(node):
        return False
    sources = filter(None, map(dequantizer, node.inputs[:2]))
    return any(dims(source.inputs[1]) not in ((), (1,)) for source in sources)


def dequantized_range(node: ir.Node, scale: Interval) -> Interval | None:
    """The ends of the grid, if its zero point is 0, as it is once the rules have run."""
    codes, zero = node.inputs[0], [*node.inputs, None][2]
    if codes is None or codes.dtype is None or codes.dtype.bitwidth > 8:
        return None
    tensor = None if zero is None else stored(zero)
    if zero is not None and (tensor is None or tensor.numpy().astype(np.float32).any()):
        return None
    most = max(-float(codes.dtype.min), float(codes.dtype.max))
    reach = most * scale.peak
    return bounded(-reach, reach, most * scale.typical / _CREST_FACTOR, scale)


class Kernels:
    """The nodes that TensorRT fuses with Q/DQ nodes. Each kernel has one precision throughout."""

    def __init__(self, nodes: Sequence[ir.Node]) -> None:
        fused = fused_nodes(nodes, lambda node: node.op_type in LINEAR_LAYERS)
        self.nodes = dict.fromkeys(node for node in nodes if node in fused)
        self.has_int8 = any(map(is_quantized_product, self.nodes))

    def split(self, narrow: Collection[ir.Node]) -> list[ir.Node]:
        """The `narrow` nodes of kernels that also have wide ones, or that only wide nodes read."""
        wide = [node for node in self.nodes if node not in narrow or _is_in_vain(node, narrow)]
        return [node for node in reach(wide, self._partners) if node in narrow]

    def with_sources(self) -> list[ir.Node]:
        """The kernels, and all that their operands are computed from."""
        return list(reach(self.nodes, ir.Node.predecessors))

    def _partners(self, node: ir.Node) -> Iterator[ir.Node]:
        """Codes have no precision, so a kernel ends at them."""
        before = () if node.op_type == QDQ[1] else node.predecessors()
        after = () if node.op_type == QDQ[0] else node.successors()
        return (other for other in (*before, *after) if other in self.nodes)


def _is_in_vain(node: ir.Node, narrow: Collection[ir.Node]) -> bool:
    return node.op_type == QDQ[1] and not any(reader in narrow for reader in node.successors())

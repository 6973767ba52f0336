"""The geometry of sliding windows, as pooling and convolution nodes describe it."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph.proto.sanitize import subgraph_protos
from onnxfix.graph.schemas import attribute, named_input
from onnxfix.graph.traits import POOLS
from onnxfix.graph.values import dims


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis."""

    axis: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    auto_pad: str = "NOTSET"
    ceil: bool = False
    size: int | None = None
    """Of the input, where it is static."""

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def same(self) -> bool:
        """The padding follows from the input's size, and `before` and `after` mean nothing."""
        return self.auto_pad.startswith("SAME")

    @property
    def floor_after(self) -> int:
        """The end padding that gives the same windows without ceil_mode, at any input size.

        ceil_mode adds a partial window, unless that would start beyond the input.
        """
        if not self.ceil:
            return self.after
        return max(self.after, min(self.after + self.stride, self.span) - 1)

    @property
    def drops_last(self) -> bool:
        """Rounding up gives, or at some size would give, a window that starts in the padding."""
        if not self.ceil or self.same:
            return False
        overhang = self.stride - 1
        if self.size is not None:
            overhang = (self.span - self.size - self.before - self.after) % self.stride
        return self.after + overhang >= self.span


def windows(node: ir.Node, kernel: list[int] | None = None) -> list[Window]:
    """One for each spatial axis. Declines when the kernel's shape is dynamic."""
    kernel = kernel or attribute(node, "kernel_shape") or _kernel_of_weights(node)
    rank, auto_pad = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, name) or [1] * rank for name in ("strides", "dilations"))
    pads = attribute(node, "pads") or [0] * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise Declined("its strides, dilations or pads do not fit its kernel")
    if min(*kernel, *strides, *dilations) < 1:
        raise Declined("its kernel, strides and dilations must be positive")
    shape = dims(named_input(node, 0)) or ()
    sizes = shape[2:] if len(shape) == rank + 2 else [None] * rank
    ceil = bool(attribute(node, "ceil_mode"))
    columns = zip(kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Window(2 + i, *column, auto_pad, ceil, sizes[i]) for i, column in enumerate(columns)]


def _kernel_of_weights(node: ir.Node) -> list[int]:
    shape = (dims(named_input(node, 1)) or ())[2:]
    if not shape or None in shape:
        raise Declined("the shape of its kernel is only known at run time")
    return [size for size in shape if size is not None]


def spell_out_ceil_mode(graph: onnx.GraphProto) -> None:
    """Prepare a copy of a graph for shape inference, by giving its pools end padding instead.

    Before opset 22, ONNX's inference counts a last window that starts in the padding.
    """
    for node in graph.node:
        for subgraph in subgraph_protos(node):
            spell_out_ceil_mode(subgraph)
        written = {attr.name: attr for attr in node.attribute} if node.op_type in POOLS else {}
        if node.domain or "ceil_mode" not in written or "kernel_shape" not in written:
            continue
        settings = map(ir.serde.deserialize_attribute, node.attribute)
        try:
            axes = windows(ir.Node("", node.op_type, [], list(settings)))
        except Declined:
            continue
        if any(window.drops_last for window in axes):
            pads = [w.before for w in axes] + [w.floor_after for w in axes]
            kept = [a for a in node.attribute if a.name not in ("auto_pad", "ceil_mode", "pads")]
            del node.attribute[:]
            node.attribute.extend([*kept, onnx.helper.make_attribute("pads", pads)])

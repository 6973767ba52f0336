"""Conv, ConvTranspose, DeformConv and SpaceToDepth."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, named_input, stored
from onnxfix.graph.operators.windows import windows
from onnxfix.targets.limit import BUILDS, Limit

_SOURCE = "onnx-tensorrt 8.5 to 10.1, convolution importers; TensorRT-RTX 1.7's builder"


def _output_padding(node: ir.Node) -> list[int]:
    return attribute(node, "output_padding") or [0] * len(windows(node))


def _excesses(node: ir.Node) -> list[int | None]:
    """By how much the uncropped result exceeds output_shape; None on a dynamic axis."""
    if not (shape := attribute(node, "output_shape")):
        return []
    axes = windows(node)
    return [
        None if w.size is None else (w.size - 1) * w.stride + w.span + extra - wanted
        for w, extra, wanted in zip(axes, _output_padding(node), shape[-len(axes) :], strict=False)
    ]


def _crops_wrongly(node: ir.Node) -> bool:
    if attribute(node, "auto_pad") != "NOTSET":
        return "output_shape" in node.attributes or any(_output_padding(node))
    return any(excess is None or (excess > 0 and excess % 2) for excess in _excesses(node))


def _asymmetric_volume(node: ir.Node) -> bool:
    axes = windows(node)
    pairs = zip(axes, _output_padding(node), strict=False)
    return len(axes) == 3 and any(w.before != w.after - extra for w, extra in pairs)


def _strided_and_dilated(node: ir.Node) -> bool:
    return all(max(attribute(node, name) or [1]) > 1 for name in ("strides", "dilations"))


def _varies(kernel: ir.Value | None) -> bool:
    """A size that inference merely lost may be static to TensorRT, so it must be an input's."""
    if kernel is None or kernel.shape is None or kernel.graph is None:
        return False
    symbols = {dim for value in kernel.graph.inputs for dim in value.shape or ()}
    dynamic = [dim for dim in kernel.shape if not isinstance(dim, int)]
    return any(kernel.is_graph_input() or (dim.value and dim in symbols) for dim in dynamic)


def _beyond_the_plugin(node: ir.Node) -> bool:
    axes = windows(node)
    return len(axes) > 2 or any(window.before != window.after for window in axes)


LIMITS = (
    Limit(
        name="conv-rank",
        operators=("Conv", "ConvTranspose"),
        reason="convolves over at most three axes",
        run_on="8.5, rtx-1.7",
        applies=lambda node: len(dims(named_input(node, 1)) or ()) > 5,
    ),
    Limit(
        name="conv-dynamic-kernel",
        operators=("Conv", "ConvTranspose"),
        reason="needs a kernel of static shape",
        run_on="rtx-1.7",
        applies=lambda node: _varies(named_input(node, 1)),
        advice="Give the kernel a static shape in the export.",
    ),
    Limit(
        name="conv-transpose-crop",
        operators=("ConvTranspose",),
        reason="crops this ConvTranspose differently from the standard",
        source=f"{_SOURCE}; run on RTX 1.4",
        run_on="8.5, rtx-1.4",
        applies=_crops_wrongly,
        silent=True,
    ),
    Limit(
        name="conv-transpose-growth",
        operators=("ConvTranspose",),
        reason="cannot extend a ConvTranspose's result to this output_shape",
        run_on="rtx-1.7",
        applies=lambda node: any(excess is not None and excess < -1 for excess in _excesses(node)),
    ),
    Limit(
        name="conv-transpose-dilation",
        operators=("ConvTranspose",),
        releases="rtx",
        reason="cannot build a ConvTranspose with both strides and dilations",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=_strided_and_dilated,
    ),
    Limit(
        name="conv-transpose-asymmetric",
        operators=("ConvTranspose",),
        releases="8.5",
        reason="may refuse a 3-D ConvTranspose with asymmetric padding, as earlier releases did",
        source="apache/mxnet issue 20280, for TensorRT 7.2",
        applies=_asymmetric_volume,
    ),
    Limit(
        name="deform-conv-geometry",
        operators=("DeformConv",),
        releases="10.1+",
        reason="has DeformConv only for one or two axes with symmetric padding",
        source="onnx-tensorrt 10.1, docs/operators.md",
        applies=_beyond_the_plugin,
    ),
    Limit(
        name="space-to-depth-mode",
        operators=("SpaceToDepth",),
        reason="ignores SpaceToDepth's CRD mode, and orders the channels as in DCR",
        source="onnx-tensorrt 8.5 to 10.1; the layers that TensorRT-RTX 1.7's parser makes",
        run_on="8.5",
        applies=lambda node: attribute(node, "mode") == "CRD",
        silent=True,
    ),
    Limit(
        name="conv-kernel-shape",
        operators=("Conv",),
        releases="8.5-10.3",
        reason="needs kernel_shape on a Conv whose kernel or bias is computed",
        source="convMultiInput in onnx-tensorrt 8.5 to 10.1; the changelog of 10.4",
        run_on="8.5",
        applies=lambda node: (
            "kernel_shape" not in node.attributes
            and any(value is not None and stored(value) is None for value in node.inputs[1:])
        ),
    ),
)

"""Reading a Resize node, whatever its opset."""

import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import dimensions
from onnxfix.graph.analysis.constants import constant
from onnxfix.graph.schemas import attribute, named_input
from onnxfix.graph.values import dims


def scales_of(node: ir.Node) -> ir.Value | None:
    return _given(named_input(node, "scales"))


def sizes_of(node: ir.Node) -> ir.Value | None:
    return _given(named_input(node, "sizes"))


def _given(value: ir.Value | None) -> ir.Value | None:
    """Before opset 13, an empty tensor stood for an omitted input."""
    return None if dims(value) == (0,) else value


def transformation(node: ir.Node) -> str:
    return attribute(node, "coordinate_transformation_mode", "asymmetric")


def listed_axes(node: ir.Node) -> list[int]:
    """The axes that the entries of scales, sizes and roi stand for."""
    if not (shape := dims(named_input(node, 0))):
        raise Declined("the rank of its input is unknown")
    return [axis % len(shape) for axis in attribute(node, "axes") or range(len(shape))]


def known_scales(node: ir.Node) -> dict[int, float]:
    """The scale of each axis, where it is known before run time."""
    axes = listed_axes(node)
    if (scales := constant(scales_of(node))) is not None:
        return dict(zip(axes, scales.ravel().tolist(), strict=False))
    before, after = dims(named_input(node, 0)), dims(node.outputs[0])
    if sizes_of(node) is None or before is None or after is None or len(before) != len(after):
        return {}
    return {a: new / old for a in axes if (old := before[a]) and (new := after[a]) is not None}


def kept_axes(node: ir.Node) -> set[int]:
    """The listed axes whose scale is known to be 1."""
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch" and sizes_of(node):
        return set()
    kept = {axis for axis, scale in known_scales(node).items() if scale == 1}
    before, after = dimensions.sizes_of(node.inputs[0]), dimensions.sizes_of(node.outputs[0])
    if sizes_of(node) is None or not before or not after:
        return kept
    pairs = enumerate(zip(before, after, strict=False))
    return kept | {
        axis
        for axis, (old, new) in pairs
        if not isinstance(old, int) and dimensions.equal(old, new)
    }

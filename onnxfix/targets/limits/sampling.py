"""Resize, GridSample and RoiAlign."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims, producer, rank_of, stored
from onnxfix.graph.operators.resizing import (
    kept_axes,
    known_scales,
    listed_axes,
    scales_of,
    sizes_of,
    transformation,
)
from onnxfix.graph.traits import CONTROL_FLOW, RECURRENT
from onnxfix.graph.walks import data_sources_of, search_back
from onnxfix.targets.limit import BUILDS, Limit
from onnxfix.targets.releases import OLD_RTX

_MISREAD = "onnx-tensorrt 8.5 to 10.1, GridSample importer; its pull request 1060; run on RTX 1.4"
# TensorRT-RTX 1.7's parser knows opset 20's names.
_OLD_MODE_NAMES = f"8.5+, {OLD_RTX}"


def _changes_outer_axes(node: ir.Node, mode: str, inner: int) -> bool:
    if attribute(node, "mode") != mode:
        return False
    return any(s != 1 for axis, s in known_scales(node).items() if axis < rank_of(node) - inner)


def _refused_outer_axes(node: ir.Node) -> bool:
    by_scales = sizes_of(node) is None
    return _changes_outer_axes(node, "linear", 3) or (
        by_scales and _changes_outer_axes(node, "cubic", 2)
    )


def _refused_transformation(node: ir.Node) -> bool:
    if transformation(node) == "tf_half_pixel_for_nn":
        return attribute(node, "nearest_mode") != "round_prefer_floor" or bool(sizes_of(node))
    return transformation(node) in ("half_pixel_symmetric", "tf_crop_and_resize")


def _some_axes(node: ir.Node) -> bool:
    return "axes" in node.attributes and listed_axes(node) != list(range(rank_of(node)))


def _refused_axes(node: ir.Node) -> bool:
    if not _some_axes(node):
        return False
    if (sizes := sizes_of(node)) is None:
        return (scales := scales_of(node)) is not None and stored(scales) is None
    dynamic = {axis for axis, size in enumerate(dims(node.inputs[0]) or ()) if size is None}
    return stored(sizes) is not None and bool(dynamic - set(listed_axes(node)))


def _shrinks_at_opset_10(node: ir.Node) -> bool:
    if attribute(node, "nearest_mode") is not None or attribute(node, "mode") != "nearest":
        return False
    return any(0 < scale < 1 and (1 / scale) % 1 for scale in known_scales(node).values())


def _holds_integers(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    return dtype is not None and dtype != ir.DataType.INT8 and not dtype.is_floating_point()


def _is_general_and_dynamic(node: ir.Node) -> bool:
    """Nearest and linear have kernels of their own for the last two of at least four axes."""
    rank, kept = rank_of(node), kept_axes(node)
    changed = [axis for axis, scale in known_scales(node).items() if scale != 1]
    # A batch or a channel whose scale is unknown is nearly always kept.
    changed += [a for a in listed_axes(node) if a not in kept and a >= min(2, rank - 1)]
    first = min(changed, default=rank)
    is_general = attribute(node, "mode") == "cubic" or rank < 4 or first < rank - 2
    return is_general and None in (dims(node.inputs[0]) or ())[first:]


def _follows_control_flow(node: ir.Node) -> bool:
    return search_back(node.inputs[0], data_sources_of, _leaves_control_flow) is not None


def _leaves_control_flow(value: ir.Value) -> bool:
    return producer(value, *CONTROL_FLOW, *RECURRENT) is not None


def _aspect_ratio(node: ir.Node) -> bool:
    return attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"


LIMITS = (
    Limit(
        name="resize-antialias",
        operators=("Resize",),
        reason="has no antialiasing",
        run_on="8.5, rtx-1.7",
        applies=lambda node: attribute(node, "antialias"),
    ),
    Limit(
        name="resize-aspect-ratio",
        operators=("Resize",),
        reason="has no keep_aspect_ratio_policy but stretch",
        run_on="rtx-1.7",
        applies=_aspect_ratio,
    ),
    Limit(
        name="resize-transformation",
        operators=("Resize",),
        reason="lacks this coordinate transformation",
        run_on="8.5, rtx-1.7",
        applies=_refused_transformation,
    ),
    Limit(
        name="resize-tf-interpolation",
        operators=("Resize",),
        reason="interpolates tf_half_pixel_for_nn as half_pixel, half a pixel off",
        applies=lambda node: (
            transformation(node) == "tf_half_pixel_for_nn" and attribute(node, "mode") != "nearest"
        ),
        silent=True,
    ),
    Limit(
        name="resize-outer-axes",
        operators=("Resize", "Upsample"),
        reason="interpolates along the last three axes only, or two in cubic mode",
        run_on="8.5, rtx-1.7",
        applies=_refused_outer_axes,
    ),
    Limit(
        name="resize-outer-cubic",
        operators=("Resize",),
        reason="interpolates cubically along the last two axes only, and does not check sizes",
        applies=lambda node: sizes_of(node) and _changes_outer_axes(node, "cubic", 2),
        silent=True,
    ),
    Limit(
        name="resize-axes",
        operators=("Resize",),
        releases="10+, rtx",
        reason="takes axes neither with run-time scales nor with fixed sizes of a dynamic input",
        run_on="rtx-1.7",
        applies=_refused_axes,
    ),
    Limit(
        name="resize-axes",
        operators=("Resize",),
        releases="8.5-8.6",
        reason="has no axes attribute on Resize",
        applies=_some_axes,
    ),
    Limit(
        name="resize-after-control-flow",
        operators=("Resize",),
        releases="rtx",
        reason="fails on this Resize of a dynamic axis after an If, a Loop or an RNN",
        source=BUILDS,
        run_on="rtx-1.4, rtx-1.7",
        applies=lambda node: _is_general_and_dynamic(node) and _follows_control_flow(node),
    ),
    Limit(
        name="resize-integers",
        operators=("Resize",),
        reason="resizes only floats and INT8",
        source="onnx-tensorrt 8.5 to 10.1, docs/operators.md; TensorRT-RTX 1.7's builder",
        run_on="8.5, rtx-1.7",
        applies=_holds_integers,
        advice="Cast to float before the Resize, and round as you need after it.",
    ),
    Limit(
        name="resize-old-nearest",
        operators=("Resize",),
        reason="rounds positions down where opset 10's nearest Resize, shrinking, rounds them up",
        run_on="8.5",
        applies=_shrinks_at_opset_10,
        silent=True,
    ),
    Limit(
        name="grid-sample-linear",
        operators=("GridSample",),
        releases=_OLD_MODE_NAMES,
        reason='computes mode="linear" as nearest',
        source=_MISREAD,
        run_on="8.5, rtx-1.4",
        applies=lambda node: "mode" in node.attributes and attribute(node, "mode") == "linear",
        silent=True,
    ),
    Limit(
        name="grid-sample-cubic",
        operators=("GridSample",),
        releases=_OLD_MODE_NAMES,
        reason='computes mode="cubic" as nearest',
        source=_MISREAD,
        run_on="8.5, rtx-1.4",
        applies=lambda node: attribute(node, "mode") == "cubic",
        silent=True,
    ),
    Limit(
        name="grid-sample-volume",
        operators=("GridSample",),
        releases=f"8.5+, {OLD_RTX}",
        reason="samples only 2-D images",
        source="onnx-tensorrt 10.1, docs/operators.md; TensorRT-RTX 1.4's builder",
        run_on="8.5, rtx-1.4",
        applies=lambda node: rank_of(node) == 5,
    ),
    Limit(
        name="grid-sample-rank",
        operators=("GridSample",),
        reason="has no GridSample of this rank",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: rank_of(node) not in (0, 4, 5),
    ),
    Limit(
        name="roi-align-plugin",
        operators=("RoiAlign",),
        releases="rtx-1.7+",
        reason="did not find the plugin that RoiAlign needs",
        source="TensorRT-RTX 1.7's builder, with no GPU",
        run_on="rtx-1.7",
        advice="Export with a positive sampling_ratio, or use classic TensorRT.",
    ),
    Limit(
        name="roi-align-default",
        operators=("RoiAlign",),
        releases="8.5-10",
        reason="takes an omitted sampling_ratio for 1, where the standard says 0",
        run_on="8.5",
        applies=lambda node: "sampling_ratio" not in node.attributes,
        silent=True,
    ),
)

"""The normalisation operators."""

import onnx_ir as ir

from onnxfix.graph import attribute, rank_of, stored
from onnxfix.targets.limit import BUILDS, Limit

_BUILDER = "TensorRT-RTX 1.7's builder"


def _beyond_the_plugin(node: ir.Node) -> bool:
    return rank_of(node) > 5 or any(v is not None and stored(v) is None for v in node.inputs[1:])


def _refused_lrn(node: ir.Node) -> bool:
    size, beta = attribute(node, "size"), attribute(node, "beta")
    return size not in range(1, 16, 2) or not 0.0099999 < beta <= 1e5 or 0 < rank_of(node) < 4


LIMITS = (
    Limit(
        name="layer-norm-outputs",
        operators=("LayerNormalization",),
        reason="has no Mean or InvStdDev output on LayerNormalization",
        source=f"onnx-tensorrt 10.1, docs/operators.md; {_BUILDER}",
        run_on="rtx-1.7",
        applies=lambda node: len(node.outputs) > 1,
    ),
    Limit(
        name="batch-norm-training",
        operators=("BatchNormalization",),
        reason="has no BatchNormalization in training mode; eval() was probably forgotten "
        "before the export",
        run_on="8.5, rtx-1.7",
        applies=lambda node: attribute(node, "training_mode") or len(node.outputs) > 1,
        advice="Call eval() on the model and export it again.",
    ),
    Limit(
        name="norm-rank",
        operators=("GroupNormalization", "InstanceNormalization"),
        reason="normalises groups only from rank 3 up",
        run_on="rtx-1.7",
        applies=lambda node: rank_of(node) == 2,
    ),
    Limit(
        name="group-norm-channels",
        operators=("GroupNormalization",),
        releases="8.6-10.8",
        reason="predates opset 21, which gave GroupNormalization a scale for each channel",
        source="onnx-tensorrt 8.6 to 10.1, GroupNormalization importer; the changelog of 10.9",
        applies=lambda node: (node.version or 0) >= 21,
    ),
    Limit(
        name="instance-norm-plugin",
        operators=("InstanceNormalization",),
        releases="8.5-8.6",
        reason="has InstanceNormalization only up to rank 5, with a stored scale and bias",
        source="onnx-tensorrt 8.5, InstanceNormalization importer",
        run_on="8.5",
        applies=_beyond_the_plugin,
    ),
    Limit(
        name="lrn-settings",
        operators=("LRN",),
        reason="has LRN only for an odd size up to 15, a beta from 0.01 and a rank from 4",
        source=BUILDS,
        run_on="8.5, rtx-1.7",
        applies=_refused_lrn,
    ),
    Limit(
        name="instance-norm-type",
        operators=("InstanceNormalization",),
        releases="8.5-8.6",
        reason="reads the FP16 scale and bias of InstanceNormalization as FP32",
        source="onnx-tensorrt 8.5 and 8.6, InstanceNormalization importer",
        run_on="8.5",
        applies=lambda node: node.outputs[0].dtype == ir.DataType.FLOAT16,
        silent=True,
    ),
    Limit(
        name="instance-norm-type",
        operators=("InstanceNormalization",),
        releases="10.0-10.14",
        reason="has no InstanceNormalization in BF16",
        source="onnx-tensorrt 10.0 and 10.1, InstanceNormalization importer",
        applies=lambda node: node.outputs[0].dtype == ir.DataType.BFLOAT16,
    ),
)

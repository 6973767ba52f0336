"""MaxPool, AveragePool and LpPool."""

import math

import onnx_ir as ir

from onnxfix.graph import attribute, producer
from onnxfix.graph.operators.windows import windows
from onnxfix.graph.traits import POOLS
from onnxfix.targets.limit import BUILDS, Limit

_SOURCE = "onnx-tensorrt 8.5 to 10.1, pooling importers; TensorRT-RTX 1.7's builder"
_LARGEST_WINDOW = 99_999


def _refused_rank(node: ir.Node) -> bool:
    rank = len(windows(node))
    return rank > 3 or (rank == 1 and node.op_type == "LpPool")


LIMITS = (
    Limit(
        name="pool-dilation",
        operators=POOLS,
        reason="has no dilated pooling",
        run_on="8.5, rtx-1.7",
        applies=lambda node: any(window.dilation != 1 for window in windows(node)),
    ),
    Limit(
        name="pool-indices",
        operators=("MaxPool",),
        reason="has no Indices output on MaxPool",
        run_on="8.5, rtx-1.7",
        applies=lambda node: len(node.outputs) > 1,
    ),
    Limit(
        name="pool-power",
        operators=("LpPool",),
        reason="has LpPool only for p = 1 and 2",
        run_on="8.5, rtx-1.7",
        applies=lambda node: attribute(node, "p") not in (1, 2),
    ),
    Limit(
        name="pool-rank",
        operators=POOLS,
        reason="cannot pool over this number of axes",
        run_on="rtx-1.7",
        applies=_refused_rank,
    ),
    Limit(
        name="pool-window",
        operators=POOLS,
        reason="has no pooling window of 100,000 elements or more",
        source=BUILDS,
        run_on="8.5, rtx-1.7",
        applies=lambda node: math.prod(w.kernel for w in windows(node)) > _LARGEST_WINDOW,
    ),
    Limit(
        name="pool-ceil-mode",
        operators=POOLS,
        reason="keeps a last window that starts in the padding, so its output is too large",
        source=f"{_SOURCE}; run on RTX 1.4",
        run_on="8.5, rtx-1.4",
        applies=lambda node: any(window.drops_last for window in windows(node)),
        silent=True,
    ),
    Limit(
        name="global-pool-sign",
        operators=("GlobalLpPool",),
        reason="leaves the absolute value out of GlobalLpPool, which an odd p needs",
        run_on="8.5, rtx-1.4",
        applies=lambda node: attribute(node, "p") % 2 and not producer(node.inputs[0], "Abs"),
        silent=True,
    ),
)

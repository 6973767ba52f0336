"""MaxPool, AveragePool and LpPool."""

import math

import onnx_ir as ir

from onnxfix.graph import attribute, producer
from onnxfix.graph.operators.windows import windows
from onnxfix.graph.traits import POOLS
from onnxfix.targets.limit import Limit

_SOURCE = "onnx-tensorrt 8.5 to 10.1, pooling importers; TensorRT-RTX 1.7's builder"
_LARGEST_WINDOW = 99_999


def _refused_rank(node: ir.Node) -> bool:
    rank = len(windows(node))
    return rank > 3 or (rank == 1 and node.op_type == "LpPool")


LIMITS = (
    Limit(
        name="pool-dilation",
        operators=POOLS,
        releases="all",
        reason="has no dilated pooling",
        source=_SOURCE,
        run_on="8.5, rtx-1.7",
        applies=lambda node: any(window.dilation != 1 for window in windows(node)),
    ),
    Limit(
        name="pool-indices",
        operators=("MaxPool",),
        releases="all",
        reason="has no Indices output on MaxPool",
        source=_SOURCE,
        run_on="8.5, rtx-1.7",
        applies=lambda node: len(node.outputs) > 1,
    ),
    Limit(
        name="pool-power",
        operators=("LpPool",),
        releases="all",
        reason="has LpPool only for p = 1 and 2",
        source=_SOURCE,
        run_on="8.5, rtx-1.7",
        applies=lambda node: attribute(node, "p") not in (1, 2),
    ),
    Limit(
        name="pool-rank",
        operators=POOLS,
        releases="all",
        reason="cannot pool over this number of axes",
        source=_SOURCE,
        run_on="rtx-1.7",
        applies=_refused_rank,
    ),
    Limit(
        name="pool-window",
        operators=POOLS,
        releases="all",
        reason="has no pooling window of 100,000 elements or more",
        source="TensorRT-RTX 1.7's builder",
        run_on="8.5, rtx-1.7",
        applies=lambda node: math.prod(w.kernel for w in windows(node)) > _LARGEST_WINDOW,
    ),
    Limit(
        name="pool-ceil-mode",
        operators=POOLS,
        releases="all",
        reason="keeps a last window that starts in the padding, so its output is too large",
        source=f"{_SOURCE}; run on RTX 1.4",
        run_on="8.5, rtx-1.4",
        applies=lambda node: any(window.drops_last for window in windows(node)),
        silent=True,
    ),
    Limit(
        name="global-pool-sign",
        operators=("GlobalLpPool",),
        releases="all",
        reason="leaves the absolute value out of GlobalLpPool, which an odd p needs",
        source="onnx-tensorrt 8.5 to 10.1, GlobalLpPool importer",
        run_on="8.5, rtx-1.4",
        applies=lambda node: attribute(node, "p") % 2 and not producer(node.inputs[0], "Abs"),
        silent=True,
    ),
)

"""If, Loop and Scan."""

from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import (
    attribute,
    dims,
    is_constant,
    is_model_input,
    is_used,
    named_input,
    operator,
    producer,
    stored,
    walk,
    with_inner,
)
from onnxfix.graph.analysis.match import Op, match
from onnxfix.graph.operators.branches import (
    is_container,
    partly_shared_axes,
    ranks_differ,
    result_pairs,
    sizes_differ,
    unsafe_squeezes,
)
from onnxfix.graph.operators.loops import Loop
from onnxfix.graph.traits import CONTROL_FLOW, SIZED_BY_DATA
from onnxfix.graph.walks import data_sources_of, search_back, sources_of
from onnxfix.targets.limit import BUILDS, Limit
from onnxfix.targets.limits.selection import has_origin

_DOCS = "docs/operators.md of onnx-tensorrt, 8.5 to 10.1"
_MEASURED = "builds with TensorRT-RTX 1.7"
_PARSER = f"the importers of onnx-tensorrt 8.5 and 10.1, and {_MEASURED}"
_TWO_ENGINES = (
    "Make both branches return the same shape, or export once for each value of the condition "
    "and build two engines. If the condition is an input, --bind INPUT=VALUE does that."
)
_FIXED_SHAPES = (
    "Allocate the tensor at its largest size before the loop and write into it, export with a "
    "constant trip count so that the loop can be unrolled, or run the loop outside the engine."
)
_SLICED = Op("Slice", "rows", "start", Op("Unsqueeze", "count"))
_GATHERED = Op("Gather", "rows", Op("Squeeze", Op("NonZero", Op("Less", "positions", "count"))))


def _parses_both(node: ir.Node) -> bool:
    return node.inputs[0] is not None and stored(node.inputs[0]) is None


def _any_pair(differ: Callable[[ir.Value, ir.Value], object]) -> Callable[[ir.Node], bool]:
    return lambda node: _parses_both(node) and any(differ(*pair) for pair in result_pairs(node))


def _ranks_differ_at_run_time(node: ir.Node) -> bool:
    return _any_pair(ranks_differ)(node) and not is_constant(node.inputs[0])


def selects_in_a_branch(node: ir.Node) -> bool:
    return _parses_both(node) and any(map(_is_sized_by_data, with_inner(node)))


def _is_decided_by_data(node: ir.Node) -> bool:
    """TensorRT drops a branch that no shape in the profile takes."""
    condition = node.inputs[0]
    counts = search_back(condition, sources_of, _is_selected) is not None
    return counts or _follows_from_data(condition)


def _is_selected(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and _is_sized_by_data(node)


def _is_sized_by_data(node: ir.Node) -> bool:
    if operator(node) == "Slice":
        bounds = (named_input(node, name) for name in ("starts", "ends"))
        return any(has_origin(bound, _is_beyond_the_host) for bound in bounds)
    return operator(node) in SIZED_BY_DATA and any(map(_follows_from_data, node.inputs))


def _is_beyond_the_host(value: ir.Value) -> bool:
    """A lowered NonZero counts with a CumSum. The host reads no input of a dynamic shape."""
    if is_model_input(value):
        return None in (dims(value) or ())
    return producer(value, "CumSum") is not None and _follows_from_data(value)


def _follows_from_data(value: ir.Value | None) -> bool:
    """A selection among numbers that follow from shapes alone builds in an If."""
    return search_back(value, data_sources_of, _is_data) is not None


def _is_data(value: ir.Value) -> bool:
    is_given = value.is_graph_input() or producer(value, *CONTROL_FLOW) is not None
    return is_given and not is_constant(value)


def _lacks_inputs(node: ir.Node) -> bool:
    loop = Loop(node)
    iteration, condition = loop.body.inputs[:2]
    if loop.condition is None and (is_used(condition) or not loop.runs_to_limit):
        return True
    return is_used(iteration) and not loop.has_limit


def _stacks_without_limit(node: ir.Node) -> bool:
    loop = Loop(node)
    return not loop.has_limit and len(loop.body.outputs) > 1 + len(loop.carried)


def _exits_early(node: ir.Node) -> bool:
    loop = Loop(node)
    if not loop.has_limit or loop.runs_to_limit:
        return False
    whole = (v for _, v in loop.scanned if is_used(v) and not _is_cut_to_count(v, node))
    return any(whole) and not loop.reaches_limit()


def _is_cut_to_count(stacked: ir.Value, loop: ir.Node) -> bool:
    def is_cut(reader: ir.Node) -> bool:
        found = match(_SLICED | _GATHERED, reader.outputs[0])
        return found is not None and producer(found["count"], "Loop") is loop

    return not stacked.is_graph_output() and all(map(is_cut, stacked.consumers()))


def _holds_uneven_if(node: ir.Node) -> bool:
    inner = (inner for inner in walk(attribute(node, "body")) if inner.op_type == "If")
    return any(_any_pair(sizes_differ)(n) and not is_constant(n.inputs[0]) for n in inner)


def _has_negative_axes(node: ir.Node) -> bool:
    names = ("scan_input_axes", "scan_output_axes")
    return any(axis < 0 for name in names for axis in attribute(node, name, []))


def _reads_counter_as_scalar(node: ir.Node) -> bool:
    counter = Loop(node).body.inputs[0]
    as_given = (reader.op_type != "Reshape" for reader in counter.consumers())
    return dims(counter) in (None, ()) and (counter.is_graph_output() or any(as_given))


LIMITS = (
    Limit(
        name="if-ranks",
        operators=("If",),
        releases="8.5+",
        reason="needs both branches of an If to return the same rank",
        source=_DOCS,
        run_on="8.5",
        applies=_any_pair(ranks_differ),
        advice=_TWO_ENGINES,
    ),
    Limit(
        name="if-ranks",
        operators=("If",),
        releases="rtx",
        reason="needs both branches of an If to return the same rank",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=_ranks_differ_at_run_time,
        advice=_TWO_ENGINES,
    ),
    Limit(
        name="if-sizes",
        operators=("If",),
        releases="8.5-10.0",
        reason="needs both branches of an If to return the same shape",
        source=_DOCS,
        run_on="8.5",
        applies=_any_pair(sizes_differ),
        advice=_TWO_ENGINES,
    ),
    Limit(
        name="if-squeeze",
        operators=("If",),
        reason="checks a Squeeze in an If even when its branch is not taken",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: _parses_both(node) and unsafe_squeezes(node),
    ),
    Limit(
        name="if-data-size",
        operators=("If",),
        releases="rtx",
        reason="cannot size a tensor by its data inside an If",
        source=BUILDS,
        run_on="rtx-1.4, rtx-1.7",
        applies=lambda node: selects_in_a_branch(node) and _is_decided_by_data(node),
        advice="Make the selection before or after the If, or use a mask in its place.",
    ),
    Limit(
        name="if-shared-size",
        operators=("If",),
        releases="rtx",
        reason="fails on an If whose results share a dynamic size and differ on another axis",
        source=BUILDS,
        run_on="rtx-1.4, rtx-1.7",
        applies=_any_pair(partly_shared_axes),
        advice=_TWO_ENGINES,
    ),
    Limit(
        name="carried-sequence",
        operators=("If", "Loop"),
        reason="has no sequences or optionals",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=lambda node: any(map(is_container, node.outputs)),
        advice="Use a tensor in place of the list in the source model.",
    ),
    Limit(
        name="loop-inputs",
        operators=("Loop",),
        reason="has no iteration number in a Loop without a trip limit, and no condition in one "
        "without an initial condition",
        source=_PARSER,
        run_on="rtx-1.7",
        applies=_lacks_inputs,
    ),
    Limit(
        name="loop-unlimited-scan",
        operators=("Loop",),
        reason="cannot size the scan outputs of a Loop that has no trip limit",
        source=_PARSER,
        run_on="8.5, rtx-1.7",
        applies=_stacks_without_limit,
        advice="Export the loop with a trip count.",
    ),
    Limit(
        name="loop-early-exit",
        operators=("Loop",),
        reason="pads the scan outputs of a Loop that ends early to the length of its trip limit",
        source="engines of TensorRT-RTX 1.4, and the importers of onnx-tensorrt 8.5 and 10.1",
        run_on="rtx-1.4",
        applies=_exits_early,
        silent=True,
    ),
    Limit(
        name="loop-carried-shape",
        operators=("Loop",),
        reason="needs the tensors that a Loop carries to keep their shapes",
        source=f"{_DOCS}, and {_MEASURED}",
        run_on="8.5, rtx-1.7",
        applies=lambda node: Loop(node).changes_shape,
        advice=_FIXED_SHAPES,
    ),
    Limit(
        name="loop-varying-shape",
        operators=("Loop",),
        reason="cannot take a shape, or the bounds of a Slice, from a Loop's changing values",
        source="builds with TensorRT 8.5 and TensorRT-RTX 1.7",
        run_on="8.5, rtx-1.7",
        applies=lambda node: Loop(node).varying_shapes() or _holds_uneven_if(node),
        advice=f"Index with x[i], not x[i:i + 1]. Otherwise: {_FIXED_SHAPES.lower()}",
    ),
    Limit(
        name="scan-negative-axes",
        operators=("Scan",),
        reason="counts the negative axes of a Scan from rank 8",
        source=f"the Scan importer of onnx-tensorrt 10.1, and {_MEASURED}",
        run_on="8.5, rtx-1.7",
        applies=_has_negative_axes,
    ),
    Limit(
        name="loop-counter-rank",
        operators=("Loop",),
        releases="8.5",
        reason="gives the iteration number of a Loop the shape [1], where it is a scalar",
        source="the Loop importer of onnx-tensorrt 8.5",
        run_on="8.5",
        applies=_reads_counter_as_scalar,
        silent=True,
    ),
)

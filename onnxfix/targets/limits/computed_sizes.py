"""What TensorRT 8 cannot do with a size that only the running engine knows."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import dims, is_constant, is_model_input, is_used, named_input, producer, scalar
from onnxfix.graph.operators.loops import Loop
from onnxfix.graph.traits import (
    BASIC_ARITHMETIC,
    COMMON_FUNCTIONS,
    CONTROL_FLOW,
    GATHERS,
    ROUNDINGS,
    SCATTERS,
    operator_set,
)
from onnxfix.graph.walks import Test, results_of, search_ahead
from onnxfix.targets.limit import BUILDS, Limit
from onnxfix.targets.limits.selection import ANY_SIZE_INPUTS, has_origin

NO_SIZE_FROM_LOOP = "8.5-8.6"

_BUILT = "builds with TensorRT 8.5"
_SIZED = (*ANY_SIZE_INPUTS, "Loop")
_CONTROL_FLOW = CONTROL_FLOW | {"CumSum"}  # the parser makes a loop of CumSum
_ON_THE_GPU = ("ArgMax", "ArgMin", "Conv", "TopK")
# With scalars as their other operands, these common ones pass a size on as it is.
_KEEP_AXES = BASIC_ARITHMETIC | COMMON_FUNCTIONS | ROUNDINGS
_KEEP_AXES |= operator_set("Cast Clip Flatten Identity Pow Softmax Transpose Unsqueeze")
# So does every operator that makes bools.
_NEED_A_BOUND = GATHERS | SCATTERS | operator_set("CumSum Einsum Mod OneHot Sign Trilu Where")


def _has_size_from(node: ir.Node, origin: Test) -> bool:
    """A Loop's trip limit is the size of its scan outputs."""
    if node.op_type == "Loop":
        positions: tuple[int, ...] = (0,) if any(is_used(v) for _, v in Loop(node).scanned) else ()
    else:
        positions = ANY_SIZE_INPUTS[node.op_type]
    return any(has_origin(named_input(node, position), origin) for position in positions)


def _comes_from_control_flow(value: ir.Value) -> bool:
    return producer(value, *_CONTROL_FLOW) is not None


def _is_computed_on_the_gpu(value: ir.Value) -> bool:
    """The host reads only shapes, and inputs whose own shape is static."""
    if is_model_input(value):
        return None in (dims(value) or ())
    return producer(value, *_ON_THE_GPU) is not None and not is_constant(value)


def _lacks_a_needed_bound(node: ir.Node) -> bool:
    if not _has_size_from(node, _is_computed_on_the_gpu):
        return False
    if node.op_type == "Loop" or node.outputs[0].dtype == ir.DataType.BOOL:
        return True
    pending, unbounded = [node.outputs[0]], {node.outputs[0]}
    while pending:
        for reader in pending.pop().consumers():
            if reader.op_type in _NEED_A_BOUND or reader.outputs[0].dtype == ir.DataType.BOOL:
                return True
            # Broadcasting against another tensor may settle the size.
            others = (v for v in reader.inputs if v is not None and v not in unbounded)
            if reader.op_type in _KEEP_AXES and all(scalar(v) is not None for v in others):
                pending += set(reader.outputs) - unbounded
                unbounded.update(reader.outputs)
    return False


def _is_only_counted(node: ir.Node) -> bool:
    """Whether the result reaches the outputs only through Shape or Size."""

    def reaches(wanted: Test) -> bool:
        return any(search_ahead(value, _computed_from, wanted) for value in node.outputs)

    return not reaches(ir.Value.is_graph_output) and reaches(_is_counted)


def _computed_from(value: ir.Value) -> Iterator[ir.Value]:
    return (result for result in results_of(value) if not producer(result, "Shape", "Size"))


def _is_counted(value: ir.Value) -> bool:
    return any(reader.op_type in ("Shape", "Size") for reader in value.consumers())


LIMITS = (
    Limit(
        name="size-from-control-flow",
        operators=_SIZED,
        releases=NO_SIZE_FROM_LOOP,
        reason="cannot take a size from the result of an If, a Loop or a CumSum",
        source=BUILDS,
        run_on="8.5",
        applies=lambda node: _has_size_from(node, _comes_from_control_flow),
        advice="Compute the size with Where or ReduceSum, or on the host as an integer input.",
    ),
    Limit(
        name="unbounded-size",
        operators=_SIZED,
        releases="8.5",
        reason="cannot compare, select, gather or loop over a tensor that is sized by the data",
        source=f"{_BUILT}; https://github.com/NVIDIA/TensorRT/issues/2850, not seen there on 8.6",
        run_on="8.5",
        applies=_lacks_a_needed_bound,
        advice="Take the size from an input's shape, or pass it as an integer input. For a mask, "
        "use the padded length and not the longest of the lengths.",
    ),
    Limit(
        name="only-counted",
        operators=("NonMaxSuppression", "NonZero"),
        releases="8.5",
        reason="fails when only the shape of this result is used",
        source=BUILDS,
        run_on="8.5",
        applies=_is_only_counted,
        advice="Count with a ReduceSum of the mask, or make this result an output too.",
    ),
)

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, Op, dims, match, operator, producer, scalar
from onnxfix.graph.schemas import attribute, named_input
from onnxfix.graph.traits import ELEMENTWISE, FLOAT_TESTS
from onnxfix.rewrite import Context, NodeRule, Stage

from .._lib import widened
from .._lib.shapes import same_shape, starts_with

_INDICES = Op("Transpose", Op("NonZero", "mask"))
# Clip's bounds are scalars. An operator that is left out only keeps its NonZero.
_ELEMENTWISE = ELEMENTWISE - FLOAT_TESTS - {"Mean", "Mod", "ThresholdedRelu"} | {"Clip", "Identity"}
_LONGEST_FORMULA = 200


class LowerMaskedAssignment(NodeRule):
    """Turn `y[mask] = f(x[mask])` into Where(mask, f(x), y).

    Exporters write it as NonZero, GatherND and ScatterND, and TensorRT-RTX has no NonZero. When
    `f` works element by element, computing it everywhere gives the same result with no shape that
    depends on the data, so the engine never has to wait for a count. Other uses of NonZero are
    left to lower-nonzero.
    """

    name = "lower-masked-assignment"
    blocks_build = True
    stage = Stage.FUSE
    operators = ("ScatterND",)
    example = """
        g (float[N,3] x) => (float[N,3] y) <float zero = {0}> {
            mask = Greater(x, zero)
            found = NonZero(mask)
            indices = Transpose(found)
            selected = GatherND(x, indices)
            updates = Log(selected)
            y = ScatterND(x, indices, updates)
        }"""
    near_miss = example.replace("Log", "Softmax")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if context.target.has_operator("NonZero") or _assignment(node) is None:
            return None
        return f"{context.target} has no NonZero operator, which this masked assignment uses"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        assignment = _assignment(node)
        assert assignment is not None
        dense = {value: op(source) for value, source in assignment.selections.items()}
        dense |= {value: op(value).reshape() for value in assignment.scalars}
        for step in assignment.steps:
            inputs = (dense.get(value, value) if value else None for value in step.inputs)
            dense[step.outputs[0]] = op.again(*inputs, node=step)[0]
        data, mask = op.input(0), op(assignment.mask)
        if mask.dtype != ir.DataType.BOOL:
            mask = ~op.Equal(widened(mask), 0)
        mask = mask.unsqueeze(*range(mask.rank, data.rank))
        updates = dense.get(assignment.updates, op(assignment.updates))
        return op.Where(mask, widened(updates), widened(data)).cast(data.dtype)


@dataclass
class _Assignment:
    mask: ir.Value
    updates: ir.Value
    rank: int
    trailing_rank: int
    """How many axes of the data the mask does not cover."""
    selections: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """Each `x[mask]`, and its `x`."""
    scalars: list[ir.Value] = field(default_factory=list)
    steps: list[ir.Node] = field(default_factory=list)
    visited: set[ir.Value] = field(default_factory=set)

    def trace(self, value: ir.Value) -> bool:
        """Whether each row of `value` follows from the same row of the selections alone."""
        if value in self.visited:
            return True
        self.visited.add(value)
        node, shape = value.producer(), dims(value)
        if shape is not None and len(shape) <= self.trailing_rank:
            return True
        if shape is not None and all(size == 1 for size in shape):
            self.scalars.append(value)
            return True
        if node is None or len(self.visited) > _LONGEST_FORMULA:
            return False
        if found := match(Op("GatherND", "x", "indices"), value):
            self.selections[value] = x = found["x"]
            same_mask = _mask_of(found["indices"]) is self.mask
            fits = _covers(self.mask, x) and len(dims(x) or ()) == self.rank
            return same_mask and fits and not attribute(node, "batch_dims")
        if not _is_safe_everywhere(node) or not all(map(self.trace, filter(None, node.inputs))):
            return False
        self.steps.append(node)
        return True


def _assignment(node: ir.Node) -> _Assignment | None:
    data, indices, updates = node.inputs
    mask = _mask_of(indices)
    if not (data and updates and mask and _covers(mask, data)):
        return None
    if attribute(node, "reduction", "none") != "none":
        return None
    rank = len(dims(data) or ())
    trailing_rank = rank - len(dims(mask) or ())
    found = _Assignment(mask, _unwrapped(updates, trailing_rank), rank, trailing_rank)
    return found if found.trace(found.updates) else None


def _unwrapped(updates: ir.Value, trailing_rank: int) -> ir.Value:
    """PyTorch flattens the updates, and cuts or broadcasts them to the length they must have."""
    if found := match(Op("Expand", "inner"), updates):
        return found["inner"]
    cut = producer(updates, "Slice")
    if trailing_rank or cut is None or (len(cut.inputs) > 4 and scalar(cut.inputs[4]) != 1):
        return updates
    found = match(Op("Reshape", "inner", -1) | "inner", named_input(cut, 0))
    return found["inner"] if found else updates


def _mask_of(indices: ir.Value | None) -> ir.Value | None:
    found, transpose = match(_INDICES, indices), producer(indices, "Transpose")
    if not found or transpose is None or attribute(transpose, "perm", [1, 0]) != [1, 0]:
        return None
    mask = found["mask"]
    expanded = match(Op("Expand", "source"), mask)
    if expanded and same_shape(mask, expanded["source"]):
        return expanded["source"]
    return mask


def _covers(mask: ir.Value, x: ir.Value) -> bool:
    """Whether the mask's dimensions are provably the leading ones of `x`."""
    return bool(dims(mask)) and starts_with(x, mask)


def _is_safe_everywhere(node: ir.Node) -> bool:
    """An integer division may rely on the mask to keep zeros out."""
    dtype = node.outputs[0].dtype
    if node.op_type in ("Div", "Pow") and not (dtype and dtype.is_floating_point()):
        return False
    return operator(node) in _ELEMENTWISE

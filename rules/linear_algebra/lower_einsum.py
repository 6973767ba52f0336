import string
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.operators.einsum import Labels, read_equation
from onnxfix.rewrite import Context, Lowering

from .._lib import iota


class LowerEinsum(Lowering):
    """Restate an Einsum in the plain form that every TensorRT takes.

    That form has lower-case labels, no ellipsis, no repeated label within an operand, no
    broadcasting, and at most two operands. Diagonals become a Gather, axes of size 1 that are
    broadcast are squeezed away, and longer products are contracted from left to right.
    """

    name = "lower-einsum"
    limits = (
        "einsum-upper-case",
        "einsum-ellipsis",
        "einsum-diagonal",
        "einsum-broadcast",
        "einsum-operands",
    )
    example = """
        g (float[2,3] a, float[3,4] b) => (float[2,4] y) {
            y = Einsum<equation="Bi,iJ->BJ">(a, b)
        }"""
    near_miss = example.replace("Bi,iJ->BJ", "bi,ij->bj")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        equation = read_equation(node)
        letters = [label for label in equation.output if label.isalpha()]
        if "->" not in attribute(node, "equation") and len({*map(str.isupper, letters)}) > 1:
            raise Declined("runtimes order an implicit output of mixed case differently")
        broadcast = equation.broadcast_labels()
        operands = [
            _without_diagonals(_squeezed(_Operand(op(value), labels), broadcast))
            for value, labels in zip(node.inputs, equation.inputs, strict=True)
        ]
        while len(operands) > 2:
            a, b, *rest = operands
            needed = {*equation.output, *(label for other in rest for label in other.labels)}
            kept = [label for label in dict.fromkeys(a.labels + b.labels) if label in needed]
            operands = [_Operand(_einsum(op, [a, b], kept), kept), *rest]
        return _einsum(op, operands, equation.output)


class _Operand(NamedTuple):
    tensor: Expr
    labels: Labels


def _squeezed(operand: _Operand, broadcast: set[str]) -> _Operand:
    x, labels = operand
    axes = [axis for axis, label in enumerate(labels) if label in broadcast and x.shape[axis] == 1]
    return _Operand(x.squeeze(*axes), [label for a, label in enumerate(labels) if a not in axes])


def _without_diagonals(operand: _Operand) -> _Operand:
    x, labels = operand
    repeated = next((label for label in labels if labels.count(label) > 1), None)
    if repeated is None:
        return operand
    pair = [axis for axis, label in enumerate(labels) if label == repeated][:2]
    others = [axis for axis in range(x.rank) if axis not in pair]
    size = x.dim(pair[0])
    square = x.transpose([*others, *pair]).reshape(*[0] * len(others), size * size)
    diagonal = x.op.Gather(square, iota(x.op, size) * (size + 1), axis=len(others))
    return _without_diagonals(_Operand(diagonal, [*(labels[axis] for axis in others), repeated]))


def _einsum(op: Builder, operands: list[_Operand], output: Labels) -> Expr:
    used = dict.fromkeys(label for operand in operands for label in operand.labels)
    if len(used) > len(string.ascii_lowercase):
        raise Declined("it has more than 26 labels")
    letters = dict(zip(used, string.ascii_lowercase, strict=False))
    terms = [*(operand.labels for operand in operands), output]
    *left, right = ("".join(letters[label] for label in labels) for labels in terms)
    if left == [right]:
        return operands[0].tensor
    result = op.Einsum(*(x for x, _ in operands), equation=f"{','.join(left)}->{right}")
    sizes = {
        label: size for x, labels in operands for label, size in zip(labels, x.shape, strict=True)
    }
    result.value.shape = ir.Shape([sizes[label] for label in output])
    return result

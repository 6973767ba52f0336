"""Sequences whose elements are known: every rule here reduces its operator to SequenceConstruct."""

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, producer
from onnxfix.graph.operators.loops import origin_of
from onnxfix.rewrite import Declined

MAX_LENGTH = 1024


def known_elements(value: ir.Value | None) -> list[ir.Value | None] | None:
    source = producer(value and origin_of(value), "SequenceConstruct", "SequenceEmpty")
    return None if source is None else list(source.inputs)


def elements(sequence: Expr) -> list[Expr]:
    if (found := known_elements(sequence.value)) is None:
        raise Declined(
            f"the length of the sequence {sequence.value.name!r} is only known at run time; "
            "use a tensor in place of the list in the source model"
        )
    return [sequence.op(value) for value in found]


def construct(op: Builder, items: list[Expr], like: Expr) -> Expr:
    if len(items) > MAX_LENGTH:
        raise Declined(f"the sequence has more than {MAX_LENGTH} elements")
    return op.SequenceConstruct(*items) if items else op.SequenceEmpty(dtype=like.dtype)


def position_in(position: Expr, length: int, may_append: bool = False) -> int:
    index = int(position.numpy().item())
    if not -length <= index < length + may_append:
        raise Declined(f"position {index} is outside a sequence of {length}")
    return index + length if index < 0 else index

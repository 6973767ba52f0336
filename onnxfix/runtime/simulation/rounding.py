"""Runs reduced precision faithfully on a CPU.

onnxruntime computes FP16 in FP32, which hides overflow and cancellation. So the graph is retyped
to FP32, and each tensor that was narrow is cast there and back, which rounds as an engine would.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, all_values, attribute, dims, operator, opset_of, walk
from onnxfix.graph.analysis.quantized import is_quantized_product
from onnxfix.graph.editing.edit import take_over
from onnxfix.graph.names import names_of
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.graph.proto.weights import derived, replace_tensors
from onnxfix.graph.traits import GATHERS, PRODUCTS, QUANTIZERS, RECURRENT, SELECTIONS
from onnxfix.graph.values import HALVES, is_used, runtime_inputs

TF32_BITS = 11
_MOST_TERMS_WRITTEN_OUT = 4
_FLOAT = ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision")
_PRODUCTS = {
    **dict.fromkeys(("DFT", "STFT"), 1),
    **dict.fromkeys(PRODUCTS | {"DeformConv"}, 2),
    **dict.fromkeys(RECURRENT | {"Attention"}, 3),
}
"""How many of the first inputs are multiplied."""
# Rounding a rounded number changes nothing, so leaving these common ones out only saves time.
ROUND_NOTHING = SELECTIONS - GATHERS - {"Tile"} | {"Constant", "Gather", "Relu"}
ELU_FAMILY = ("Elu", "Selu", "Celu")
ALL_QUANTIZERS = QUANTIZERS | {f"com.microsoft.DynamicQuantize{op}" for op in ("MatMul", "LSTM")}


def has_reduced_precision(model: ir.Model) -> bool:
    return any(value.dtype in HALVES for value in all_values(model.graph))


def may_use_tf32(model: ir.Model) -> bool:
    """Whether a node may multiply FP32 matrices. What another domain's nodes do is unknown."""
    return any(
        node.domain or node.op_type in _PRODUCTS
        for node in walk(model.graph)
        if node.outputs[0].dtype in (_FLOAT, ir.DataType.DOUBLE, None)
    )


def widen(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Retype FP16 and BF16 to FP32, in place. Returns what each retyped value was."""
    narrow = {v: v.dtype for v in all_values(model.graph) if v.dtype and v.dtype in HALVES}
    replace_tensors(
        model, lambda t: derived(t, _FLOAT, lambda array: array) if t.dtype in HALVES else t
    )
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for node in walk(root):
            for name in _TYPE_ATTRIBUTES:
                if name in node.attributes and attribute(node, name) in HALVES:
                    node.attributes[name] = ir.AttrInt64(name, _FLOAT)
        for value in all_values(root):
            if value.dtype in HALVES:
                value.dtype = _FLOAT
                value.meta.pop(DECLARED, None)
    return narrow


@dataclass(frozen=True)
class Rounding:
    """One tensor of a simulated model. `after` has the tensor's name."""

    before: ir.Value
    after: ir.Value
    dtype: ir.DataType
    node: ir.Node


def simulate(model: ir.Model, tf32: bool = False, is_cleared: bool = False) -> list[Rounding]:
    """Make the model compute in FP32 what an engine computes in its own types.

    With `tf32`, the operands of FP32 products are rounded too, as an engine may do. If its TF32
    flag `is_cleared`, that spares the thin ones.
    """
    narrow = widen(model)
    if tf32:
        products = filter(may_keep_tf32 if is_cleared else is_product, walk(model.graph))
        wide = [n for n in products if n.outputs[0] not in narrow and not is_quantized_product(n)]
        _round_inputs(model, wide, TF32_BITS)
    for value in (v for v in runtime_inputs(model) if v in narrow and _is_read_tensor(v)):
        uses = list(value.uses())
        nodes = round_trip(model, value, narrow[value])
        model.graph.insert_before(model.graph[0], nodes)
        for reader, position in uses:
            reader.replace_input_with(position, nodes[-1].outputs[0])
    return [
        _round(model, node, value, narrow[value])
        for node in list(walk(model.graph))
        for value in node.outputs
        if value in narrow and is_used(value) and isinstance(value.type, ir.TensorType)
        if operator(node) not in ROUND_NOTHING
    ]


def round_trip(model: ir.Model, value: ir.Value, dtype: ir.DataType) -> list[ir.Node]:
    """The casts to `dtype` and back, not yet in the graph."""
    there = bare_node(model, "Cast", value, to=int(dtype))
    back = bare_node(model, "Cast", there.outputs[0], to=int(_FLOAT))
    back.outputs[0].type, back.outputs[0].shape = value.type, value.shape
    return [there, back]


def bare_node(model: ir.Model, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Node:
    """A node with no inferred types: far quicker than `Builder`, for thousands at a time."""
    names = names_of(model)
    output = ir.Value(name=names.values.fresh(f"onnxfix/{op_type}"))
    name = names.nodes.fresh(output.name or "")
    return ir.node(
        op_type, inputs, attributes, outputs=[output], name=name, version=opset_of(model)
    )


class Chain:
    """Collects bare nodes, which are not yet in a graph. A number stands for an FP32 constant."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self.nodes: list[ir.Node] = []

    def add(self, op_type: str, *operands: ir.Value | float, **attributes: Any) -> ir.Value:
        inputs = [v if isinstance(v, ir.Value) else self.constant(np.float32(v)) for v in operands]
        self.nodes.append(bare_node(self._model, op_type, *inputs, **attributes))
        return self.nodes[-1].outputs[0]

    def constant(self, number: np.generic) -> ir.Value:
        return self.add("Constant", value=ir.Tensor(np.array(number)))

    def rounded(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        self.nodes += round_trip(self._model, x, dtype)
        return self.nodes[-1].outputs[0]


def round_operands(model: ir.Model, bits: int, is_cleared: bool = False) -> None:
    """Round the operands of matrix products to `bits` significant bits, as TF32 does.

    The inputs of quantisation are rounded too, because it turns the least change into a step.
    """
    widen(model)
    is_rounded = may_keep_tf32 if is_cleared else is_product
    nodes = [n for n in walk(model.graph) if is_rounded(n) or operator(n) in ALL_QUANTIZERS]
    _round_inputs(model, nodes, bits)


def _round_inputs(model: ir.Model, nodes: list[ir.Node], bits: int) -> None:
    for node in nodes:
        assert node.graph is not None
        for position, value in multiplied_inputs(node).items():
            chain = Chain(model)
            node.replace_input_with(position, shortened(chain, value, node, bits))
            node.graph.insert_before(node, chain.nodes)


def is_product(node: ir.Node) -> bool:
    """Whether an engine may compute it in TF32."""
    return operator(node) in _PRODUCTS


def may_keep_tf32(node: ir.Node) -> bool:
    """With the flag cleared too. TensorRT-RTX writes a thin MatMul out as products and sums,
    unless a Relu comes straight after it."""
    if operator(node) != "MatMul" or any(operator(n) == "Relu" for n in node.successors()):
        return is_product(node)
    left, right = (dims(value) or (None,) for value in node.inputs)
    terms = left[-1] or right[-min(len(right), 2)]
    return terms is None or terms > _MOST_TERMS_WRITTEN_OUT


def multiplied_inputs(node: ir.Node) -> dict[int, ir.Value]:
    operands = enumerate(node.inputs[: _PRODUCTS.get(operator(node), 1)])
    return {i: value for i, value in operands if value is not None and value.dtype == _FLOAT}


def shortened(chain: Chain, x: ir.Value, reader: ir.Node, bits: int = TF32_BITS) -> ir.Value:
    """`x` with `bits` significant bits."""
    # On TensorRT-RTX 1.4, MatMul rounds, and some convolution kernels drop the bits.
    drops = bits == TF32_BITS and reader.op_type.startswith("Conv")
    result = (_truncated if drops else _nearest)(chain, x, bits)
    result.type, result.shape = x.type, x.shape
    return result


def _nearest(chain: Chain, x: ir.Value, bits: int) -> ir.Value:
    scaled = chain.add("Mul", x, 2 ** (24 - bits) + 1)  # Veltkamp's splitting
    return chain.add("Sub", scaled, chain.add("Sub", scaled, x))


def _truncated(chain: Chain, x: ir.Value, bits: int) -> ir.Value:
    add, nearest = chain.add, _nearest(chain, x, bits)
    too_large = add("Cast", add("Greater", add("Abs", nearest), add("Abs", x)), to=int(_FLOAT))
    # This takes off 0.7 to 1.4 steps, wherever the number lies between two powers of two.
    factor = add("Sub", 1, add("Mul", too_large, 1.4 * 2.0**-bits))
    return _nearest(chain, add("Mul", nearest, factor), bits)


def _is_read_tensor(value: ir.Value) -> bool:
    return bool(value.uses()) and isinstance(value.type, ir.TensorType)


def _round(model: ir.Model, node: ir.Node, value: ir.Value, dtype: ir.DataType) -> Rounding:
    op = Builder(model, node)
    if (faithful := _as_tensorrt_computes(node, op, dtype)) is not None:
        op.replace({value: faithful})
        value = faithful.value
    last = value.producer()
    assert last is not None and last.graph is not None
    there, back = round_trip(model, value, dtype)
    last.graph.insert_after(last, [there, back])
    take_over(value, back.outputs[0])
    there.replace_input_with(0, value)
    return Rounding(value, back.outputs[0], dtype, node)


def _rounded(x: Expr, dtype: ir.DataType) -> Expr:
    return x.cast(dtype).cast(_FLOAT)


def _as_tensorrt_computes(node: ir.Node, op: Builder, dtype: ir.DataType) -> Expr | None:
    """Operators whose inner rounding matters: the Elu family rounds exp(x) before subtracting 1."""
    if operator(node) not in ELU_FAMILY:
        return None
    x, alpha = op.input(0), attribute(node, "alpha")
    n = op.Min(x, 0) / (alpha if node.op_type == "Celu" else 1)
    return (op.Relu(x) + alpha * (_rounded(op.Exp(n), dtype) - 1)) * attribute(node, "gamma", 1)

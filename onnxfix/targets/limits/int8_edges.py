"""Where INT8 enters and leaves a weakly typed engine without an INT8 kernel beside it."""

import onnx_ir as ir

from onnxfix.graph import is_constant, producer
from onnxfix.graph.traits import SIZE_READERS, VIEWS
from onnxfix.graph.walks import behind, reach, results_of
from onnxfix.targets.limit import BUILDS, Limit
from onnxfix.targets.limits.quantization import quantized_type

# TopK is what a rewrite puts there.
_KERNELS = ("AveragePool", "Conv", "ConvTranspose", "MaxPool", "TopK")


def _readers(value: ir.Value) -> list[ir.Node]:
    views = reach([value], lambda v: (view for view in results_of(v) if producer(view, *VIEWS)))
    readers = (reader for view in views for reader in view.consumers())
    return [reader for reader in readers if reader.op_type not in (*VIEWS, *SIZE_READERS)]


def _casts_from_integers(node: ir.Node) -> bool:
    source = node.inputs[0] if node.op_type == "Cast" else None
    return bool(source and source.dtype and not source.dtype.is_floating_point())


def _is_exposed(node: ir.Node) -> bool:
    source, result = behind(node.inputs[0], *VIEWS), node.outputs[0]
    if source is None or is_constant(source) or quantized_type(node) != ir.DataType.INT8:
        return False
    if node.op_type == "DequantizeLinear":
        others = [r for r in _readers(result) if r.op_type not in (*_KERNELS, "QuantizeLinear")]
        casts = any(r.op_type == "Cast" and r.outputs[0].dtype != result.dtype for r in others)
        return casts or (source.is_graph_input() and bool(others))
    maker = source.producer()
    if maker is None or maker.op_type in (*_KERNELS, "DequantizeLinear", "Relu"):
        return False
    return result.is_graph_output() or _casts_from_integers(maker)


LIMITS = (
    Limit(
        name="int8-edge",
        operators=("QuantizeLinear", "DequantizeLinear"),
        releases="8.5-8.6",
        reason="moves INT8 into a neighbouring layer that has no INT8 form",
        source=BUILDS,
        run_on="8.5",
        applies=_is_exposed,
    ),
)

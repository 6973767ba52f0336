"""Copies of a model that declare other sizes for its inputs, and no size for anything else."""

import numpy as np
import onnx

Axis = tuple[str, int]
"""An input's name, and a position in its shape."""
Sizes = dict[Axis, int]

NAMINGS = ("distinct", "?", "unnamed")
_USUAL_SIZE = 2


def dtype_of(value: onnx.ValueInfoProto) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def fed_inputs(model: onnx.ModelProto) -> dict[str, np.dtype]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return {value.name: dtype_of(value) for value in model.graph.input if value.name not in weights}


def usual_sizes(model: onnx.ModelProto) -> Sizes:
    return {axis: dim.dim_value or _USUAL_SIZE for axis, dim in _input_dims(model).items()}


def parts_of(sizes: Sizes) -> list[tuple[Axis, ...]]:
    """Each axis alone, and with the others that may have to match it."""
    parts = []
    for axis, size in sizes.items():
        alike = tuple(other for other in sizes if sizes[other] == size)
        parts += [(axis,), alike, tuple(other for other in alike if other[1] == axis[1])]
    return list(dict.fromkeys(parts))


def named(axes: tuple[Axis, ...], naming: str) -> dict[Axis, str | None]:
    shared = "?" if naming == "?" else None
    return {axis: f"{axis[0]}_{axis[1]}" if naming == "distinct" else shared for axis in axes}


def with_sizes(model: onnx.ModelProto, sizes: dict[Axis, int | str | None]) -> onnx.ModelProto:
    copy = onnx.load_from_string(model.SerializeToString())
    graphs = [copy.graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        del graph.value_info[:]
        for value in graph.output:
            _tensor_type(value).ClearField("shape")
        for value in graph.input if graph is not copy.graph else ():
            for dim in _tensor_type(value).shape.dim:
                dim.Clear()
    for axis, dim in _input_dims(copy).items():
        dim.Clear()
        if (size := sizes[axis]) is not None:
            setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    return copy


def with_weights_as_inputs(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A copy whose weights a caller may replace, and other values for them.

    Integers wider than 8 bits are shapes or settings, so they stay.
    """
    copy, others = onnx.load_from_string(model.SerializeToString()), {}
    bound = {value.name for value in (*copy.graph.input, *copy.graph.output)}
    for tensor in copy.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if tensor.name in bound or not (array.dtype.kind == "f" or array.dtype.char in "bB"):
            continue
        other = array * 0.75 + 0.125 if array.dtype.kind == "f" else array ^ 1
        others[tensor.name] = np.asarray(other, array.dtype)
        copy.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    return copy, others


def _input_dims(model: onnx.ModelProto) -> dict[Axis, onnx.TensorShapeProto.Dimension]:
    fed = fed_inputs(model)
    return {
        (value.name, position): dim
        for value in model.graph.input
        if value.name in fed
        for position, dim in enumerate(value.type.tensor_type.shape.dim)
    }


def _tensor_type(value: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    kind = value.type
    while (inner := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, inner).elem_type
    return kind.tensor_type if inner == "tensor_type" else onnx.TypeProto.Tensor()

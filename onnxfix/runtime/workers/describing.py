"""A parsed network or a loaded engine, as plain data."""

from __future__ import annotations

import json
from typing import Any


def describe_network(network: Any) -> dict[str, Any]:
    return {
        "inputs": [_tensor(network.get_input(i)) for i in range(network.num_inputs)],
        "outputs": [_tensor(network.get_output(i)) for i in range(network.num_outputs)],
        "layers": [_layer(network.get_layer(i)) for i in range(network.num_layers)],
    }


def describe_engine(trt: Any, engine: Any) -> dict[str, Any]:
    inspector = engine.create_engine_inspector()
    text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    bindings = [
        {
            "name": name,
            "input": engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT,
            "dtype": engine.get_tensor_dtype(name).name,
            "shape": _shape(engine.get_tensor_shape(name)),
        }
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
    ]
    return {"bindings": bindings, "layers": json.loads(text, strict=False)["Layers"]}


def _layer(layer: Any) -> dict[str, Any]:
    outputs = (layer.get_output(i) for i in range(layer.num_outputs))
    return {
        "name": layer.name,
        "kind": layer.type.name,
        "metadata": getattr(layer, "metadata", ""),  # 8.6 and later
        "outputs": [_tensor(tensor) for tensor in outputs if tensor is not None],
    }


def _tensor(tensor: Any) -> dict[str, Any]:
    return {"name": tensor.name, "dtype": tensor.dtype.name, "shape": _shape(tensor.shape)}


def _shape(dims: Any) -> list[int] | None:
    # TensorRT gives a negative rank to a tensor whose shape it could not work out.
    return None if dims.__len__() < 0 else list(dims)

"""Sets up a builder from a build plan, as trtexec does from the plan's flags."""

from __future__ import annotations

from typing import Any


def network_flags(trt: Any, typed: bool) -> int:
    names = ["EXPLICIT_BATCH", *(["STRONGLY_TYPED"] if typed else [])]
    flags = (getattr(trt.NetworkDefinitionCreationFlag, name, None) for name in names)
    return sum({1 << int(flag) for flag in flags if flag is not None})


def configure(trt: Any, builder: Any, network: Any, plan: dict[str, Any]) -> Any:
    config = builder.create_builder_config()
    if not plan["tf32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    if not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
        if plan["fp16"]:
            config.set_flag(trt.BuilderFlag.FP16)
        if plan["int8"]:
            config.set_flag(trt.BuilderFlag.INT8)
        if plan["pins"]:
            config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
            _pin(trt, network, plan["pins"])
    config.add_optimization_profile(_profile(builder, network, **plan["profile"]))
    return config


def inputs_of(network: Any) -> list[Any]:
    return [network.get_input(i) for i in range(network.num_inputs)]


def _pin(trt: Any, network: Any, pins: dict[str, str]) -> None:
    types = {"fp32": trt.float32, "fp16": trt.float16}
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name in pins:
            layer.precision = types[pins[layer.name]]
        elif "*" in pins and not _wildcard_skips(trt, layer):
            layer.precision = types[pins["*"]]


def _wildcard_skips(trt: Any, layer: Any) -> bool:
    """The layers that trtexec 8.5 and 8.6 take to compute on integers, booleans or shapes."""
    source = layer.get_input(0) if layer.num_inputs else None
    gives_integers = bool(layer.num_outputs) and layer.get_output(0).dtype == trt.int32
    if layer.precision in (trt.int32, trt.bool):
        return True
    if source is None:
        return gives_integers and layer.type == trt.LayerType.CONSTANT
    return source.is_shape_tensor or (gives_integers and source.dtype == trt.int32)


def _profile(builder: Any, network: Any, shapes: dict[str, Any], values: dict[str, Any]) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in inputs_of(network):
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *values[tensor.name])
        if -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *map(tuple, shapes[tensor.name]))
    return profile

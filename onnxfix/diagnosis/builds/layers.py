"""Reads TensorRT's descriptions of a network or an engine."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir

from onnxfix.graph import dims, label, runtime_inputs, walk
from onnxfix.results.inspection import Binding, Inspection, Layer
from onnxfix.runtime.inputs.profile import Profile
from onnxfix.runtime.runtime import Runtime
from onnxfix.runtime.tensorrt.client import TensorRT
from onnxfix.runtime.tensorrt.plan import plan_build

Description = Mapping[str, Any]

_SOURCE = re.compile(r"\[ONNX Layer: (.*?)(?: \| [^\]]*)?\](?=[\x1e\x1f\[]|\s*\Z)")
_LISTED_LAYER = re.compile(
    r"^Name: (?P<name>.*?), LayerType: (?P<kind>[^,]*),.*? Outputs: \[(?P<outputs>|.*?\})\]"
    r".*?(?:Metadata: (?P<metadata>.*))?$",
    re.MULTILINE,
)
_LISTED_BINDING = re.compile(
    r"^ ?Name: (.*?), IOMode: (\w+), DataType: (\w+), Dimensions: \[([-\d, ]*)\]", re.MULTILINE
)
_SYNCHRONISATION = ("signal", "wait")
_TYPE = re.compile(r"\b(float|half|bfloat16|[bf]p?\d+|u?int\d+|bool|double)\b", re.IGNORECASE)
_TYPE_NAMES = {"float": "fp32", "half": "fp16", "bfloat16": "bf16", "double": "fp64"}


def inspect_engine(runtime: Runtime, model: ir.Model, profile: Profile) -> Inspection:
    """Raises `EngineFailure` if the model does not build."""
    runtime.build(model, plan_build(model, profile), detailed=True)
    tensorrt, found = runtime.tensorrt, runtime.tensorrt.installation
    if found.cannot_run is None:
        described: Description = tensorrt.describe_engine()
        summary = f"the engine that {found} built for {found.gpu}"
    else:
        described = _from_listing(tensorrt.logged_layers())
        summary = (
            f"the engine as {found} planned it with no GPU to load it on ({found.cannot_run}); "
            "on a GPU it may choose other kernels"
        )
    if not described["layers"] or not described["bindings"]:
        return inspect_network(tensorrt, model, found.cannot_run or "the engine lists no layers")
    names = _node_names(model)
    layers = (_engine_layer(layer, names) for layer in described["layers"])
    layers = (layer for layer in layers if layer.kind not in _SYNCHRONISATION)
    bindings = _bindings(model, described["bindings"])
    return Inspection(source="engine", summary=summary, bindings=bindings, layers=tuple(layers))


def inspect_network(tensorrt: TensorRT, model: ir.Model, reason: str) -> Inspection:
    """What the parser made of the last model."""
    network, names = tensorrt.describe_network(), _node_names(model)
    tensors = [
        {**t, "input": key == "inputs"} for key in ("inputs", "outputs") for t in network[key]
    ]
    layers = (
        Layer(
            name=layer["name"],
            kind=layer["kind"].lower(),
            precision=_types(tensor["dtype"] for tensor in layer["outputs"]),
            nodes=_nodes(layer["name"], layer["metadata"], names),
        )
        for layer in network["layers"]
    )
    return Inspection(
        source="network",
        summary=f"the network as {tensorrt.installation} parsed it, before any fusion: {reason}",
        bindings=_bindings(model, tensors),
        layers=tuple(layers),
    )


def _from_listing(listing: str) -> Description:
    """The verbose log, in the form that the engine inspector has."""
    layers = [
        {
            "Name": found["name"],
            "LayerType": found["kind"],
            "Outputs": [
                {"Datatype": t} for t in re.findall(r"Datatype: ([^,}]*)", found["outputs"])
            ],
            "Metadata": found["metadata"] or "",
        }
        for found in _LISTED_LAYER.finditer(listing)
    ]
    bindings = [
        {
            "name": name,
            "input": mode == "Input",
            "dtype": dtype,
            "shape": re.findall(r"-?\d+", shape),
        }
        for name, mode, dtype, shape in _LISTED_BINDING.findall(listing)
    ]
    return {"layers": layers, "bindings": bindings}


def _engine_layer(layer: Description | str, names: Mapping[str, str]) -> Layer:
    if isinstance(layer, str):  # all that an engine without profiling detail tells
        return Layer(name=layer, kind="", precision=None, nodes=_nodes(layer, "", names))
    outputs = layer.get("Outputs", ())
    return Layer(
        name=layer["Name"],
        kind=layer.get("LayerType", ""),
        precision=_types(o.get("Datatype") or o.get("Format/Datatype", "") for o in outputs),
        nodes=_nodes(layer["Name"], layer.get("Metadata", ""), names),
    )


def _node_names(model: ir.Model) -> dict[str, str]:
    """Each node's label by the name that the parser gives it, in the order of the graph."""
    return {n.name or f"node_of_{n.outputs[0].name}": label(n) for n in walk(model.graph)}


def _nodes(layer: str, metadata: str, names: Mapping[str, str]) -> tuple[str, ...]:
    # Before 8.6 there is no metadata, and a fused layer is called `conv + PWN(a, b)`.
    parts = (part for part in re.split(r" \+ | \|\| |PWN\(|, |\)", layer) if part in names)
    return tuple(dict.fromkeys(names.get(n, n) for n in _SOURCE.findall(metadata) or parts))


def _types(texts: Iterable[str]) -> str | None:
    words = (found[1].lower() for text in texts if (found := _TYPE.search(text)))
    return ", ".join(dict.fromkeys(_TYPE_NAMES.get(word, word) for word in words)) or None


def _bindings(model: ir.Model, tensors: Iterable[Description]) -> tuple[Binding, ...]:
    inputs = runtime_inputs(model)
    declared = [(v, True) for v in inputs] + [(v, False) for v in model.graph.outputs]
    positions = {(v.name, is_input): n for n, (v, is_input) in enumerate(declared)}
    bound = [
        Binding(
            name=tensor["name"],
            kind="input" if tensor["input"] else "output",
            dtype=_types([tensor["dtype"]]) or tensor["dtype"].lower(),
            shape=tuple(map(int, tensor["shape"] or ())),
            onnx_position=positions.pop((tensor["name"], tensor["input"]), None),
            engine_position=position,
        )
        for position, tensor in enumerate(tensors)
    ]
    unbound = (
        Binding(
            name=name or "",
            kind="input" if is_input else "output",
            dtype=_types([str(declared[position][0].dtype)]) or "",
            shape=tuple(-1 if n is None else n for n in dims(declared[position][0]) or ()),
            onnx_position=position,
            engine_position=None,
        )
        for (name, is_input), position in positions.items()
    )
    return (*bound, *unbound)

"""Reading LSTM, GRU and RNN nodes."""

from typing import Any

import onnx_ir as ir

from onnxfix.graph.schemas import attribute

_DEFAULTS = {"GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"], "RNN": ["Tanh"]}
_WITH_BETA = {"affine", "hardsigmoid", "scaledtanh"}
_TAKERS = {
    "activation_alpha": _WITH_BETA | {"elu", "leakyrelu", "thresholdedrelu"},
    "activation_beta": _WITH_BETA,
}


def activations(node: ir.Node, direction: int) -> dict[str, Any]:
    """The attributes that a one-way node needs to activate as direction 0 or 1 of `node` does."""
    defaults = _DEFAULTS[node.op_type]
    names = attribute(node, "activations") or defaults * 2
    first, end = direction * len(defaults), (direction + 1) * len(defaults)
    found: dict[str, Any] = {"activations": names[first:end]}
    for parameter, takers in _TAKERS.items():  # only activations that need a value consume one
        start, stop = (sum(name.lower() in takers for name in names[:n]) for n in (first, end))
        found[parameter] = (attribute(node, parameter) or [])[start:stop] or None
    return found


def activation_functions(node: ir.Node) -> list[tuple[str, dict[str, float]]]:
    """The first direction's activations, each with the alpha and beta that are written for it."""
    written = activations(node, 0)
    functions: list[tuple[str, dict[str, float]]] = [(name, {}) for name in written["activations"]]
    for parameter, takers in _TAKERS.items():
        needy = (settings for name, settings in functions if name.lower() in takers)
        for settings, value in zip(needy, written[parameter] or (), strict=False):
            settings[parameter.removeprefix("activation_")] = value
    return functions

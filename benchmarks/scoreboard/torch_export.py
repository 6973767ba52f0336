"""Exports a torch module with random weights, through either exporter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .catalog import DYNAMO

Inputs = Mapping[str, tuple[torch.Tensor, Mapping[int, str]]]
"""An example of each input, and its dynamic axes."""

BATCH = {0: "batch"}
IMAGE = {0: "batch", 2: "height", 3: "width"}


@dataclass
class Recipe:
    module: torch.nn.Module
    inputs: Inputs
    outputs: Sequence[str]
    call: Callable[..., Any] | None = None
    """Takes the module and the inputs by name. By default they are passed by position."""


class _Positional(torch.nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.model, self._recipe = recipe.module, recipe

    def forward(self, *tensors: torch.Tensor) -> Any:
        if self._recipe.call is None:
            return self.model(*tensors)
        named = dict(zip(self._recipe.inputs, tensors, strict=True))
        return self._recipe.call(self.model, **named)


def prepared(recipe: Recipe) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    """The module and its example, with batch norms that hold the example's statistics.

    As initialised they normalise nothing, and a deep network's signal dies or explodes. Their
    positive bias keeps it from magnifying rounding far more than a trained network does.
    """
    module, example = _Positional(recipe).eval(), tuple(t for t, _ in recipe.inputs.values())
    norms = [m for m in module.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]

    def calibrate(norm: Any, inputs: tuple[torch.Tensor]) -> None:
        channels = inputs[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(channels.mean(1))
        norm.running_var.copy_(channels.var(1, correction=0) + channels.square().mean() / 4)
        gain = 1 if norm.weight.any() else 0.1  # residual branches start at zero
        norm.weight.uniform_(gain / 2, gain)
        norm.bias.uniform_(0, gain)

    hooks = [norm.register_forward_pre_hook(calibrate) for norm in norms]
    with torch.no_grad():
        module(*example)
    for hook in hooks:
        hook.remove()
    return module, example


def export(recipe: Recipe, exporter: str, path: Path) -> None:
    module, example = prepared(recipe)
    axes = {name: dict(dynamic) for name, (_, dynamic) in recipe.inputs.items()}
    options: dict[str, Any] = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    if exporter == DYNAMO:
        options = {"dynamo": True, "external_data": False, "dynamic_shapes": ((*axes.values(),),)}
    names = {"input_names": list(axes), "output_names": list(recipe.outputs)}
    with torch.no_grad():
        torch.onnx.export(module, example, path, verbose=False, **names, **options)

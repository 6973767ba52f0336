"""timm's classifiers."""

import timm
import torch

from .torch_export import BATCH, IMAGE, Recipe

_TAKE_ANY_SIZE = ("pvt", "poolformer", "convnext", "ghostnet")


def recipe(architecture: str) -> Recipe:
    model = timm.create_model(architecture)
    axes = IMAGE if architecture.startswith(_TAKE_ANY_SIZE) else BATCH
    image = torch.randn(2, *model.default_cfg["input_size"])
    return Recipe(model, {"image": (image, axes)}, ["logits"])

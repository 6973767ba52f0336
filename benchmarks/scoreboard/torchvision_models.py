"""torchvision's classifiers, segmenters, video model and detectors."""

from typing import Any

import torch
from torchvision import models

from .torch_export import BATCH, IMAGE, Recipe

# With their own thresholds, untrained heads would detect nothing.
_THRESHOLDS = {"retinanet": 0.011, "fcos": 0.075}


def recipe(architecture: str) -> Recipe:
    if architecture in models.list_models(models.detection):
        return _detector(architecture)
    if architecture in models.list_models(models.video):
        clip = torch.randn(2, 3, 8, 112, 112), BATCH
        return Recipe(models.get_model(architecture), {"clip": clip}, ["logits"])
    image = {"image": (torch.randn(2, 3, 224, 224), IMAGE)}
    if architecture in models.list_models(models.segmentation):
        segmenter = models.get_model(architecture, weights_backbone=None)
        return Recipe(segmenter, image, ["classes"], lambda model, image: model(image)["out"])
    return Recipe(models.get_model(architecture), image, ["logits"])


def _detector(architecture: str) -> Recipe:
    family = architecture.split("_")[0]
    options: dict[str, Any] = {"weights_backbone": None, "num_classes": 4}
    if not family.startswith("ssd"):
        options |= {"min_size": 320, "max_size": 448}
    if family.endswith("rcnn"):
        options |= {"rpn_post_nms_top_n_test": 150, "box_detections_per_img": 20}
    if family in _THRESHOLDS:
        options["score_thresh"] = _THRESHOLDS[family]
    more = {"maskrcnn": ["masks"], "keypointrcnn": ["keypoints", "keypoints_scores"]}
    outputs = ["boxes", "labels", "scores", *more.get(family, [])]

    def detect(model: torch.nn.Module, image: torch.Tensor) -> list[torch.Tensor]:
        found = model([image])[0]
        return [found[name] for name in outputs]

    image = torch.rand(3, 320, 400), {1: "height", 2: "width"}
    return Recipe(models.get_model(architecture, **options), {"image": image}, outputs, detect)

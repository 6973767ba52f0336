"""The scoreboard's models. This file imports no framework, so the list is quick to read."""

from dataclasses import dataclass

TORCHSCRIPT, DYNAMO, TF2ONNX, PUBLISHED = "torchscript", "dynamo", "tf2onnx", "published"


@dataclass(frozen=True)
class Entry:
    source: str
    """The module of this package, less `_models`, that makes it."""
    architecture: str
    exporter: str

    @property
    def name(self) -> str:
        return f"{self.architecture}.{self.exporter}"


_ARCHITECTURES = {
    ("torchvision", TORCHSCRIPT): """
        fasterrcnn_resnet50_fpn fasterrcnn_resnet50_fpn_v2 fasterrcnn_mobilenet_v3_large_fpn
        fasterrcnn_mobilenet_v3_large_320_fpn retinanet_resnet50_fpn retinanet_resnet50_fpn_v2
        fcos_resnet50_fpn ssd300_vgg16 ssdlite320_mobilenet_v3_large maskrcnn_resnet50_fpn
        maskrcnn_resnet50_fpn_v2 keypointrcnn_resnet50_fpn
        resnet50 efficientnet_b0 shufflenet_v2_x1_0 deeplabv3_mobilenet_v3_large
    """,
    ("torchvision", DYNAMO): "mobilenet_v3_large regnet_y_400mf lraspp_mobilenet_v3_large r3d_18",
    ("timm", TORCHSCRIPT): """
        pvt_v2_b0 swin_tiny_patch4_window7_224 mobilevit_xxs levit_128s poolformer_s12
        edgenext_xx_small
    """,
    ("timm", DYNAMO): "convnextv2_atto deit_tiny_patch16_224 eva02_tiny_patch14_224 ghostnet_100",
    ("transformers", TORCHSCRIPT): """
        bert deberta-v2 mpnet t5 gpt2 llama bloom segformer detr yolos sam wavlm whisper
    """,
    ("transformers", DYNAMO): """
        bert modernbert distilbert llama qwen3 gemma2 phi dinov2 clip_vision_model wav2vec2
    """,
    ("diffusers", TORCHSCRIPT): "unet vae-decoder",
    ("diffusers", DYNAMO): "dit",
    ("keras", TF2ONNX): "MobileNetV2 MobileNetV3Small EfficientNetB0 NASNetMobile lstm transformer",
    ("published", PUBLISHED): "piper",
}

ENTRIES = {
    entry.name: entry
    for (source, exporter), names in _ARCHITECTURES.items()
    for entry in (Entry(source, name, exporter) for name in names.split())
}

BODIES = {
    entry.name: entry
    for entry in (
        *(Entry("transformers", "llama-body", tool) for tool in (TORCHSCRIPT, DYNAMO)),
        Entry("keras", "MobileNetV3Large", TF2ONNX),
    )
}
"""Timed, and not scored: decoders with no cache or head, and a MobileNet with no preprocessing."""

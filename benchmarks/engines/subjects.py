"""What is timed: the models, their sizes, and the forms of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .operators import CASES

FP16 = "--precision=fp16"
OURS, PEER, RELEASE, ORIGINAL = "onnxfix", "onnxsim + AutoCast", "release", "original"
FLOAT_RESNET, INT8_RESNET = "resnet", "resnet.int8"
# A grid of other steps cannot match the original's to 0.01.
REQUANTIZED_BUDGET = 0.03


@dataclass(frozen=True)
class Form:
    """One way to turn a file into the model that is built."""

    tool: str = OURS
    flags: tuple[str, ...] = (FP16,)
    model: str | None = None
    """The file, if it is not the subject's own."""
    budget: float = 0.01


@dataclass(frozen=True)
class Subject:
    model: str
    sizes: Mapping[str, int]
    forms: Mapping[str, Form] = field(default_factory=dict)
    label: str = ""


_IMAGES = {"batch": 64, "height": 224, "width": 224}
_TEXT = {"batch": 32, "sequence": 512}
_PROMPT = {"batch": 4, "sequence": 1024, "past": 0}
_LONG_PROMPT = {"batch": 4, "sequence": 2048}
_AUDIO = {"batch": 16, "samples": 80000}

# Models of the scoreboard whose FP16 engines need no cure. The slowest to compile come first.
_MODELS = [
    (_IMAGES, "EfficientNetB0.tf2onnx MobileNetV2.tf2onnx mobilenet_v3_large.dynamo"),
    (_IMAGES, "convnextv2_atto.dynamo poolformer_s12.torchscript"),
    (_IMAGES, "swin_tiny_patch4_window7_224.torchscript resnet50.torchscript"),
    (_IMAGES, "deit_tiny_patch16_224.dynamo dinov2.dynamo clip_vision_model.dynamo"),
    (_AUDIO, "wav2vec2.dynamo whisper.torchscript"),
    (_PROMPT, "gpt2.torchscript bloom.torchscript llama.torchscript qwen3.dynamo gemma2.dynamo"),
    (_TEXT, "bert.torchscript modernbert.dynamo t5.torchscript"),
]
_RULES = [
    ("cancel-transposes", "MobileNetV3Large.tf2onnx", _IMAGES),
    ("fold-conv-scale", "MobileNetV2.tf2onnx", _IMAGES),
    ("fold-conv-scale", "poolformer_s12.torchscript", _IMAGES),
    ("unstride-conv", FLOAT_RESNET, {}),
    ("unstride-conv", "dinov2.dynamo", _IMAGES),
    ("drop-idle-arithmetic", "bert.torchscript", _TEXT),
    ("align-product", "gpt2.torchscript", _PROMPT),
    ("drop-nan-guard", "llama-body.torchscript", _LONG_PROMPT),
    ("drop-nan-guard", "bert.torchscript", _TEXT),
    ("narrow-mask", "bert.torchscript", _TEXT),
    ("fuse-rms-norm", "t5.torchscript", _TEXT),
]


def _ablation(rule: str, model: str, sizes: Mapping[str, int], *flags: str) -> Subject:
    forms = {"without": Form(flags=(*flags, f"--ignore={rule}")), "with": Form(flags=flags)}
    return Subject(model, sizes, forms, f"`{rule}`")


_AGAINST_RELEASE = {RELEASE: Form(RELEASE), OURS: Form()}
_AGAINST_PEERS = {
    ORIGINAL: Form(flags=(FP16, "--select=name-nodes")),
    PEER: Form(PEER, ()),
    OURS: Form(),
}
_IN_FP32 = {RELEASE: Form(RELEASE, ()), OURS: Form(flags=())}
_REQUANTIZE = ("--requantize", f"--tolerance={REQUANTIZED_BUDGET}")

TABLES = {
    "attention": [
        Subject(f"{model}.{exporter}", sizes, _AGAINST_RELEASE)
        for model, sizes in (("llama-body", _LONG_PROMPT), ("bert", _TEXT))
        for exporter in ("torchscript", "dynamo")
    ],
    "peers": [
        Subject(model, sizes, _AGAINST_PEERS)
        for sizes, models in _MODELS
        for model in models.split()
    ],
    "rules": [_ablation(*row, FP16) for row in _RULES],
    "rules-fp32": [_ablation(*row) for row in _RULES if row[0] != "narrow-mask"],
    "operators": [Subject(name, {}, _IN_FP32) for name in CASES],
    "quantised": [
        Subject(
            FLOAT_RESNET,
            {},
            {
                "INT8 as given": Form(flags=(), model=INT8_RESNET, budget=REQUANTIZED_BUDGET),
                "FP16": Form(),
                "requantised": Form(OURS, _REQUANTIZE, INT8_RESNET, REQUANTIZED_BUDGET),
            },
        )
    ],
}
"""The last form of a subject is compared with each of the others."""

"""Download pretrained models from Hugging Face and export them for the benchmarks.

Usage: python benchmarks/export_models.py FOLDER [NAME ...]

Each model gets its ONNX files and two sets of inputs with no sample in common:
NAME-calibration/*.npz and NAME-unseen/*.npz, one batch a file, keyed by input name.
"""

import argparse
import json
import runpy
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import torch
import transformers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image

Batch = dict[str, NDArray[Any]]
Samples = dict[str, list[Batch]]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BOTH_EXPORTERS = ("torchscript", "dynamo")
TEXT_AXES = {0: "batch", 1: "sequence"}
BATCH_AXIS = {0: "batch"}
SEEDS = {"calibration": 0, "unseen": 1}
BATCHES = 4
PHOTOGRAPHS = {
    "calibration": ("astronaut.png", "coffee.png"),
    "unseen": ("chelsea.png", "rocket.jpg", "motorcycle_left.png", "camera.png"),
}

# Lengths differ within each batch, so that every batch is padded.
TEXTS = {
    "calibration": [
        [
            "The ferry leaves at dawn.",
            "How do I reset a router without losing its settings?",
            "Rain fell for nine days, and the river rose until it covered the lower orchard.",
            "Thanks!",
        ],
        [
            "Translate English to German: The library closes early on Fridays.",
            "Revenue grew 12.5% to $3,480,000 in the third quarter, despite higher freight costs.",
            "Is a tomato a fruit?",
        ],
        [
            "Summarize: The council met on Tuesday to discuss the old bridge. Engineers found "
            "cracks in two of its piers and advised closing it to lorries. Shopkeepers objected "
            "that the detour would cost them trade, and the vote was put off until the spring.",
            "She tuned the cello, opened the window and began to play.",
        ],
        [
            "Whisk three eggs with a pinch of salt, then fold in the flour.",
            "Mitochondria turn sugar and oxygen into energy that the cell can use.",
            "I would not buy these boots again: the soles split within a month.",
            "Which planet has the shortest day?",
        ],
    ],
    "unseen": [
        [
            "No.",
            "The goalkeeper saved two penalties, but her team still lost 3-1 after extra time.",
            "What is the cheapest way to get from Lisbon to Porto?",
            "A fox slept under the shed all winter.",
        ],
        [
            "Answer the question: A train covers 180 km in 2.5 hours. What is its average speed?",
            "for (int i = 0; i < n; ++i) total += values[i];",
            "WARNING: DO NOT OPEN WHILE THE DRUM IS TURNING",
        ],
        [
            "Explain in one sentence: Glaciers form where more snow falls in winter than melts in "
            "summer. Over centuries the layers are pressed into ice, which creeps downhill under "
            "its own weight, grinding the rock beneath it. When the climate warms, the ice "
            "retreats and leaves behind wide valleys, long lakes and ridges of broken stone that "
            "show how far it once reached.",
            "Le café était fermé, alors nous sommes rentrés à pied.",
        ],
        [
            "The tenant shall give sixty days' notice in writing before leaving the premises.",
            "Take one tablet twice a day with food.",
            "honestly the best film i've seen all year, go watch it",
            "Who painted the ceiling, and how long did it take?",
            "Copper conducts heat well.",
        ],
    ],
}

# Piper reads IPA in eSpeak's style, one symbol an id.
# ruff: noqa: RUF001
PHONEMES = {
    "calibration": [
        "ðə fˈɛɹi lˈiːvz æt dˈɔːn.",
        "ɹˈeɪn fˈɛl fɔːɹ nˈaɪn dˈeɪz, ænd ðə ɹˈɪvɚ ɹˈoʊz.",
        "ɪz ɐ təmˈeɪɾoʊ ɐ fɹˈuːt?",
        "ʃiː tˈuːnd ðə tʃˈɛloʊ ænd bɪɡˈæn tə plˈeɪ.",
    ],
    "unseen": [
        "ɐ fˈɑːks slˈɛpt ˌʌndɚ ðə ʃˈɛd ˈɔːl wˈɪntɚ.",
        "kˈɑːpɚ kəndˈʌkts hˈiːt wˈɛl.",
        "hˌuː pˈeɪntᵻd ðə sˈiːlɪŋ, ænd hˌaʊ lˈɔŋ dˈɪd ɪt tˈeɪk?",
        "θˈæŋk juː!",
    ],
}


def text_samples(repo: str, inputs: Sequence[str]) -> Samples:
    """Tokenise the texts, padding each batch to its longest."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    encode = partial(
        tokenizer,
        padding=True,
        return_tensors="np",
        return_token_type_ids="token_type_ids" in inputs,
    )
    return {
        split: [
            {name: encoded[name].astype(np.int64) for name in inputs}
            for encoded in map(encode, batches)
        ]
        for split, batches in TEXTS.items()
    }


def synthetic_speech(rng: np.random.Generator, rate: int) -> NDArray[np.float32]:
    """Make 3 to 28 seconds of vowels, hisses and pauses over faint noise."""
    voice = rng.uniform(90, 230)
    parts = []
    for _ in range(rng.integers(20, 90)):
        time = np.arange(int(rng.uniform(0.15, 0.31) * rate)) / rate
        kind = rng.random()
        if kind < 0.65:
            pitch = voice * rng.uniform(0.85, 1.2)
            harmonics = np.arange(pitch, 4000, pitch)[:, None]
            formants = rng.uniform([300, 900, 2300], [800, 2200, 3200])
            gains = (1 / (1 + ((harmonics - formants) / 90) ** 2)) @ [1.0, 0.5, 0.2]
            glide = time + rng.uniform(-0.3, 0.3) * time**2
            sound = gains @ np.sin(2 * np.pi * harmonics * glide)
        elif kind < 0.85:
            sound = 0.15 * np.diff(rng.standard_normal(time.size + 1))
        else:
            sound = np.zeros_like(time)
        parts.append(sound * np.hanning(time.size))
    audio = np.concatenate(parts)
    audio *= rng.uniform(0.1, 0.9) / np.abs(audio).max()
    return (audio + rng.normal(0, 0.002, audio.size)).astype(np.float32)


def synthetic_image(rng: np.random.Generator, size: int = 224) -> NDArray[np.float32]:
    """Draw striped discs and boxes on a gradient, normalised with ImageNet's statistics."""
    y, x = np.mgrid[:size, :size] / size
    top, bottom = rng.random((2, 3, 1, 1))
    image = top * (1 - y) + bottom * y
    for _ in range(rng.integers(4, 14)):
        dx, dy = (x - rng.random()) / rng.uniform(0.5, 2), y - rng.random()
        distance = np.hypot(dx, dy) if rng.random() < 0.5 else np.maximum(abs(dx), abs(dy))
        stripes = rng.uniform(0, 0.25) * np.sin(rng.normal(0, 60) * x + rng.normal(0, 60) * y)
        image = np.where(distance < rng.uniform(0.04, 0.3), rng.random((3, 1, 1)) + stripes, image)
    image = np.clip(image + rng.normal(0, 0.02, image.shape), 0, 1)
    mean = np.reshape([0.485, 0.456, 0.406], (3, 1, 1))
    std = np.reshape([0.229, 0.224, 0.225], (3, 1, 1))
    return np.asarray((image - mean) / std, dtype=np.float32)


def random_samples(name: str, draw: Callable[[np.random.Generator], NDArray[Any]]) -> Samples:
    """Stack what `draw` returns into batches of two, with one seed for each split."""
    samples = {}
    for split, seed in SEEDS.items():
        rng = np.random.default_rng(seed)
        samples[split] = [{name: np.stack([draw(rng), draw(rng)])} for _ in range(BATCHES)]
    return samples


def write_samples(stem: Path, samples: Samples) -> None:
    """Write STEM-calibration/*.npz and STEM-unseen/*.npz."""
    for split, batches in samples.items():
        folder = Path(f"{stem}-{split}")
        folder.mkdir(exist_ok=True)
        for index, batch in enumerate(batches):
            np.savez(folder / f"{index}.npz", allow_pickle=False, **batch)


class Positional(torch.nn.Module):
    """Give a model positional inputs and its first `count` tensors as its outputs."""

    def __init__(self, model: torch.nn.Module, inputs: Sequence[str], count: int) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs
        self.count = count

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.inputs, tensors, strict=True)))[: self.count]


def export(
    stem: Path,
    model: torch.nn.Module,
    samples: Samples,
    *,
    axes: Mapping[int, str],
    exporters: Sequence[str],
    outputs: Sequence[str] = ("last_hidden_state",),
) -> Iterator[Path]:
    """Write the samples, and STEM-EXPORTER.onnx for each exporter."""
    write_samples(stem, samples)
    example = samples["calibration"][0]
    inputs = list(example)
    options: dict[str, dict[str, Any]] = {
        "torchscript": {
            "dynamo": False,
            "opset_version": 14,
            "dynamic_axes": dict.fromkeys([*inputs, *outputs], axes),
        },
        "dynamo": {
            "dynamo": True,
            "external_data": False,
            "dynamic_shapes": (tuple(dict(axes) for _ in inputs),),
        },
    }
    for exporter in exporters:
        path = Path(f"{stem}-{exporter}.onnx")
        torch.onnx.export(
            Positional(model, inputs, len(outputs)).eval(),
            tuple(torch.from_numpy(array) for array in example.values()),
            path,
            input_names=inputs,
            output_names=list(outputs),
            verbose=False,
            **options[exporter],
        )
        yield path


def minilm(stem: Path) -> Iterator[Path]:
    model = transformers.AutoModel.from_pretrained(MINILM)
    samples = text_samples(MINILM, ["input_ids", "attention_mask", "token_type_ids"])
    return export(stem, model, samples, axes=TEXT_AXES, exporters=BOTH_EXPORTERS)


def whisper(stem: Path) -> Iterator[Path]:
    repo = "openai/whisper-tiny"
    model = transformers.WhisperModel.from_pretrained(repo).get_encoder()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(repo)
    rate = extractor.sampling_rate

    def log_mel(rng: np.random.Generator) -> NDArray[np.float32]:
        features = extractor(synthetic_speech(rng, rate), sampling_rate=rate)
        return np.asarray(features["input_features"][0], dtype=np.float32)

    samples = random_samples("input_features", log_mel)
    return export(stem, model, samples, axes=BATCH_AXIS, exporters=BOTH_EXPORTERS)


def flan_t5(stem: Path) -> Iterator[Path]:
    repo = "google/flan-t5-small"
    # The dynamo exporter cannot decompose T5's default attention.
    model = transformers.T5EncoderModel.from_pretrained(repo, attn_implementation="eager")
    samples = text_samples(repo, ["input_ids", "attention_mask"])
    return export(stem, model, samples, axes=TEXT_AXES, exporters=BOTH_EXPORTERS)


def dinov2(stem: Path) -> Iterator[Path]:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    samples = random_samples("pixel_values", synthetic_image)
    return export(stem, model, samples, axes=BATCH_AXIS, exporters=["dynamo"])


def resnet50(stem: Path) -> Iterator[Path]:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    samples = random_samples("pixel_values", synthetic_image)
    return export(
        stem, model, samples, axes=BATCH_AXIS, exporters=["torchscript"], outputs=["logits"]
    )


def detr(stem: Path) -> Iterator[Path]:
    """At 480 x 640, on the photographs that come with scikit-image."""
    repo = "facebook/detr-resnet-50"
    model = transformers.DetrForObjectDetection.from_pretrained(repo)
    processor = transformers.AutoImageProcessor.from_pretrained(repo)

    def prepare(filename: str) -> Batch:
        image = Image.open(Path(skimage.data.data_dir) / filename).convert("RGB")
        pixels = processor(image, size={"height": 480, "width": 640}, return_tensors="np")
        return {"pixel_values": pixels["pixel_values"]}

    samples = {split: list(map(prepare, names)) for split, names in PHOTOGRAPHS.items()}
    outputs = ["logits", "pred_boxes"]
    return export(stem, model, samples, axes=BATCH_AXIS, exporters=["torchscript"], outputs=outputs)


def swin(stem: Path) -> Iterator[Path]:
    """Swin-T, with random weights."""
    torch.manual_seed(0)
    model = transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000))
    samples = random_samples("pixel_values", synthetic_image)
    return export(
        stem, model, samples, axes=BATCH_AXIS, exporters=["torchscript"], outputs=["logits"]
    )


def distilgpt2(stem: Path) -> Iterator[Path]:
    repo = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, use_cache=False)
    samples = text_samples(repo, ["input_ids", "attention_mask"])
    return export(stem, model, samples, axes=TEXT_AXES, exporters=["dynamo"], outputs=["logits"])


def nafnet(stem: Path) -> Iterator[Path]:
    """The example in models/ at the published width, with random weights."""
    script = Path(__file__).parents[1] / "models" / "export" / "nafnet.py"
    torch.manual_seed(0)
    network = runpy.run_path(str(script))["NAFNet"](width=32)
    samples = random_samples("image", synthetic_image)
    write_samples(stem, samples)
    torch.onnx.export(
        network.eval(),
        (torch.from_numpy(samples["calibration"][0]["image"]),),
        path := Path(f"{stem}-torchscript.onnx"),
        input_names=["image"],
        output_names=["restored"],
        dynamic_axes=dict.fromkeys(["image", "restored"], BATCH_AXIS),
        opset_version=14,
        dynamo=False,
    )
    yield path


def published_minilm(filename: str, stem: Path) -> Iterator[Path]:
    write_samples(stem, text_samples(MINILM, ["input_ids", "attention_mask", "token_type_ids"]))
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", filename)
    yield shutil.copyfile(source, Path(f"{stem}.onnx"))


def piper(stem: Path) -> Iterator[Path]:
    repo = "rhasspy/piper-voices"
    filename = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    config = Path(hf_hub_download(repo, f"{filename}.json")).read_text(encoding="utf-8")
    id_map = json.loads(config)["phoneme_id_map"]

    def encode(phonemes: str) -> Batch:
        # ^ starts an utterance, $ ends it and _ separates its symbols.
        ids = [i for symbol in "_".join(f"^{phonemes}$") for i in id_map[symbol]]
        return {
            "input": np.array([ids], dtype=np.int64),
            "input_lengths": np.array([len(ids)], dtype=np.int64),
            # Noise, length and duration noise: without noise the voice is deterministic.
            "scales": np.array([0, 1, 0], dtype=np.float32),
        }

    write_samples(stem, {split: list(map(encode, lines)) for split, lines in PHONEMES.items()})
    yield shutil.copyfile(hf_hub_download(repo, filename), Path(f"{stem}.onnx"))


MODELS: dict[str, Callable[[Path], Iterator[Path]]] = {
    "minilm": minilm,
    "whisper": whisper,
    "flan-t5": flan_t5,
    "dinov2": dinov2,
    "resnet50": resnet50,
    "detr": detr,
    "swin": swin,
    "distilgpt2": distilgpt2,
    "nafnet": nafnet,
    "minilm-xenova": partial(published_minilm, "onnx/model.onnx"),
    "minilm-quantized": partial(published_minilm, "onnx/model_quantized.onnx"),
    "piper": piper,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to write the models and their samples")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)} (default: all)")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MODELS]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or MODELS:
        for path in MODELS[name](args.folder / name):
            print(f"wrote {path} ({path.stat().st_size / 1e6:.0f} MB)", flush=True)


if __name__ == "__main__":
    main()

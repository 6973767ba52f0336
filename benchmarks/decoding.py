"""Fixes a decoder, builds it with the printed profile, and generates with it. It needs a GPU.

    python benchmarks/decoding.py MODEL.onnx [--tensorrt-python PATH]

The engine and the original in onnxruntime each get a prompt and then eight steps, and each feeds
its own `present` back. The inputs must be named as optimum and onnxruntime-genai name them.
"""

import argparse
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import onnxfix
from onnxfix.graph.io.load import load
from onnxfix.runtime.inputs.profile import Profile
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.tensorrt.client import open_tensorrt
from onnxfix.runtime.tensorrt.plan import plan_build
from onnxfix.settings import Settings

Arrays = Mapping[str, np.ndarray]
PROMPT, STEPS = 12, 8


def printed_profile(command: str) -> dict[str, list[list[int]]]:
    """Each input's min, opt and max."""
    profile: dict[str, list[list[int]]] = {}
    for listed in re.findall(r"--(?:min|opt|max)Shapes=([^\s']+)", command):
        for name, _, shape in (item.rpartition(":") for item in listed.split(",")):
            profile.setdefault(name, []).append([*map(int, shape.split("x"))])
    return profile


def generate(run: Callable[[Arrays], Arrays], least: Mapping[str, list[int]]) -> Iterator[Arrays]:
    """The outputs of each call. Both sides get the same tokens, so a near tie cannot part them."""
    rng, done = np.random.default_rng(0), 0
    caches = {n: np.zeros(shape, np.float32) for n, shape in least.items() if n.startswith("past")}
    for name in (name for name in caches if ".encoder." in name):
        caches[name] = rng.normal(size=(*least[name][:2], 30, least[name][3])).astype(np.float32)
    for length in (PROMPT, *[1] * STEPS):
        feeds = caches | {
            "input_ids": rng.integers(0, 16, (1, length)),
            "position_ids": np.arange(done, done + length)[None],
            "attention_mask": np.ones((1, done + length), np.int64),
            "encoder_attention_mask": np.ones((1, 30), np.int64),
        }
        outputs = run({name: feeds[name] for name in least})
        fed_back = {name.replace("present", "past_key_values"): a for name, a in outputs.items()}
        caches, done = {name: fed_back.get(name, a) for name, a in caches.items()}, done + length
        yield outputs


def decode(path: Path, **options: Any) -> tuple[onnxfix.Result, list[float]]:
    """The result of `apply`, and the engine's error in each call, at its worst output."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = Path(folder) / "fixed.onnx"
        result = onnxfix.apply(path, fixed, **options)
        if result.next_command is None:
            return result, []
        shapes, file = printed_profile(result.next_command), ModelFile(fixed, load(fixed))
        least = {name: rows[0] for name, rows in shapes.items()}
        session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        expected = generate(lambda f: dict(zip(names, session.run(None, f), strict=True)), least)
        plan = plan_build(file.model, Profile(shapes), tf32="--noTF32" not in result.next_command)
        with open_tensorrt(Settings(tensorrt_python=options.get("tensorrt_python"))) as tensorrt:
            tensorrt.build(file, plan)
            calls = zip(expected, generate(tensorrt.run, least), strict=True)
            return result, [max(_error(want[n], got[n]) for n in want) for want, got in calls]


def _error(expected: np.ndarray, actual: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tensorrt-python", type=Path)
    options = vars(parser.parse_args())
    result, errors = decode(options.pop("model"), **options)
    proof = result.verification
    print(proof.tensorrt, "level", proof.level, "exit", result.exit_code)
    print(*(step.detail for step in proof.steps), *proof.notes, sep="\n")
    print("errors:", *(f"{error:.1e}" for error in errors))


if __name__ == "__main__":
    main()

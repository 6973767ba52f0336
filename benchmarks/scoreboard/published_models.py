"""Piper, as its authors published it, with trained weights."""

import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def write(architecture: str, path: Path) -> None:
    """It also writes a sample that turns the noise off, since random outputs cannot be compared."""
    shutil.copyfile(hf_hub_download(*_VOICE), path)
    phonemes = np.zeros((1, 41), np.int64)
    phonemes[0, ::2] = [1, *np.random.default_rng(0).integers(14, 39, 19), 2]
    np.savez(
        path.with_suffix(".npz"),
        input=phonemes,
        input_lengths=np.array([phonemes.size]),
        scales=np.array([0, 1, 0], np.float32),
    )

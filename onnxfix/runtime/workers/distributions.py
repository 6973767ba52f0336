"""Which TensorRT packages an interpreter has. None is imported, as that can need a driver."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import re
from pathlib import Path


def package_version(module: str) -> str | None:
    """`module` is `tensorrt` or `tensorrt_rtx`."""
    for suffix in ("", "_cu13", "_cu12", "_cu11"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(module + suffix)
    # A package that was linked or copied into an environment has no metadata there.
    spec = importlib.util.find_spec(module)
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    found = re.search(rb"^__version__ = ['\"](\d+\.[\d.]+)", Path(spec.origin).read_bytes(), re.M)
    return found[1].decode() if found else None

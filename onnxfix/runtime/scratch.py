"""Temporary model files."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxfix.errors import InputError


class Scratch:
    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, itertools.count()

    def new_path(self) -> Path:
        """A place for a model, in a folder of its own so that its weights go with it."""
        folder = self._folder / str(next(self._numbers))
        try:
            folder.mkdir()
        except OSError as error:
            raise InputError(f"cannot write in {self._folder}: {error.strerror}") from None
        return folder / "model.onnx"

    @staticmethod
    def remove(path: Path) -> None:
        shutil.rmtree(path.parent, ignore_errors=True)


@contextmanager
def scratch_space() -> Iterator[Scratch]:
    """Under TMPDIR. It needs room for two copies of the model."""
    with tempfile.TemporaryDirectory(prefix="onnxfix-", ignore_cleanup_errors=True) as folder:
        yield Scratch(Path(folder))

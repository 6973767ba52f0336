"""Shows on stderr what a run is doing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from onnxfix import progress
from onnxfix.report.terminal import line, make_console


@contextmanager
def showing_progress(model: Path, has_spinner: bool = True) -> Iterator[None]:
    """A terminal gets a spinner. The steps of a search get a line each, in a log too."""
    console, started = make_console(stderr=True), time.monotonic()
    spinner = console.status(line(model.name)) if has_spinner and console.is_terminal else None

    def show(step: str) -> None:
        if spinner is not None:
            spinner.update(line(f"{model.name}: {step}"))
        if progress.is_narrated():
            console.print(
                line((f"{model.name} [{time.monotonic() - started:.0f} s] {step}", "dim"))
            )

    with spinner or nullcontext(), progress.listening(show):
        yield

"""Samples from the `load_data()` of a user's script, as in Polygraphy."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxfix.errors import InputError, first_line
from onnxfix.scripts import import_script

_END = object()


def loaded_samples(path: Path) -> Iterator[Mapping[str, Any]]:
    with _running(path):
        load_data = getattr(import_script(path), "load_data", None)
        if not callable(load_data):
            raise InputError(f"{path} has no function load_data()")
        made = load_data()
        if isinstance(made, Mapping) or not hasattr(made, "__iter__"):
            raise InputError(f"{path}: load_data() must yield dicts, or return a list of them")
        samples = iter(made)
    while True:
        with _running(path):
            if (sample := next(samples, _END)) is _END:
                return
            if not isinstance(sample, Mapping):
                raise InputError(
                    f"{path}: load_data() gave a {type(sample).__name__}, and not a dict from "
                    "input names to arrays"
                )
            # A copy, since a loader may fill one buffer again and again.
            arrays = {name: np.asarray(array).copy() for name, array in sample.items()}
        yield arrays


@contextlib.contextmanager
def _running(path: Path) -> Iterator[None]:
    """The script may import its neighbours, and what it prints stays out of a report."""
    sys.path.insert(0, folder := str(path.absolute().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{path}: load_data() raised {cause}") from None
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)

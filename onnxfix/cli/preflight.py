"""Compares the outputs of a whole command line with its inputs, before any job starts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from onnxfix.api.overlap import Input, Output, inputs_of, refuse_overlaps
from onnxfix.cli.batch import Job
from onnxfix.config import config_files
from onnxfix.errors import InputError


def refuse_overlaps_in(jobs: Sequence[Job], reports: Sequence[Path]) -> None:
    outputs = [output for job in jobs for output in _outputs(job)]
    outputs += [Output(path, "--report") for path in reports]
    refuse_overlaps(outputs, (item for job in jobs for item in _inputs(job)))


def _outputs(job: Job) -> list[Output]:
    if job.verb == "apply":
        from onnxfix.api.applying import outputs_of_apply

        return outputs_of_apply(job.model, *job.arguments, **job.keywords)
    if job.verb == "diagnose":
        from onnxfix.api.diagnosing import outputs_of_diagnose

        return outputs_of_diagnose(**job.keywords)
    return []


def _inputs(job: Job) -> Iterator[Input]:
    options = job.flags
    with suppress(InputError):  # the job reports a bad config file
        options = job.options()
    yield from inputs_of([job.model, *(job.arguments if job.verb != "apply" else ())], options)
    named = job.flags.get("config")
    for path in [named] if named else (*config_files(job.model.parent), *config_files(Path())):
        yield Input(path, "the config file")

"""Runs a verb over many models, so that one's failure does not stop the others."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnxfix
from onnxfix.cli.progress import showing_progress
from onnxfix.cli.signals import unwind
from onnxfix.config import options_for
from onnxfix.errors import InputError, first_line
from onnxfix.formats import MODEL_SUFFIXES, foreign_format
from onnxfix.results import Result


@dataclass(frozen=True)
class Job:
    verb: str
    model: Path
    flags: Mapping[str, Any]
    """The options given on the command line, with `config` and `no_config`."""
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def options(self) -> dict[str, Any]:
        """The config file's, with the flags on top."""
        flags = {name: value for name, value in self.flags.items() if value not in (None, ())}
        config, no_config = flags.pop("config", None), flags.pop("no_config", False)
        return ({} if no_config else options_for(self.model, config)) | flags


def find_models(paths: Sequence[Path], output_dir: Path | None = None) -> list[Path]:
    """A folder stands for the models in and below it, but for hidden ones and earlier results."""
    models = []
    for path in paths:
        if not os.path.isdir(path) or foreign_format(path):
            models.append(path)
            continue
        found = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in MODEL_SUFFIXES
            and not file.is_dir()
            and (output_dir is None or file.parent == path or not _is_in(file, output_dir))
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if not found:
            raise InputError(f"{path}: the folder holds no .onnx or .onnxtxt file")
        models += found
    return list(dict.fromkeys(models))


def _is_in(file: Path, folder: Path) -> bool:
    return file.parent.resolve() == folder.resolve()


def destinations(
    models: Sequence[Path], output: Path | None, output_dir: Path | None
) -> dict[Path, Path | None]:
    """Where each model goes; None for in place."""
    if output is not None and len(models) > 1:
        raise InputError(f"-o takes one model, and there are {len(models)}: use --output-dir")
    if output_dir is None:
        return dict.fromkeys(models, output)
    taken: dict[Path, Path] = {}
    for model in models:
        place = output_dir / f"{model.stem}.onnx"
        if taken.setdefault(place, model) != model:
            raise InputError(f"{taken[place]} and {model} would both be written to {place}")
    return {model: place for place, model in taken.items()}


def run_jobs(jobs: Sequence[Job], parallel: int) -> Iterator[Result]:
    """Each job's result, in order."""
    if parallel > 1 and len(jobs) > 1:
        yield from _in_parallel(jobs, min(parallel, len(jobs)))
        return
    for job in jobs:
        with showing_progress(job.model):
            result = run_job(job)
        yield result


def run_job(job: Job) -> Result:
    try:
        options = job.options()
        return getattr(onnxfix, job.verb)(job.model, *job.arguments, **job.keywords, **options)
    except InputError as error:
        message = str(error)
    except MemoryError:
        message = "there is not enough memory"
    except OSError as error:
        message = f"{error.filename or job.model}: {error.strerror or error}"
    except Exception as error:
        if os.environ.get("ONNXFIX_DEBUG"):
            raise
        message = (
            f"onnxfix failed on it with {type(error).__name__}: {first_line(error)}. "
            "If the model is valid this is a bug; ONNXFIX_DEBUG=1 shows where"
        )
    if not any(str(path) in message for path in (job.model, *job.arguments) if path):
        message = f"{job.model}: {message}"
    return Result(command=job.verb, model=str(job.model), error=message, exit_code=2)


def _in_parallel(jobs: Sequence[Job], count: int) -> Iterator[Result]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor
    from concurrent.futures.process import BrokenProcessPool

    getattr(onnxfix, jobs[0].verb)  # imported before forking, so that start-up is paid once
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(count, context, initializer=_follow_parent)
    try:
        for job, future in [(job, pool.submit(_run_until_terminated, job)) for job in jobs]:
            try:
                yield future.result()
            except BrokenProcessPool:
                yield run_job(job)  # a worker was killed, most likely for its memory
    except BaseException:
        for process in multiprocessing.active_children():
            process.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """The parent decides what Ctrl-C means, and a killed parent must leave no orphan."""
    import multiprocessing

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _run_until_terminated(job: Job) -> Result:
    """SIGTERM unwinds the job, which removes its temporary files, and then ends the process."""
    try:
        signal.signal(signal.SIGTERM, unwind)
        with showing_progress(job.model, has_spinner=False):
            return run_job(job)
    except KeyboardInterrupt:
        os._exit(1)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

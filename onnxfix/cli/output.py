"""Prints results and writes the reports."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxfix.cli.batch import Job, run_jobs
from onnxfix.cli.preflight import refuse_overlaps_in
from onnxfix.errors import InputError
from onnxfix.files import atomic_write, link_notes, prepare_destination
from onnxfix.report.annotations import render_github, render_sarif
from onnxfix.report.json import render_json
from onnxfix.report.terminal import (
    make_console,
    print_error,
    print_note,
    print_result,
    print_totals,
)
from onnxfix.results import Result
from onnxfix.settings import make_settings

Renderer = Callable[[Sequence[Result]], str]

FORMATS: dict[str, Renderer] = {"json": render_json, "sarif": render_sarif, "github": render_github}


def _render_html(results: Sequence[Result]) -> str:
    from onnxfix.report.html import render_html

    return render_html(results)


_REPORTS: dict[str, Renderer] = {".json": render_json, ".html": _render_html}


def run_and_report(
    jobs: Sequence[Job], parallel: int, reports: Sequence[Path], format: str = "text"
) -> int:
    """Returns the worst exit status."""
    for path in reports:
        if path.suffix.lower() not in _REPORTS:
            raise InputError(f"--report {path}: the name must end in {' or '.join(_REPORTS)}")
    refuse_overlaps_in(jobs, reports)
    for path in reports:
        prepare_destination(path)
    console = make_console()
    results = []
    for result in run_jobs(jobs, parallel):
        results.append(result)
        if format == "text":
            print_result(result, console)
        elif result.error is not None:
            print_error(result.error)
    if format != "text":
        sys.stdout.write(FORMATS[format](results))
    elif len(results) > 1:
        print_totals(results, console)
    if any(path.suffix.lower() == ".html" for path in reports):
        _add_figures(jobs, results)
    for path in reports:
        notes = link_notes(path)
        with atomic_write(path) as file:
            file.write(_REPORTS[path.suffix.lower()](results).encode(errors="replace"))
        for note in notes:
            print_note(note)
    return max(result.exit_code for result in results)


def _add_figures(jobs: Sequence[Job], results: Sequence[Result]) -> None:
    from onnxfix.api.illustrating import illustrate

    for job, result in zip(jobs, results, strict=True):
        if result.error is None:
            result._figures = illustrate(result, make_settings(job.options()))

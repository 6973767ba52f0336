"""The commands. Heavy imports wait until one runs, so that --help is instant."""

import gc
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from onnxfix.cli import options
from onnxfix.cli.signals import unwind
from onnxfix.errors import InputError
from onnxfix.version import __version__

_INTERRUPTED = 130

models_argument = click.argument(
    "models", nargs=-1, required=True, type=options.PATH, metavar="MODEL..."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="onnxfix")
def cli() -> None:
    """Fix ONNX models for TensorRT, and prove the result.

    Exit status: 0, clean or fixed; 1, findings remain or verification failed; 2, bad input.
    """


@cli.command()
@models_argument
@click.option("-o", "--output", type=options.PATH, help="Write the fixed model here.")
@click.option("--output-dir", type=options.PATH, help="Write each model to DIR/STEM.onnx.")
@click.option("--in-place", is_flag=True, help="Overwrite each model that needs a change.")
@options.declared
@options.jobs
@options.files
def apply(
    models: tuple[Path, ...],
    output: Path | None,
    output_dir: Path | None,
    in_place: bool,
    jobs: int,
    report: tuple[Path, ...],
    **flags: Any,
) -> int:
    """Fix models, verify them, and say what changed."""
    from onnxfix.cli.batch import Job, destinations, find_models
    from onnxfix.cli.output import run_and_report

    if [output is not None, output_dir is not None, in_place].count(True) != 1:
        raise click.UsageError("give exactly one of -o FILE, --output-dir DIR and --in-place")
    places = destinations(find_models(models, output_dir), output, output_dir)
    work = [
        Job("apply", model, flags, [to], {"in_place": in_place}) for model, to in places.items()
    ]
    return run_and_report(work, jobs, report)


@cli.command()
@models_argument
@click.option("--format", type=click.Choice(["text", "json", "sarif", "github"]), default="text")
@options.declared
@options.jobs
@options.files
def check(
    models: tuple[Path, ...], format: str, jobs: int, report: tuple[Path, ...], **flags: Any
) -> int:
    """List the faults in models. Writes and runs nothing."""
    from onnxfix.cli.batch import Job, find_models
    from onnxfix.cli.output import run_and_report

    return run_and_report(
        [Job("check", m, flags) for m in find_models(models)], jobs, report, format
    )


@cli.command()
@click.argument("original", type=options.PATH)
@click.argument("candidate", type=options.PATH)
@options.declared
@options.files
def verify(original: Path, candidate: Path, report: tuple[Path, ...], **flags: Any) -> int:
    """Prove that CANDIDATE computes what ORIGINAL does."""
    from onnxfix.cli.batch import Job
    from onnxfix.cli.output import run_and_report

    return run_and_report([Job("verify", original, flags, [candidate])], 1, report)


@cli.command()
@click.argument("model", type=options.PATH)
@click.option("--against", type=options.PATH, help="Compare with this model, not with an engine.")
@click.option(
    "--repro", type=options.PATH, help="Write the smallest model that fails here, with its inputs."
)
@options.declared
@options.files
def diagnose(
    model: Path, against: Path | None, repro: Path | None, report: tuple[Path, ...], **flags: Any
) -> int:
    """Find the first node at which the engine goes wrong, and why.

    MODEL is examined as it is. With no GPU, its build and its simulated precision are.
    """
    from onnxfix.cli.batch import Job
    from onnxfix.cli.output import run_and_report

    return run_and_report([Job("diagnose", model, flags, [against], {"repro": repro})], 1, report)


@cli.command()
@click.argument("model", type=options.PATH)
@options.declared
@options.files
def inspect(model: Path, report: tuple[Path, ...], **flags: Any) -> int:
    """Show the engine's bindings, layers and fusions."""
    from onnxfix.cli.batch import Job
    from onnxfix.cli.output import run_and_report

    return run_and_report([Job("inspect", model, flags)], 1, report)


@cli.command()
@click.argument("name", required=False)
def rules(name: str | None) -> None:
    """List the rules, or explain one with a before and after."""
    from onnxfix.report.rules import explain_rule, list_rules

    click.echo(list_rules() if name is None else explain_rule(name))


@cli.command()
@options.declared
def doctor(**flags: Any) -> None:
    """Say which TensorRT, onnxruntime and GPU were found, and what each allows."""
    from onnxfix.api.doctor import examine
    from onnxfix.report.doctor import print_components
    from onnxfix.settings import make_settings

    print_components(examine(make_settings(flags)))


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        return cli.main(arguments, prog_name="onnxfix", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return 2
    except InputError as error:
        from onnxfix.report.terminal import print_error

        print_error(str(error))
        return 2
    except (click.Abort, KeyboardInterrupt):
        return _INTERRUPTED


def main() -> None:
    signal.signal(signal.SIGTERM, unwind)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # A graph is millions of objects that live to the end, so looking for garbage is wasted time.
    gc.set_threshold(200_000)
    status = run()
    # Freezing makes the exit quicker, but onnxsim reports what is never freed as a leak.
    if "onnxsim" not in sys.modules:
        gc.freeze()
    sys.exit(status)

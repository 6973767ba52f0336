"""The flags that commands share. An absent flag leaves the config file's value."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from onnxfix.settings import OPTIONS

PATH = click.Path(path_type=Path, readable=False)

jobs = click.option(
    "-j", "--jobs", type=click.IntRange(min=1), default=1, help="Models in parallel."
)
_FILES = (
    click.option("--report", type=PATH, multiple=True, help="Also write FILE.json or FILE.html."),
    click.option("--config", type=PATH, help="Read settings from this file."),
    click.option("--no-config", is_flag=True, help="Read no config file."),
)


def declared(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the options that name it."""
    for name, option in reversed(OPTIONS.items()):
        if command.__name__ in option.commands:
            command = _flag(name)(command)
    return command


def files(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag in reversed(_FILES):
        command = flag(command)
    return command


def _flag(name: str) -> Callable[[Any], Any]:
    option, spelled = OPTIONS[name], name.replace("_", "-")
    kind = option.kind
    if kind.word is bool:
        return click.option(f"--{spelled}/--no-{spelled}", default=None, help=option.help)
    word = click.Choice(kind.choices) if kind.choices else PATH if kind.word is Path else kind.word
    return click.option(
        f"--{spelled}", type=word, multiple=kind.repeats, metavar=option.metavar, help=option.help
    )

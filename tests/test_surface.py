"""What programs are written against. A line of stored/surface.txt may be added, never changed."""

import dataclasses
import enum
import inspect
import typing

import onnxfix
import onnxfix.rules
from onnxfix.catalog import entries
from onnxfix.cli.commands import cli
from onnxfix.rewrite.discovery import select_rules
from onnxfix.settings import Settings
from tests.support import ROOT

PROMISED = (ROOT / "tests" / "stored" / "surface.txt").read_text("utf-8").splitlines()


def call(function):
    """The names, kinds and defaults of its parameters."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def members(kind):
    if issubclass(kind, enum.Enum):
        return [f"{member.name} = {member.value}" for member in kind]
    own = [base for base in kind.__mro__ if base.__module__.startswith("onnxfix")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return [
        f"{name}{call(member)}" if inspect.isfunction(member := getattr(kind, name, None)) else name
        for name in sorted(names)
        if not name.startswith("_")
    ]


def python_names():
    for module in (onnxfix, onnxfix.rules):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield f"{path}{call(item)}" if inspect.isfunction(item) else path
            if inspect.isclass(item):
                yield from (f"{path}.{member}" for member in members(item))
    (keywords,) = typing.get_args(inspect.get_annotations(inspect.unwrap(onnxfix.check))["options"])
    yield from (f"keyword {name}" for name in inspect.get_annotations(keywords))
    yield from (f"context.settings.{field.name}" for field in dataclasses.fields(Settings))


def flags():
    for verb, command in cli.commands.items():
        for flag in command.params:
            choices = "|".join(getattr(flag.type, "choices", ()))
            words = [*flag.opts, *flag.secondary_opts, choices, "..." * flag.multiple]
            yield " ".join(filter(None, ["onnxfix", verb, *words]))


def selections():
    named = {line.split()[1] for line in PROMISED if line.startswith("--select")}
    for family in sorted(named | {entry.family for entry in entries()}):
        for rule in sorted(select_rules(Settings(select=(family,))), key=lambda rule: rule.name):
            if rule.name != "raise-opset" or family == "structure":  # every selection implies it
                yield f"--select {family} {rule.name}{' (unsafe)' * rule.unsafe}"


def surface():
    return [*python_names(), *flags(), *selections()]


def test_every_promise_is_kept():
    kept = {*surface(), *(flag.removesuffix(" ...") for flag in flags())}  # it may be given once
    assert not set(PROMISED) - kept


def test_nothing_becomes_public_by_accident():
    assert not set(surface()) - set(PROMISED)

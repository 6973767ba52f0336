"""Finds the built-in rules and chooses the ones to run."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

from onnxfix.catalog import rule_modules
from onnxfix.errors import InputError, did_you_mean
from onnxfix.rewrite.custom import Simplify, load_rule_file
from onnxfix.rewrite.rule import Rule
from onnxfix.settings import Settings

RAISE_OPSET = "raise-opset"
UNSUPPORTED = "unsupported"
"""The name on findings about nodes that the target refuses and no rule knows."""
CLASSIC_PORTABILITY = "classic-portability"
"""The name on warnings about what classic TensorRT would refuse, under an assumed target."""
FP16_HAZARD = "fp16-hazard"
"""The name on findings that come from a model's ranges, and not from a rule."""
DECLARED_SHAPES = "declared-shapes"
"""The name on warnings that the rewrites rely on what the model only declares."""
INVALID_ONNX = "invalid-onnx"
"""The name on the finding that ONNX's checker refuses the model."""


@functools.cache
def builtin_rules() -> tuple[Rule, ...]:
    modules = (importlib.import_module(name) for name in rule_modules())
    rules = (rule for module in modules for rule in rules_in(module))
    return tuple(sorted(rules, key=lambda rule: (rule.stage, rule.name)))


def rules_in(module: ModuleType) -> list[Rule]:
    """An instance of each named rule that a module defines."""
    return [
        member()
        for member in vars(module).values()
        if isinstance(member, type)
        and issubclass(member, Rule)
        and member.__module__ == module.__name__
        and "name" in vars(member)
    ]


def family(rule: Rule) -> str | None:
    """The folder that a built-in rule is in, which --select and --ignore accept too."""
    package, _, rest = type(rule).__module__.partition(".")
    return rest.partition(".")[0].replace("_", "-") if package == "onnxfix_rules" else None


def select_rules(settings: Settings) -> list[Rule]:
    """The rules to run, in order: onnxsim, the user's, then the built-in ones, stage by stage."""
    custom: list[Rule] = [Simplify()] if settings.simplify else []
    for path in settings.rule:
        custom += load_rule_file(path, rules_in)
    builtin = builtin_rules()
    _check_names([*custom, *builtin], settings)
    # What a selected rule needs is implied, and so are the rules that the user supplied.
    implied = {RAISE_OPSET: True, "name-outputs": settings.rename, "barrier": settings.barrier}
    wanted = {*settings.select, *(name for name, needed in implied.items() if needed)}
    chosen = [rule for rule in builtin if not settings.select or {rule.name, family(rule)} & wanted]
    kept = (r for r in (*custom, *chosen) if not {r.name, family(r)} & set(settings.ignore))
    return sorted(kept, key=lambda rule: rule.stage)


def _check_names(rules: Sequence[Rule], settings: Settings) -> None:
    names = [rule.name for rule in rules]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two rules are called {repeated[0]!r}; rename one")
    known = {
        *names,
        *filter(None, map(family, rules)),
        UNSUPPORTED,
        CLASSIC_PORTABILITY,
        FP16_HAZARD,
        DECLARED_SHAPES,
        INVALID_ONNX,
    }
    for name in (*settings.select, *settings.ignore):
        if name not in known:
            raise InputError(f"there is no rule {name!r}.{did_you_mean(name, known)}")

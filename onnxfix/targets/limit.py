"""Uses of an operator that a release refuses or computes wrongly."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import operator, schema
from onnxfix.targets import limits
from onnxfix.targets.target import Target

MISSING_OPERATOR = "missing-operator"
ANY_OPERATOR = "*"
BUILDS = "nothing but the builds that `run_on` names"
"""The source of a limit that is written nowhere."""


@dataclass(frozen=True, kw_only=True)
class Limit:
    """One restriction. Every module in `targets/limits/` lists some in `LIMITS`."""

    name: str
    operators: Collection[str]
    releases: str = "all"
    """The releases that have it, such as `8.5-10.1, rtx`."""
    reason: str
    """Follows the release's name: `has no antialiasing`."""
    source: str = "the operator's importer in onnx-tensorrt"
    """The default stands for those of `releases` that lie from 8.5 to 10.1."""
    run_on: str = ""
    """The releases whose builder or engine showed it. For the others it was only read."""
    applies: Callable[[ir.Node], object] = lambda node: True
    """Raising `Declined`, as `parameter` does for a run-time value, counts as false."""
    silent: bool = False
    """The engine builds, and computes something else."""
    at_end: bool = False
    """Only a finished model is judged by it, because lowering the opset lifts it."""
    fp32_only: bool = False
    """With --precision, only the converted model is judged by it."""
    advice: str = "Change the model to avoid it, or write a TensorRT plugin."


def violations(node: ir.Node, target: Target, finished: bool = False) -> list[Limit]:
    """Every reason why `target` would refuse `node` or get it wrong."""
    if schema(node) is None and target.has_plugin(node.op_type):
        return []
    name = operator(node)
    due = (limit for limit in _limits_on(name, target) if finished or not limit.at_end)
    found = [limit for limit in due if _applies(limit, node)]
    if not target.has_operator(name) and node.op_type not in target.plugins:
        found.append(_missing(name, node.op_type))
    return sorted(found, key=lambda limit: limit.name != MISSING_OPERATOR)


@functools.cache
def all_limits() -> tuple[Limit, ...]:
    modules = pkgutil.iter_modules(limits.__path__, f"{limits.__name__}.")
    return tuple(limit for found in modules for limit in importlib.import_module(found.name).LIMITS)


@functools.cache
def _limits_on(name: str, target: Target) -> list[Limit]:
    return [
        limit
        for limit in all_limits()
        if {name, ANY_OPERATOR} & set(limit.operators) and target.includes(limit.releases)
    ]


def _applies(limit: Limit, node: ir.Node) -> bool:
    try:
        return bool(limit.applies(node))
    except Declined:
        return False


@functools.cache
def _missing(name: str, op_type: str) -> Limit:
    return Limit(
        name=MISSING_OPERATOR,
        operators=(name,),
        reason=f"has no {name} operator",
        source="onnxfix.targets.operators",
        advice="Replace it in the source model, compute it outside the engine, or provide a "
        f"TensorRT plugin and pass --plugin {op_type}.",
    )

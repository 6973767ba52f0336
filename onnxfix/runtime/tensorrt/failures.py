"""Turns TensorRT's complaints into a node and a cause."""

import re
from typing import Any, Literal

import onnx_ir as ir

from onnxfix.graph import label, operator, origin, walk
from onnxfix.runtime.worker import NO_ANSWER, WorkerDied, WorkerError
from onnxfix.targets import Target
from onnxfix.targets.limit import violations

Phase = Literal["parser", "builder", "engine"]

_TELLING_WORDS = 4
# Without a GPU, good builds log these too.
_NOISE = re.compile(r"CUDA|[Cc]uda|While parsing node|--- (Begin|End) node|^input: |^output: ")
_BOILERPLATE = re.compile(
    r"\[?\w+\.(cpp|cc|hpp|h)(::\w+::\d+\]|:\d+:(\w+\]|)|:\d+)|In function \w+:|\[\d+\]|ERROR:"
    r"|Error Code:? \d+:|\w+::\w+:|(Internal|API Usage) Error|Assertion failed:( .*? &&)?"
    r"|\b[A-Z]+(_[A-Z]+)+:|\bIn \w+ at \S+"
)


class EngineFailure(Exception):
    """TensorRT refused the model, crashed or hung. `said` is its own first complaint."""

    def __init__(self, phase: Phase, message: str, said: str, node: ir.Node | None = None) -> None:
        super().__init__(message)
        self.phase, self.said, self.node, self.needs_gpu = phase, said, node, False
        words = (word for word in said.split() if re.fullmatch(r"[A-Za-z]+", word))
        raised_at = re.findall(r"\w+\.(?:cpp|h):\d+", said)
        self.kind = (phase, *(raised_at or list(words)[:_TELLING_WORDS]))
        """What stays the same when the same fault shows in a smaller model."""
        self.is_hang = said.startswith(NO_ANSWER)


def refusal_in(reply: dict[str, Any], model: ir.Model, builder: Target) -> EngineFailure:
    """From the worker's reply to a parse or a build that did not succeed."""
    errors, log = reply["parser_errors"], reply["log"]
    parser_said = [error["text"] for error in errors[:1]]
    texts = map(_clean, parser_said + [line for line in log if not _NOISE.search(line)])
    cause = next((text for text in texts if text.lower() not in ("", "false", "true")), None)
    node = _parsed_node(errors[0], model) if errors else _node_named_in(log, model)
    if node is None and not errors:
        node = _first_refused(model, builder)
    cause = (node and _refusal(node, builder)) or cause or _signature(node)
    said = next(iter(parser_said + [line for line in log if "cuda" not in line.lower()]), "")
    message = cause if node is None else f"{_name(node)}: {cause}"
    failure = EngineFailure("parser" if errors else "builder", message, said, node)
    # Some releases ask the card about itself before they build a quantised model.
    failure.needs_gpu = any("cudaDeviceProfile" in line for line in log[:1])
    return failure


def worker_failure(phase: Phase, error: WorkerError) -> EngineFailure:
    verb = "" if isinstance(error, WorkerDied) else "failed: "
    return EngineFailure(phase, f"the {phase} {verb}{error}", str(error))


def builder_failure(error: WorkerError, model: ir.Model, builder: Target) -> EngineFailure:
    """A crash names no node, so the first one that breaks a known limit is suspected."""
    failure = worker_failure("builder", error)
    if not isinstance(error, WorkerDied) or (node := _first_refused(model, builder)) is None:
        return failure
    message = f"{failure}, probably at {_name(node)}: {_refusal(node, builder)}"
    return EngineFailure("builder", message, str(error), node)


def known_failure(model: ir.Model, builder: Target, target: Target) -> EngineFailure | None:
    """What would come of a build, by a limit of both releases that was seen in a real one."""
    for node in walk(model.graph):
        for limit in violations(node, builder):
            is_seen = not limit.silent and limit.run_on and builder.includes(limit.run_on)
            if is_seen and limit in violations(node, target):
                message = f"{_name(node)}: {builder} {limit.reason}, so no build was started"
                return EngineFailure("builder", message, limit.reason, node)
    return None


def _first_refused(model: ir.Model, builder: Target) -> ir.Node | None:
    return next((node for node in walk(model.graph) if _refusal(node, builder)), None)


def _name(node: ir.Node) -> str:
    where = f" ({source})" if (source := origin(node)) else ""
    return f"{operator(node)} node {label(node)!r}{where}"


def _refusal(node: ir.Node, builder: Target) -> str | None:
    refusals = (limit for limit in violations(node, builder) if not limit.silent)
    return next((f"{builder} {limit.reason}" for limit in refusals), None)


def _signature(node: ir.Node | None) -> str:
    if node is None:
        return "TensorRT gives no reason"
    types = (f"{value.dtype}{value.shape or ''}" for value in node.inputs if value is not None)
    settings = ", ".join(node.attributes) or "none"
    return f"TensorRT refuses this use of it (inputs {', '.join(types)}; attributes {settings})"


def _parsed_node(error: dict[str, Any], model: ir.Model) -> ir.Node | None:
    if error["name"]:
        return next((node for node in walk(model.graph) if node.name == error["name"]), None)
    return model.graph[error["index"]] if 0 <= error["index"] < len(model.graph) else None


def _node_named_in(log: list[str], model: ir.Model) -> ir.Node | None:
    """A fused group is named after its first and last node, which says least."""
    text = "\n".join(log)
    for part in (re.sub(r"\{ForeignNode\[.*?\]\}", "", text), text):
        words = {word.rstrip(":.") for word in re.split(r"[\s\[\]{}(),'\"+]|\.\.\.", part)}
        if named := next((n for n in walk(model.graph) if n.name and n.name in words), None):
            return named
    return None


def _clean(text: str) -> str:
    text = text.partition("Cuda Runtime (")[0] if "cudaError 35" in text else text
    return " ".join(_BOILERPLATE.sub("", text).split()).strip(' ":()')[:400]

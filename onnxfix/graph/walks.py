"""Walks along a graph's edges that visit nothing twice and do not recurse.

A question that every node asks about its ancestors would cost the square of a chain's length.
So inside `remembering()` the searches share their answers.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir

from onnxfix.graph.traits import SIZE_READERS
from onnxfix.graph.values import producer

Item = TypeVar("Item")
Step = Callable[[ir.Value], Iterable[ir.Value | None]]
Link = Callable[[ir.Value], ir.Value | None]
Test = Callable[[ir.Value], object]
_Answers = dict[ir.Value, ir.Value | None]


@dataclass
class _Memory:
    backward: dict[Hashable, _Answers] = field(default_factory=lambda: defaultdict(dict))
    other: dict[Hashable, Any] = field(default_factory=dict)


_MEMORY: ContextVar[_Memory | None] = ContextVar("memory", default=None)


def reach(
    starts: Iterable[Item | None],
    step: Callable[[Item], Iterable[Item | None]],
    seen: set[Item] | None = None,
) -> Iterator[Item]:
    """`starts` and all that `step` leads to, each once. Walks that share `seen` do not overlap."""
    seen = set() if seen is None else seen
    pending = list(starts)
    while pending:
        if (item := pending.pop()) is not None and item not in seen:
            seen.add(item)
            yield item
            pending.extend(step(item))


def sources_of(value: ir.Value) -> Sequence[ir.Value | None]:
    node = value.producer()
    return () if node is None else node.inputs


def data_sources_of(value: ir.Value) -> Sequence[ir.Value | None]:
    """Those whose elements count, and not only their shapes."""
    return () if producer(value, *SIZE_READERS) else sources_of(value)


def results_of(value: ir.Value) -> Iterable[ir.Value]:
    return (result for reader in value.consumers() for result in reader.outputs)


def search_back(start: ir.Value | None, step: Step, wanted: Test) -> ir.Value | None:
    """The first `wanted` value among `start` and what `step` leads to, towards the inputs.

    Answers are filed under the two functions, so pass the same objects each time.
    """
    return _search(start, step, wanted, _memory().backward[step, wanted])


def search_ahead(start: ir.Value | None, step: Step, wanted: Test) -> ir.Value | None:
    """As `search_back`, for a `step` that leads towards the outputs."""
    return _search(start, step, wanted, remembered().setdefault((step, wanted), {}))


def end_of(value: ir.Value | None, previous: Link) -> ir.Value | None:
    """Where a chain towards the inputs ends: the first value with no `previous` one."""
    return search_back(value, *_to_the_end(previous))


def behind(value: ir.Value | None, *operators: str) -> ir.Value | None:
    """The value that enters a run of these operators, each by its first input."""
    return end_of(value, _first_input_of(operators))


@contextmanager
def remembering() -> Iterator[None]:
    """Whoever edits the graph in here calls `forget` or `forget_all`."""
    token = _MEMORY.set(_Memory())
    try:
        yield
    finally:
        _MEMORY.reset(token)


def remembered() -> dict[Hashable, Any]:
    """A cache for other facts about the graph. `forget_all` empties it."""
    return _memory().other


def forget(values: Iterable[ir.Value]) -> None:
    """Drop what was found by way of `values`, which are about to be replaced."""
    tables = _memory().backward.values()

    def results_if_known(value: ir.Value) -> Iterable[ir.Value]:
        known = [answers.pop(value) for answers in tables if value in answers]
        return results_of(value) if known else ()

    for _ in reach(values, results_if_known):
        pass


def forget_all() -> None:
    _memory().backward.clear()
    _memory().other.clear()


def _memory() -> _Memory:
    return _MEMORY.get() or _Memory()


def _search(start: ir.Value | None, step: Step, wanted: Test, answers: _Answers) -> ir.Value | None:
    path: list[ir.Value] = []
    choices = [iter([start])]
    while choices:
        for value in choices[-1]:
            if value is None:
                continue
            is_new = value not in answers
            if is_new:
                answers[value] = value if wanted(value) else None
            if answers[value] is not None:
                answers.update(dict.fromkeys(path, answers[value]))
                return answers[value]
            if is_new:
                path.append(value)
                choices.append(iter(step(value)))
                break
        else:
            del choices[-1], path[-1:]
    return None


@functools.cache
def _to_the_end(previous: Link) -> tuple[Step, Test]:
    return lambda value: [previous(value)], lambda value: previous(value) is None


@functools.cache
def _first_input_of(operators: tuple[str, ...]) -> Link:
    return lambda value: (
        next(iter(sources_of(value)), None) if producer(value, *operators) else None
    )

"""Lets long steps say what they are doing, to whoever listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("progress", default=None)
_is_narrated: ContextVar[bool] = ContextVar("narrated", default=False)


def announce(step: str) -> None:
    if (listener := _listener.get()) is not None:
        listener(step)


def is_narrated() -> bool:
    """Whether the step belongs to a search, whose steps are worth a line each in a log."""
    return _is_narrated.get()


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def narrating() -> Iterator[None]:
    token = _is_narrated.set(True)
    try:
        yield
    finally:
        _is_narrated.reset(token)

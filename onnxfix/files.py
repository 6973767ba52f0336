"""Writes files whole or not at all, and keeps the permissions of those that they replace."""

import functools
import operator
import os
import secrets
import stat
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from onnxfix.errors import InputError

Check = Callable[[Path], None]
"""Is given a complete file before it takes its name, and raises to reject it."""


@contextmanager
def atomic_write(
    path: Path, durable: bool = True, check: Check | None = None
) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is complete.

    If `path` is a link, the link is replaced and the file that it leads to is not touched.
    """
    partial = path.with_name(f".onnxfix-{secrets.token_hex(6)}.tmp")
    with naming_failures(path):
        try:
            with create(partial, like=statuses([path])) as file:
                yield file
                flush(file, durable)
            if check is not None:
                check(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def statuses(paths: Iterable[Path]) -> list[os.stat_result]:
    """Those of the files that exist. Another process may be removing one."""
    found = []
    for path in paths:
        with suppress(OSError, ValueError):
            found.append(path.stat())
    return [status for status in found if stat.S_ISREG(status.st_mode)]


def create(path: Path, like: Sequence[os.stat_result]) -> IO[bytes]:
    """Open a new file that nobody may read who could not read each of the files `like`.

    Raises FileExistsError if the name is taken, even by another process at the same moment.
    """
    if not like:
        return path.open("xb")
    mode = functools.reduce(operator.and_, (stat.S_IMODE(status.st_mode) for status in like))
    file = open(path, "xb", opener=functools.partial(os.open, mode=mode & 0o600))  # noqa: SIM115
    try:
        _set_access(path, like[0].st_uid, like[0].st_gid, mode)
    except BaseException:
        file.close()
        path.unlink()
        raise
    return file


def _set_access(path: Path, user: int, group: int, mode: int) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # only a member may choose the group, and only root the owner
            os.chown(path, -1, group)
            os.chown(path, user, -1)
    if path.stat().st_gid != group:  # another group gets no more than everybody had
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    path.chmod(mode)


def flush(file: IO[bytes], durable: bool) -> None:
    file.flush()
    if durable:
        os.fsync(file.fileno())


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Turns a failure of the system to write `path` into an error for the user."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def prepare_destination(path: Path) -> None:
    """Make the folder for `path`, and fail now rather than after the work if it is not writable."""
    with naming_failures(path):
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is a folder or a device, not a file")
        path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is read-only")


def identity(path: Path) -> Hashable:
    """Equal for all spellings of one file and all links to it. The file need not exist."""
    real = str(path)
    try:
        real = os.path.realpath(path)
        status = os.stat(real)
    except (OSError, ValueError):
        return os.path.normcase(real)
    return status.st_dev, status.st_ino


def version(path: Path) -> Hashable:
    """Changes when the file is written to, replaced or removed."""
    return tuple((s.st_ino, s.st_size, s.st_mtime_ns) for s in statuses([path]))


def link_notes(path: Path) -> list[str]:
    """What to tell the user after writing `path`, if it is a link now."""
    if path.is_symlink():
        return [f"{path} was a link and is now a file; {path.readlink()} was not changed"]
    if path.is_file() and path.stat().st_nlink > 1:
        return [f"{path} was a hard link and is now a file of its own; the others were not changed"]
    return []

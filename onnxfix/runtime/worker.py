"""A worker process whose crash or hang becomes an exception."""

import atexit
import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnxfix.errors import InputError
from onnxfix.runtime.workers import channel

_WORKERS = Path(__file__).parent / "workers"
NO_ANSWER = "gave no answer"


class WorkerError(Exception):
    """The library in the worker raised an error."""


class WorkerDied(WorkerError):
    """The worker crashed, or was killed for taking too long."""


class Worker:
    """Starts on first use, and again after it has died."""

    def __init__(self, script: str, python: Path | None = None) -> None:
        self._command = [str(python or sys.executable), str(_WORKERS / script)]
        self._process: subprocess.Popen[bytes] | None = None
        self.environment: dict[str, str] = {}
        self.memo: dict[str, Any] = {}
        """Facts about the current process. They go when it does."""
        self.busy = False

    def start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.stop()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed by stop()
        try:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env=_environment(self.environment),
            )
        except OSError as error:
            raise InputError(f"cannot run {self._command[0]}: {error.strerror}") from None
        self._replies: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=_listen, args=(self._process, self._replies), daemon=True).start()

    def send(self, action: str, **arguments: Any) -> None:
        """Start a request. `receive` must follow before the next."""
        self.start()
        assert self._process is not None and self._process.stdin is not None
        self.busy = True
        with contextlib.suppress(OSError):  # `receive` says how it died
            channel.write(self._process.stdin, (action, arguments))

    def receive(self, timeout: float) -> Any:
        try:
            reply = self._replies.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            self.stop()
            raise WorkerDied(f"{NO_ANSWER} in {timeout:g} s (--timeout sets the limit)") from None
        if reply is None:
            cause = self._cause_of_death()
            self.stop()
            raise WorkerDied(cause)
        self.busy = False
        if reply["spent"]:
            self.stop()
        if "error" in reply:
            raise WorkerError(" ".join(reply["error"].split()))
        return reply["result"]

    def call(self, action: str, timeout: float, **arguments: Any) -> Any:
        self.send(action, **arguments)
        return self.receive(timeout)

    def stop(self) -> None:
        if (process := self._process) is not None:
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):
                assert process.stdin is not None
                process.stdin.close()
            self._stderr.close()
        self._process, self.busy, self.memo = None, False, {}

    def release(self) -> None:
        """Drop what the worker holds, so that it can wait cheaply for the next model."""
        if self.busy or self._process is None:
            self.stop()
            return
        with contextlib.suppress(WorkerError):
            self.call("release", timeout=30)

    def _cause_of_death(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        status = self._process.returncode
        if status is not None and status < 0:
            return f"crashed ({signal.strsignal(-status)})"
        self._stderr.seek(0)
        last_words = self._stderr.read().decode(errors="replace").strip().splitlines()[-1:]
        return f"crashed ({': '.join([f'exit status {status}', *last_words])})"


def _environment(extra: Mapping[str, str]) -> dict[str, str]:
    # The workers import `channel` from their own folder, which PYTHONSAFEPATH would hide.
    return {k: v for k, v in os.environ.items() if k != "PYTHONSAFEPATH"} | dict(extra)


def _listen(process: subprocess.Popen[bytes], replies: queue.Queue[Any]) -> None:
    assert process.stdout is not None
    with process.stdout, contextlib.suppress(EOFError, ValueError, OSError, MemoryError):
        while True:
            replies.put(channel.read(process.stdout))
    replies.put(None)


_idle: dict[tuple[int, str, Path | None], list[Worker]] = {}


@contextlib.contextmanager
def borrow(script: str, python: Path | None = None) -> Iterator[Worker]:
    """A worker that is kept for the next model, so that its start-up is paid once."""
    idle = _idle.setdefault((os.getpid(), script, python), [])
    try:
        worker = idle.pop()
    except IndexError:
        worker = Worker(script, python)
    try:
        yield worker
    finally:
        worker.release()
        idle.append(worker)


@atexit.register
def stop_idle_workers() -> None:
    for (owner, _, _), workers in _idle.items():
        for worker in workers if owner == os.getpid() else ():
            worker.stop()

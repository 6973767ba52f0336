"""Messages between onnxfix and a worker: a line of JSON, then the bytes of the arrays in it.

Not pickle, because the two ends may have different versions of Python and numpy.
"""

from __future__ import annotations

import json
import os
import queue
import signal
import sys
import threading
from typing import IO, Any

import numpy as np

_ARRAY = "__array__"


def write(stream: IO[bytes], message: Any) -> None:
    arrays = []

    def encode(item: Any) -> dict[str, Any]:
        array = np.asarray(item)
        if array.dtype.kind in "OUS":
            return {_ARRAY: "text", "shape": array.shape, "items": array.astype(str).tolist()}
        arrays.append(array)
        return {_ARRAY: array.dtype.str, "shape": array.shape}

    stream.write(json.dumps(message, default=encode).encode() + b"\n")
    for array in arrays:
        stream.write(array.tobytes())
    stream.flush()


def read(stream: IO[bytes]) -> Any:
    """The next message. Raises EOFError when the other end has gone."""

    def decode(item: dict[str, Any]) -> Any:
        if _ARRAY not in item:
            return item
        if item[_ARRAY] == "text":
            return np.array(item["items"], object).reshape(item["shape"])
        array = np.empty(item["shape"], item[_ARRAY])
        if array.size and stream.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:  # type: ignore[attr-defined]
            raise EOFError
        return array

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=decode)


def serve(worker: object) -> None:
    """Answer each request with the worker's method of that name, until the parent goes away.

    A worker whose `is_spent` says so is replaced after its reply.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    requests: queue.Queue[Any] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                requests.put(read(sys.stdin.buffer))
        finally:
            os._exit(0)  # even in the middle of a build: a killed parent must leave no orphan

    threading.Thread(target=listen, daemon=True).start()
    while True:
        action, arguments = requests.get()
        try:
            reply = {"result": getattr(worker, action)(**arguments)}
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__}
        write(replies, {**reply, "spent": getattr(worker, "is_spent", bool)()})

"""Ending cleanly on SIGTERM."""

import signal


def unwind(*_: object) -> None:
    """Unwinding removes temporary files and stops the workers. A second signal would break it."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt

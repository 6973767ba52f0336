"""Keeps onnx-ir's harmless warnings off the terminal while a verb runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

# A shape with no type cannot be written, and an attribute that is not UTF-8 is kept as it is.
_HARMLESS = (
    "The value type for shape %s is not known",
    "Attribute %r contains invalid UTF-8 bytes",
    "Value in attribute %r should be a string",
)


@contextmanager
def quietly() -> Iterator[None]:
    """Every other message still gets through, and logging is left as it was found."""

    # Each call has its own filter, so that one thread does not remove another's.
    def matters(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_HARMLESS)

    logger = logging.getLogger("onnx_ir.serde")
    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)

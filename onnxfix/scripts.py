"""Imports the user's Python files."""

import contextlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from onnxfix.errors import InputError, first_line


def import_script(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"onnxfix_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path}: no such Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))  # leaves no __pycache__
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: importing it raised {first_line(error)}") from None
    return module

"""Settings from `onnxfix.toml` or the `[tool.onnxfix]` table of `pyproject.toml`."""

import fnmatch
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnxfix.errors import InputError
from onnxfix.settings import OPTIONS, kinds, parse_options


def options_for(model: Path, config: Path | None = None) -> dict[str, Any]:
    """What `config` says for a model; by default the nearest one above it, or above here."""
    found = (config, _read(config) or {}) if config else _nearest(model.parent) or _nearest(Path())
    if found is None:
        return {}
    path, table = found
    try:
        options = _resolve(table, path.absolute().parent, model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    # A config file that came with a downloaded model must not get to run code.
    trusted = config is not None or Path.cwd().resolve().is_relative_to(path.parent.resolve())
    if not trusted and (named := [n for n in OPTIONS if OPTIONS[n].runs_code and options.get(n)]):
        raise InputError(
            f"{path} sets {named[0].replace('_', '-')}, which runs code, and is not above the "
            "current folder: pass it with --config to trust it, or use --no-config"
        )
    return options


def config_files(start: Path) -> Iterator[Path]:
    """The files at or above a folder that may hold settings, nearest first."""
    start = Path(os.path.abspath(start))
    for folder in (start, *start.parents):
        yield from filter(os.path.isfile, (folder / "onnxfix.toml", folder / "pyproject.toml"))


def _nearest(start: Path) -> tuple[Path, dict[str, Any]] | None:
    for path in config_files(start):
        if (table := _read(path)) is not None:
            return path, table
    return None


def _read(path: Path) -> dict[str, Any] | None:
    try:
        data = path.read_bytes()
        # Windows editors add a byte-order mark, and PowerShell writes UTF-16.
        is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        document = tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    tools = document.get("tool")
    table = tools.get("onnxfix") if isinstance(tools, dict) else None
    if table is not None and not isinstance(table, dict):
        raise InputError(f"{path}: tool.onnxfix must be a table")
    return document if table is None and path.name != "pyproject.toml" else table


def _resolve(table: Mapping[str, Any], folder: Path, model: Path) -> dict[str, Any]:
    overrides = table.get("overrides", [])
    if not isinstance(overrides, list) or not all(isinstance(item, dict) for item in overrides):
        raise InputError("write each override as [[overrides]] or [[tool.onnxfix.overrides]]")
    options = _parse({key: value for key, value in table.items() if key != "overrides"}, folder)
    for override in overrides:
        settings = _parse({key: value for key, value in override.items() if key != "files"}, folder)
        if _matches(override.get("files"), folder, model):
            options |= settings
    return options


def _parse(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    options = parse_options({key.replace("-", "_"): value for key, value in table.items()})
    for name, given in options.items():
        if OPTIONS[name].kind is kinds.PATH and len(given.parts) == 1:
            continue  # a program, which is looked for on PATH
        options[name] = _relative_to(folder, given)
    return options


def _relative_to(folder: Path, given: Any) -> Any:
    if isinstance(given, tuple) and any(isinstance(item, Path) for item in given):
        return [_relative_to(folder, item) for item in given]
    if isinstance(given, dict):
        return {name: _relative_to(folder, item) for name, item in given.items()}
    return folder / given if isinstance(given, Path) else given


def _matches(files: Any, folder: Path, model: Path) -> bool:
    """A pattern with a slash is relative to the config file; one without matches the name."""
    patterns = [files] if isinstance(files, str) else files
    if not isinstance(patterns, list) or not all(isinstance(item, str) for item in patterns):
        raise InputError('each override needs files = ["PATTERN", ...]')
    relative = Path(os.path.relpath(model, folder)).as_posix()
    return any(
        fnmatch.fnmatch(relative if "/" in pattern else model.name, variant)
        for pattern in (item.replace("\\", "/").removeprefix("./") for item in patterns)
        for variant in (pattern, pattern.replace("**/", ""))
    )

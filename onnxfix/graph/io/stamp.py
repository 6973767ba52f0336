"""The record that onnxfix keeps in a fixed model's metadata."""

import json
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from onnxfix.results import Rename
from onnxfix.version import __version__

KEY = "onnxfix"
FORMAT_VERSION = 1


def recorded_renames(model: ir.Model) -> list[Rename]:
    """Every output rename so far, oldest first."""
    entries = _read(model).get("renamed_outputs")
    try:
        return [
            Rename(position=int(entry["position"]), old=str(entry["old"]), new=str(entry["new"]))
            for entry in entries or ()
        ]
    except (KeyError, TypeError, ValueError):
        return []


def record_renames(model: ir.Model, renames: Iterable[Rename]) -> None:
    table = [
        {"position": rename.position, "old": rename.old, "new": rename.new}
        for rename in (*recorded_renames(model), *renames)
    ]
    _update(model, renamed_outputs=table)


def record_rules(model: ir.Model, rules: Iterable[str], target: str) -> None:
    earlier = _read(model).get("rules")
    known = set(map(str, earlier)) if isinstance(earlier, list) else set()
    _update(model, target=target, rules=sorted(known | set(rules)))


def recorded_precision(model: ir.Model) -> str | None:
    """The precision that onnxfix has already planned this model for."""
    precision = _read(model).get("precision")
    return precision if isinstance(precision, str) else None


def record_precision(model: ir.Model, precision: str) -> None:
    _update(model, precision=precision)


def _read(model: ir.Model) -> dict[str, Any]:
    try:
        record = json.loads(model.metadata_props.get(KEY, "{}"))
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _update(model: ir.Model, **fields: Any) -> None:
    record = {"format_version": FORMAT_VERSION} | _read(model) | {"version": __version__} | fields
    model.metadata_props[KEY] = json.dumps(record, ensure_ascii=False)

"""The kinds of value that an option can have, and how each is checked."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfix.targets.releases import TARGETS

PathLike = str | os.PathLike[str]
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Kind:
    parse: Callable[[Any], Any]
    """Brings a value to the form that `Settings` holds, or raises ValueError."""
    annotation: str
    """What the Python API takes."""
    word: type = str
    """What one word of the command line is read as: str, float or Path; bool for a switch."""
    repeats: bool = False
    choices: Sequence[str] = ()


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected text in quotes, not {value!r}")
    return value.strip()


def _target(value: Any) -> str:
    # TOML drops the last zero of a bare version, so only a listed target may go unquoted.
    is_bare = type(value) is int or (type(value) is float and str(value) in TARGETS)
    return str(value) if is_bare else _text(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, not {value!r}")
    return value


def _positive(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        hint = "; a number takes no quotes" if isinstance(value, str) else ""
        raise ValueError(f"expected a number above 0, not {value!r}{hint}")
    return float(value)


def choice(*choices: str) -> Kind:
    def parse(value: Any) -> str:
        if (word := _text(value).lower()) not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}, not {value!r}")
        return word

    return Kind(parse, f"Literal{list(choices)}", choices=choices)


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError(f"expected a path, not {value!r}")
    return Path(value)


def _paths(value: Any) -> tuple[Path, ...]:
    return tuple(map(_path, _items(value)))


def _words(value: Any) -> tuple[str, ...]:
    words = (word.strip() for item in _items(value) for word in _text(item).split(","))
    return tuple(filter(None, words))


def _samples(value: Any) -> tuple[Path | Mapping[str, Any], ...]:
    return tuple(item if isinstance(item, Mapping) else _path(item) for item in _items(value))


def _renames(value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        pairs = [(_text(old), _text(new)) for old, new in value.items()]
    elif all("=" in _text(item) for item in _items(value)):
        pairs = [item.rpartition("=")[::2] for item in _items(value)]
    else:
        raise ValueError("expected OLD=NEW")
    new_names = [new for _, new in pairs]
    if not all(new_names) or len(set(new_names)) != len(pairs) or len(dict(pairs)) != len(pairs):
        raise ValueError("each name needs one new name, of its own and not empty")
    return dict(pairs)


# The name runs to the last colon, because TensorFlow's names hold one: `input:0:1x3`.
_SHAPE = re.compile(r"(.+?):\s*(\[[\d,\s]*\]|\d+(?:[xX]\d+)*)\s*(?:[,\s]\s*|\Z)", re.ASCII)


def _shapes(value: Any) -> dict[str, tuple[int, ...]]:
    if isinstance(value, Mapping):
        if not all(type(n) is int and n >= 0 for dims in value.values() for n in _items(dims)):
            raise ValueError(f"expected a list of sizes for each input, not {value!r}")
        return {_text(name): tuple(_items(dims)) for name, dims in value.items()}
    shapes = {}
    for item in _items(value):
        rest = _text(item)
        while rest:
            if (found := _SHAPE.match(rest)) is None:
                raise ValueError(f"expected NAME:1x3x64x64 or NAME:[1,3,64,64], not {rest!r}")
            shapes[found[1].strip("'\"")] = tuple(map(int, re.findall(r"\d+", found[2])))
            rest = rest[found.end() :]
    return shapes


_LARGEST_SIZE = 2**31 - 1
# A name may hold commas and colons, so one flag takes several only as `a=1,b=2`.
_NEXT_DIMENSION = re.compile(r"(?<=\d)\s*,(?=[^=]+=)")


def _assignments(value: Any, form: str, split: Callable[[str], list[str]]) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(_text(name), given) for name, given in value.items()]
    pairs = [part.partition("=")[::2] for item in _items(value) for part in split(_text(item))]
    if malformed := [name for name, given in pairs if not name.strip() or not given.strip()]:
        raise ValueError(f"expected {form}, not {malformed[0]!r}")
    return [(name.strip().strip("'\""), given.strip()) for name, given in pairs]


def _dimensions(value: Any) -> dict[str, tuple[int, int, int]]:
    found: dict[str, Any] = {}
    for name, given in _assignments(value, "NAME=N or NAME=MIN:OPT:MAX", _NEXT_DIMENSION.split):
        parts = given.split(":") if isinstance(given, str) else _items(given)
        words = [str(part).strip() for part in parts]
        if len(words) not in (1, 3) or not all(re.fullmatch("[0-9]{1,10}", word) for word in words):
            raise ValueError(f"expected {name}=N or {name}=MIN:OPT:MAX, not {given!r}")
        sizes = [*map(int, words)] * (3 // len(words))
        if sizes != sorted(sizes) or sizes[-1] > _LARGEST_SIZE:
            raise ValueError(f"{name!r} must grow from min through opt to max, and stay below 2^31")
        if found.setdefault(name, tuple(sizes)) != tuple(sizes):
            raise ValueError(f"{name!r} is given two different sizes")
    return found


_BARE_POINT = re.compile(r"(?<!\d)\.")


def _constants(value: Any) -> dict[str, Any]:
    pairs = _assignments(value, "INPUT=VALUE or INPUT=FILE.npy", lambda text: [text])
    if len(dict(pairs)) != len(pairs):
        raise ValueError("an input is given two values")
    return {name: _constant(given) for name, given in pairs}


def _constant(given: Any) -> Any:
    if isinstance(given, os.PathLike) or (
        isinstance(given, str) and given.lower().endswith(".npy")
    ):
        return _path(given)
    if not isinstance(given, str):
        return given
    try:
        numbers = json.loads(f"[{_BARE_POINT.sub('0.', given.lower())}]")
    except (ValueError, RecursionError):
        raise ValueError(f"expected true, false, numbers or FILE.npy, not {given!r}") from None
    return numbers[0] if len(numbers) == 1 else numbers


def _tolerances(value: Any) -> float | dict[str | None, float] | None:
    """A number if no output is named. Otherwise the key None holds that for the other outputs."""
    found: dict[str | None, float] = {}
    for item in _items(value):
        if isinstance(item, Mapping):
            found |= {n if n is None else _text(n): _allowed(n, x) for n, x in item.items()}
        elif isinstance(item, str) and "=" in item:
            name, _, number = item.rpartition("=")
            found[name.strip().strip("'\"")] = _allowed(name, number)
        else:
            found[None] = _allowed(None, item)
    return found if found.keys() - {None} else found.get(None)


def _allowed(output: str | None, given: Any) -> float:
    if isinstance(given, Mapping):
        raise ValueError(
            f"put quotes round a name with a dot, such as that which starts {output!r}"
        )
    try:
        return _positive(float(given) if isinstance(given, str) else given)
    except (ValueError, OverflowError):
        form = "X or OUTPUT=X" if output is None else f"{output}=X"
        raise ValueError(f"expected {form}, where X is a number above 0, not {given!r}") from None


TARGET = Kind(_target, "str")
SWITCH = Kind(_flag, "bool", bool)
POSITIVE = Kind(_positive, "float", float)
TOLERANCES = Kind(
    _tolerances, "float | str | Sequence[float | str] | Mapping[str, float]", repeats=True
)
PATH = Kind(_path, "PathLike", Path)
SCRIPT = Kind(_path, "PathLike", Path)
PATHS = Kind(_paths, "PathLike | Sequence[PathLike]", Path, repeats=True)
WORDS = Kind(_words, "Sequence[str]", repeats=True)
NAMES = Kind(lambda value: tuple(map(_text, _items(value))), "Sequence[str]", repeats=True)
RENAMES = Kind(_renames, "Mapping[str, str]", repeats=True)
SHAPES = Kind(_shapes, "str | Sequence[str] | Mapping[str, Sequence[int]]", repeats=True)
DIMENSIONS = Kind(
    _dimensions, "str | Sequence[str] | Mapping[str, int | str | Sequence[int]]", repeats=True
)
CONSTANTS = Kind(_constants, "str | Sequence[str] | Mapping[str, Any]", repeats=True)
SAMPLES = Kind(
    _samples, "PathLike | Sequence[PathLike | Mapping[str, Any]] | Mapping[str, Any]", Path, True
)

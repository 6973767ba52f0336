"""Makes a model dynamic, rewrites it, and compares the two at many sizes."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import onnx

import onnxfix
from onnxfix.results import Result
from tests.rules.runtimes import Failed, Feeds, Runtimes, assert_close
from tests.rules.validity import is_valid
from tests.rules.variants import (
    NAMINGS,
    Axis,
    Sizes,
    dtype_of,
    fed_inputs,
    named,
    parts_of,
    usual_sizes,
    with_sizes,
    with_weights_as_inputs,
)
from tests.support import fired

_MOST_SIZES = 10


def assumptions(result: Result) -> list[str]:
    return [f.message for f in result.findings if re.match("the rewrites? assume", f.message)]


class Differential:
    """A `thorough` one tries every variant and size that it knows, where others draw a few.

    It also makes the model static at other sizes.
    """

    def __init__(self, runtimes: Runtimes, rng: np.random.Generator, thorough: bool) -> None:
        self.runtimes, self.rng, self.thorough = runtimes, rng, thorough
        self.counts: Counter[str] = Counter()
        """How many inputs were compared, differed under an assumption, or were invalid."""
        self.resized: Counter[str] = Counter()
        """For each rule that fired, the comparisons at sizes that the model was not written for."""
        self.faults: list[str] = []

    def explore(self, model: onnx.ModelProto, rule: str, /, target: str, **options: Any) -> None:
        """With all axes dynamic, and with some, at least until `rule` has met a new size."""
        usual, targets = usual_sizes(model), dict.fromkeys((target, "8.5", "rtx"))
        every, parts = tuple(usual), self.shuffled(parts_of(usual))

        def vary(axes: tuple[Axis, ...], naming: str, target: str) -> None:
            dynamic = with_sizes(model, usual | named(axes, naming))
            self.compare(dynamic, usual, self.sizes(usual, axes), target=target, **options)

        if not self.thorough:
            for naming, each in zip(self.shuffled(NAMINGS), targets, strict=False):
                vary(every, naming, each)
            for axes in parts:
                vary(axes, self.pick(NAMINGS), target)
                if self.resized[rule]:
                    return
            return
        for naming, each in product(NAMINGS, targets):
            vary(every, naming, each)
        mixed = [self.some_of(every) for _ in parts]
        for axes, each in dict.fromkeys(product([*parts, *mixed], targets)):
            vary(axes, self.pick(NAMINGS), each)
        for sizes in self.sizes(usual, every)[1:_MOST_SIZES]:
            self.compare(with_sizes(model, sizes), usual, [sizes], target=target, **options)

    def replace_weights(self, model: onnx.ModelProto, target: str, **options: Any) -> None:
        """Weights that are inputs too are only defaults, unless initializer-inputs runs."""
        usual = usual_sizes(model)
        opened, weights = with_weights_as_inputs(with_sizes(model, usual))
        for each in dict.fromkeys((target, "8.5", "rtx") if self.thorough else (target,)):
            if weights:
                self.compare(
                    opened,
                    usual,
                    [usual],
                    weights,
                    target=each,
                    ignore=["initializer-inputs"],
                    **options,
                )

    def sizes(self, usual: Sizes, axes: tuple[Axis, ...]) -> list[Sizes]:
        """Each part of `axes` at 0, 1 and larger sizes, and then several parts at once."""
        parts = parts_of({axis: usual[axis] for axis in axes})
        changes = [
            dict.fromkeys(part, size)
            for part in parts
            for size in (0, 1, usual[part[0]] + 1, usual[part[0]] * 2)
        ]
        for _ in range(len(parts) * (4 if self.thorough else 1)):
            chosen = [(part, self.pick([0, 1, 1, 2, 3, 5, 8])) for part in self.shuffled(parts)[:3]]
            changes.append({axis: size for part, size in chosen for axis in part})
        different = dict.fromkeys(tuple((usual | change).items()) for change in changes)
        return [usual, *map(dict, self.shuffled(list(different)))]

    def compare(
        self,
        model: onnx.ModelProto,
        usual: Sizes,
        tried: list[Sizes],
        weights: Feeds | None = None,
        **options: Any,
    ) -> None:
        result = onnxfix.apply(model, verify="none", **options)
        original, compared = model.SerializeToString(), 0
        for sizes in tried if fired(result) - {"name-nodes"} or result.undone else ():
            feeds = self.draw(model, sizes, options.get("shape", {})) | (weights or {})
            try:
                expected = self.runtimes.run(original, feeds)
            except Failed:
                self.counts["refused"] += 1
                continue
            difference = self.difference(expected, result, feeds, options.get("unsafe", False))
            if difference and not is_valid(model, sizes, feeds, expected, self.runtimes):
                self.counts["invalid"] += 1
            elif difference and _is_excused(result, feeds, bool(weights)):
                self.counts["assumed"] += 1
            else:
                self.counts["compared"] += 1
                self.resized.update(fired(result) if sizes != usual else ())
                if difference:
                    header = onnx.printer.to_text(model.graph).split("=>")[0]
                    shapes = {name: array.shape for name, array in feeds.items()}
                    self.faults.append(f"{options} {header}at {shapes}: {difference}")
                if (compared := compared + 1) == _MOST_SIZES and not self.thorough:
                    break

    def difference(self, expected: list, result: Result, feeds: Feeds, unsafe: bool) -> str | None:
        """An unsafe rule may change the types of the inputs and outputs."""
        if result.undone:
            return str(result.undone)
        types = {value.name: dtype_of(value) for value in result.proto.graph.input}
        feeds = {name: array.astype(types[name]) for name, array in feeds.items()}
        try:
            actual = self.runtimes.run(result.proto.SerializeToString(), feeds)
            if unsafe:
                expected = [a.astype(b.dtype) for a, b in zip(expected, actual, strict=True)]
            assert_close(expected, actual)
        except (AssertionError, Failed) as error:
            return " ".join(str(error).split())[:500]
        return None

    def draw(self, model: onnx.ModelProto, sizes: Sizes, given: dict) -> Feeds:
        """Floats are N(0, 1). Integers are small, so that they often are valid indices."""
        feeds = {}
        for name, dtype in fed_inputs(model).items():
            shape = [size for (owner, _), size in sizes.items() if owner == name]
            shape = given.get(name, shape)
            if dtype.kind in "iub":
                data = self.rng.integers(0, self.pick([1, 2, 3, 3]), shape)
            else:
                data = self.rng.normal(size=shape)
            feeds[name] = np.asarray(data).astype(dtype)
        return feeds

    def shuffled(self, items: Sequence) -> list:
        return [items[position] for position in self.rng.permutation(len(items))]

    def pick(self, items: Sequence) -> Any:
        return self.shuffled(items)[0]

    def some_of(self, items: Sequence) -> tuple:
        return tuple(item for item in items if self.rng.random() < 0.5)


def _is_excused(result: Result, feeds: Feeds, replaces_weights: bool) -> bool:
    """Only an assumption that these inputs break excuses a difference."""
    broken = {
        "never empty": not all(array.size for array in feeds.values()),
        "keep their stored values": replaces_weights,
    }
    return any(broken[words] for fact in assumptions(result) for words in broken if words in fact)

"""Says when a conclusion about sizes rests on the names of dimensions."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.graph import is_constant, producer
from onnxfix.graph.contents import contents, is_tracked
from onnxfix.graph.dimensions import Size, Symbolic, sizes_of
from onnxfix.graph.loops import Loop
from onnxfix.graph.walks import reach, search_back, sources_of
from onnxfix.rewrite import Context


def assume_names(context: Context, sizes: Iterable[Size]) -> None:
    """Nothing makes a caller give two axes of one name the same size."""
    spelled = {size.name for size in sizes if isinstance(size, Symbolic)}
    inputs = context.model.graph.inputs if spelled else ()
    axes = Counter(s.name for v in inputs for s in sizes_of(v) or () if isinstance(s, Symbolic))
    for name, count in axes.items():
        if count > 1 and any(name in text for text in spelled):
            context.assume(f"the input axes named {name!r} have the same size")


def assume_names_behind(context: Context, values: Iterable[ir.Value | None]) -> None:
    """For numbers that were found to be constant, maybe because dynamic sizes cancel in them."""
    doubtful = [value for value in values if search_back(value, _computed_from, _dynamic_sizes)]
    assume_names(context, (s for v in reach(doubtful, _computed_from) for s in _dynamic_sizes(v)))


def assume_names_behind_trips(context: Context, loop: Loop) -> None:
    starts = {carried.before: (carried.initial, carried.after) for carried in loop.carried}
    read = reach(loop.body.outputs[:1], lambda value: starts.get(value) or _computed_from(value))
    assume_names_behind(context, [loop.limit, loop.condition, *read])


def _computed_from(value: ir.Value) -> Iterable[ir.Value | None]:
    pick = producer(value, "Gather", "Slice")
    if pick is not None and producer(pick.inputs[0], "Shape") and is_constant(value):
        return ()  # a static dimension
    return sources_of(value) if is_tracked(value) and not producer(value, "Shape", "Size") else ()


def _dynamic_sizes(value: ir.Value) -> list[Symbolic]:
    found = contents(value)
    return [] if found is None else [item for item in found.flat if isinstance(item, Symbolic)]

"""A solution, in words."""

from onnxfix.results.inspection import Dimension
from onnxfix.sizing.demands import place
from onnxfix.sizing.solution import Solution
from onnxfix.sizing.space import Limits


def describe(solution: Solution) -> list[Dimension]:
    return [_dimension(solution, name) for name in solution.names]


def listing(solution: Solution) -> str:
    """The sentence that ends an error about a size."""
    shown = dict.fromkeys(f"{found.name!r} ({found.rule})" for found in describe(solution))
    if not shown:
        return "The model has no dynamic dimension; --dynamic-batch frees its batch."
    return f"The model's dimensions are {', '.join(shown)}."


def _dimension(solution: Solution, name: str) -> Dimension:
    axes = tuple(f"{holder}:{at}" for (holder, at), own in solution.axes.items() if own == name)
    called = solution.names[name]
    if (tie := solution.ties.found.get(name)) is not None:
        source = "its name" if tie.demand is None else place(tie.demand.node)
        if isinstance(tie.formula, int):
            rule = f"fixed at {tie.formula} by {source}"
            return Dimension(name=called, kind="fixed", rule=rule, axes=axes)
        rule = f"tied to {solution.spelled(tie.formula)} by {source}"
        return Dimension(name=called, kind="tied", rule=rule, axes=axes)
    limits = solution.limits[name]
    if limits.is_narrow:
        return Dimension(name=called, kind="fixed", rule=_narrow(solution, name), axes=axes)
    return Dimension(name=called, kind="free", rule=_range(limits), axes=axes)


def _narrow(solution: Solution, name: str) -> str:
    return f"works only at or near {solution.space.base[name]}"


def _range(limits: Limits) -> str:
    span = f"at least {limits.least}"
    if limits.most is not None:
        span = f"from {limits.least} to {limits.most}"
    if limits.step is None:
        return f"certain sizes only, {span}"
    if limits.step == 1:
        return span
    rest = limits.least % limits.step
    return f"a multiple of {limits.step}{f' plus {rest}' if rest else ''}, {span}"

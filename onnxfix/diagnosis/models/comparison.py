"""Finds the first node at which two models part."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from onnxfix.diagnosis.conclusion import Conclusion, Culprit, Part, divergence
from onnxfix.diagnosis.figures import images, points
from onnxfix.diagnosis.models.blame import End, blame
from onnxfix.diagnosis.models.pairing import RELATED, Side
from onnxfix.diagnosis.pieces import upstream
from onnxfix.diagnosis.sampled_model import Edit, SampledModel
from onnxfix.diagnosis.survey import peaks, survey
from onnxfix.errors import InputError
from onnxfix.graph import runtime_inputs
from onnxfix.graph.io.load import load
from onnxfix.results.figures import Figures
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.simulation.rounding import widen
from onnxfix.sizing.arrays import check_shape
from onnxfix.verification.compare import difference, tolerance_for, worst, worst_of_samples
from onnxfix.verification.interface import original_output_names


def on_same_inputs(sampled: SampledModel, path: Path) -> SampledModel:
    """Another model, with the inputs matched by name, and those that are left by position."""
    other = load(path)
    given, wanted = runtime_inputs(sampled.file.model), runtime_inputs(other)
    given_names, wanted_names = [v.name or "" for v in given], [v.name or "" for v in wanted]
    spare = iter(name for name in given_names if name not in wanted_names)
    sources = {name: name if name in given_names else next(spare, "") for name in wanted_names}
    for value, source in zip(wanted, sources.values(), strict=True):
        if not source:
            raise InputError(f"{path} has an input {value.name!r} that the other model lacks")
        for sample in sampled.samples:
            check_shape(value, sample[source].shape, str(path))
    samples = [{name: s[source] for name, source in sources.items()} for s in sampled.samples]
    return replace(sampled, file=ModelFile(path, other), samples=list(samples))


def compare_models(one: SampledModel, other: SampledModel) -> Conclusion:
    tolerance = tolerance_for(one.runtime.settings, one.file, other.file)
    if not (pairs := paired_outputs(one, other)):
        raise InputError("no output of one model has a partner, by name or position, in the other")
    number, expected, actual = worst_sample(one, other, pairs)
    gaps = {name: difference(name, expected[name], actual.get(name)) for name in expected}
    differing = {name: pairs.get(name, name) for name in gaps if gaps[name].exceeds(tolerance)}
    one, other = one.sample(number), other.sample(number)
    own, others = survey(one), survey(other)
    left, right = Side(one, own, others, tolerance), Side(other, others, own, tolerance)

    answer = Conclusion(
        "models", "compared every tensor of both models in onnxruntime, paired by value"
    )
    if differing:
        answer.notes.append(f"Between the two, {worst(gaps.values())}.")
    else:
        answer.notes.append(f"The outputs agree (error {worst(gaps.values()).error:.2g}).")
    answer.culprit = _misordered(left, right, differing) or _first_difference(
        left, right, differing
    )
    if answer.culprit is None and differing:
        raise InputError(f"{worst(gaps.values())}, and no node computes it as a tensor")
    drawn = points(one.graph, peaks(own), _errors(left, differing))
    answer.figures = Figures("Against the other model.", drawn, images(actual, expected))
    return answer


def paired_outputs(one: SampledModel, other: SampledModel) -> dict[str, str]:
    renamed, _ = original_output_names(one.file.model, other.file.model)
    pairs = {renamed.get(name, name): name for name in other.outputs}
    return {name: pairs[name] for name in one.outputs if name in pairs}


def worst_sample(
    one: SampledModel, other: SampledModel, pairs: dict[str, str], edit: Edit = widen
) -> tuple[int, Tensors, Tensors]:
    """The sample on which the outputs differ most, and both models' outputs by `one`'s names."""
    expected, results = one.on_cpu(pairs), other.on_cpu(pairs.values(), edit)
    actual = [{**s, **{a: s[b] for a, b in pairs.items() if b in s}} for s in results]
    number, _ = worst_of_samples(expected, actual)
    return number, expected[number], actual[number]


def _misordered(left: Side, right: Side, differing: dict[str, str]) -> Culprit | None:
    """Outputs that are right, in another place or under another name."""
    ours, theirs = left.sampled.outputs, right.sampled.outputs
    if differing:
        places = {
            name: next((o for o in differing.values() if left.same(name, right, o)), None)
            for name in differing
        }
        moved = [] if None in places.values() else [n for n in places if places[n] != differing[n]]
    else:
        places = {name: name for name in ours}
        same_names = sorted(ours) == sorted(theirs)
        moved = [a for a, b in zip(ours, theirs, strict=False) if same_names and a != b]
    if not moved:
        return None
    name, place = moved[0], places[moved[0]] or ""
    detail = (
        f"output {ours.index(name)} ({name!r}) is output {theirs.index(place)} ({place!r}) "
        "of the other model; the values agree"
    )
    advice = "Read the outputs by name; `apply --rename OLD=NEW` gives both the same names."
    found = divergence(left.sampled.graph.outputs[ours.index(name)], "output-order", detail, advice)
    whole = [Part(side.sampled, list(side.sampled.graph)) for side in (left, right)]
    return Culprit(found, whole[0], counterpart=whole[1])


def _first_difference(left: Side, right: Side, differing: dict[str, str]) -> Culprit | None:
    ends = [
        [side.values[name] for name in names if name in side.values]
        for side, names in ((left, differing), (right, differing.values()))
    ]
    ours = left.roots([*filter(left.is_unpaired, ends[0]), *left.strayed(right)])
    theirs = right.roots([*filter(right.is_unpaired, ends[1]), *right.strayed(left)])
    if not ours and not theirs:  # an output is a tensor that the other model has elsewhere
        ours, theirs = ends
    if not ours and not theirs:
        return None
    return blame([End(left, value) for value in ours], [End(right, value) for value in theirs])


def _errors(side: Side, differing: Collection[str]) -> dict[str, float]:
    """The steps inside a block that was merely rewritten have nothing to be compared with."""
    wrong = upstream((side.values[n] for n in differing if n in side.values), side.is_unpaired)
    shown = (v for v in side.values.values() if v in wrong or side.error(v) < RELATED)
    return {value.name or "": side.error(value) for value in shown}

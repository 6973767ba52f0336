"""How far the original's own results move under changes that mean nothing."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, Builder, attribute, operator, walk
from onnxfix.graph.traits import REDUCTIONS, operator_set
from onnxfix.runtime.cpu import Session
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.simulation.rounding import ALL_QUANTIZERS, TF32_BITS, round_operands, widen
from onnxfix.runtime.worker import WorkerDied, WorkerError
from onnxfix.verification.compare import (
    EXACT,
    NOISE_FACTOR,
    SMALLEST_MASK,
    Difference,
    renamed,
    worst,
)

_ALL_BUT_THE_LAST_BITS = 22
# An error of 1e-5, well within the tolerance. It shows which results hang on a near tie.
_BITS_THAT_MATTER = 16
# onnxruntime approximates these in FP32, and has them in FP64 too. A maximum is exact already.
_APPROXIMATED = REDUCTIONS - {"ReduceMax", "ReduceMin"}
_APPROXIMATED |= operator_set("Cos Exp LayerNormalization Log LogSoftmax Sigmoid Sin Softmax Tanh")
# The noise of fewer numbers may be small by chance.
_FEW = 16
SMOOTH_NOISE = 0.01
"""Larger noise comes from a flipped selection, or from an input that magnifies rounding."""
_TF32 = "TF32 rounding"
_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE

Edit = Callable[[ir.Model], object]


@dataclass(frozen=True)
class Noise:
    cause: str
    measure: Callable[[Difference], Difference]
    """What the cause alone does to the same output. It runs the model, once, when first asked."""


@dataclass
class NoiseMeter:
    """The first `sampled` of `feeds` are the samples, and the rest are variations."""

    open_session: Callable[..., Session]
    feeds: Sequence[Tensors]
    expected: Sequence[Tensors]
    sampled: int
    compare: Callable[[Tensors, Tensors, Tensors], list[Difference]]
    """Takes an input, its expected results and the actual ones."""

    def own_noises(self, model: ir.Model, stepped: Collection[str] = ()) -> list[Noise]:
        """The variations are many, and are run only for a gap on one of them."""
        few = replace(
            self, feeds=self.feeds[: self.sampled], expected=self.expected[: self.sampled]
        )

        def either(on_samples: Noise, on_all: Noise, gap: Difference) -> Difference:
            return (on_samples if gap.sample < self.sampled else on_all).measure(gap)

        pairs = zip(few._own_noises(model, stepped), self._own_noises(model, stepped), strict=True)
        return [Noise(pair[0].cause, partial(either, *pair)) for pair in pairs]

    def _own_noises(self, model: ir.Model, stepped: Collection[str]) -> list[Noise]:
        """The `stepped` outputs may jump at a near tie although they are floats."""
        last_bits = cache(partial(self._rounded, _ALL_BUT_THE_LAST_BITS))
        precise = cache(partial(self.effects, compute_precisely))
        coarse = cache(partial(self._rounded, _BITS_THAT_MATTER))

        def near_ties(gap: Difference) -> Difference:
            is_step = gap.discrete or gap.sample >= self.sampled or gap.output in stepped
            return self._at(coarse, gap) if is_step else Difference()

        noises = [
            Noise("the original's sensitivity to a last bit", partial(self._at, last_bits)),
            Noise("onnxruntime's own error", partial(self._at, precise)),
            Noise("the original's near ties", near_ties),
            Noise("what rounding leaves of a zero", self._residue),
        ]
        if any(operator(node) in ALL_QUANTIZERS for node in walk(model.graph)):
            noises.insert(
                0, Noise("quantisation's own sensitivity", partial(self._overall, last_bits))
            )
        return noises

    def tf32(self, names: Mapping[str, str]) -> Noise:
        """Of the model that `open_session` opens, whose outputs `names` renames."""
        measured = cache(partial(self.effects, _round_as_if_cleared, names=names))
        return Noise(_TF32, lambda gap: self._overall(partial(_lent, measured, gap), gap))

    def steady_tf32(self) -> Noise:
        """Where no selection can flip, so that each tensor is allowed only its own noise."""
        everywhere = cache(partial(self.effects, _round_as_if_cleared))

        def measure(gap: Difference) -> Difference:
            measured = partial(_lent, everywhere, gap)
            own, array = self._at(measured, gap), self.expected[gap.sample].get(gap.output)
            error = 0 if own.problem else own.error
            if array is not None and array.size < _FEW and not gap.discrete:
                usual = [item.error for item in measured() if item.error and not item.problem]
                error = max(error, float(np.median(usual or 0)))
            peak = math.inf if NOISE_FACTOR * error > EXACT else own.peak
            return Difference(error=error, peak=peak)

        return Noise(_TF32, measure)

    def effects(
        self,
        edit: Edit | None = None,
        perturb: Callable[[Array], Array] = np.asarray,
        names: Mapping[str, str] | None = None,
        seed: int = 1,
    ) -> list[Difference]:
        """How far each output moves, on each input that could be run."""
        try:
            session = self.open_session(edit=edit, seed=seed)
        except WorkerError:
            return []
        found: list[Difference] = []
        for sample, (feeds, expected) in enumerate(zip(self.feeds, self.expected, strict=True)):
            try:
                outputs = session.run({name: perturb(array) for name, array in feeds.items()})
            except WorkerDied:
                break
            except WorkerError:
                continue
            gaps = self.compare(feeds, expected, renamed(outputs, names or {}))
            found += (replace(gap, sample=sample) for gap in gaps)
        session.discard()
        return found

    def _rounded(self, bits: int) -> list[Difference]:
        return self.effects(partial(round_operands, bits=bits), partial(_truncated, bits=bits))

    def _at(self, measured: Callable[[], list[Difference]], gap: Difference) -> Difference:
        """The worst at this output, over the samples and the input at which `gap` was found."""
        same = [item for item in measured() if item.output == gap.output]
        own = [item for item in same if item.sample == gap.sample >= self.sampled]
        sampled = [item for item in same if item.sample < self.sampled and item.problem is None]
        peak = max((item.peak for item in (*own, *sampled)), default=0)
        return replace(worst([*own, *sampled]), peak=peak)

    def _residue(self, gap: Difference) -> Difference:
        """On a variation an output may cancel to nothing but the last bit of its usual size."""
        own, usual = (self.expected[n].get(gap.output) for n in (gap.sample, 0))
        if gap.sample < self.sampled or gap.discrete or own is None or usual is None:
            return Difference()
        ordinary = np.abs(usual[np.abs(usual) < SMALLEST_MASK])
        last_bit = float(ordinary.max(initial=0)) * float(np.finfo(np.float32).eps)
        share = last_bit / (float(np.abs(own[np.isfinite(own)]).max(initial=0)) or 1)
        return Difference(error=share, peak=share)

    def _overall(self, measured: Callable[[], list[Difference]], gap: Difference) -> Difference:
        """For noise that comes in rare steps, which may strike any output and any one element."""
        usable = (item for item in measured() if item.problem is None)
        error = worst(i for i in usable if i.sample < self.sampled or i.sample == gap.sample).error
        return Difference(error=error, peak=math.inf if NOISE_FACTOR * error > EXACT else 0)


def round_to_tf32(model: ir.Model) -> None:
    round_operands(model, TF32_BITS)


def _round_as_if_cleared(model: ir.Model) -> None:
    round_operands(model, TF32_BITS, is_cleared=True)


def _lent(measured: Callable[[], list[Difference]], gap: Difference) -> list[Difference]:
    """One input on which rounding upsets the numbers must not excuse a fault on the others."""
    return [
        item
        for item in measured()
        if item.sample == gap.sample or item.discrete or item.error <= SMOOTH_NOISE
    ]


def compute_precisely(model: ir.Model) -> None:
    """Compute each approximated operator in FP64, and round its result once."""
    widen(model)
    for node in [node for node in walk(model.graph) if node.outputs[0].dtype == _FLOAT]:
        name, op = operator(node), Builder(model, node)
        if name in ("Elu", "Selu", "Celu"):
            x, alpha = op.input(0).cast(_DOUBLE), attribute(node, "alpha")
            negative = op.Exp(-op.Relu(-x) / (alpha if name == "Celu" else 1)) - 1
            result = (op.Relu(x) + alpha * negative) * attribute(node, "gamma", 1)
        elif name in _APPROXIMATED and len(node.outputs) == 1:
            wide = (op(v).cast(_DOUBLE) if v and v.dtype == _FLOAT else v for v in node.inputs)
            (result,) = op.again(*wide)
        else:
            continue
        op.replace({node.outputs[0]: result.cast(_FLOAT)})


def _truncated(array: Array, bits: int) -> Array:
    """Whole numbers and masks of ones stay as they are, which adding noise would spoil."""
    if array.dtype != np.float32:
        return array
    return np.asarray(array.view(np.uint32) & np.uint32(2**32 - 2 ** (24 - bits))).view(np.float32)

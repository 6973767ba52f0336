"""Traces a running engine's wrong output to its node, and finds out why that is wrong."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from onnxfix.diagnosis.conclusion import JUMP, Culprit, Cure, Part, divergence
from onnxfix.diagnosis.engine.measurements import Measurement, has_gone, measure
from onnxfix.diagnosis.engine.search import Search
from onnxfix.diagnosis.pieces import computed, neighbourhood
from onnxfix.diagnosis.remedies import remedy
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.graph import producer
from onnxfix.graph.traits import NORMS
from onnxfix.progress import announce
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.verification.compare import difference

_RADII = (1, 3, 8)
_BARRIERS_TRIED = 3


class Tracer:
    def __init__(self, sampled: SampledModel, outputs: dict[str, Measurement]) -> None:
        self._sampled = sampled
        self._values = computed(sampled.graph)
        self.measured = dict(outputs)
        """Every tensor that has been looked at."""
        self._search = Search(sampled.graph, self._wrong(outputs))
        self._search.record(self._right(outputs), ())

    @property
    def wrong(self) -> Measurement:
        """The earliest wrong tensor so far."""
        return self.measured[self._name]

    @property
    def nodes(self) -> list[ir.Node]:
        return self._search.nodes()

    def trace(self) -> Culprit:
        if (fused := self.locate()) is None:
            return self._explain(self.nodes)
        evidence = f"that goes when {fused.name!r} is made an output"
        return self._fusion(fused, evidence, self._is_cured(barrier=fused.name))

    def locate(self) -> ir.Value | None:
        """Moves `wrong` to the first wrong tensor, or returns one that cures it as an output."""
        search = self._search
        cleared_among: dict[str, list[str]] = {}
        while probes := search.probes():
            try:
                measured = self._measure(probes)
            except EngineFailure:
                announce(f"TensorRT fails with those {len(probes)} probe(s)")
                search.refused(probes)
                continue
            if self._is_gone(measured):
                return self._hidden_by(probes)
            del measured[self._name]
            search.give_up_on(name for name in probes if name not in measured)
            search.record(self._right(measured), self._wrong(measured))
            self.measured |= measured
            announce(f"the earliest wrong tensor so far: {self.wrong.gap.description}")
            # It was right among other probes, so one of them hides the fault.
            if hiding := search.ancestors(cleared_among.get(self._name, ())):
                return self._hidden_by(hiding)
            cleared_among |= dict.fromkeys(self._right(measured), probes)
        return None

    @property
    def _name(self) -> str:
        return self._search.wrong.name or ""

    def _measure(
        self, probes: Sequence[str] = (), barrier: str | None = None
    ) -> dict[str, Measurement]:
        """The wrong tensor stays an output, to show whether looking has made the fault go."""
        return measure(self._sampled, [self._name, *probes], barrier)

    def _wrong(self, measured: dict[str, Measurement]) -> list[str]:
        return [name for name in measured if name in self._values and measured[name].wrong]

    def _right(self, measured: dict[str, Measurement]) -> list[str]:
        return [name for name in measured if name in self._values and not measured[name].wrong]

    def _explain(self, nodes: list[ir.Node]) -> Culprit:
        if len(nodes) == len(self._sampled.graph) or self._shows_fault(nodes):
            return self._operator(nodes, "it is wrong alone too, on onnxruntime's inputs")
        if self._follows_from_inputs(nodes):
            return self._drift(nodes)
        for source in self._search.sources()[:_BARRIERS_TRIED]:
            if self._is_cured(barrier=source.name):
                return self._fusion(source, "it is right alone", cured=True)
        return self._operator(self._grown(nodes), "it is right alone, and no barrier cures it")

    def _operator(self, nodes: list[ir.Node], evidence: str) -> Culprit:
        gap = self.measured[self._name].gap
        advice, cure = remedy(self._sampled, self._search.nodes())
        detail = f"{gap.description}, where the node's inputs agree; {evidence}"
        found = divergence(self._search.wrong, "operator", detail, advice, gap.error)
        return Culprit(found, Part(self._sampled, nodes), cure)

    def _drift(self, nodes: list[ir.Node]) -> Culprit:
        gap = self.measured[self._name].gap
        before = max(self.measured[v.name or ""].gap.error for v in self._search.sources())
        how = "jumps, because the node magnifies" if gap.error > JUMP * before else "grows from"
        detail = (
            f"{gap.description}; the node is computed correctly, and the error {how} "
            f"the {before:.2g} in its inputs"
        )
        advice = "No one operator is wrong. Check on real --inputs whether the error matters."
        found = divergence(self._search.wrong, "drift", detail, advice, gap.error)
        cure = Cure("diagnose", ("--tolerance", f"{min(2 * gap.error, 1):.1g}"))
        return Culprit(found, Part(self._sampled, list(self._sampled.graph)), cure)

    def _hidden_by(self, probes: list[str]) -> ir.Value:
        """The results of norms are tried first, since SegFormer's and PVTv2's faults lie there."""
        while len(probes) > 1:
            norms = [name for name in probes if producer(self._values[name], *NORMS)]
            part = norms if 0 < len(norms) < len(probes) else probes[: len(probes) // 2]
            probes = part if self._is_cured(part) else [p for p in probes if p not in part]
        return self._values[probes[0]]

    def _fusion(self, value: ir.Value, evidence: str, cured: bool) -> Culprit:
        """The engine with the barrier must be the last that was built."""
        gap, name, node = self.measured[self._name].gap, value.name or "", value.producer()
        assert node is not None
        advice = f"A barrier does not cure it, so make {name!r} an output of the model."
        if cured:
            advice = f"A barrier at {name!r} keeps the nodes apart and cures it{self._cost()}."
        found = divergence(value, "fusion", f"{gap.description}; {evidence}", advice, gap.error)
        cure = Cure("apply", (f"--barrier={name}",)) if cured else Cure("inspect")
        return Culprit(found, Part(self._sampled, self._grown([node])), cure)

    def _cost(self) -> str:
        after = self._sampled.milliseconds()
        with suppress(EngineFailure):
            self._measure()
            if after and (before := self._sampled.milliseconds()):
                return f": the engine takes {after:.3g} ms in place of {before:.3g}"
        return ""

    def _is_cured(self, probes: Sequence[str] = (), barrier: str | None = None) -> bool:
        try:
            return self._is_gone(self._measure(probes, barrier))
        except EngineFailure:
            return False

    def _is_gone(self, measured: dict[str, Measurement]) -> bool:
        return has_gone(self.wrong, measured[self._name])

    def _shows_fault(self, nodes: list[ir.Node]) -> bool:
        with suppress(EngineFailure), self._sampled.piece(set(nodes)) as piece:
            return any(tensor.wrong for tensor in measure(piece).values())
        return False

    def _grown(self, nodes: list[ir.Node]) -> list[ir.Node]:
        """The nearest surroundings in which the fault shows."""
        graph = self._sampled.graph
        for around in (neighbourhood(nodes, radius) for radius in _RADII):
            if self._shows_fault(ordered := [node for node in graph if node in around]):
                return ordered
        return list(graph)

    def _follows_from_inputs(self, nodes: list[ir.Node]) -> bool:
        """Whether onnxruntime, given the engine's own inputs to the node, agrees with it."""
        seen = {v.name or "": self.measured[v.name or ""].actual for v in self._search.sources()}
        with self._sampled.piece(set(nodes)) as piece:
            samples = [
                {**feeds, **{name: a[n] for name, a in seen.items() if a[n] is not None}}
                for n, feeds in enumerate(piece.samples)
            ]
            results = replace(piece, samples=samples).on_cpu([self._name])  # type: ignore[arg-type]
        tensor = self.measured[self._name]
        pairs = zip(results, tensor.actual, strict=True)
        left = max(difference("", want[self._name], got).error for want, got in pairs)
        return bool(seen) and left < min(tensor.gap.error, 1) / 2

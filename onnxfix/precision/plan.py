"""Decides the precision of every node."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfix.graph import is_constant, stored, walk
from onnxfix.graph.analysis.quantized import QDQ, fused_nodes, is_quantized_product
from onnxfix.graph.traits import NORMS, SIZE_READERS
from onnxfix.graph.walks import remembering
from onnxfix.precision.interval import ROOMY
from onnxfix.precision.masks import Use
from onnxfix.precision.operators import (
    COPIES,
    HEAVY,
    TESTS,
    data_inputs,
    float_outputs,
    has_narrow_form,
)
from onnxfix.precision.quantized import Kernels, scales_channels
from onnxfix.precision.ranges import Extent, Ranges
from onnxfix.precision.scaling import Scaling, Shifts
from onnxfix.precision.structure import QUANTISED, structural_reasons
from onnxfix.targets import Target
from onnxfix.targets.capabilities import SCALES_CHANNELS_LATE

NO_NARROW_FORM = "has no 16-bit form"
ALREADY_WIDE = "was FP32 already"
SAVES_CASTS = "saves casts"
UNSCALED_SUMS = "its INT8 sums would overflow"
BESIDE_PINS = "the target cannot quantise FP16 in a build with pinned layers"
INFINITE_MASK = "reads a mask that stays infinite"


@dataclass
class Plan:
    dtype: ir.DataType
    narrow: dict[ir.Node, Shifts]
    wide: dict[ir.Node, str]
    """The nodes that stay in FP32, and why."""
    clamps: dict[Use, float] = field(default_factory=dict)


class Planner:
    """Holds what is known of one FP32 model. Each `plan` reflects all that was learnt so far."""

    @remembering()
    def __init__(self, model: ir.Model, dtype: ir.DataType, target: Target) -> None:
        self.model, self.dtype = model, dtype
        self.peaks: Mapping[str, float] = {}
        """The largest magnitudes in real samples."""
        self.at_least: dict[str, float] = {}
        """Limits raised after an overflow, on any input."""
        self.at_most: dict[str, float] = {}
        """Measured peaks, on any input. An estimate of the typical size above one is wrong."""
        self.promoted: dict[ir.Node, str] = {}
        self.nodes = [node for node in walk(model.graph) if _computes_with_floats(node)]
        narrowable = {node for node in self.nodes if has_narrow_form(node, dtype, target)}
        reasons = structural_reasons(model, narrowable)
        self._fixed = {
            node: reasons.get(node, QUANTISED if node.op_type in QDQ else NO_NARROW_FORM)
            for node in self.nodes
            if node in reasons or node not in narrowable
        }
        if target.includes(SCALES_CHANNELS_LATE):
            self.keep(filter(scales_channels, self.nodes), UNSCALED_SUMS)
        self.kernels = Kernels(self.nodes)
        self._unpinned: Collection[ir.Node] = ()
        """A weakly typed build lets these read and write 16 bits, whatever their type."""
        if not target.has_strong_typing:
            self._unpinned = fused_nodes(self.nodes, is_quantized_product)
        self.narrow_ends: set[ir.Value] = set()
        """The ends that are asked for in 16 bits, with their copies. They are taken to fit."""

    @functools.cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.model)

    def keep(self, nodes: Iterable[ir.Node], reason: str) -> None:
        self._fixed = dict.fromkeys(nodes, reason) | self._fixed

    def extent(self, value: ir.Value) -> Extent:
        found = self.own_extent(value)
        if value in self.narrow_ends and found.limit > ROOMY:
            return replace(found, limit=ROOMY, basis="assumed")
        return found

    def own_extent(self, value: ir.Value) -> Extent:
        found = self.ranges.extent(value, self.peaks)
        if 0 < (ceiling := self.at_most.get(value.name or "", 0)) < found.typical:
            is_estimate = found.basis == "assumed" and found.limit < math.inf
            follows = is_estimate and not self.peaks and not self.ranges[value].mask
            share = ceiling / found.typical if follows else 1
            found = replace(found, typical=ceiling, limit=found.limit * share)
        floor = self.at_least.get(value.name or "", 0)
        return replace(found, limit=floor, basis="assumed") if floor > found.limit else found

    def plan(self) -> Plan:
        wide = self.promoted | self._fixed
        extent = functools.cache(self.extent)
        rigid = {*self.kernels.nodes, *filter(None, map(_rigid_maker, self.narrow_ends))}
        while True:
            nodes = [node for node in self.nodes if node not in wide]
            if self.dtype == ir.DataType.BFLOAT16:  # it has the range of FP32
                narrow = {node: Shifts(dict.fromkeys(data_inputs(node), 0)) for node in nodes}
            else:
                narrow, refused = Scaling(extent, self.ranges.clamps, rigid).solve(nodes)
                wide |= refused
            unmasked = dict.fromkeys(self._after_infinite_masks(narrow), INFINITE_MASK)
            stranded = unmasked or dict.fromkeys(self.kernels.split(narrow), QUANTISED)
            stranded = stranded or dict.fromkeys(
                _not_worth_casts(list(narrow), self._unpinned), SAVES_CASTS
            )
            stranded = stranded or dict.fromkeys(self._clashing_with_pins(narrow), BESIDE_PINS)
            if not stranded:
                break
            wide |= stranded
        if self.dtype == ir.DataType.BFLOAT16:
            clamps = dict.fromkeys(self.ranges.clamps, 1e30)  # -3.4e38 would round to infinity
        else:
            clamps = self.ranges.clamps
        return Plan(self.dtype, narrow, wide, {u: c for u, c in clamps.items() if u[0] in narrow})

    def _clashing_with_pins(self, narrow: Collection[ir.Node]) -> list[ir.Node]:
        """TensorRT 8.5 failed each such build that had a pin. The Cast before a Q is suspected."""
        quantizers = (node for node in self._unpinned if node.op_type == QDQ[0])
        has_cast = any(source in narrow for node in quantizers for source in node.predecessors())
        has_pins = any(node not in narrow and node not in self._unpinned for node in self.nodes)
        sources = self.kernels.with_sources() if has_cast and has_pins else []
        return [node for node in sources if node in narrow]

    def _after_infinite_masks(self, narrow: Collection[ir.Node]) -> Iterator[ir.Node]:
        """Only a 16-bit node makes its mask finite. A row of infinities would give NaN."""
        for value, masks in self.ranges.masks_in.items():
            if any(node not in narrow for node, _ in masks):
                yield from (reader for reader in value.consumers() if reader in narrow)


def _rigid_maker(end: ir.Value) -> ir.Node | None:
    """A factor on the way would cost a pass over the whole tensor, like a Cast."""
    node = end.producer()
    return node if node and (end.is_graph_output() or node.op_type in COPIES) else None


def _computes_with_floats(node: ir.Node) -> bool:
    if node.op_type in SIZE_READERS or (node.op_type == "Constant" and stored(node.outputs[0])):
        return False
    return bool(data_inputs(node) or float_outputs(node))


def _not_worth_casts(narrow: list[ir.Node], unpinned: Collection[ir.Node]) -> list[ir.Node]:
    """Cheap nodes that both read from and write to FP32 nodes alone."""
    members = {*narrow, *unpinned}
    after_wide: dict[ir.Node, None] = {}
    for node in narrow:
        sources = [v.producer() for v in data_inputs(node).values() if not is_constant(v)]
        if node.op_type in TESTS:  # rounding an input can flip the answer
            sources = [source for source in sources if source is not None]
        elif not sources or node.op_type in HEAVY or node.op_type in NORMS:
            continue
        if all(s is not None and (s not in members or s in after_wide) for s in sources):
            after_wide[node] = None
    stranded: dict[ir.Node, None] = {}
    for node in reversed(after_wide):
        readers = (reader for value in float_outputs(node) for reader in value.consumers())
        if all(reader not in members or reader in stranded for reader in readers):
            stranded[node] = None
    return list(stranded)

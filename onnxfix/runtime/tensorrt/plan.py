"""How an engine is built. The builder's settings and the printed commands both come from here."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfix.graph import all_values, is_used, walk
from onnxfix.runtime.inputs.profile import Profile
from onnxfix.runtime.simulation.rounding import has_reduced_precision
from onnxfix.runtime.tensorrt.weak_typing import pins
from onnxfix.sizing.shape_inputs import shape_inputs


@dataclass(frozen=True)
class PluginLibrary:
    path: Path
    operators: tuple[str, ...] = ()
    dynamic: bool = False
    """It registers nothing as it loads, and waits for TensorRT to ask."""


@dataclass(frozen=True, kw_only=True)
class BuildPlan:
    """It suits every release, so that a stand-in can build what the target's command says."""

    profile: Profile
    shape_inputs: tuple[str, ...]
    """The inputs whose values TensorRT reads as sizes."""
    typed: bool
    """Build strongly typed. A release that cannot is given `fp16`, `int8` and `pins` instead."""
    fp16: bool
    int8: bool
    pins: Mapping[str, str]
    """A precision for each layer's name, as in trtexec's --layerPrecisions."""
    tf32: bool
    libraries: tuple[PluginLibrary, ...]

    @property
    def is_dynamic(self) -> bool:
        return bool(self.shape_inputs) or any(b[0] != b[-1] for b in self.profile.shapes.values())

    def as_message(self) -> dict[str, Any]:
        """For the worker, which has the libraries loaded already."""
        return asdict(self) | {"libraries": None}


def plan_build(
    model: ir.Model, profile: Profile, libraries: tuple[PluginLibrary, ...] = (), tf32: bool = True
) -> BuildPlan:
    fp16, int8 = has_reduced_precision(model), _has_int8(model)
    return BuildPlan(
        profile=profile,
        shape_inputs=shape_inputs(model),
        typed=fp16 or int8,
        fp16=fp16,
        int8=int8,
        # A wildcard would reach the quantised layers too.
        pins=pins(model, wildcard=not int8) if fp16 else {},
        tf32=tf32,
        libraries=libraries,
    )


def is_typed(model: ir.Model) -> bool:
    return has_reduced_precision(model) or _has_int8(model)


def is_quantised(model: ir.Model) -> bool:
    return any(node.op_type.lower().endswith("quantizelinear") for node in walk(model.graph))


def _has_int8(model: ir.Model) -> bool:
    values = all_values(model.graph)
    return is_quantised(model) or any(v.dtype == ir.DataType.INT8 and is_used(v) for v in values)

"""What TensorRT makes of a model."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Binding:
    name: str
    kind: Literal["input", "output"]
    dtype: str
    shape: tuple[int, ...]
    """-1 stands for a dynamic dimension."""
    onnx_position: int | None
    engine_position: int | None
    """Both count inputs first, then outputs. None where that side lacks the tensor."""


@dataclass(frozen=True, kw_only=True)
class Dimension:
    """A dynamic size of the model's inputs."""

    name: str
    kind: Literal["free", "tied", "fixed"]
    rule: str
    """What the graph needs of it, in words."""
    axes: tuple[str, ...]
    """Each as INPUT:AXIS."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    name: str
    kind: str
    precision: str | None
    """The types of its outputs."""
    nodes: tuple[str, ...]
    """The ONNX nodes that it computes. More than one is a fusion."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    source: Literal["engine", "network"]
    """`network` is the parsed model before any fusion, when no engine can be described."""
    summary: str
    bindings: tuple[Binding, ...]
    layers: tuple[Layer, ...]

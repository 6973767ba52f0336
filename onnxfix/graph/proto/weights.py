"""Large weights stay in their files, and are read only when something needs their values."""

from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfix.errors import InputError
from onnxfix.graph.scopes import all_graphs

# Shape inference needs the values of small tensors, such as shapes, axes and pads.
LARGE_BYTES = 1024
_CHUNK_BYTES = 16 << 20


class FileTensor(ir.ExternalTensor):
    """A weight inside a file. Unlike its base class it keeps no mapping, so memory stays flat."""

    def __init__(self, tensor: ir.TensorProtocol, file: Path, offset: int, location: str) -> None:
        """`location` is the model's own name for an external file; empty for an inline weight."""
        super().__init__(
            location,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=tensor.name or "",
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )
        self.file = file

    def chunks(self, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
        with self.file.open("rb") as source:
            source.seek(self.offset or 0)
            for start in range(0, self.nbytes, size):
                wanted = min(size, self.nbytes - start)
                if len(chunk := source.read(wanted)) != wanted:
                    raise InputError(f"{self.file} changed while it was being read")
                yield chunk

    def tobytes(self) -> bytes:
        return b"".join(self.chunks(max(self.nbytes, 1)))

    def numpy(self) -> NDArray[Any]:
        shape = self.shape.numpy()
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=self.dtype, dims=shape, raw_data=self.tobytes())
            return onnx.numpy_helper.to_array(packed)
        return np.frombuffer(self.tobytes(), self.dtype.numpy()).reshape(shape)

    def __array__(self, dtype: Any = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)


def derived(
    tensor: ir.TensorProtocol, dtype: ir.DataType, transform: Callable[[NDArray[Any]], Any]
) -> ir.TensorProtocol:
    """`transform(tensor)` as `dtype`, of the same shape. A large one is computed only on use."""

    def compute() -> ir.TensorProtocol:
        with np.errstate(all="ignore"):
            return ir.Tensor(np.asarray(transform(tensor.numpy())).astype(dtype.numpy()))

    if not is_large(tensor):
        return compute()
    return ir.LazyTensor(compute, dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > LARGE_BYTES


def write_tensor(tensor: ir.TensorProtocol, file: IO[bytes]) -> None:
    file.writelines(tensor.chunks() if isinstance(tensor, FileTensor) else [tensor.tobytes()])


def replace_tensors(
    model: ir.Model, substitute: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """Pass every initializer and tensor attribute, in subgraphs and functions too, through."""
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in (graph for root in roots for graph in all_graphs(root)):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = substitute(value.const_value)
        for node in graph:
            if not node.domain and not node.op_type.startswith("Constant"):
                continue  # no other standard operator holds a tensor
            for name, attr in list(node.attributes.items()):
                if attr.type == ir.AttributeType.TENSOR and not attr.is_ref():
                    tensor = substitute(attr.value)
                    if tensor is not attr.value:
                        node.attributes[name] = ir.AttrTensor(name, tensor)


def locate_external(tensor: ir.ExternalTensor, model_path: Path) -> FileTensor:
    """Check that an external weight is there, whole, and inside the model's folder."""
    location = str(tensor.location)
    parts = PureWindowsPath(location)  # splits on both kinds of slash
    file = model_path.parent.joinpath(*parts.parts)
    outside = f"weight {tensor.name!r} is stored in {location!r}, outside the model's folder"
    if parts.anchor or ".." in parts.parts:
        raise InputError(outside)
    if not _is_beside(file, model_path):
        raise InputError(f"{outside}: it is a link to {file.resolve()}; replace it with a copy")
    if not file.is_file():
        raise InputError(f"its weights file {file} is missing; keep it beside the model")
    offset = tensor.offset or 0
    if offset < 0 or tensor.length not in (None, 0, tensor.nbytes):
        raise InputError(f"weight {tensor.name!r} has an offset or length that its shape rules out")
    if offset + tensor.nbytes > file.stat().st_size:
        raise InputError(
            f"its weights file {file} is too short to hold {tensor.name!r}: "
            "it is truncated, a Git LFS pointer, or from another export"
        )
    return FileTensor(tensor, file, offset, location)


def _is_beside(file: Path, model_path: Path) -> bool:
    # In a Hugging Face cache both files are links into one folder of blobs.
    homes = (model_path.parent.resolve(), model_path.resolve().parent)
    return any(file.resolve().is_relative_to(home) for home in homes)

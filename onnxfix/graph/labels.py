"""What a node and its operator are called, and where the exporter says that it came from."""

import ast
import re
from typing import Any

import onnx_ir as ir


def operator(node: ir.Node) -> str:
    """`Relu` for a standard operator, `com.microsoft.Gelu` for any other domain."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def label(node: ir.Node) -> str:
    """What to call a node in a message: its name, or failing that its first output's."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def origin(node: ir.Node) -> str | None:
    """The source line and module path that the exporter recorded for a node."""
    frames = re.findall(
        r'File "([^"]+)", line (\d+)|^(\S+\.py)\((\d+)\)',
        node.metadata_props.get("pkg.torch.onnx.stack_trace", node.doc_string or ""),
        re.MULTILINE,
    )
    # The dynamo exporter lists the innermost frame last, and TorchScript lists it first.
    lines = [f"{a}:{b}" for a, b, _, _ in reversed(frames) if a]
    lines += [f"{c}:{d}" for _, _, c, d in frames if c]
    line = next((line for line in lines if "/torch/" not in line.replace("\\", "/")), None)
    return ", ".join(filter(None, (_module_path(node), line))) or None


def location_of(node: ir.Node | None) -> dict[str, Any]:
    """The fields with which a finding or a divergence names a node."""
    if node is None:
        return {"node": None, "operator": None}
    return {"node": label(node), "operator": operator(node), "origin": origin(node)}


def location_in(original: ir.Model, node: ir.Node | None) -> dict[str, Any]:
    """For a result that is not written, since the names that `name-nodes` gave are in no file."""
    if node is None:
        return location_of(None)
    unnamed = (n for n in original.graph.all_nodes() if not n.name and n.op_type == node.op_type)
    return location_of(next((n for n in unnamed if label(n) == node.outputs[0].name), node))


def _module_path(node: ir.Node) -> str | None:
    try:
        return str(ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2])
    except (KeyError, IndexError, TypeError, ValueError, SyntaxError):
        name = node.name or ""
        return ".".join(name.split("/")[1:-1]) if name.startswith("/") else None

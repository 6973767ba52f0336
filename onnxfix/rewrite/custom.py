"""Other tools' graph edits as rules, so that they are verified and undone like any other."""

import contextlib
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx
import onnx_ir as ir

from onnxfix.errors import Declined, InputError
from onnxfix.graph.declarations import is_trusted, set_trust
from onnxfix.graph.io.load import external_files, from_proto, repairs_of
from onnxfix.graph.io.save import MAX_INLINE_BYTES, large_bytes
from onnxfix.graph.proto.serialize import to_proto
from onnxfix.rewrite.rule import Rule, Stage
from onnxfix.scripts import import_script

_ENTRY_POINTS = ("fix", "rule", "rewrite", "apply", "transform")


class Transform(Rule):
    """A function of the whole model, whose only detection is that it changes something."""

    stage = Stage.START
    message: str

    def __init__(self) -> None:
        # Bisection replays the rewrites many times, and these functions are slow or not repeatable.
        self._results: dict[bytes, bytes | None] = {}

    def transform(self, proto: onnx.ModelProto) -> onnx.ModelProto | None:
        """The new model, or None if nothing changed."""
        raise NotImplementedError

    def run(self, model: ir.Model) -> ir.Model | None:
        if large_bytes(model) > MAX_INLINE_BYTES:
            raise Declined("it needs the model in one protobuf message, which holds 2 GB at most")
        proto = to_proto(model)
        key = hashlib.sha256(proto.SerializeToString()).digest()
        if key not in self._results:
            with contextlib.redirect_stdout(sys.stderr):  # stdout may be carrying a report
                changed = self.transform(proto)
            self._results[key] = changed and changed.SerializeToString()
        if (serialized := self._results[key]) is None:
            return None
        result = from_proto(onnx.ModelProto.FromString(serialized))
        result.metadata_props.update(model.metadata_props | result.metadata_props)
        external_files(result).update(external_files(model))
        repairs_of(result).include(repairs_of(model))
        set_trust(result, is_trusted(model.graph))
        return result


class Simplify(Transform):
    name = "simplify"
    message = "onnxsim can simplify the graph"

    def transform(self, proto: onnx.ModelProto) -> onnx.ModelProto | None:
        import onnxsim

        simplified, _ = onnxsim.simplify(proto)
        # onnxsim renames and reorders on every run, which alone is not worth a rewrite.
        before, after = (sorted(n.op_type for n in m.graph.node) for m in (proto, simplified))
        return None if before == after else simplified


class SurgeonFunction(Transform):
    """A function that edits an onnx-graphsurgeon graph in place, or returns a new one."""

    def __init__(self, path: Path, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.name = path.stem
        self.message = f"{function.__name__}() in {path.name} changes the graph"
        self._function = function

    def transform(self, proto: onnx.ModelProto) -> onnx.ModelProto | None:
        import onnx_graphsurgeon as gs

        graph = gs.import_onnx(proto)
        before = gs.export_onnx(graph.cleanup().toposort())
        graph = gs.import_onnx(proto)
        returned = self._function(graph)
        edited = returned if isinstance(returned, gs.Graph) else graph
        after = gs.export_onnx(edited.cleanup().toposort())
        return None if after == before else _with_metadata(after, proto)


def load_rule_file(path: Path, rules_in: Callable[[ModuleType], list[Rule]]) -> list[Rule]:
    """The native rules in a user's file, or else its one GraphSurgeon function."""
    module = import_script(path)
    if native := rules_in(module):
        return native
    functions = dict(_graph_functions(module))
    named = [functions[name] for name in _ENTRY_POINTS if name in functions]
    if not named and len(functions) != 1:
        raise InputError(
            f"{path}: expected a rule class with a name, or one function of a GraphSurgeon graph, "
            f"and found {len(functions)} such functions; call the one to run fix(graph)"
        )
    return [SurgeonFunction(path, next(iter(named or functions.values())))]


def _graph_functions(module: ModuleType) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__ and not name.startswith("_"):
            with contextlib.suppress(TypeError):
                inspect.signature(function).bind("graph")
                yield name, function


def _with_metadata(edited: onnx.ModelProto, original: onnx.ModelProto) -> onnx.ModelProto:
    """GraphSurgeon drops all metadata and resets the IR version."""
    for name in ("ir_version", "producer_name", "producer_version", "domain", "model_version"):
        setattr(edited, name, getattr(original, name))
    edited.doc_string = original.doc_string
    needed_ir = onnx.helper.find_min_ir_version_for(list(edited.opset_import), ignore_unknown=True)
    edited.ir_version = max(edited.ir_version, needed_ir, 4)
    edited.graph.metadata_props.extend(original.graph.metadata_props)
    sources = {tuple(node.output): node for node in original.graph.node}
    for node in edited.graph.node:
        if (source := sources.get(tuple(node.output))) is not None and not node.metadata_props:
            node.metadata_props.extend(source.metadata_props)
            node.doc_string = source.doc_string
    return edited

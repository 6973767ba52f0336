"""A build plan, as the command line of the target's own tools."""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from onnxfix.api import shell
from onnxfix.graph import dims, runtime_inputs
from onnxfix.graph.io.load import is_text
from onnxfix.runtime.tensorrt.detection import PACKAGED_TRTEXEC, find_trtexec
from onnxfix.runtime.tensorrt.plan import BuildPlan, PluginLibrary, is_quantised
from onnxfix.targets import Target
from onnxfix.targets.capabilities import ONE_PLUGIN_FLAG

_CMD_LIMIT = 8191
_SOURCES = {
    "trtexec": "trtexec comes with TensorRT's archive, container and Debian packages, not with pip",
    "tensorrt_rtx": "tensorrt_rtx comes with the TensorRT-RTX SDK archive, not with pip",
    "polygraphy": "polygraphy comes from `pip install polygraphy`, in the Python with TensorRT",
}
# As TensorRT 8 binds them.
_IO_TYPES = {"FLOAT": "fp32", "DOUBLE": "fp32", "FLOAT16": "fp16", "INT8": "int8"}
_IO_TYPES |= {"INT32": "int32", "INT64": "int32"}


class _Inexpressible(Exception):
    """The tool would build something other than the plan."""


def build_command(
    path: str, model: ir.Model, plan: BuildPlan, target: Target
) -> tuple[str | None, str]:
    """The command and where its program comes from, or None and why there is none."""
    # Whoever named no target and has no TensorRT here most likely builds with trtexec elsewhere.
    program = "tensorrt_rtx" if target.releases.rtx and not target.assumed else "trtexec"
    try:
        command = shell.join([_located(program), *_trtexec_flags(path, model, plan, target)])
        notes = [_SOURCES[program]]
    except _Inexpressible as reason:
        if (fallback := polygraphy_command(path, model, plan, target)) is None:
            return None, f"{program} {reason}"
        command, notes = fallback, [f"{program} {reason}", _SOURCES["polygraphy"]]
    if plan.shape_inputs:
        names = ", ".join(map(repr, plan.shape_inputs))
        notes.append(f"for {names} the numbers are the samples' values, not a shape")
    if shell.current_shell() == "cmd" and len(command) > _CMD_LIMIT:
        notes.append("it is too long for cmd, so use PowerShell")
    return command, "; ".join(notes)


def polygraphy_command(path: str, model: ir.Model, plan: BuildPlan, target: Target) -> str | None:
    """None where Polygraphy cannot build the plan."""
    try:
        return shell.join(["polygraphy", "convert", *_polygraphy_flags(path, model, plan, target)])
    except _Inexpressible:
        return None


def _trtexec_flags(path: str, model: ir.Model, plan: BuildPlan, target: Target) -> list[str]:
    _check(path, model, plan, target)
    words = [f"--onnx={path}", f"--saveEngine={_engine(path)}"]
    for which, shapes in _bounds(model, plan):
        specs = (_spec(name, "x".join(map(str, shape))) for name, shape in shapes.items())
        words.append(f"--{which}Shapes={','.join(specs)}")
    if not target.has_strong_typing:
        words += ["--fp16"] * plan.fp16 + ["--int8"] * plan.int8 + _input_formats(model)
        if plan.pins:
            pins = ",".join(_spec(name, precision) for name, precision in plan.pins.items())
            words += ["--precisionConstraints=obey", f"--layerPrecisions={pins}"]
    elif plan.typed and (target.is_weakly_typed or target.assumed):
        words.append("--stronglyTyped")
    words += ["--noTF32"] * (not plan.tf32)
    return words + [f"{_plugin_flag(lib, target)}={_library(lib)}" for lib in plan.libraries]


def _polygraphy_flags(path: str, model: ir.Model, plan: BuildPlan, target: Target) -> list[str]:
    _check(path, model, plan, target)
    weak = not target.has_strong_typing
    if target.releases.rtx and not target.assumed:
        raise _Inexpressible("would use classic TensorRT")
    if (weak and "*" in plan.pins) or any(library.dynamic for library in plan.libraries):
        raise _Inexpressible("has neither a wildcard nor --dynamicPlugins")
    words = [shell.operand(path), "--convert-to", "trt", "-o", shell.operand(_engine(path))]
    for which, shapes in _bounds(model, plan):
        specs = (f"{name}:[{','.join(map(str, shape))}]" for name, shape in shapes.items())
        words += [f"--trt-{which}-shapes", *specs]
    if weak:
        words += ["--fp16"] * plan.fp16 + ["--int8"] * plan.int8
        if pins := [f"{name}:float32" for name in plan.pins]:
            words += ["--precision-constraints", "obey", "--layer-precisions", *pins]
    elif plan.typed and (target.is_weakly_typed or target.assumed):
        words.append("--strongly-typed")
    words += ["--tf32"] * plan.tf32  # unlike TensorRT, it starts with TF32 off
    if plan.libraries:
        words += ["--plugins", *map(_library, plan.libraries)]
    if not all(word.isprintable() for word in words):
        raise _Inexpressible("cannot be given a name that cannot be typed")
    return words


def _check(path: str, model: ir.Model, plan: BuildPlan, target: Target) -> None:
    if is_text(Path(path)):
        raise _Inexpressible("does not read ONNX's text syntax; write a .onnx file")
    if plan.int8 and not target.has_strong_typing and not is_quantised(model):
        raise _Inexpressible(
            "needs --int8 for the INT8 tensors, and would then quantise the rest of the model "
            "with made-up ranges"
        )
    for name in plan.shape_inputs:
        if name not in plan.profile.values:
            raise _Inexpressible(f"needs values for the input {name!r}; pass --inputs")


def _located(program: str) -> str:
    is_off_path = program == "trtexec" and find_trtexec() == PACKAGED_TRTEXEC
    return PACKAGED_TRTEXEC if is_off_path else program


def _engine(path: str) -> str:
    return str(Path(path).with_suffix(".engine"))


def _bounds(model: ir.Model, plan: BuildPlan) -> Iterator[tuple[str, dict[str, list[int]]]]:
    """Both tools take a shape input's values in the place of its shape."""
    dynamic = [value.name or "" for value in runtime_inputs(model) if None in (dims(value) or ())]
    bounds = {name: plan.profile.shapes[name] for name in dynamic}
    bounds |= {name: plan.profile.values[name] for name in plan.shape_inputs}
    for position, which in enumerate(("min", "opt", "max") if bounds else ()):
        yield which, {name: rows[position] for name, rows in bounds.items() if rows[position]}


def _spec(name: str, setting: str) -> str:
    """trtexec splits at every comma, then at the last colon, and drops single quotes."""
    if re.search("[,'\"]", name) or not name.isprintable():
        raise _Inexpressible(f"cannot be given the name {name!r}")
    return f"{name}:{setting}"


def _input_formats(model: ir.Model) -> list[str]:
    """Unless it is told every input's type, trtexec 8 turns an INT8 input into FP32."""
    types = [value.dtype.name if value.dtype else "" for value in runtime_inputs(model)]
    if "INT8" not in types:
        return []
    if others := [name for name in types if name not in _IO_TYPES]:
        raise _Inexpressible(f"cannot keep an INT8 input beside one of type {others[0]}")
    return [f"--inputIOFormats={','.join(f'{_IO_TYPES[name]}:chw' for name in types)}"]


def _plugin_flag(library: PluginLibrary, target: Target) -> str:
    if target.is_among(ONE_PLUGIN_FLAG):
        return "--plugins"
    return "--dynamicPlugins" if library.dynamic else "--staticPlugins"


def _library(library: PluginLibrary) -> str:
    """A bare name would be looked for among the system's libraries."""
    path = library.path
    return str(path) if len(path.parts) > 1 else f"./{path}"

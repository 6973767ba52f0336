"""--plugin-lib, with real shared libraries.

TensorRT's headers are in no wheel, so a library registers its plugin through the Python bindings
of the process that loads it. The plugin makes no layer: it records that TensorRT asked for one.
"""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import onnxfix
from onnxfix.api.next_command import build_command
from onnxfix.graph.io.load import load
from onnxfix.runtime.inputs.profile import Profile
from onnxfix.runtime.tensorrt.plan import PluginLibrary, plan_build
from onnxfix.targets import parse_target
from tests.support import installation

MODEL = """
    <ir_version: 8, opset_import: ["" : 17, "acme" : 1]>
    g (float[2,4] x) => (float[2,4] y) <float[2,4] h> { [p] h = acme.Warp(x) [r] y = Relu(h) }"""

PLUGIN = """
import sys
trt = sys.modules.get("tensorrt_rtx") or sys.modules["tensorrt"]

class Creator(trt.IPluginCreatorV3One):
    def __init__(self):
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_namespace, self.plugin_version = "Warp", "", "1"
        self.field_names = trt.PluginFieldCollection([])
    def create_plugin(self, name, fields, phase):
        open(ASKED, "w").close()

creator = Creator()
trt.get_plugin_registry().register_creator(creator, "")
"""
REGISTERS = """
int PyGILState_Ensure(void); void PyGILState_Release(int); int PyRun_SimpleString(const char*);
__attribute__((constructor)) static void start(void) {
    int state = PyGILState_Ensure();
    PyRun_SimpleString(PLUGIN);
    PyGILState_Release(state);
}"""
EMPTY = "int nothing(void) { return 0; }"
CRASHES = "__attribute__((constructor)) static void start(void) { __builtin_trap(); }"


@pytest.fixture
def library(tmp_path):
    if (compiler := shutil.which("cc")) is None:
        pytest.skip("there is no C compiler")

    def compile(source):
        path = tmp_path / "libwarp.so"
        path.unlink(missing_ok=True)
        command = [compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    return compile


@pytest.fixture
def asked(tmp_path):
    """Whether TensorRT has asked the library for its plugin since the last call."""
    path = tmp_path / "asked"

    def check():
        was_asked = path.exists()
        path.unlink(missing_ok=True)
        return was_asked

    return check


@pytest.fixture
def warp(library, tmp_path):
    if installation().target.is_among("8.5-8.6"):
        pytest.skip("TensorRT 8 has no Python plugins")
    script = PLUGIN.replace("ASKED", repr(str(tmp_path / "asked")))
    return library(REGISTERS.replace("PLUGIN", json.dumps(script)))


def test_the_builder_has_the_plugin_and_its_operator_needs_no_naming(warp, asked, write, cli):
    path = write(MODEL)
    done = cli("apply", path, "-o", "out.onnx", "--plugin-lib", warp.name, "--target", "10")
    assert done.returncode == 0 and asked()
    assert done.stdout.split()[-1] == "--staticPlugins=./libwarp.so"
    assert onnxfix.check(path, plugin_lib=warp).ok
    assert not onnxfix.check(path).ok


@pytest.mark.parametrize("verb", [onnxfix.apply, onnxfix.inspect, onnxfix.diagnose])
def test_a_library_reaches_its_model_and_not_the_next(warp, asked, library, write, verb):
    def is_loaded(**options):
        verb(write(MODEL), plugin="Warp", **options)
        return asked()

    assert is_loaded(plugin_lib=warp)
    assert not is_loaded()
    assert is_loaded(plugin_lib=warp)
    assert not is_loaded(plugin_lib=library(EMPTY))  # another library in the same place


@pytest.mark.parametrize(("target", "flag"), [("8.5", "--plugins"), ("8.6", "--staticPlugins")])
def test_the_command_names_it_with_the_releases_flag(library, write, target, flag):
    path, model = library(EMPTY), write("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    result = onnxfix.apply(model, in_place=True, target=target, plugin_lib=path, verify="none")
    assert shlex.split(result.next_command)[-1] == f"{flag}={path}"


def test_a_library_that_waits_to_be_asked_is_named_as_dynamic(write):
    model = load(write(MODEL))
    plan = plan_build(model, Profile({}), (PluginLibrary(Path("lib/a.so"), dynamic=True),))
    command, _ = build_command("model.onnx", model, plan, parse_target("10"))
    assert command.split()[-1] == "--dynamicPlugins=lib/a.so"


@pytest.mark.parametrize("verb", ["check", "inspect", "diagnose"])
def test_a_library_that_cannot_be_loaded_is_bad_input(library, write, cli, tmp_path, verb):
    (tmp_path / "notes.so").write_text("not a library")
    causes = {"absent.so": "no such file", "notes.so": "too short", library(CRASHES): "it crashed"}
    for path, cause in causes.items():
        done = cli(verb, write(MODEL), "--plugin-lib", path)
        assert done.returncode == 2
        assert f"--plugin-lib {path}" in done.stderr and cause in done.stderr


def test_a_config_that_came_with_a_model_may_not_load_one(warp, write, cli, tmp_path):
    model = write(MODEL, "download/model.onnx")
    config = tmp_path / "download" / "onnxfix.toml"
    config.write_text('plugin-lib = "../libwarp.so"')
    assert "sets plugin-lib, which runs code" in cli("check", model).stderr
    assert cli("check", model, "--config", config).returncode == 0

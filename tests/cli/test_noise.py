"""Libraries print nothing that the user cannot act on. pytest takes over logging, so each test
starts a process."""

import re
import subprocess
import sys

import onnx
import pytest

from tests.support import MODELS, parse

HOST = """
import logging, sys
import onnx_ir, onnxfix

logging.basicConfig()
onnxfix.check(sys.argv[1], plugin=["Op"], target="11")
print("the host's turn", file=sys.stderr)
onnx_ir.load(sys.argv[1])
"""


def awkward_model():
    """It has an attribute that is not UTF-8, and a shape with no type."""
    model = parse("""
        <ir_version: 10, opset_import: ["" : 17, "mine" : 1]>
        g (float[4] x) => (float[4] y) <float[4] a> { a = mine.Op<blob = "">(x) y = Elu(a) }""")
    model.graph.node[0].attribute[0].s = b"\xff\xfe"
    model.graph.value_info[0].type.tensor_type.ClearField("elem_type")
    return model


def stderr_of(*words, folder):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "words", [["check"], ["verify", "model.onnx", "--verify=reference"], ["diagnose"], ["inspect"]]
)
def test_harmless_warnings_are_not_printed(command, write, tmp_path, words):
    said = stderr_of(*command, *words, write(awkward_model()), "--plugin=Op", folder=tmp_path)
    steps = [line for line in said.splitlines() if re.match(r"model\.onnx \[\d+ s\] ", line)]
    assert said.splitlines() == steps
    assert bool(steps) == (words == ["diagnose"])


def test_apply_keeps_a_binary_attribute_and_prints_no_warning(command, write, tmp_path):
    flags = ["-o", "out.onnx", "--plugin=Op", "--verify=reference", "--report=r.html"]
    assert not stderr_of(*command, "apply", write(awkward_model()), *flags, folder=tmp_path)
    assert onnx.load(tmp_path / "out.onnx").graph.node[0].attribute[0].s == b"\xff\xfe"


def test_other_warnings_and_the_hosts_own_still_show(write, tmp_path):
    model = awkward_model()
    model.graph.initializer.add(data_type=onnx.TensorProto.FLOAT, float_data=[1])
    printed = stderr_of(sys.executable, "-c", HOST, write(model), folder=tmp_path)
    ours, hosts = printed.split("the host's turn")
    assert "must have a name" in ours and "UTF-8" not in ours
    assert "UTF-8" in hosts


def test_simplify_reports_no_leak(command, tmp_path):
    words = ["check", MODELS / "keras-elu.onnx", "--simplify"]
    assert not stderr_of(*command, *words, folder=tmp_path)

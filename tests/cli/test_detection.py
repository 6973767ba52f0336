"""The default target, and what `doctor` says of an environment."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from onnxfix.runtime.tensorrt import detection

RELU = "g (float[4] x) => (float[4] y) { y = Relu(x) }"


@pytest.fixture
def place(tmp_path, monkeypatch):
    """A folder that is the only place for programs and libraries, and the first for packages."""
    if detection.package_version("tensorrt") or Path(detection.PACKAGED_TRTEXEC).exists():
        pytest.skip("classic TensorRT is installed here")
    folder = tmp_path / "place"
    folder.mkdir()
    for variable in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
        monkeypatch.setenv(variable, str(folder))
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.fixture
def detected(cli, write):
    def check(*flags):
        (result,) = json.loads(cli("check", write(RELU), "--format=json", *flags).stdout)["results"]
        return result["target"], result["target_assumed"], result["target_source"]

    return check


def distribution(folder, name, version):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def program(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


def test_with_only_the_bundled_rtx_every_report_says_it_is_assumed(place, detected, cli, write):
    target, assumed, source = detected()
    assert target.startswith("rtx-") and assumed and "--target" in source
    done = cli("apply", write(RELU), "-o", "out.onnx", "--verify=none", "--report=report.html")
    assert source in done.stdout and source in cli("doctor").stdout
    assert source in (place.parent / "report.html").read_text()


def test_a_named_target_is_neither_found_nor_assumed(place, detected):
    distribution(place, "tensorrt", "8.6.1")
    assert detected("--target=rtx") == ("rtx", False, None)


@pytest.mark.parametrize(
    ("name", "version", "target"),
    [("tensorrt", "8.6.1.post1", "8.6"), ("tensorrt-cu12", "10.14.1.48", "10.14")],
)
def test_the_python_package_is_found_by_its_metadata(place, detected, name, version, target):
    distribution(place, name, version)
    assert detected()[:2] == (target, False)


def test_an_installed_release_that_is_newer_than_the_table_is_said_to_be(place, detected):
    distribution(place, "tensorrt", "12.0.1")
    target, _, source = detected()
    assert target == "11" and "found TensorRT 12.0.1" in source and "newer than" in source


def test_a_package_that_cannot_be_imported_is_found_in_either_interpreter(place, detected):
    (place / "tensorrt").mkdir()
    (place / "tensorrt" / "__init__.py").write_text('import driver\n__version__ = "8.5.2.2"\n')
    python = program(place / "python", f'exec "{sys.executable}" "$@"')
    assert detected()[:2] == ("8.5", False)
    assert detected("--tensorrt-python", python)[:2] == ("8.5", False)


@pytest.mark.parametrize(
    ("number", "target"),
    [("8503", "8.5"), ("8601", "8.6"), ("100300", "10.3"), ("101602", "10.16")],
)
def test_trtexec_is_asked(place, detected, number, target):
    path = program(place / "trtexec", f"echo '&&&& RUNNING TensorRT.trtexec [TensorRT v{number}]'")
    name, assumed, source = detected()
    assert (name, assumed) == (target, False) and str(path) in source


def test_the_library_is_found_when_trtexec_does_not_start(place, detected):
    program(place / "trtexec", "exit 127")
    for name in ("libnvinfer.so", "libnvinfer.so.10", "libnvinfer.so.10.3.0"):
        (place / name).touch()
    assert detected()[:2] == ("10.3", False)


def test_doctor_says_how_to_mend_two_onnxruntimes_that_no_longer_import(place, command):
    distribution(place, "onnxruntime-openvino", "1.20.0")
    distribution(place, "onnxruntime-extensions", "0.13.0")
    (place / "onnxruntime.py").write_text("raise ImportError('undefined symbol')")
    said = subprocess.run([*command, "doctor"], capture_output=True, text=True).stdout
    assert "undefined symbol" in said and "overwrite each other" in said
    assert re.search(r"pip uninstall -y onnxruntime\S* onnxruntime-openvino`", said)

import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnx
import pytest
from hypothesis import HealthCheck, settings

from tests.support import ENGINE, installation, parse

# Seeded, so that a failure repeats. `--hypothesis-profile long` searches further.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", max_examples=20, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=500, **_COMMON)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--tensorrt-python", type=Path, help="the Python whose TensorRT runs the tests marked gpu"
    )


def pytest_terminal_summary(terminalreporter):
    reports = (r for outcome in ("passed", "failed") for r in terminalreporter.getreports(outcome))
    properties = (dict(report.user_properties) for report in reports)
    if counts := sum((Counter(each.get("differential")) for each in properties), Counter()):
        totals = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
        terminalreporter.write_line(f"inputs of the differential tests: {totals}")


def pytest_runtest_setup(item):
    ENGINE.clear()
    if (marker := item.get_closest_marker("gpu")) is None:
        return
    if python := item.config.getoption("--tensorrt-python"):
        ENGINE["tensorrt_python"] = python
    found = installation()
    if found.cannot_run:
        pytest.skip(found.cannot_run)
    if marker.args and not found.target.is_among(marker.args[0]):
        pytest.skip(f"it needs TensorRT {marker.args[0]}, and this is {found}")
    if not found.rtx:
        ENGINE["target"] = found.target.name


@pytest.fixture
def write(tmp_path):
    """Saves a model, or ONNX text, in the test's folder."""

    def save(model, name="model.onnx"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        proto = model if isinstance(model, onnx.ModelProto) else parse(model)
        path.write_bytes(proto.SerializeToString())
        return path

    return save


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process and the test's folder, which saves importing onnx."""
    from onnxfix.cli.commands import run

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXFIX_DEBUG", "1")

    def invoke(*arguments):
        status = run([str(argument) for argument in arguments])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return invoke


@pytest.fixture
def command():
    """The start of a command line that runs onnxfix in a process of its own."""
    return [sys.executable, "-m", "onnxfix"]

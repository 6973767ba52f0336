"""--data-loader-script."""

import json
import re

import numpy as np
import pytest
from PIL import Image

import onnxfix
from tests.shapes.networks import fixed
from tests.support import ROOT, parse

MODEL = parse("g (float[n,4] x) => (float[n,4] y) { [a] s = Mul(x, x) [b] y = Sqrt(s) }")
LOADER = """
import numpy as np
from neighbour import SCALE

def load_data():
    print("loading")
    for rows in (2, 3, 7):
        yield {"x": np.random.default_rng(rows).normal(size=(rows, 4)) * SCALE}
"""


@pytest.fixture
def loader(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "neighbour.py").write_text("SCALE = 1000\n")
    (path := tmp_path / "data" / "loader.py").write_text(LOADER)
    return path


def test_its_samples_are_compared_and_set_the_profile(loader, tmp_path):
    result, profile = fixed(MODEL, tmp_path, data_loader_script=loader)
    assert (result.verification.inputs, result.verification.samples) == ("real", 3)
    assert profile["x"][2] == [7, 4]


@pytest.mark.parametrize("verify", ["reference", "none"])
def test_they_reach_calibration(loader, verify):
    result = onnxfix.apply(MODEL, precision="fp16", data_loader_script=loader, verify=verify)
    assert result.ok and "a" in {node for kept in result.precision.kept for node in kept.nodes}


def test_what_it_prints_stays_out_of_the_report(cli, write, loader):
    done = cli("verify", write(MODEL), "model.onnx", "--data-loader-script", loader)
    assert done.returncode == 0 and "loading" in done.stderr and "loading" not in done.stdout


def test_a_buffer_that_it_fills_again_is_copied(tmp_path):
    (path := tmp_path / "loader.py").write_text(
        "import numpy as np\ndef load_data():\n    x = np.ones((1, 4), np.float32)\n"
        "    yield {'x': x}\n    x[:] = 0\n    yield {'x': x}\n"
    )
    assert onnxfix.verify(MODEL, MODEL, data_loader_script=path).ok


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no such Python file"),
        ("import nowhere", "importing it raised"),
        ("x = 1", "no function load_data()"),
        ("def load_data(): return []", "no samples"),
        ("def load_data(): return {'x': 1}", "must yield dicts"),
        ("def load_data(): yield 1", "gave a int"),
        ("def load_data(): yield {'z': 1}", "sample 1 of"),
        ("def load_data(): yield {'x': 1 / 0}", "ZeroDivisionError"),
        ("def load_data(): raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_bad_script_is_refused(cli, write, tmp_path, source, cause):
    if source is not None:
        (tmp_path / "loader.py").write_text(source)
    done = cli("apply", write(MODEL), "-o", "out.onnx", "--data-loader-script", "loader.py")
    assert done.returncode == 2 and cause in done.stderr
    assert not (tmp_path / "out.onnx").exists()


def test_a_config_that_came_with_the_model_cannot_run_it(cli, write, loader, tmp_path, monkeypatch):
    model = write(MODEL, "data/model.onnx")
    (config := model.parent / "onnxfix.toml").write_text('data-loader-script = "loader.py"\n')
    assert "runs code" in cli("apply", model, "-o", "out.onnx").stderr

    cli("apply", model, "-o", "out.onnx", "--config", config, "--report", "r.json")
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert result["verification"]["inputs"] == "real"


def test_the_manuals_loader_reads_a_folder_of_jpegs(tmp_path):
    manual = (ROOT / "docs" / "shapes.md").read_text("utf-8")
    (path := tmp_path / "loader.py").write_text(re.search("```python\n(.*?)```", manual, re.S)[1])
    (tmp_path / "photos").mkdir()
    for seed in range(2):
        pixels = np.random.default_rng(seed).integers(0, 255, (40, 60, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{seed}.jpg")
    model = parse(
        "g (float[n,3,224,224] images) => (float[n,3,224,224] y) { [a] y = Relu(images) }"
    )
    result = onnxfix.apply(model, data_loader_script=path, verify="reference")
    assert result.ok and (result.verification.inputs, result.verification.samples) == ("real", 2)

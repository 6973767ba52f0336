"""No output is an input or another output, by any spelling or link."""

import shlex

import numpy as np
import onnx
import pytest

import onnxfix
from tests.support import MODELS

ELU = "g (float[4] x) => (float[4] y) { y = Elu(x) }"
NEG = "g (float[4] x) => (float[4] y) { y = Neg(x) }"


@pytest.fixture
def project(tmp_path, write):
    for name in ("m.onnx", "in/a.onnx", "in/b.onnx"):
        write(ELU, name)
    write(NEG, "other.onnx")
    keras = onnx.load(MODELS / "keras-elu.onnx")
    onnx.save(keras, tmp_path / "big.onnx", save_as_external_data=True, location="w.npz")
    for folder in ("samples/set", "out", "twice"):
        (tmp_path / folder).mkdir(parents=True)
    sample = np.ones(4, np.float32)
    np.savez(tmp_path / "samples" / "r.npz", x=sample)
    onnx.save_tensor(onnx.numpy_helper.from_array(sample), tmp_path / "samples/set/input_0.pb")
    texts = {
        "s.json": '{"x": [1, 2, 3, 4]}',
        "samples/s.json": '{"x": [1, 2, 3, 4]}',
        "settings.json": 'inputs = "s.json"',
        "onnxfix.toml": 'target = "11"',
        "rule.py": "def fix(graph): pass",
        "plugin.so": "a library",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    links = {
        "model.json": "other.onnx",
        "weights.html": "w.npz",
        "linked": "samples",
        "out/a.onnx": "../in/b.onnx",
        "twice/a.onnx": "b.onnx",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    (tmp_path / "hard.json").hardlink_to(tmp_path / "s.json")
    return tmp_path


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("apply m.onnx -o o.onnx --inputs s.json --report s.json", "overwrite --inputs s.json"),
        ("apply m.onnx --in-place --inputs s.json --report hard.json", "--inputs s.json"),
        ("apply m.onnx -o new/../s.json --inputs s.json", "--inputs s.json"),
        ("apply m.onnx -o new/../m.onnx", "pass --in-place"),
        ("apply m.onnx -o o.onnx --inputs s.json --report s.json --timeout -1", "--inputs s.json"),
        ("apply m.onnx -o o.onnx --inputs samples --report linked/s.json", "the sample"),
        ("apply m.onnx -o samples/set/input_0.pb --inputs linked", "the sample"),
        ("apply m.onnx -o o.onnx --config settings.json --report s.json", "--inputs"),
        ("apply m.onnx -o onnxfix.toml", "the config file"),
        ("apply m.onnx -o rule.py --rule rule.py", "--rule rule.py"),
        ("apply m.onnx -o plugin.so --plugin-lib plugin.so", "overwrite --plugin-lib"),
        ("apply in --output-dir out", "the model in/b.onnx"),
        ("apply in --output-dir twice -j 2", "the same place"),
        ("apply m.onnx in/../m.onnx --in-place", "the same place"),
        ("apply m.onnx -o r.json --report in/../r.json", "the same place"),
        ("apply in --output-dir r.json --report r.json", "the same place"),
        ("check m.onnx --report r.json --report in/../r.json", "the same place"),
        ("check m.onnx --config settings.json --report settings.json", "the config file"),
        ("check m.onnx big.onnx --report weights.html", "the weights w.npz"),
        ("verify m.onnx other.onnx --report model.json", "the model other.onnx"),
        ("inspect m.onnx --inputs s.json --report s.json", "--inputs s.json"),
        ("diagnose m.onnx --against other.onnx --report model.json", "the model other.onnx"),
        ("diagnose m.onnx --against other.onnx --inputs samples --repro samples/r.onnx", "r.npz"),
        ("diagnose m.onnx --against big.onnx --repro w.onnx", "the weights w.npz"),
    ],
)
def test_an_overlap_is_refused_before_any_work(cli, project, line, cause):
    before = everything_in(project)
    done = cli(*shlex.split(line))
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert cause in done.stderr
    assert everything_in(project) == before


@pytest.mark.parametrize(
    "call",
    [
        lambda: onnxfix.apply("m.onnx", "s.json", inputs="hard.json"),
        lambda: onnxfix.apply(onnx.load("m.onnx"), "rule.py", rule=["rule.py"]),
        lambda: onnxfix.diagnose("m.onnx", "other.onnx", repro="linked/r.onnx", inputs="samples"),
    ],
)
def test_the_python_api_refuses_one_too(project, monkeypatch, call):
    monkeypatch.chdir(project)
    before = everything_in(project)
    with pytest.raises(onnxfix.InputError, match="which is an input"):
        call()
    assert everything_in(project) == before


def test_outputs_may_lie_beside_the_samples_and_be_written_again(cli, project):
    line = "apply m.onnx -o samples/o.onnx --inputs samples --report samples/r.html --verify none"
    assert [cli(*line.split()).returncode for _ in range(2)] == [0, 0]

"""`--tolerance OUTPUT=X`."""

import pytest

import onnxfix
from onnxfix.settings import make_settings
from tests.support import parse

PAIR = """g (float[8] x) => (float[8] tight, float[8] loose) <float k = {1.0}> {
    tight = Tanh(x) loose = Mul(x, k) }"""
DRIFTED = PAIR.replace("1.0", "1.02")


@pytest.mark.parametrize(
    ("given", "general", "outputs"),
    [
        (0.5, 0.5, {}),
        ([], None, {}),
        (["0.1", "1e-2"], 0.01, {}),
        ("a:0=0.1", None, {"a:0": 0.1}),
        ({"a": 1}, None, {"a": 1}),
        ([0.5, "a=b = 0.1", {"c": 0.2}], 0.5, {"a=b": 0.1, "c": 0.2}),
    ],
)
def test_forms(given, general, outputs):
    settings = make_settings({"tolerance": given})
    assert (settings.tolerance, settings.output_tolerances) == (general, outputs)


@pytest.mark.parametrize("given", ["y", "y=", "y=0", "y=nan", "y=5%", "y=0,1", True, {"y": [1]}])
def test_a_wrong_form_is_refused(given):
    with pytest.raises(onnxfix.InputError, match="a number above 0"):
        make_settings({"tolerance": given})


@pytest.mark.parametrize(
    ("flags", "status"),
    [(["loose=0.05"], 0), (["tight=0.05"], 1), (["0.05"], 0), (["loose=0.01", "0.05"], 1)],
)
def test_each_output_is_held_to_its_own(cli, write, flags, status):
    models = write(PAIR, "a.onnx"), write(DRIFTED, "b.onnx")
    done = cli("verify", *models, "--verify=reference", *(f"--tolerance={f}" for f in flags))
    assert done.returncode == status


def test_the_config_takes_a_table(cli, write, tmp_path):
    models = write(PAIR, "a.onnx"), write(DRIFTED, "b.onnx")
    (tmp_path / "onnxfix.toml").write_text('verify = "reference"\n[tolerance]\nloose = 0.05')
    assert cli("verify", *models).returncode == 0
    (tmp_path / "onnxfix.toml").write_text("[tolerance]\ninput.96 = 0.05")
    assert "quotes" in cli("verify", *models).stderr


def test_an_output_goes_by_either_of_its_names():
    renamed = parse(DRIFTED.replace("loose", "other"))
    for name in ("loose", "other"):
        assert onnxfix.verify(parse(PAIR), renamed, verify="reference", tolerance={name: 0.05}).ok


def test_an_unknown_output_is_bad_input():
    with pytest.raises(onnxfix.InputError, match=r"no output 'lose'.*Did you mean 'loose'"):
        onnxfix.apply(parse(PAIR), tolerance={"lose": 0.1})


@pytest.mark.parametrize(
    ("flag", "config", "message"),
    [
        ("loose=much", "", "expected loose=X"),
        ("=0.1", "", "no output ''"),
        ("lose=0.1", "", "Did you mean 'loose'"),
        (None, "tolerance = { loose = -1 }", "onnxfix.toml: tolerance: expected loose=X"),
        (None, "tolerance = { lose = 0.1 }", "Did you mean 'loose'"),
    ],
)
def test_bad_input_from_a_flag_or_the_config(cli, write, tmp_path, flag, config, message):
    (tmp_path / "onnxfix.toml").write_text(config)
    done = cli("verify", write(PAIR), write(PAIR), *([f"--tolerance={flag}"] if flag else []))
    assert done.returncode == 2 and message in done.stdout + done.stderr


def test_it_never_loosens_the_proof_of_a_rewrite(tmp_path):
    rule = tmp_path / "mine.py"
    rule.write_text("def fix(graph):\n    graph.nodes[0].op = 'Sin'")
    result = onnxfix.apply(parse(PAIR), rule=rule, verify="reference", tolerance={"tight": 9})
    assert result.undone

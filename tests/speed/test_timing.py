"""`apply` with engines whose times a test chooses."""

import json

import pytest

import onnxfix
from onnxfix.report.annotations import render_github
from onnxfix.report.json import render_json
from onnxfix.runtime.tensorrt import client
from tests.diagnosis.faulty import FaultyTensorRT
from tests.support import ENGINE, fired, operators, parse

TEXT = """
    g (float[2,1,4,5] x) => (float[2,3,4,5] y) <float[3,1,1,1] w = {1, -2, 4}> {
        filtered = Conv(x, w)
        last = Transpose<perm=[0,2,3,1]>(filtered)
        active = Elu(last)
        y = Transpose<perm=[0,3,1,2]>(active)
    }
"""


@pytest.fixture
def priced(monkeypatch):
    """An engine takes 10 ms, and what its operators cost."""

    def use(**prices):
        def milliseconds(engine, feeds):
            return 10.0 + sum(prices.get(name, 0) for name in operators(engine.built))

        def faulty(worker, settings, prefer_rtx):
            return FaultyTensorRT(worker, settings, lambda model: model)

        monkeypatch.setattr(client, "TensorRT", faulty)
        monkeypatch.setattr(FaultyTensorRT, "milliseconds", milliseconds)

    return use


def test_the_times_are_reported_and_read_back(priced, tmp_path):
    priced(Transpose=1)
    result = onnxfix.apply(parse(TEXT))
    assert "cancel-transposes" in fired(result) and not result.findings
    assert str(result.timing) == "12 ms -> 10 ms, 1.20 times the speed, at x:2x1x4x5"
    (report := tmp_path / "report.json").write_text(render_json([result]))
    assert json.loads(report.read_text())["results"][0]["timing"]["before"] == 12
    assert onnxfix.load_report(report)[0].timing == result.timing


def test_a_speed_rule_that_slows_the_engine_is_undone_and_that_is_no_failure(priced):
    priced(Transpose=-1)
    result = onnxfix.apply(parse(TEXT))
    (undone,) = result.undone
    assert undone.rule == "cancel-transposes" and "10 ms with it, and 8 without" in undone.reason
    assert operators(result.proto).count("Transpose") == 2
    assert render_github([result]).startswith("::warning ")
    assert (result.exit_code, result.verification.level) == (0, "run")


def test_a_speed_rule_that_breaks_an_engine_goes_even_if_the_original_has_none(monkeypatch):
    def damage(model):
        if "Transpose" not in operators(model):
            next(node for node in model.graph.node if node.op_type == "Erf").op_type = "Sin"
        return model

    def faulty(worker, settings, prefer_rtx):
        return FaultyTensorRT(worker, settings, damage)

    monkeypatch.setattr(client, "TensorRT", faulty)
    result = onnxfix.apply(parse(TEXT.replace("Elu", "Erfc")), ignore=["engine-fault"])
    assert [undone.rule for undone in result.undone] == ["cancel-transposes"]
    assert (result.exit_code, result.verification.level) == (0, "run")


def test_noise_undoes_nothing(priced):
    priced(Transpose=-0.1)
    assert not onnxfix.apply(parse(TEXT)).undone


def test_example_sizes_undo_nothing(priced):
    priced(Transpose=-1)
    model = parse(TEXT.replace("float[2,", "float[N,"))
    assert not onnxfix.apply(model).undone
    assert onnxfix.apply(model, dim={"N": 8}).undone


def test_a_repair_that_costs_time_stays_and_is_named(priced):
    priced(Tanh=5)
    result = onnxfix.apply(parse(TEXT), ignore=["speed"])
    (warning,) = result.findings
    assert (warning.rule, warning.severity, result.exit_code) == ("engine-time", "warning", 0)
    assert "1.50 times as long" in warning.message and "safe-elu" in warning.message


def test_the_original_is_timed_at_the_same_precision(priced):
    priced(Cast=1)
    assert onnxfix.apply(parse(TEXT), precision="fp16").timing.before == 12


def test_an_original_that_is_refused_has_no_time(priced):
    priced()
    assert onnxfix.apply(parse(TEXT.replace("Elu", "Erfc"))).timing.before is None


def test_ignoring_the_finding_times_nothing(priced):
    priced()
    assert onnxfix.apply(parse(TEXT), ignore=["engine-time"]).timing is None


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_real_engines_are_timed(precision):
    result = onnxfix.apply(parse(TEXT), precision=precision, verify="run", **ENGINE)
    assert result.exit_code == 0 and result.timing.before > 0 and result.timing.after > 0

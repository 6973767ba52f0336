"""TensorRT's own faults. Where a limit foresees one, the test hides it from the rule."""

import pytest

import onnxfix
from onnxfix.progress import listening
from onnxfix.rewrite.discovery import builtin_rules
from tests.diagnosis.networks import MISCOMPILED, network, rival_convolutions
from tests.support import ROOT, build_failure, operators, parse

ATTENTION = ROOT / "tests" / "cases" / "whole-models" / "attention-inside-if.onnxtxt"


@pytest.fixture
def unforeseen(monkeypatch):
    def hide(*names):
        for rule in (rule for rule in builtin_rules() if rule.name in names):
            monkeypatch.setattr(type(rule), "detect", lambda *_: None)

    return hide


def cures(result):
    return " ".join(change.message for change in result.changes if change.rule == "engine-fault")


def test_a_build_that_fails_is_cured(unforeseen):
    unforeseen("expand-function")
    model = parse(ATTENTION.read_text())
    result = onnxfix.apply(model, verify="build", ignore=["unsupported"])
    assert (result.exit_code, result.verification.level) == (0, "build")
    assert "the build fails" in cures(result)
    assert build_failure(model) and not build_failure(result.proto)


def test_a_build_that_is_known_to_fail_is_not_started(unforeseen):
    unforeseen("expand-function")
    result = onnxfix.apply(parse(ATTENTION.read_text()), verify="build")
    assert result.exit_code == 1 and not cures(result)
    assert "no build was started" in result.verification.failure.detail


@pytest.mark.gpu("rtx-1.4")
def test_a_miscompiled_operator_is_written_out(unforeseen):
    unforeseen("respell-grid-sample", "lower-grid-sample")
    result = onnxfix.apply(
        network(**MISCOMPILED["gridsample"], blocks=8, at=3, conv_every=12), ignore=["unsupported"]
    )
    assert result.verification.level == "run"
    assert "lower-grid-sample:b" in cures(result) and "GridSample" not in operators(result.proto)


@pytest.mark.gpu("rtx-1.4")
def test_depthwise_convolutions_that_differ_only_in_their_kernels():
    model = rival_convolutions()
    with listening(print):
        assert "specialised" in onnxfix.verify(model, model).verification.failure.detail
        result = onnxfix.apply(model)
    assert result.verification.level == "run" and "split-groups:c" in cures(result)

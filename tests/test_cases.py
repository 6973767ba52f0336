"""The small models in cases/, each with one fault of a real TensorRT."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfix
from tests.support import (
    assert_fixes,
    assert_same,
    build_failure,
    draw,
    error,
    fired,
    parse,
    rewrite,
    run,
    run_engine,
)

FOLDER = Path(__file__).parent / "cases"
# The rule, a release with the fault, and one without it.
REPAIRS = {
    "constant-value-int": ("store-constant", "8.6", "10"),
    "fp4-before-10-8": ("lower-qdq", "10.7", "10.8"),
    "gather-linear-heads-dot": ("split-fusion", "8.5", "10"),
    "instance-norm-bf16": ("widen-instance-norm", "10.1", "11"),
    "instance-norm-fp16": ("widen-instance-norm", "8.6", "10"),
    "loop-counter-rank": ("lower-loop-counter", "8.5", "8.6"),
    "mean-of-three-fp16": ("lower-mean", "rtx-1.4", "8.5"),
    "mha-transposed-inputs-fp16-a": ("split-fusion", "rtx-1.4", "8.5"),
    "nan-through-min-clip": ("keep-nan", "8.5", None),
    "qdq-convtranspose-relu": ("lower-int8-conv", "rtx-1.4", "rtx-1.7"),
    "qdq-int8": ("spell-defaults", "8.5", "11"),
    "reduced-attention-batch2": ("split-fusion", "rtx-1.4", "8.5"),
    "reducesum-noop": ("lower-trivial-reduction", "8.6", "10"),
    "reshape-wildcard-after-selection": ("lower-shape-range", "8.5", "10"),
    "roialign-default-ratio": ("spell-defaults", "10.1", "11"),
    "scatter-surplus": ("lower-scatter-reduction", "8.5", None),
    "shape-start-end": ("lower-shape-range", "8.6", "10"),
    "sign-int": ("lower-operand-type", "8.6", "10"),
    "tensor-scatter-10": ("lower-tensor-scatter", "10.16", None),
    "trilu-bool": ("lower-trilu", "10.1", "11"),
    "trilu-rank4": ("lower-trilu", "8.5", "8.6"),
    "two-attention-nodes": ("expand-function", "10.14", None),
}
PLUGINS = {"plugin-batched-nms": ("11", "10"), "plugin-deform-85": ("8.5", "8.6")}
OWN_TESTS = ("precision", "shapes", "unsound", "whole-models")
NOT_IN_ONNXRUNTIME = ("fp4-before-10-8", "instance-norm-bf16")
RUNNABLE = [*(name for name in REPAIRS if name not in NOT_IN_ONNXRUNTIME), "trilu-infinite"]


def case(name):
    (path,) = FOLDER.glob(f"*/{name}.onnxtxt")
    model, stored = parse(path.read_text("utf-8")), path.with_suffix(".npz")
    return model, dict(np.load(stored)) if stored.exists() else draw(model)


def test_every_case_has_an_outcome():
    names = {path.stem for path in FOLDER.glob("*/*.onnxtxt") if path.parent.name not in OWN_TESTS}
    assert names == {*REPAIRS, *PLUGINS, *RUNNABLE}


@pytest.mark.parametrize("name", REPAIRS)
def test_only_the_releases_with_the_fault_get_the_repair(name):
    (model, feeds), (rule, faulty, sound) = case(name), REPAIRS[name]
    if name in NOT_IN_ONNXRUNTIME:
        result = rewrite(model, faulty)
        assert result.ok and rule in fired(result)
        onnx.checker.check_model(result.proto)
    else:
        assert_fixes(rule, model, feeds, target=faulty, tolerance=2e-3)
    assert sound is None or rule not in fired(rewrite(model, sound))


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_bundled_builder_takes_the_result(name):
    model, feeds = case(name)
    assert build_failure(rewrite(model).proto, feeds) is None


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_is_a_finding_where_it_does_not_ship(name):
    model, (without, shipping) = case(name)[0], PLUGINS[name]
    assert [f.rule for f in onnxfix.check(model, target=without).findings] == ["unsupported"]
    assert not onnxfix.check(model, target=shipping).findings


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNNABLE)
def test_the_engine_matches(name):
    model, feeds = case(name)
    for want, got in zip(run(model, feeds), run_engine(rewrite(model).proto, feeds), strict=True):
        if want.dtype.kind == "f" and np.isfinite(want).all():
            assert error(want, got) < 3e-3
        else:
            assert_same([want], [got])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.gpu(releases))
        for name, releases in {
            "gather-linear-heads-dot": "8.5",
            "mean-of-three-fp16": "rtx-1.4",
            "mha-transposed-inputs-fp16-a": "rtx-1.4",
            "nan-through-min-clip": "8.5, rtx-1.4",
        }.items()
    ],
)
def test_the_engine_is_wrong_without_the_repair(name):
    model, feeds = case(name)
    assert error(run(model, feeds)[0], run_engine(model, feeds)[0]) > 0.5

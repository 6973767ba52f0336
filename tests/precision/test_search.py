"""The search for a plan within the budget, and the models in cases/precision/."""

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix.graph.io.load import from_proto
from onnxfix.graph.proto.serialize import to_proto
from onnxfix.progress import listening
from onnxfix.report.html import render_html
from onnxfix.report.precision import precision_rows
from onnxfix.runtime.simulation.rounding import simulate
from onnxfix.runtime.tensorrt import client
from tests.diagnosis.faulty import FaultyTensorRT, in_every_third_run
from tests.precision.graphs import normal, with_weights
from tests.precision.test_conversion import sensitive_model, wide_nodes
from tests.support import operators
from tests.test_cases import FOLDER, case

ON_CPU = {"precision": "fp16", "verify": "reference"}
TF32_FLOOR, YOLO = (
    FOLDER / "precision" / f"{name}.onnx" for name in ("tf32-floor", "yolo-nms-fp16")
)


def promoted(result):
    return {node for kept in result.precision.promoted for node in kept.nodes}


@pytest.fixture(scope="module")
def without_tf32(tmp_path_factory):
    output = tmp_path_factory.mktemp("floor") / "fp16.onnx"
    return onnxfix.apply(TF32_FLOOR, output, target="11", **ON_CPU)


def test_tf32_is_named_and_switched_off_where_it_misses_the_budget(without_tf32):
    assert without_tf32.ok and without_tf32.precision.converted
    assert "--noTF32" in without_tf32.next_command
    assert any("TF32" in note and "must be off" in note for note in without_tf32.verification.notes)


def test_many_promotions_take_a_few_lines(without_tf32):
    assert len(without_tf32.precision.promoted) > 5
    rows = [row for row in precision_rows(without_tf32.precision) if row[0] in ("promoted", "")]
    assert len(rows) == 5
    assert rows[0][1].startswith(f"{len(promoted(without_tf32))} node(s)")
    page = render_html([without_tf32])
    assert all(f"{node}: rounding" in page for node in promoted(without_tf32))


def position_code():
    return with_weights(
        """g (float[16,8] x) => (float[16,8] y) {
            [angles] a = MatMul(x, fast) s = Sin(a) y = MatMul(s, w) }""",
        fast=normal(8, 8, scale=100),
        w=normal(8, 8),
    )


@pytest.mark.parametrize(("target", "warns"), [("rtx-1.4", True), ("11", False)])
def test_a_target_that_cannot_switch_tf32_off_gets_a_note(target, warns):
    result = onnxfix.apply(position_code(), target=target, **ON_CPU)
    assert result.ok
    assert any("'angles'" in note for note in result.verification.notes) == warns


def test_a_mask_in_the_samples_does_not_widen_the_plan():
    model, feeds = case("causal-mask-sampled")
    sampled, blind = (onnxfix.apply(model, inputs=given, **ON_CPU) for given in ([feeds], []))
    assert sampled.ok and sampled.precision.clamped_masks
    assert wide_nodes(sampled) == wide_nodes(blind)


def test_a_borderline_box_promotes_nothing():
    images = [{"images": normal(1, 3, 128, 128, seed=seed)} for seed in range(4)]
    result = onnxfix.apply(YOLO, inputs=images, **ON_CPU)
    assert result.ok and not promoted(result)
    assert "replayed" in result.verification.steps[0].detail
    assert "/Sigmoid" in wide_nodes(result)  # FP16 would make ties of its scores
    assert "/h.0/Conv" not in wide_nodes(result)


def test_a_flipped_selection_does_not_hide_the_region_at_fault():
    model = with_weights(
        """g (float[8,64] x) => (float[8,100] top, int64[8,100] at) <int64[1] k = {100}> {
            [first] a = MatMul(x, w) b = Tanh(a) [shifted] c = Add(b, big) d = Sub(c, big)
            [last] e = MatMul(d, wide) top, at = TopK(e, k) }""",
        w=normal(64, 64, scale=0.1),
        wide=normal(64, 2000),
        big=np.full(64, 100),
    )
    result = onnxfix.apply(model, **ON_CPU)
    assert result.ok and "shifted" in promoted(result)
    assert not {"first", "last"} & wide_nodes(result)


def test_a_search_that_fails_names_the_node():
    result = onnxfix.apply(sensitive_model(), tolerance=1e-7, **ON_CPU)
    assert not result.ok
    assert (result.findings[-1].rule, result.findings[-1].node) == ("mixed-precision", "shifted")


def test_a_node_with_no_name_is_blamed_by_its_result():
    model = sensitive_model()
    for node in model.graph.node:
        node.ClearField("name")
    result = onnxfix.apply(model, tolerance=1e-7, **ON_CPU)
    assert (result.findings[-1].rule, result.findings[-1].node) == ("mixed-precision", "c")


def scaled(model, factor):
    next(node for node in model.graph.node if "y" in node.output).output[0] = "right"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "by"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["right", "by"], ["y"]))
    return model


def off_by(factor):
    """An engine whose output is too large, while the sum `shifted` is in FP16."""

    def damage(model):
        halves = {
            t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT16
        }
        if any(node.name == "shifted" and halves & {*node.input} for node in model.graph.node):
            return scaled(model, factor)
        return model

    return damage


def on_engine(monkeypatch, damage, only=None, model=None):
    """The result, and whether any trials were run."""
    monkeypatch.setattr(
        client, "TensorRT", lambda w, s, prefer_rtx: FaultyTensorRT(w, s, damage, only=only)
    )
    steps = []
    with listening(steps.append):
        result = onnxfix.apply(model or sensitive_model(), precision="fp16", tolerance=0.1)
    return result, "preparing trials" in steps


def test_an_engine_a_little_over_the_budget_gets_a_tighter_plan(monkeypatch):
    result, has_tried = on_engine(monkeypatch, off_by(1.13))
    assert result.ok and has_tried and "shifted" in promoted(result)
    assert result.verification.level == "run"


def test_an_engine_that_is_plainly_wrong_is_left_to_healing(monkeypatch):
    result, has_tried = on_engine(monkeypatch, off_by(2))
    assert not has_tried and not promoted(result)
    assert "mixed-precision" not in {finding.rule for finding in result.findings}


def test_a_race_that_a_tighter_plan_brings_is_healed(monkeypatch):
    def damage(model):
        """The first plan is a little off. In FP32, the Sub races if it reads the sum directly."""
        makers = {node.output[0]: node.name for node in off_by(1.13)(model).graph.node}
        monkeypatch.setattr(FaultyTensorRT, "run", steady if "right" in makers else racing)
        for node in model.graph.node:
            if "right" not in makers and node.op_type == "Sub" and makers.get("c") == "shifted":
                node.op_type = "Div"
        return model

    steady = FaultyTensorRT.run
    in_every_third_run(monkeypatch)
    racing = FaultyTensorRT.run
    result, _ = on_engine(monkeypatch, damage)
    assert result.verification.level == "run" and "shifted" in promoted(result)
    (cure,) = (change for change in result.changes if change.rule == "engine-fault")
    assert "barrier:c" in cure.message


@pytest.mark.parametrize(
    ("is_racing", "said"), [(True, "vary from run to run"), (False, "specialised")]
)
def test_a_miss_that_rounding_does_not_explain_keeps_its_finding(monkeypatch, is_racing, said):
    def damage(model):
        return scaled(model, 1.13) if "Cast" in operators(model) else model

    if is_racing:
        in_every_third_run(monkeypatch)
    model = sensitive_model()
    for value in (*model.graph.input, *model.graph.output):  # for two sets of kernels
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    result, _ = on_engine(monkeypatch, damage, "specialised", model)
    assert any(found.rule == "engine-fault" and said in found.message for found in result.findings)


def test_a_convolution_that_keeps_tf32_is_named_and_the_result_may_be_kept(monkeypatch, tmp_path):
    def with_tf32(proto):
        simulate(model := from_proto(proto), tf32=True)
        return to_proto(model)

    weights = normal(8, 8, 1, 1)
    model = with_weights(
        """g (float[1,8,16,16] x) => (float[1,8,16,16] y) {
            faint = Add(x, offset) [first] a = Conv(faint, balanced)
            b = Tanh(a) y = Conv(b, w) }""",
        offset=np.float32(24),
        balanced=weights - weights.mean(axis=1, keepdims=True),
        w=weights,
    )
    monkeypatch.setattr(
        client, "TensorRT", lambda w, s, prefer_rtx: FaultyTensorRT(w, s, with_tf32)
    )
    result = onnxfix.apply(model, tmp_path / "fp16.onnx", precision="fp16", keep_unverified=True)
    (finding,) = result.findings
    assert (finding.rule, finding.node) == ("mixed-precision", "first")
    assert "TF32" in finding.message
    assert result.exit_code == 1 and (tmp_path / "fp16.onnx").exists()
    assert any("no better. Its error is" in note for note in result.verification.notes)

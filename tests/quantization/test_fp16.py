"""--precision round Q/DQ nodes."""

import numpy as np
import pytest

import onnxfix
from onnxfix.graph.io.load import from_proto
from onnxfix.runtime.tensorrt.weak_typing import pins
from tests.quantization.models import (
    SYMMETRIC,
    encoder,
    int8_plus_fp16,
    is_int8_throughout,
    nodes,
    quantised,
    quantised_encoder,
    quantised_residual,
    residual,
    sources,
    weights,
)
from tests.support import ENGINE, fired, operators, parse, rewrite


def scale_types(model):
    stored = weights(model)
    return [stored[node.input[1]].dtype for node in nodes(model, "DequantizeLinear")]


def test_int8_plus_fp16():
    result = onnxfix.apply(int8_plus_fp16(), precision="fp16", target="rtx-1.7")
    assert result.ok and result.verification.status("build") == "passed"
    assert result.precision.converted >= 9
    assert set(scale_types(result.proto)) == {np.dtype(np.float16)}


@pytest.mark.parametrize(("target", "dtype"), [("rtx", np.float32), ("11", np.float16)])
def test_on_rtx_a_product_with_a_scale_for_each_channel_stays_in_fp32(target, dtype):
    result = rewrite(quantised_encoder(), target, precision="fp16")
    stored = weights(result.proto)
    (third,) = (node for node in nodes(result.proto, "MatMul") if node.name == "third")
    read = [n for n in nodes(result.proto, "DequantizeLinear") if n.output[0] in third.input]
    assert [stored[node.input[1]].dtype for node in read] == [dtype] * 2
    assert result.precision.converted and is_int8_throughout(result.proto)


def test_no_cast_splits_an_int8_kernel():
    options = {"requantize": True, "precision": "fp16", "tolerance": 0.03}
    result = onnxfix.apply(quantised_residual(), target="11", **options)
    assert result.ok and result.verification.status("build") == "passed"
    assert not result.precision.kept and not result.precision.promoted
    assert is_int8_throughout(result.proto) and operators(result.proto).count("Cast") == 2


def test_keeping_one_node_of_a_kernel_keeps_all_of_it():
    model = rewrite(quantised_residual(), "11", requantize=True).proto
    result = rewrite(model, "11", precision="fp16", keep_fp32=["sum"])
    wide = {node for kept in result.precision.kept for node in kept.nodes}
    assert {"last", "sum"} <= wide and not {"stem", "inner", "side", "head"} & wide
    assert is_int8_throughout(result.proto)
    assert sources(result.proto, *nodes(result.proto, "Add")) == ["Conv", "DequantizeLinear"]


@pytest.mark.parametrize(
    ("precision", "scale", "is_narrow"),
    [("fp16", 0.01, True), ("fp16", 1.3e-7, False), ("fp16", 1, False), ("bf16", 0.0101, False)],
)
def test_a_scale_is_narrowed_only_if_the_grid_stays(precision, scale, is_narrow):
    model = parse(f"""g (float[4,2] x) => (float[4,2] y)
        <float s = {{{scale}}}, int8[2,2] w = {{75, 54, -68, 57}}, int8 z = {{0}}> {{
        f = DequantizeLinear(w, s, z) y = MatMul(x, f) }}""")
    result = rewrite(model, "11", precision=precision)
    assert (scale_types(result.proto) != [np.float32]) == is_narrow
    assert sources(result.proto, *nodes(result.proto, "MatMul"))[1] == "DequantizeLinear"


def test_a_weakly_typed_build_pins_the_norm_and_no_int8_kernel(tmp_path):
    output, given = (
        tmp_path / "fixed.onnx",
        quantised(encoder(), nodes_to_quantize=["first"], **SYMMETRIC),
    )
    options = {"precision": "fp16", "target": "8.5", "verify": "none"}
    result = onnxfix.apply(given, output, **options)
    assert "--fp16 --int8" in result.next_command and "root:fp32" in result.next_command
    model = onnxfix.apply(given, **options).proto
    assert not {"first", "second", "third", "softmax", "*"} & set(pins(from_proto(model), False))
    assert sources(model, *nodes(model, "MatMul")[:1]) == ["DequantizeLinear"] * 2
    assert set(scale_types(model)) == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("model", "converts"), [(quantised_encoder, False), (int8_plus_fp16, True)]
)
def test_tensorrt_8_gets_no_cast_before_a_quantizer_if_a_layer_is_pinned(model, converts):
    result = rewrite(model(), "8.5", precision="fp16")
    assert ("Cast" in operators(result.proto)) == converts
    assert any("pinned layers" in kept.reason for kept in result.precision.kept) != converts


def test_a_model_whose_codes_flip_beyond_the_budget_is_not_refused():
    model, options = quantised(residual(), **SYMMETRIC), {"precision": "fp16", "target": "rtx-1.4"}
    strict = onnxfix.apply(model, tolerance=0.002, verify="reference", **options)
    assert strict.ok and "mixed-precision" not in fired(strict)
    assert "quantised layers gives an error of" in strict.precision.promoted[-1].reason
    assert onnxfix.apply(model, tolerance=0.05, verify="reference", **options).precision.converted


def test_a_conversion_of_nothing_is_no_fix():
    model = rewrite(quantised(residual(), **SYMMETRIC), "8.5").proto
    result = onnxfix.apply(model, precision="fp16", target="8.5", verify="reference")
    assert result.ok and not fired(result)
    (warning,) = result.findings
    assert (warning.rule, warning.severity) == ("mixed-precision", "warning")
    assert "nothing was converted" in warning.message and result.proto.graph == model.graph


@pytest.mark.gpu
@pytest.mark.parametrize("model", [quantised_encoder, int8_plus_fp16])
def test_the_engine_matches(model):
    result = onnxfix.apply(model(), precision="fp16", tolerance=0.03, verify="run", **ENGINE)
    assert result.ok, str(result.verification)
    has_pins = model is quantised_encoder and ENGINE.get("target") in ("8.5", "8.6")
    assert bool(result.precision.converted) != has_pins, str(result.precision)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, SYMMETRIC], ids=["asymmetric", "symmetric"])
def test_the_engine_of_a_convolutional_network_matches(options):
    model = quantised(residual(), **options)
    result = onnxfix.apply(model, precision="fp16", verify="run", **ENGINE)
    assert result.ok, str(result.verification)

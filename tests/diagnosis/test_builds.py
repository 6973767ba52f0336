"""What the real builder shows, with or without a GPU."""

import onnx
import pytest

import onnxfix
from onnxfix.diagnosis.builds.failures import shrink
from onnxfix.graph.io.load import from_proto
from tests.diagnosis.networks import MISCOMPILED, network
from tests.support import build_failure, parse

FAILURES = {
    "no implementation": {
        "middle": """flat = Reshape(a, row) boxes = Reshape(twelve, quad)
            scores = Slice(flat, from, to, last)
            [culprit] kept = NonMaxSuppression(boxes, scores, most)
            count = Size(kept) factor = Cast<to=1>(count) b = Mul(a, factor)""",
        "weights": """int64[3] row = {1,1,50}, int64[3] quad = {1,3,4}, int64[1] from = {0},
            int64[1] to = {3}, int64[1] last = {2}, int64[1] most = {2},
            float[12] twelve = {0,0,1,1,0,0,2,2,3,3,4,4}""",
    },
    "crash": {"middle": "[culprit] b = Attention(a, a, a)", "opset": 23},
    "parser": {"middle": "[culprit] d = Det(a) e = ReduceSum(d) b = Add(a, e)"},
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_build_failure_is_shrunk_to_its_node(tmp_path, failure):
    model = network(blocks=8, at=5, **FAILURES[failure])
    result = onnxfix.diagnose(model, repro=tmp_path / "repro.onnx")
    found, repro = result.first_divergence, result.diagnosis.repro
    assert (found.cause, found.node, result.exit_code) == ("build-failure", "culprit", 1), found
    assert (repro.nodes, repro.still_fails) == (1, True)
    assert result.diagnosis.builds <= 8
    assert "TensorRT" in repro.versions
    onnx.checker.check_model(repro.model)
    assert failure == "crash" or build_failure(onnx.load(repro.model))


@pytest.mark.parametrize("case", ["maxpool", "function"])
def test_a_wrong_shape_is_found_with_no_engine(tmp_path, case):
    result = onnxfix.diagnose(
        network(blocks=4, at=2, **MISCOMPILED[case]), repro=tmp_path / "r.onnx"
    )
    found = result.first_divergence
    assert (found.cause, found.node, result.diagnosis.builds) == ("operator", "culprit", 0)
    assert result.diagnosis.repro.still_fails
    assert result.next_command.startswith("onnxfix apply")


def test_no_node_is_blamed_for_a_failure_that_is_the_files(tmp_path):
    model = parse('g (float[4] x) => (float[4] y) <string[1] unused = {"a"}> { y = Relu(x) }')
    result = onnxfix.diagnose(model, repro=tmp_path / "r.onnx")
    assert (result.first_divergence.cause, result.first_divergence.node) == ("build-failure", None)
    assert result.diagnosis.repro.still_fails


def test_nodes_that_fail_only_together_are_all_kept():
    nodes = list(from_proto(network()).graph)
    needed = {"conv3", "tanh20", "sum40"}
    kept = shrink(nodes, lambda some: needed <= {node.name for node in some})
    assert {node.name for node in kept} == needed

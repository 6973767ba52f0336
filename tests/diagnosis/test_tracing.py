"""The search, where the faults can be chosen: onnxruntime runs a damaged copy of each engine."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfix.diagnosis.engine.search import PROBES_PER_BUILD, Search
from onnxfix.diagnosis.procedure import diagnose_model
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.graph.io.load import from_proto, load
from onnxfix.progress import listening
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import open_runtime
from onnxfix.settings import Settings
from onnxfix.targets import parse_target
from onnxfix.verification.original.baseline import Baseline
from onnxfix.verification.verifier import Verifier
from tests.diagnosis.faulty import FaultyTensorRT, has
from tests.diagnosis.networks import network, with_operator, with_scaled_weight
from tests.support import parse


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3]))
def test_the_search_ends_at_the_fault_in_any_graph(seed, vanishing):
    rng, count = random.Random(seed), 300
    sources = {
        n: (rng.randint(max(n - 3, 0), n - 1), rng.randrange(n)) for n in range(1, count + 1)
    }
    lines = " ".join(f"t{n} = Add(t{a}, t{b})" for n, (a, b) in sources.items())
    graph = from_proto(parse(f"g (float[1] t0) => (float[1] t{count}) {{ {lines} }}")).graph
    path = [count]
    while path[-1]:
        path.append(sources[path[-1]][0])
    fault = rng.choice(path[:-1])
    wrong = {fault}
    for n in range(fault + 1, count + 1):
        if wrong & set(sources[n]) and (n in path or rng.random() >= vanishing):
            wrong.add(n)

    search, builds = Search(graph, [f"t{count}"]), 0
    while probes := search.probes():
        assert len(probes) <= PROBES_PER_BUILD
        bad = [name for name in probes if int(name[1:]) in wrong]
        search.record(set(probes) - set(bad), bad)
        builds += 1
    assert search.wrong.name == f"t{fault}"
    assert builds <= 1.5 * math.log2(count)


def diagnosed(path, damage, order=1):
    with open_runtime(Settings(), parse_target("rtx")) as runtime:
        runtime.tensorrt = FaultyTensorRT(runtime.tensorrt.worker, runtime.settings, damage, order)
        baseline = Baseline(runtime, ModelFile(path, load(path)))
        return diagnose_model(SampledModel.of(baseline), baseline).culprit, runtime.builds


def test_a_wrong_operator_among_200_nodes(write):
    def damage(model):
        return with_operator(model, "tanh17", "Sin") if has(model, "tanh17") else model

    fault, builds = diagnosed(write(network()), damage)
    assert (fault.divergence.cause, fault.divergence.node) == ("operator", "tanh17")
    assert len(fault.part.nodes) == 1
    assert builds <= 8


@pytest.mark.parametrize("outputs_split_it", [True, False])
def test_a_fusion_fault_is_cured_by_a_barrier(write, outputs_split_it):
    def damage(model):
        makers = {node.output[0]: node.name for node in model.graph.node}
        exposed = outputs_split_it and "c5" in [value.name for value in model.graph.output]
        fused = makers.get("c5") == "conv5" and has(model, "tanh5") and not exposed
        return with_operator(model, "tanh5", "Sin") if fused else model

    fault, _ = diagnosed(write(network(blocks=8, at=2)), damage)
    assert (fault.divergence.cause, fault.divergence.tensor) == ("fusion", "c5")
    assert fault.cure.flags == ("--barrier=c5",)
    assert "ms in place of" in fault.divergence.advice
    assert len(fault.part.nodes) <= 5


def test_a_node_that_magnifies_a_tolerable_error_is_not_blamed_for_it(write):
    model = parse("""g (float[64] x) => (float[64] y) <float k = {1.0}> {
        [slightly] a = Mul(x, k) [magnifies] y = Sub(a, x) }""")

    def damage(model):
        return with_scaled_weight(model, "slightly", 1.00005) if has(model, "slightly") else model

    found = diagnosed(write(model), damage)[0].divergence
    assert (found.cause, found.node) == ("drift", "magnifies")
    assert "computed correctly" in found.detail


def test_outputs_that_are_bound_in_another_order(write):
    model = "g (float[4] x) => (float[4] a, float[4] b) { a = Exp(x) b = Sin(x) }"
    assert diagnosed(write(model), lambda same: same)[0] is None
    assert (
        diagnosed(write(model), lambda same: same, order=-1)[0].divergence.cause == "output-order"
    )


def test_a_candidate_is_diagnosed_with_the_verifiers_own_runtime_and_baseline(write):
    def damage(model):
        return with_operator(model, "tanh3", "Sin") if has(model, "tanh3") else model

    path, steps = write(network(blocks=8, at=2)), []
    with open_runtime(Settings(), parse_target("rtx")) as runtime:
        verifier = Verifier(runtime, ModelFile(path, load(path)))
        with runtime.staged(load(path)) as candidate:
            assert verifier.verify(candidate, exact=True, up_to="build").failed is None
            runtime.tensorrt = FaultyTensorRT(runtime.tensorrt.worker, runtime.settings, damage)
            workers = [runtime.cpu._process, runtime.tensorrt.worker._process]
            with listening(steps.append):
                sampled = SampledModel.of(verifier.baseline, candidate)
                culprit = diagnose_model(sampled, verifier.baseline).culprit
        assert workers == [runtime.cpu._process, runtime.tensorrt.worker._process]
    assert culprit.divergence.node == "tanh3"
    assert steps and "running the original" not in steps

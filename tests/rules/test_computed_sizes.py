"""Which sizes TensorRT 8.5 can take from the data, and what it can do with them."""

import re

import numpy as np
import pytest

from onnxfix.runtime.tensorrt.failures import EngineFailure
from tests.rules.tensors import assert_engine_matches, model_of
from tests.support import rewrite, run_engine

INPUTS = {
    "lengths": np.int64([1, 3, 2]),
    "scores": np.float32([0, 1, 2, 0, 9, 4]),
    "x": np.arange(24, dtype="f4").reshape(6, 4) - 9,
    "flag": np.array(True),
}
CONSTANTS = {"zero": 0, "one": 1, "first": [0], "second": [1], "steps": [1, 2], "limit": 0.5}
MASK = "r = Range(zero, n, one) column = Unsqueeze(lengths, second) y = Less(r, column)"
LONGEST = "n = ReduceMax<keepdims=0>(lengths)"
CUT = "n = ArgMax(scores) cut = Slice(x, first, n, first)"
FOUND = "found = NonZero(scores)"
COUNT = f"{FOUND} shape = Shape(found) n = Gather(shape, one)"
CHOICE = """If(flag) <then_branch = t () => (int64 a) { a = Add(one, one) },
    else_branch = e () => (int64 b) { b = Add(one, zero) }>"""

REFUSED = {
    "mask": (f"{LONGEST} {MASK}", "sized by the data"),
    "gather": (f"{CUT} y = Gather(cut, zero)", "sized by the data"),
    "select": (f"{CUT} r = Relu(cut) y = Where(flag, r, limit)", "sized by the data"),
    "top-k": ("n = ArgMax(scores) y, i = TopK<axis=0>(x, n)", "sized by the data"),
    "cumsum": ("c = CumSum(lengths, zero) n = Gather(c, one) y = Range(zero, n, one)", "a CumSum"),
    "if": (f"n = {CHOICE} y = Range(zero, n, one)", "an If"),
    "count": (f"{COUNT} y = Range(zero, n, one)", "only the shape"),
}
ACCEPTED = {
    "mask-of-shape": f"shape = Shape(x) n = Gather(shape, zero) {MASK}",
    "range": f"{LONGEST} y = Range(zero, n, one)",
    "arithmetic": f"{CUT} r = Relu(cut) y = Add(r, limit)",
    "reduced": f"{CUT} peak = ReduceMax(cut) y = Greater(x, peak)",
    "one-row": "n = ArgMax(scores) end = Add(n, second) cut = Slice(x, n, end, first) "
    "row = Squeeze(cut, first) y = Less(row, limit)",
    "bounded": f"{FOUND} rows = Gather(x, found) y = Greater(rows, limit)",
    "counted-and-used": f"{COUNT} r = Range(zero, n, one) y = Add(r, found)",
    "constant": "c = CumSum(steps, zero) n = Gather(c, second) y = Slice(x, first, n, first)",
}


def case(body, dynamic=True):
    names = set(re.findall(r"\w+", body))
    feeds = {name: data for name, data in INPUTS.items() if name in names}
    constants = {
        name: np.float32(value) if isinstance(value, float) else value
        for name, value in CONSTANTS.items()
        if name in names
    }
    return model_of(17, body, feeds, constants=constants, dynamic=dynamic), feeds


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_is_found(name):
    body, words = REFUSED[name]
    (found,) = rewrite(case(body)[0], "8.5").findings
    assert found.blocks_build and words in found.message
    assert rewrite(case(body)[0], "10").ok


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_near_miss_is_left_alone(name):
    assert not rewrite(case(ACCEPTED[name])[0], "8.5").findings


def test_lengths_of_a_static_shape_are_read_on_the_host():
    assert not rewrite(case(REFUSED["mask"][0], dynamic=False)[0], "8.5").findings


@pytest.mark.gpu("8.5")
@pytest.mark.parametrize("name", REFUSED)
def test_the_builder_refuses(name):
    model, feeds = case(REFUSED[name][0])
    with pytest.raises(EngineFailure) as refusal:
        run_engine(rewrite(model).proto, feeds)
    assert not str(refusal.value).startswith(("the builder ", "the engine "))  # no crash or hang


@pytest.mark.gpu("8.5")
@pytest.mark.parametrize("name", ACCEPTED)
def test_the_engine_of_a_near_miss_matches(name):
    assert_engine_matches(*case(ACCEPTED[name]))

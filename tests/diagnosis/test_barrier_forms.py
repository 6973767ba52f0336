"""A real engine keeps the barrier that the rule writes, where it fuses across an Identity."""

import pytest

import onnxfix
from tests.support import ENGINE, parse, rewrite


def fuses_both(model):
    layers = onnxfix.inspect(model, **ENGINE).inspection.layers
    return any({"a", "b"} <= set(layer.nodes) for layer in layers)


@pytest.mark.gpu("rtx")
def test_the_form_that_the_rule_uses_is_one_that_tensorrt_keeps():
    model = parse("""g (float[1024,1024] x) => (float[1024,1024] y) {
        [a] h = Exp(x) k = Identity(h) [b] y = Sin(k) }""")
    assert fuses_both(model)
    assert not fuses_both(rewrite(model, barrier=["h"]).proto)

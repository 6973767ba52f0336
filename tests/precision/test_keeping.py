"""--keep-fp32."""

import pytest

import onnxfix
from tests.precision.graphs import normal, with_weights
from tests.precision.test_conversion import wide_nodes


def layers():
    return with_weights(
        """g (float[4,16] x) => (float[4,16] y) <float eps = {1e-5}> {
            ["/body/0"] a = MatMul(x, w) ["/body/1"] b = MatMul(a, w)
            m = ReduceMean<axes=[-1]>(b) c = Sub(b, m) [square] q = Mul(c, c)
            v = ReduceMean<axes=[-1]>(q) e = Add(v, eps) r = Sqrt(e) n = Div(c, r)
            ["head[0]"] y = MatMul(n, w) }""",
        w=normal(16, 16, scale=0.3),
    )


def kept(*patterns, **options):
    options = {"precision": "fp16", "verify": "none", **options}
    return onnxfix.apply(layers(), keep_fp32=patterns, **options)


@pytest.mark.parametrize(
    ("patterns", "nodes"),
    [
        (["/body/*"], {"/body/0", "/body/1"}),
        (["/body/0", "head[0]"], {"/body/0", "head[0]"}),
        (["b"], {"/body/1"}),
    ],
)
def test_the_nodes_that_match_by_name_or_by_result_stay_wide(patterns, nodes):
    assert wide_nodes(kept(*patterns)) == nodes


def test_a_node_that_was_fused_keeps_what_replaced_it():
    result = kept("square")
    (norm,) = (node for node in result.proto.graph.node if node.op_type == "LayerNormalization")
    assert wide_nodes(result) == {norm.name}


def test_the_flag_takes_a_list_and_the_result_is_verified(cli, write):
    flags = "--precision=fp16", "--keep-fp32=/body/1,head*"
    done = cli("apply", write(layers()), "-o", "fp16.onnx", *flags)
    assert done.returncode == 0
    assert "--keep-fp32: '/body/1' and 1 more" in done.stdout


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(onnxfix.InputError, match=r"matches '/bodi/0'.*/body/0"):
        kept("/body/1", "/bodi/0")


def test_it_needs_a_precision():
    with pytest.raises(onnxfix.InputError, match="needs --precision"):
        kept("/body/*", precision=None)

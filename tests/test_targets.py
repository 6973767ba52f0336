"""The tables of operators and plugins."""

import onnx
import pytest

import onnxfix
from onnxfix.targets import capabilities, parse_target
from onnxfix.targets import operators as tables
from onnxfix.targets.element_types import NO_BINDING
from onnxfix.targets.limit import all_limits
from onnxfix.targets.plugins import KNOWN_PLUGINS
from onnxfix.targets.target import installed_target
from tests.support import parse

PLUGIN = """
    <ir_version: 8, opset_import: ["" : 17, "TRT" : 1]>
    g (float[4] x) => (float[4] y) { y = TRT.NAME(x) }
"""


def errors(model, **options):
    return onnxfix.check(model, ignore=["names"], **options).findings


def test_the_table_agrees_with_the_installed_parser():
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    parser = trt.OnnxParser(trt.Builder(logger).create_network(0), logger)
    target = parse_target(f"rtx-{trt.__version__}")
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    differing = {n for n in names if parser.supports_operator(n) != target.has_operator(n)}
    parsed_and_then_not_built = {
        "NonMaxSuppression",
        "NonZero",
        "CausalConvWithState",
        "LinearAttention",
    }
    assert differing == parsed_and_then_not_built


@pytest.mark.parametrize(
    ("target", "operator", "expected"),
    [
        ("11", "NonMaxSuppression", True),
        ("10", "Attention", False),
        ("10.14", "Attention", True),
        ("rtx", "Swish", False),
        ("rtx-1.7", "Swish", True),
        ("10", "trt.TRT_FP8QuantizeLinear", True),
        ("11", "OperatorOfTheFuture", False),
    ],
)
def test_a_family_has_only_what_all_its_members_have(target, operator, expected):
    assert parse_target(target).has_operator(operator) is expected


def test_a_limit_was_run_only_on_releases_that_have_it():
    for limit in all_limits():
        for release in filter(None, limit.run_on.split(", ")):
            assert parse_target(release).includes(limit.releases), limit


def test_plugins_pass_where_they_exist():
    shipped, own = (parse(PLUGIN.replace("NAME", name)) for name in ("EfficientNMS_TRT", "Mine"))
    assert not errors(shipped, target="10") and errors(shipped, target="rtx")
    assert errors(own, target="10") and not errors(own, target="10", plugin=["Mine"])


def knowledge(name):
    target = parse_target(name)
    ranges = [limit.releases for limit in all_limits()]
    ranges += [*KNOWN_PLUGINS.values(), *NO_BINDING.values()]
    ranges += [text for text in vars(capabilities).values() if str(text).startswith(("rtx", "8"))]
    operators = [*tables._RELEASES_WITHOUT, *tables._RELEASES_WITHOUT_NVIDIA]
    return [*map(target.includes, ranges), *map(target.has_operator, operators)]


def test_the_rtx_releases_that_were_not_tried_are_like_the_one_before():
    pairs = zip(all_limits(), knowledge("rtx-1.4"), knowledge("rtx-1.5"), strict=False)
    assert [limit.name for limit, old, new in pairs if old != new] == ["microsoft-norm-mean"]
    assert knowledge("rtx-1.4")[len(all_limits()) :] == knowledge("rtx-1.5")[len(all_limits()) :]
    assert knowledge("rtx-1.5") == knowledge("rtx-1.6")
    assert knowledge("rtx-1.6") != knowledge("rtx-1.7")


@pytest.mark.parametrize(("newer", "last"), [("11.9", "11.2"), ("rtx-2.0", "rtx-1.7")])
def test_a_newer_release_is_like_the_last_and_is_said_to_be_newer(newer, last):
    model = parse("g (float[2] x) => (float[2] y) { [a] y = Relu(x) }")
    assert knowledge(newer) == knowledge(last)
    assert onnxfix.check(model, target=last).target_source is None
    source = onnxfix.check(model, target=newer).target_source
    assert f"newer than {last.removeprefix('rtx-')}" in source


def test_an_unknown_major_version_is_refused_by_name():
    with pytest.raises(onnxfix.InputError, match=r"newer than 11\.2.*choose 8\.5, 8\.6, 10, 11"):
        parse_target("12")


@pytest.mark.parametrize(
    ("version", "target"),
    [("7.2.3", "8.5"), ("8.6.1", "8.6"), ("9.3.0", "8.6"), ("10", "10"), ("12.1.0", "11")],
)
def test_an_installed_release_gets_the_nearest_target(version, target):
    assert installed_target(False, version).name == target

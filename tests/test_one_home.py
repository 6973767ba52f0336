"""Knowledge that has one home in the source is written nowhere else."""

import ast
import re

import onnx
import pytest

import onnxfix
from onnxfix.catalog import entries
from onnxfix.finding_kinds import FindingKind
from onnxfix.graph import traits
from tests.support import ROOT, parse

SOURCE = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes())
    for folder in ("onnxfix", "rules")
    for path in (ROOT / folder).rglob("*.py")
}
GROUPS = {name: group for name, group in vars(traits).items() if isinstance(group, frozenset)}
RELEASE = re.compile(r"rtx-\d|(RTX|TensorRT)( before| from)? \d|^(8\.\d|1[01](\.\d+)?)([-+,]|$)")


def texts(tree):
    """The strings that the code uses, which docstrings are not."""
    documentation = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [c.value for c in constants if isinstance(c.value, str) and c not in documentation]


def lists_of_words(tree):
    yield from (set(text.split()) for text in texts(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            yield {item.value for item in node.elts if isinstance(item, ast.Constant)}


def test_only_targets_names_a_release():
    named = [
        (path, text)
        for path, tree in SOURCE.items()
        for text in texts(tree)
        if RELEASE.search(text) and not path.startswith("onnxfix/targets/")
    ]
    assert not named


def test_traits_name_real_operators():
    standard = {schema.name for schema in onnx.defs.get_all_schemas()}
    assert set(traits.SIZE_INPUTS).union(*GROUPS.values()) <= standard


def test_no_group_of_operators_is_spelled_out_again():
    homes = ("onnxfix/graph/traits.py", "onnxfix/targets/operators.py")
    repeated = {
        (path, name)
        for path, tree in SOURCE.items()
        for words in (lists_of_words(tree) if path not in homes else ())
        for name, group in GROUPS.items()
        if len(group) > 2 and group <= words
    }
    assert not repeated


def test_only_the_registry_names_a_finding_that_no_rule_makes():
    kinds = set(FindingKind)
    homes = {path for path, tree in SOURCE.items() if kinds.intersection(texts(tree))}
    assert homes == {"onnxfix/finding_kinds.py"}
    assert kinds.isdisjoint(entry.name for entry in entries())


@pytest.mark.parametrize("kind", FindingKind)
def test_ignore_takes_the_selectable_findings(kind):
    model = parse("g (float[2] x) => (float[2] y) { [a] y = Relu(x) }")
    if kind.selectable:
        assert onnxfix.check(model, ignore=[kind.value]).ok
    else:
        with pytest.raises(onnxfix.InputError, match="there is no rule"):
            onnxfix.check(model, ignore=[kind.value])

import re
import runpy

import pytest

from onnxfix.catalog import entries
from onnxfix.settings import OPTIONS
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_what_is_generated_is_current():
    generated = runpy.run_path(str(ROOT / "tools" / "generate.py"))["generated"]()
    assert not [path for path, content in generated.items() if path.read_text("utf-8") != content]


def test_every_option_is_in_the_manual():
    text = (ROOT / "docs" / "usage.md").read_text("utf-8")
    assert not [name for name in OPTIONS if not re.search(f"`--{name.replace('_', '-')}[` ]", text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_rule_names_lead_somewhere(page):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
    named = set(re.findall(r"`((?:lower|fold|fuse|spell)-[a-z0-9-]+)`", text))
    assert named <= {entry.name for entry in entries()}

"""The docs point only at things that exist."""

import re
from pathlib import Path

import pytest

from lab.experiment import load

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_yes_in_the_compatibility_table_has_a_test():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    defined = set(re.findall(r"def (test_\w+)", source))
    rows = re.findall(r"\| yes \|(.*)", (ROOT / "docs/compatibility.md").read_text())
    assert rows
    for row in rows:
        named = set(re.findall(r"`(test_\w+)`", row))
        assert named and named <= defined, row


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    # The nightly job generates results/ afresh, after the tests.
    links = re.findall(r"\]\((?!http|(?:\.\./)?results/)([^)#]*)#?([^)]*)\)", page.read_text())
    for target, anchor in links:
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


def test_the_example_experiment_loads(tmp_path):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/experiments.md").read_text(), re.S)[
        0
    ]
    (tmp_path / "mine.py").write_text(example)
    assert [one.name for one in load(tmp_path / "mine.py")] == ["lose-leader-and-etcd-member"]

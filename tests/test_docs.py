"""The manual's code runs, and its tables describe today's library."""

import ast
import re

import pytest

import effects as fx
from tests.helpers import ROOT, import_nnx

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_code_runs(page, tmp_path, monkeypatch, default_types):
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": __name__}
    for block in sorted(BLOCKS[page], key=lambda block: "import nnx" in block):  # last, since it may skip the rest
        if "import nnx" in block:
            import_nnx()
        exec(block, variables)


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))]
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_every_public_name_and_example_is_listed():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    names = [
        *fx.__all__,
        *(f"nn.{name}" for name in fx.nn.__all__),
        *(f"g.{n}" for n in vars(fx.Stateful) if n[0] != "_"),
    ]
    names += [path.name for path in (ROOT / "examples").glob("*.py")]
    assert [name for name in names if not re.search(rf"`{re.escape(name)}\b", text)] == []


def test_the_errors_page_quotes_real_messages():
    trees = [
        ast.parse(path.read_text("utf-8"))
        for part in ("effects", "interpreters")
        for path in (ROOT / part).rglob("*.py")
    ]
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(getattr(node, "value", None), str)]
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/errors.md").read_text("utf-8"), re.MULTILINE)
    phrases = [phrase for cell in cells for phrase in re.findall("`(.*?)`", cell)]
    assert len(phrases) > 50
    assert [phrase for phrase in phrases if not any(phrase in text for text in texts)] == []

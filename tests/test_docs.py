"""Every Python block of the README and the docs runs. The blocks of a page share their names, top to bottom."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PEERS = {
    "guide.md": ("transformers",),
    "transformers.md": ("transformers",),
    "diffusers.md": ("diffusers",),
    "onnx.md": ("onnxscript", "onnxruntime"),
}


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for peer in PEERS.get(page.name, ()):
        pytest.importorskip(peer)
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "an indented or unclosed block would go untested"
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback names the page's own line
        exec(compile(padding + block[1], str(page), "exec"), names)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in LINK.findall(page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"

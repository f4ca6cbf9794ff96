"""Every Python block of the README and the docs runs. The blocks of a page share their names, top to bottom."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for peer in ("transformers", "onnxscript", "onnxruntime") if page.name == "migration.md" else ():
        pytest.importorskip(peer)
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "an indented or unclosed block would go untested"
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback names the page's own line
        exec(compile(padding + block[1], str(page), "exec"), names)

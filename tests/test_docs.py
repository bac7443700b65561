"""The examples in the manual run, and its links and names hold."""

import linecache
import re
from pathlib import Path

import pytest

import gdsl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name == "cuda.md":
        pytest.importorskip("numba_cuda", reason="needs the cuda extra")
    if page.name == "torch.md":
        pytest.importorskip("torch_geometric", reason="needs the peers extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GDSL_DATA", raising=False)
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLE.findall(page.read_text())))
    linecache.checkcache()
    exec(compile(script.read_text(), str(script), "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", EXAMPLE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_documented():
    manual = "\n".join(page.read_text() for page in PAGES)
    for module in (gdsl, gdsl.nn, gdsl.sparse):
        assert all(getattr(module, name) for name in module.__all__)
        assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []

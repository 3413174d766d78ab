"""The site's sidebar, its pages as Quarto gets them, and links. `make docs` checks the built site."""

import json
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
script = runpy.run_path(str(ROOT / "scripts/docs.py"))
NOTEBOOKS = [path for path in (ROOT / "nbs").rglob("*.ipynb") if path.parent.name != ".ipynb_checkpoints"]


def cells(path, kind):
    found = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in found if cell["cell_type"] == kind]


def test_the_sidebar_lists_each_notebook_once():
    listed, names = script["sidebar"](), {path.relative_to(ROOT / "nbs").as_posix() for path in NOTEBOOKS}
    assert set(listed) == names, "Give each notebook a line in _quarto.yml."
    assert len(listed) == len(names)


def test_links_lead_to_files():
    texts = {path: "\n".join(cells(path, "markdown")) for path in NOTEBOOKS}
    texts |= {path: path.read_text(encoding="utf-8") for path in ROOT.glob("*.md")}
    links = [(path, link) for path, text in texts.items() for link in re.findall(r"\]\(([\w./-]+)[#)]", text)]
    broken = [f"{path.relative_to(ROOT)}: {link}" for path, link in links if not (path.parent / link).exists()]
    assert links
    assert not broken


def test_a_page_has_its_exported_source_and_no_hidden_cell(tmp_path):
    script["stage"](tmp_path, ["index.ipynb", "api/core/scores.ipynb"])
    code = cells(tmp_path / "api/core/scores.ipynb", "code")
    assert any("class Outcome:" in cell for cell in code) and all(cell and "#|" not in cell for cell in code)
    assert "title: Scores" in cells(tmp_path / "api/core/scores.ipynb", "raw")[0]
    assert not any("IN_TEST" in cell or "Colab" in cell for cell in cells(tmp_path / "index.ipynb", "code"))


def test_missing_files_and_anchors_are_found(tmp_path):
    (tmp_path / "guides").mkdir()
    (tmp_path / "guides/a b.html").write_text('<h2 id="here"></h2><a href="../index.html"></a><img src="lost.png">')
    links = ["./", "#", "guides/a%20b.html#here", "https://example.org/x", "guides/a%20b.html#there", "c.ipynb"]
    (tmp_path / "index.html").write_text("".join(f'<a href="{link}"></a>' for link in links))
    broken = ["guides/a b.html: lost.png", "index.html: c.ipynb", "index.html: guides/a%20b.html#there"]
    assert list(script["broken_links"](tmp_path)) == broken

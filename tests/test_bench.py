"""The runner that writes the benchmarks' figures into their guide."""

import importlib
import shutil
from pathlib import Path

import pytest
from fastcore.nbio import read_nb


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "bench")
    return importlib.import_module("run")


def test_each_marked_cell_has_its_script(runner):
    names = runner.marked_cells(read_nb(runner.GUIDE))
    assert names and all((runner.FOLDER / f"{name}.py").is_file() for name in names)


def test_a_failure_keeps_its_figures_and_the_rest_are_rewritten(runner, tmp_path, monkeypatch):
    (tmp_path / "repair.py").write_text("print('| half a table |'); raise SystemExit(1)")
    (tmp_path / "memory.py").write_text("print('| 7 MB |')")
    monkeypatch.setattr(runner, "GUIDE", shutil.copy(runner.GUIDE, tmp_path))
    monkeypatch.setattr(runner, "FOLDER", tmp_path)
    before = read_nb(runner.GUIDE).cells
    assert runner.regenerate(["repair", "memory"], "an abacus") == ["repair"]
    [changed] = [new.source for old, new in zip(before, read_nb(runner.GUIDE).cells) if old.source != new.source]
    assert changed.startswith("<!-- tests/bench/memory.py -->\n\n| 7 MB |") and "an abacus" in changed

"""Writes the install cell, with the address in pyproject.toml, into the quickstart and each experiment."""

import json
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
CELL = """\
# On Colab, this installs the package. With the runs on Drive, running all cells again resumes after a disconnect.
install_from = "ADDRESS"  # @param {type:"string"}
keep_on_drive = False  # @param {type:"boolean"}

if "google.colab" in str(get_ipython()):
    from importlib.metadata import version

    from google.colab import drive

    if keep_on_drive:
        drive.mount("/content/drive")
        %mkdir -p /content/drive/MyDrive/sqlrl_lab_work
        %cd /content/drive/MyDrive/sqlrl_lab_work
    unchanged = f"torch=={version('torch')} ipywidgets=={version('ipywidgets')}"
    %pip install -q "{install_from}" bitsandbytes {unchanged}"""


def notebooks():
    return [ROOT / "nbs/index.ipynb", *sorted(ROOT.glob("nbs/experiments/*.ipynb"))]


def with_cell(notebook):
    "`notebook` with the install cell as its first code cell."
    address = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["colab"]["install_from"]
    source, cells = CELL.replace("ADDRESS", address).splitlines(True), list(notebook["cells"])
    first = next(i for i, cell in enumerate(cells) if cell["cell_type"] == "code")
    if "".join(cells[first]["source"]).startswith("# On Colab"):
        cells[first] = {**cells[first], "source": source}
    else:
        blank = {"cell_type": "code", "execution_count": None, "id": "c01ab000", "metadata": {}, "outputs": []}
        cells.insert(first, {**blank, "source": source})
    return {**notebook, "cells": cells}


if __name__ == "__main__":
    for path in notebooks():
        notebook = json.loads(path.read_text(encoding="utf-8"))
        if (changed := with_cell(notebook)) != notebook:
            path.write_text(json.dumps(changed, indent=1, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")

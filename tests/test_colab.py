"""The install cell of the quickstart and the experiments."""

import json
import runpy
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter

script = runpy.run_path(str(Path(__file__).parents[1] / "scripts/colab_cell.py"))


@pytest.mark.parametrize("path", script["notebooks"](), ids=lambda path: path.name)
def test_each_notebook_begins_with_the_cell(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    assert script["with_cell"](notebook) == notebook, "Run `make export`."


@pytest.mark.parametrize("on_colab", [False, True])
def test_the_cell_holds_torch_and_ipywidgets_and_moves_to_drive(on_colab, monkeypatch):
    shell, colab, commands = MagicMock(), MagicMock(), []
    names = {"get_ipython": lambda: shell}
    shell.__str__.return_value = "<google.colab._shell.Shell object>" if on_colab else "<ZMQInteractiveShell object>"
    shell.run_line_magic = lambda name, line: commands.append(f"{name} {DollarFormatter().vformat(line, [], names)}")
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    exec(TransformerManager().transform_cell(script["CELL"].replace("= False", "= True")), names)

    assert colab.drive.mount.called == bool(commands) == on_colab
    if on_colab:
        assert commands[2].endswith(f"torch=={version('torch')} ipywidgets=={version('ipywidgets')}")
        assert commands[1].startswith(f"cd {colab.drive.mount.call_args.args[0]}/MyDrive/")

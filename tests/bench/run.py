"""Run benchmarks, and write what each prints into its cell of the guide.

    SQLRL_LAB_DATA=... python tests/bench/run.py [SCRIPT ...]

A cell that begins `<!-- tests/bench/NAME.py -->` belongs to that script. If the script fails, the cell stays as it was.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from fastcore.nbio import read_nb, write_nb
from harness import hardware

FOLDER = Path(__file__).parent
GUIDE = FOLDER.parents[1] / "nbs/guides/benchmarks.ipynb"
ON_GPU = "gpu_step"


def marked_cells(notebook):
    marks = ((re.match(r"<!-- tests/bench/(\w+)\.py -->", cell.source), cell) for cell in notebook.cells)
    return {mark[1]: cell for mark, cell in marks if mark}


def printed(name):
    "What the script prints, which is also shown as it comes; None if it fails."
    environment = os.environ if name == ON_GPU else {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command, lines = [sys.executable, FOLDER / f"{name}.py"], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8", env=environment) as script:
        for line in script.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    return None if script.returncode else "".join(lines).strip()


def regenerate(names, machine):
    "Returns the scripts that failed."
    failed = []
    for name in names:
        print(f"\n## {name}", flush=True)
        start, tables = time.monotonic(), printed(name)
        if tables is None:
            failed.append(name)
            continue
        note = f"*`{name}.py`, in {(time.monotonic() - start) / 60:.1f} minutes on {machine}.*"
        notebook = read_nb(GUIDE)
        marked_cells(notebook)[name].source = f"<!-- tests/bench/{name}.py -->\n\n{tables}\n\n{note}"
        write_nb(notebook, GUIDE)
    return failed


if __name__ == "__main__":
    import torch

    scripts = [name for name in marked_cells(read_nb(GUIDE)) if name != ON_GPU or torch.cuda.is_available()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=scripts, metavar="SCRIPT", help=", ".join(scripts))
    names = parser.parse_args().names
    if others := [name for name in names if name not in scripts]:
        parser.error(f"{others[0]} is not one of the benchmarks for this machine: {', '.join(scripts)}")
    if failed := regenerate(names, hardware()):
        sys.exit(f"These failed, and their figures are as they were: {', '.join(failed)}")

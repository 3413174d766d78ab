"""What the benchmarks share."""

import multiprocessing
import os
import platform
import re
import resource
import sys
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import psutil

import sqlrl_lab as lab

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = Path(sys.executable).with_name("sqlrl-lab")


def data():
    return Path(os.environ["SQLRL_LAB_DATA"])


def spider(kind=None, **options):
    return (kind or lab.Text2SQL).spider(data() / "spider", **options)


@contextmanager
def scratch():
    "A temporary folder, which is also the cache and the home of runs, here and in any command that is started."
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SQLRL_LAB_CACHE_DIR=f"{folder}/cache", SQLRL_LAB_RUNS_DIR=f"{folder}/runs")
        lab.settings.cache_clear()
        yield Path(folder)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def head(*names):
    "Begin a Markdown table."
    print()
    row(*names)
    row(*["---"] * len(names))


def duration(seconds):
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"


def hardware():
    import torch

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else None
    room = f"{torch.get_num_threads()} threads, {psutil.virtual_memory().total / 2**30:.0f} GB"
    return f"{cpu[1] if cpu else platform.processor()}, {room}, torch {torch.__version__}"


def matmul_rate():
    "The best float32 FLOP/s of a large product."
    import torch

    a = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(timeit.repeat(lambda: a @ a, number=1, repeat=8))


def _measured(function, args):
    with redirect_stdout(sys.stderr):
        found = function(*args)
    unit = 1e9 if sys.platform == "darwin" else 1e9 / 1024
    return {**found, "gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit}


def in_own_process(function, *args):
    "The dict that `function` returns, with its process's peak memory."
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, args).result()

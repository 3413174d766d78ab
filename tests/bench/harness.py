"""What the training benchmarks share."""

import multiprocessing
import os
import platform
import re
import resource
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import torch

import sqlrl_lab as lab


def spider(kind=lab.Text2SQL, **options):
    return kind.spider(Path(os.environ["SQLRL_LAB_DATA"]) / "spider", **options)


def hardware():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else None
    return f"{cpu[1] if cpu else platform.processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def matmul_rate():
    "The best float32 FLOP/s of a large product."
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

"""The time from starting a process to a first result, with the workbench's cache empty and the model downloaded."""

import subprocess
import sys
import time

from harness import BASE, COMMAND, duration, head, row, scratch

FIRST_ANSWER = "task.score(task.test[0], *task.solution(task.test[0]))"


def python(code):
    return [sys.executable, "-c", f"import sqlrl_lab as lab; {code}"]


ROWS = {
    "Python alone": [sys.executable, "-c", "pass"],
    "`import sqlrl_lab`": python("pass"),
    "`sqlrl-lab --help`": [COMMAND, "--help"],
    **{
        f"`{name}.demo()`, and grading an answer": python(f"task = lab.{name}.demo(); {FIRST_ANSWER}")
        for name in ("Text2SQL", "SQLRepair", "DataCleaning")
    },
    "`Dialogue.demo()`": python("lab.Dialogue.demo()"),
    "importing torch, transformers and peft alone": [sys.executable, "-c", "import peft"],
    "`Policy.load` of SmolLM2-135M": python(f"lab.Policy.load({BASE!r})"),
}


def seconds(command):
    with scratch():
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


if __name__ == "__main__":
    head("in a new process", "time")
    for name, command in ROWS.items():
        row(name, duration(seconds(command)))

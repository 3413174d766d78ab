"""The dashboard on a run of 200,000 rollouts, and what recording and watching cost a training.

    python tests/bench/dashboard.py [MODEL]    # by default the workbench's; "tiny" is a random one

The long run has 3,125 steps of 64 demo rollouts, and a shard for each step, as a slow training leaves them. Times are
from a click's arrival in Python to its page being ready, while the thread that indexes the run is at work.
"""

import subprocess
import sys
import threading
import time

import psutil
from harness import duration, head, row, scratch
from inputs import PROBLEMS, SAMPLES, made_up_run

import sqlrl_lab as lab

STEPS = 3125


def timed(name, call):
    start = time.perf_counter()
    found = call()
    row(name, duration(time.perf_counter() - start))
    return found


def clicks(folder):
    head(f"{STEPS * PROBLEMS * SAMPLES:,} rollouts", "time")
    timed("import, once in a session", lambda: (lab.dashboard, __import__("sqlrl_lab.views.dashboard")))
    dashboard = timed("open", lambda: lab.dashboard(folder))

    def click(name, **changes):
        timed(name, lambda: dashboard.go(**changes))

    def wait(name):
        timed(name, lambda: [time.sleep(0.01) for _ in iter(lambda: dashboard.share, 1)])

    click("a point on a curve", tab="rollouts", step=1500)
    click("all steps, first results", clear=True)
    wait("(the rest of the index, in the background)")
    click("filter by status and kind", status="mismatch", **{"facets.kind": "join"})
    click("next page", page=1)
    click("another sample", sample=3)
    click("follow a problem", clear=True, problem="train-3")
    click("search for text, first results", clear=True, text="limit 1")
    wait("(the rest of the search, in the background)")
    click("diagnosis", tab="diagnosis")
    click("curves, smoothed anew", tab="curves", smoothing=0.8)
    print(f"\nThe process holds {psutil.Process().memory_info().rss / 1e6:,.0f} MB.")


def overhead(model, folder):
    "GRPO with a dashboard open on it. Its thread shares the interpreter, so all its CPU time counts against training."
    from sqlrl_lab.models.tiny import tiny_model
    from sqlrl_lab.runs.writer import Writer
    from sqlrl_lab.training import loop

    policy, task, spent = lab.Policy.load(tiny_model() if model == "tiny" else model), lab.Text2SQL.demo(), []

    def counted(function):
        def call(*args):
            start = time.perf_counter()
            found = function(*args)
            spent.append(time.perf_counter() - start)
            return found

        return call

    loop.rollout_row, Writer.flush = counted(loop.rollout_row), counted(Writer.flush)
    others, dashboard = set(threading.enumerate()), lab.dashboard(folder)
    [follower] = set(threading.enumerate()) - others
    start, steps = time.perf_counter(), 12 if model == "tiny" else 4
    grpo = lab.GRPO(max_steps=steps, prompts_per_step=4, max_completion_length=48)
    lab.train(policy, task, grpo, folder, progress=False)
    total = time.perf_counter() - start
    [watching] = [t.user_time + t.system_time for t in psutil.Process().threads() if t.id == follower.native_id]
    assert 'data-chart="Reward"' in dashboard.regions[-1]
    head("GRPO steps", "share of the time in recording", "in the live display")
    row(steps, f"{sum(spent) / total:.2%}", f"{watching / total:.2%}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--clicks"]:
        clicks(sys.argv[2])
    else:
        with scratch() as folder:
            subprocess.run([sys.executable, __file__, "--clicks", made_up_run(STEPS)], check=True)
            overhead(sys.argv[1] if sys.argv[1:] else None, folder / "live")

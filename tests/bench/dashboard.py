"""The dashboard on a run of 200,000 rollouts, and what recording and watching cost a training.

    python tests/bench/dashboard.py [MODEL]    # by default the workbench's; "tiny" is a random one

The long run has 3,125 steps of 64 demo rollouts, and a shard for each step, as a slow training leaves them. Times are
from a click's arrival in Python to its page being ready, while the thread that indexes the run is at work.
"""

import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import sqlrl_lab as lab

STEPS, PROBLEMS, SAMPLES = 3125, 8, 8


def write_long_run(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from sqlrl_lab.core.episodes import Action
    from sqlrl_lab.core.task import score_episodes
    from sqlrl_lab.runs.shards import SCHEMA, rollout_row
    from sqlrl_lab.runs.writer import Writer
    from sqlrl_lab.training.rollout import play

    task, rng, tables = lab.Text2SQL.demo(), random.Random(0), []

    def act(episodes, conversations):
        golds = [e.problem.gold for e in episodes]
        texts = [rng.choice([g, g.replace("=", "<>"), g + " LIMIT 1", g.replace("FROM", "FORM")]) for g in golds]
        read = [list(str(conversation).encode()) for conversation in conversations]
        return [Action(t, ids, list(t.encode()), [-rng.random() for _ in t]) for t, ids in zip(texts, read)]

    for start in range(0, 16 * PROBLEMS, PROBLEMS):
        episodes = play(task, task.train[start : start + PROBLEMS], SAMPLES, act)
        score_episodes(task, episodes, task.rewards)
        tables.append(
            pa.Table.from_pylist([rollout_row(e, 0, "train", task.facets(e.problem)) for e in episodes], SCHEMA)
        )
    Writer(folder, {"algorithm": {"name": "GRPO", "max_steps": STEPS}})
    names = "reward solved kl entropy frac_reward_zero_std completions/mean_length completions/clipped_ratio loss"
    names += " rewards/execution/mean rewards/ngrams/mean time/sample time/score time/update grad_norm clip_ratio"
    for kind in ("metrics", "rollouts"):
        (folder / kind).mkdir()
    for step in range(1, STEPS + 1):
        name, rows = f"{step:07d}-{step:07d}", tables[step % len(tables)]
        rows = rows.set_column(0, "step", pa.array([step] * len(rows), pa.int32()))
        pq.write_table(rows, folder / "rollouts" / f"{name}.parquet", compression="zstd", use_dictionary=False)
        metrics = {"step": step, **{metric: rng.random() / 4 for metric in names.split()}}
        (folder / "metrics" / f"{name}.json").write_text(json.dumps([metrics]))


def timed(name, call, unit=1000):
    "Print the wall-clock time of `call` and the CPU time of its thread."
    wall, cpu = time.perf_counter(), time.thread_time()
    found = call()
    print(f"| {name} | {unit * (time.perf_counter() - wall):,.0f} | {unit * (time.thread_time() - cpu):,.0f} |")
    return found


def clicks(folder):
    print(f"| {STEPS * PROBLEMS * SAMPLES:,} rollouts | ms | of which this thread's CPU |\n| --- | --- | --- |")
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
    print(f"\nThe process holds {psutil.Process().memory_info().rss / 1e6:,.0f} MB.\n")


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
    start, steps = time.perf_counter(), 12 if model == "tiny" else 6
    lab.train(policy, task, lab.GRPO(max_steps=steps, max_completion_length=48), folder, progress=False)
    total = time.perf_counter() - start
    [watching] = [t.user_time + t.system_time for t in psutil.Process().threads() if t.id == follower.native_id]
    assert 'data-chart="Reward"' in dashboard.regions[-1]
    print("| model | s a step | recording | live display |\n| --- | --- | --- | --- |")
    print(f"| {model or 'default'} | {total / steps:.1f} | {sum(spent) / total:.1%} | {watching / total:.1%} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--clicks"]:
        clicks(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_long_run(Path(scratch) / "long")
            subprocess.run([sys.executable, __file__, "--clicks", Path(scratch) / "long"], check=True)
            overhead(sys.argv[1] if sys.argv[1:] else None, Path(scratch) / "live")

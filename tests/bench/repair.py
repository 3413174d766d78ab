"""The time to grade one repair attempt, against a fresh DuckDB connection with reloaded data for each run."""

import time
from contextlib import closing
from unittest.mock import patch

import duckdb
import psutil

import sqlrl_lab as lab
from sqlrl_lab.tasks.repair import sandbox
from sqlrl_lab.tasks.repair.engine import result_of

NEW = "a new attempt"  # in a comment, so that its result is not one already remembered


def fresh(code, data, steps=(), remembered=sandbox.run):
    "Runs attempts in this process, with no sandbox. Gold's and the broken code's results are remembered, as in ours."
    if NEW not in code:
        return remembered(code, data, steps)
    with closing(duckdb.connect(config={"threads": 1}).execute(data)) as con:
        if not steps:
            return (result_of([column[0] for column in con.execute(code).description], con.fetchall()),)
        exec(code, names := {})
        tables = [names["run_pipeline"](con.execute("SET TimeZone = 'UTC'"))]
        return tuple(result_of([], rows) for rows in tables + [con.execute(f"FROM {s}").fetchall() for s in steps])


def cpu_seconds():
    return time.process_time() + sum(sum(p.cpu_times()[:2]) for p in psutil.Process().children(recursive=True))


def milliseconds(task, rounds):
    "CPU time and elapsed time of one attempt. Each is a right fix with a new comment, so it runs on both data sets."
    cpu, wall = cpu_seconds(), time.perf_counter()
    for n in range(rounds):
        for problem in task.test:
            comment = f" {'#' if problem.step else '--'} {NEW} {n}"
            assert task.env(problem).attempt(problem.gold + comment) == "Solved."
    count = rounds * len(task.test) / 1000
    return (cpu_seconds() - cpu) / count, (time.perf_counter() - wall) / count


if __name__ == "__main__":
    print("| level | ours, ms | fresh connection, ms | ratio | ratio of CPU time |\n| --- | --- | --- | --- | --- |")
    for level in ("easy", "medium", "hard", "expert"):
        task = lab.SQLRepair.demo(levels=level, test=20)
        assert task.test
        our_cpu, ours = milliseconds(task, rounds=2 if level == "hard" else 10)
        with patch.object(sandbox, "run", fresh):
            their_cpu, theirs = milliseconds(task, rounds=1)
        print(f"| {level} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f}x | {their_cpu / our_cpu:.1f}x |")

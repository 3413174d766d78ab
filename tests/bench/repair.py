"""The time to grade one repair attempt, against a fresh DuckDB connection with reloaded data for each run."""

import time
from contextlib import closing
from unittest.mock import patch

import duckdb
from harness import head, row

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


def milliseconds(task, rounds):
    "The time of one attempt. Each is a right fix with a new comment, so it runs on both data sets."
    start = time.perf_counter()
    for n in range(rounds):
        for problem in task.test:
            comment = f" {'#' if problem.step else '--'} {NEW} {n}"
            assert task.env(problem).attempt(problem.gold + comment) == "Solved."
    return 1000 * (time.perf_counter() - start) / (rounds * len(task.test))


if __name__ == "__main__":
    head("level", "ours", "fresh connection", "faster")
    for level in ("easy", "medium", "hard", "expert"):
        task = lab.SQLRepair.demo(levels=level, test=20)
        assert task.test
        ours = milliseconds(task, rounds=2 if level == "hard" else 10)
        with patch.object(sandbox, "run", fresh):
            theirs = milliseconds(task, rounds=1)
        row(level, f"{ours:.1f} ms", f"{theirs:.1f} ms", f"{theirs / ours:.1f}x")

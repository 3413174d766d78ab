"""What the Text2SQL task costs in CPU seconds: rewards for a step, loading the benchmarks, and a 1 GB database.

SQLRL_LAB_DATA=... python tests/bench/text2sql_task.py [rewards] [benchmarks] [large]
"""

import os
import random
import re
import resource
import sqlite3
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlrl_lab import rewards as built_in
from sqlrl_lab.core.task import replay, score_episodes
from sqlrl_lab.tasks.text2sql.prompts import Prompt
from sqlrl_lab.tasks.text2sql.task import Text2SQL


@contextmanager
def timed(what, times=1):
    start = time.process_time()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{what}: {(time.process_time() - start) / times:.3f} s; peak memory so far {peak} MB")


def rewards(scratch, steps=25):
    "Steps of 4 unseen problems with 8 replies each, of which at least two are right and need the witnesses."
    task = Text2SQL.demo()
    every = [*built_in.reasoning_sql(formats=True), built_in.table_recall, built_in.column_recall, built_in.not_a_query]
    problems = random.Random(0).sample(task.train, 4 * steps)
    with timed("grading and every reward but the judge, for one step of 32 replies", steps):
        for step in range(steps):
            episodes = []
            for problem in problems[4 * step : 4 * step + 4]:
                gold = problem.gold
                replies = [gold, gold.replace("SELECT", "select"), gold.replace(">", ">="), gold.replace("=", "!=")]
                replies += [re.sub(r"\d+", "7", gold), gold.partition(" WHERE")[0], gold[:-9], f"{gold} LIMIT 500"]
                episodes += [replay(task, problem, [reply]) for reply in replies]
            score_episodes(task, episodes, every)


def benchmarks(scratch):
    data = Path(os.environ["SQLRL_LAB_DATA"])
    with timed("loading BIRD"):
        Text2SQL.bird(data / "bird")
    with timed("loading Spider"):
        task = Text2SQL.spider(data / "spider")
    with timed("trying Spider's training golds"):
        problems = task.trainable()
    with timed("their fingerprint"):
        task.fingerprint(problems)


def large(scratch):
    with closing(sqlite3.connect(path := scratch / "large.sqlite")) as connection:
        connection.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE sale (id INTEGER PRIMARY KEY, amount INTEGER, note TEXT);
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 5000000)
            INSERT INTO sale SELECT i, i * 7919 % 10000, printf('%0190d', i) FROM n;""")
    questions = [
        {"question": f"Over {n}?", "sql": f"SELECT count(*) FROM sale WHERE amount > {n}"} for n in range(1000)
    ]
    for attempt in ("first", "second"):
        with timed(f"preparing 1,000 questions on {path.stat().st_size / 1e9:.2f} GB, the {attempt} time"):
            task = Text2SQL.from_files(path, questions, prompt=Prompt(schema="ddl", examples=3))
            task.fingerprint(task.trainable())
    with timed("grading one right answer there, with its witnesses"):
        assert task.score(task.test[0], task.test[0].gold.lower()).solved


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        os.environ["SQLRL_LAB_CACHE_DIR"] = scratch
        for bench in (rewards, benchmarks, large):
            if bench.__name__ in (sys.argv[1:] or [bench.__name__]):
                bench(Path(scratch))

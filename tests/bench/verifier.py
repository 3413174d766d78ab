"""What grading costs in CPU time: published predictions, a step's rewards, and a database of 1 GB."""

import random
import re
import sqlite3
import statistics
import time
from collections import Counter
from contextlib import closing

import psutil
from harness import data, duration, head, row, scratch
from witnesses import published, questions

import sqlrl_lab as lab
from sqlrl_lab.core.task import replay, score_episodes
from sqlrl_lab.sql import execute


def timed(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def plain(pred, gold, path):
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as connection:
        try:
            return Counter(connection.execute(pred).fetchall()) == Counter(connection.execute(gold).fetchall())
        except sqlite3.Error:
            return False


def scoring():
    "The four Spider prediction files under the spider rule, against a loop that connects, runs both and compares."
    asked, files = questions(data(), "dev"), published(data(), "dev")
    pairs = [(p, gold, str(path)) for file in files for p, (gold, path) in zip(file, asked) if path.exists()]
    ours, loop = [], []
    for _ in range(5):
        execute.forget()
        ours.append(timed(lambda: [lab.verify(*pair, rule="spider").match for pair in pairs]))
        loop.append(timed(lambda: [plain(*pair) for pair in pairs]))
    ours, loop = (1000 * statistics.median(times) / len(pairs) for times in (ours, loop))
    row(f"one of {len(pairs):,} published predictions, under the `spider` rule", f"{ours:.3f} ms")
    row("the same in a plain loop", f"{loop:.3f} ms, or {loop / ours:.1f}x as long")


def rewards(steps=25):
    "Steps of 4 unseen problems with 8 replies each, of which at least two are right and need the witnesses."
    task, built_in = lab.Text2SQL.demo(), lab.rewards
    every = [*built_in.reasoning_sql(formats=True), built_in.table_recall, built_in.column_recall, built_in.not_a_query]
    problems = random.Random(0).sample(task.train, 4 * steps)

    def played(problem):
        gold = problem.gold
        replies = [gold, gold.replace("SELECT", "select"), gold.replace(">", ">="), gold.replace("=", "!=")]
        replies += [re.sub(r"\d+", "7", gold), gold.partition(" WHERE")[0], gold[:-9], f"{gold} LIMIT 500"]
        return [replay(task, problem, [reply]) for reply in replies]

    def work():
        for step in range(steps):
            score_episodes(task, [e for problem in problems[step::steps] for e in played(problem)], every)

    row("grading and all rewards but the judge, for 32 replies, witnesses not yet built", duration(timed(work) / steps))


LARGE = """
PRAGMA journal_mode = OFF;
CREATE TABLE customer (id INTEGER PRIMARY KEY, name TEXT NOT NULL, age INTEGER);
CREATE TABLE sale (id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customer, total INTEGER, note TEXT);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 500000)
INSERT INTO customer SELECT i, 'Customer ' || i, 18 + i % 60 FROM n;
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 5000000)
INSERT INTO sale SELECT i, 1 + i * 7919 % 500000, 2 * (i * 31 % 4999), printf('%0190d', i) FROM n;
"""
JOIN = "SELECT count(*) FROM sale JOIN customer c ON c.id = customer_id WHERE total > 9001 AND name = 'Customer 400000'"


def large(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(LARGE)
    asked = [{"question": f"Over {n}?", "sql": f"SELECT count(*) FROM sale WHERE total > {n}"} for n in range(1000)]
    splits = {"train": asked[:800], "valid": asked[800:900], "test": asked[900:]}
    before, lucky = psutil.Process().memory_info().rss, JOIN.replace(">", ">=")

    def prepare():
        task = lab.Text2SQL.from_files(path, splits, prompt=lab.Prompt(schema="ddl", examples=3))
        task.fingerprint(task.trainable())

    row(f"preparing 1,000 questions on a database of {path.stat().st_size / 1e9:.0f} GB", duration(timed(prepare)))
    row("running a gold and a prediction there", duration(timed(lambda: lab.verify(lucky, JOIN, path))))
    row("building that gold's witnesses", duration(timed(lambda: lab.verify(lucky, JOIN, path, "witness"))))
    assert lab.verify(lucky, JOIN, path, "witness").lucky
    print(f"\nOn that database, memory grew by {(psutil.Process().memory_info().rss - before) / 1e6:.0f} MB.")


if __name__ == "__main__":
    with scratch() as folder:
        head("work", "CPU time")
        scoring()
        rewards()
        large(folder / "large.sqlite")

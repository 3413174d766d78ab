"""The verifier's speed, in CPU time.

SQLRL_LAB_DATA=... python tests/bench/verifier.py [scoring] [step] [large]
"""

import argparse
import os
import sqlite3
import statistics
import tempfile
import time
from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path

import psutil
from witnesses import near, published, questions, rewrites, variants

from sqlrl_lab.sql import execute
from sqlrl_lab.sql.schema import examples, read_schema
from sqlrl_lab.sql.verify import gold_facts, verify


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


def scoring(data):
    "The four Spider prediction files under the spider rule, against a loop that connects, runs both and compares."
    asked = questions(data, "dev")
    pairs = [
        (p, gold, str(path)) for file in published(data, "dev") for p, (gold, path) in zip(file, asked) if path.exists()
    ]
    ours, loop = [], []
    for _ in range(5):
        execute.forget()
        ours.append(timed(lambda: [verify(*pair, rule="spider").match for pair in pairs]))
        loop.append(timed(lambda: [plain(*pair) for pair in pairs]))
    ours, loop = (1000 * statistics.median(times) / len(pairs) for times in (ours, loop))
    print(f"scoring {len(pairs)} pairs from cold: {ours:.3f} ms a pair, plain loop {loop:.3f} ms, {loop / ours:.1f}x")


def step(data):
    "The witness rule on 8 new golds with 8 different samples each, half of them right and unlike gold."
    golds = [pair for pair in dict.fromkeys(questions(data, "dev")) if pair[1].exists()]
    times = []
    for start in range(0, 64, 2):
        batch = []
        for gold, path in golds[start::64][:8]:
            samples = [*islice(variants(gold, path, rewrites), 4), *islice(variants(gold, path, near), 4)]
            batch += [(samples[i % len(samples)][1] + " " * i, gold + " ", path) for i in range(8)]
        times.append(1000 * timed(lambda batch=batch: [verify(*sample, rule="witness") for sample in batch]))
    print(
        f"a step of 64 samples: median {statistics.median(times):.0f} ms, slowest of {len(times)} {max(times):.0f} ms"
    )


LARGE = """
PRAGMA journal_mode = OFF;
CREATE TABLE customer (id INTEGER PRIMARY KEY, name TEXT NOT NULL, age INTEGER);
CREATE TABLE sale (id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customer, total INTEGER, note TEXT);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 500000)
INSERT INTO customer SELECT i, 'Customer ' || i, 18 + i % 60 FROM n;
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 5000000)
INSERT INTO sale SELECT i, 1 + i * 7919 % 500000, 2 * (i * 31 % 4999), printf('%0190d', i) FROM n;
"""


def large(data):
    "A generated database of 1 GB: its schema, example values, a gold's facts, and a lucky query."
    gold = "SELECT count(*) FROM sale JOIN customer c ON c.id = customer_id"
    gold += " WHERE total > 9001 AND name = 'Customer 400000'"
    with tempfile.TemporaryDirectory() as folder:
        path, process = Path(folder) / "large.sqlite", psutil.Process()
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(LARGE)
        before, pred = process.memory_info().rss, gold.replace(">", ">=")
        stages = {
            "schema and examples": lambda: [
                examples(path, t.name, c.name) for t in read_schema(path).tables for c in t.columns
            ],
            "gold and prediction": lambda: (gold_facts(gold, path).cuts_tie, verify(pred, gold, path)),
            "witnesses": lambda: verify(pred, gold, path, "witness"),
        }
        times = ", ".join(f"{name} {timed(work):.2f} s" for name, work in stages.items())
        grown, lucky = (process.memory_info().rss - before) / 1e6, verify(pred, gold, path, "witness").lucky
        print(f"{path.stat().st_size / 1e9:.2f} GB: {times}; memory grew {grown:.0f} MB; lucky query caught: {lucky}")
        execute.forget()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scoring, step, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        parts[name](Path(os.environ["SQLRL_LAB_DATA"]))

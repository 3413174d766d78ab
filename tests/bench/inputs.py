"""Inputs of any size for the benchmarks."""

import csv
import json
import random
import shutil
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from harness import data

import sqlrl_lab as lab

PROBLEMS, SAMPLES = 8, 8  # in a step of a made-up run


def new_folder():
    "An empty folder, which goes when the cache does."
    lab.settings().cache_dir.mkdir(parents=True, exist_ok=True)
    return Path(mkdtemp(dir=lab.settings().cache_dir))


def chance(prompts, **_):
    "A random reward, so that every group trains."
    return [random.random() for _ in prompts]


def published():
    "Four systems' queries for Spider dev."
    return [path.read_text().splitlines() for path in sorted((data() / "predictions/spider_dev").glob("*.txt"))]


@cache
def spider_times(copies):
    "A folder with Spider that many times over, and predictions.txt. Each copy has databases and golds of its own."
    source, root = data() / "spider", new_folder()

    def write(name):
        rows = json.loads((source / name).read_bytes())
        made = [
            {"db_id": f"{row['db_id']}_{n}", "question": f"{row['question']} {n}", "query": row["query"] + " " * n}
            for n in range(copies)
            for row in rows
        ]
        (root / name).write_text(json.dumps(made))

    write("train_spider.json")
    write("dev.json")
    for path in source.glob("database/*/*.sqlite"):
        for name in (f"{path.stem}_{n}" for n in range(copies)):
            (root / "database" / name).mkdir(parents=True)
            shutil.copy(path, root / "database" / name / f"{name}.sqlite")
    (root / "predictions.txt").write_text("\n".join(published()[0] * copies))
    return root


def own_files(rows, questions):
    "A folder with one CSV table of mixed types, and a CSV file of questions on it."
    folder, draw = new_folder(), random.Random(rows)

    def sale(n):
        day, price = date(2020, 1, 1) + timedelta(draw.randrange(2000)), f"{draw.uniform(1, 900):.2f}"
        note = draw.choice(["", "gift, wrapped", "returned", f"ticket {draw.randrange(10**6)}"])
        return n, day, f"Customer {draw.randrange(rows // 5)}", draw.choice("NESW"), draw.randint(1, 9), price, note

    asked = [(f"What is sale {n}?", f"SELECT * FROM sale WHERE id = {n} LIMIT 1") for n in range(questions)]
    tables = {
        "sale.csv": [("id", "day", "customer", "region", "units", "price", "note"), *map(sale, range(rows))],
        "questions.csv": [("question", "sql"), *asked],
    }
    for name, lines in tables.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(lines)
    return folder, folder / "questions.csv"


@cache
def _steps_of_rollouts():
    import pyarrow as pa

    from sqlrl_lab.core.episodes import Action
    from sqlrl_lab.core.task import score_episodes
    from sqlrl_lab.runs.shards import SCHEMA, rollout_row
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
        rows = [rollout_row(e, 0, "train", task.facets(e.problem)) for e in episodes]
        tables.append(pa.Table.from_pylist(rows, SCHEMA))
    return tables


@cache
def made_up_run(steps):
    "The folder of a run on the demo data, with a shard for each step, as a slow training leaves them."
    import pyarrow as pa
    import pyarrow.parquet as pq

    from sqlrl_lab.runs.writer import Writer

    folder, tables, rng = new_folder(), _steps_of_rollouts(), random.Random(0)
    Writer(folder, {"algorithm": {"name": "GRPO", "max_steps": steps}}, private=False)
    names = "reward solved kl entropy frac_reward_zero_std completions/mean_length completions/clipped_ratio loss"
    names += " rewards/execution/mean rewards/ngrams/mean time/sample time/score time/update grad_norm clip_ratio"
    for kind in ("metrics", "rollouts"):
        (folder / kind).mkdir()
    for step in range(1, steps + 1):
        name, rows = f"{step:07d}-{step:07d}", tables[step % len(tables)]
        rows = rows.set_column(0, "step", pa.array([step] * len(rows), pa.int32()))
        pq.write_table(rows, folder / "rollouts" / f"{name}.parquet", compression="zstd", use_dictionary=False)
        metrics = {"step": step, **{metric: rng.random() / 4 for metric in names.split()}}
        (folder / "metrics" / f"{name}.json").write_text(json.dumps([metrics]))
    return folder

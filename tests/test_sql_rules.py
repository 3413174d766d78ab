"The rules, against brute force and the official evaluators."

import json
import random
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import permutations

import pytest

from sqlrl_lab.core.settings import settings
from sqlrl_lab.sql.analysis import linked, normal_tokens, parse
from sqlrl_lab.sql.compare import same_rows
from sqlrl_lab.sql.hardness import hardness
from sqlrl_lab.sql.sandbox import Result, Sandbox
from sqlrl_lab.sql.schema import read_schema
from sqlrl_lab.sql.strict import agrees
from sqlrl_lab.sql.verify import gold_facts, verify


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "db.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("""
            CREATE TABLE p (name TEXT, score REAL, team TEXT COLLATE NOCASE);
            CREATE TABLE t (team TEXT, city TEXT);
            INSERT INTO p VALUES ('a', 9, 'x'), ('b', 9, 'X'), ('c', 9, 'y'), ('d', 4, 'z'), ('e', NULL, 'z')""")
    return path


def test_columns_in_any_order_agree_with_brute_force():
    rng, seen = random.Random(0), Counter()
    for _ in range(3000):
        width, height = rng.randint(1, 4), rng.randint(1, 4)
        gold, pred = ([tuple(rng.choices((0, 1), k=width)) for _ in range(height)] for _ in "gp")
        orders = [[tuple(row[i] for i in order) for row in pred] for order in permutations(range(width))]
        expected = sorted(gold) in map(sorted, orders)
        assert same_rows(pred, gold) == expected and same_rows(pred, gold, ordered=True) == (gold in orders)
        seen[expected] += 1
    assert min(seen.values()) > 300


def test_exactly_the_answers_that_some_order_of_ties_gives_are_accepted():
    rng = random.Random(0)
    for _ in range(200):
        rows = [(rng.choice("abcd"), rng.randint(0, 2)) for _ in range(5)]
        limit, offset = rng.randint(1, 3), rng.randint(0, 3)
        orders = (sorted(order, key=lambda row: -row[1]) for order in permutations(rows))
        right = {tuple(name for name, _ in order[offset : offset + limit]) for order in orders}
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("CREATE TABLE t (name, k)")
            connection.executemany("INSERT INTO t VALUES (?, ?)", rows)
            run = Sandbox(connection).run
            gold = f"SELECT name FROM t ORDER BY k DESC LIMIT {limit} OFFSET {offset}"
            for answer in sorted({*permutations([name for name, _ in rows], min(limit, 5 - offset))}):
                pred = Result("ok", ("name",), [(name,) for name in answer])
                assert agrees(pred, run(gold), gold, run) == (answer in right), (rows, gold, answer)


@pytest.mark.parametrize(
    ("pred", "gold", "match"),
    [
        ("SELECT 'b'", "SELECT name FROM p ORDER BY team LIMIT 1", True),
        ("SELECT 'c'", "SELECT name FROM p ORDER BY team LIMIT 1", False),
        ("SELECT 'b', 9", "SELECT name, score AS s FROM p UNION SELECT 'f', 1 ORDER BY s DESC LIMIT 1", True),
        ("SELECT 'z'", "SELECT team FROM p GROUP BY 1 ORDER BY count(*) DESC -- most\nLIMIT (SELECT 1);", True),
        ("SELECT 'a'", "SELECT name FROM p ORDER BY score DESC LIMIT 2, 1", True),
        ("SELECT 'a'", "SELECT name FROM p ORDER BY score DESC LIMIT 3, 1", False),
        ("VALUES ('e'), ('c')", "SELECT name FROM p LIMIT 2", True),
        ("VALUES ('b'), ('b')", "SELECT name FROM p ORDER BY score DESC LIMIT 2", False),
        ("SELECT name FROM p WHERE score = 9", "SELECT name FROM p ORDER BY score DESC LIMIT 1", False),
        (
            "SELECT name FROM p ORDER BY 1 DESC",
            "SELECT first_value(name) OVER (PARTITION BY name ORDER BY 1) FROM p",
            True,
        ),
        ("SELECT 2", "SELECT 2.0", True),
        ("SELECT 2", "SELECT '2'", False),
        ("SELECT 0", "SELECT NULL", False),
        ("SELECT 0.1 + 0.2 - 0.3", "SELECT 0", True),
        ("SELECT 1e-7", "SELECT 2e-7", False),
        ("SELECT 9e999", "SELECT 1.5", False),
        ("SELECT 1700000000001", "SELECT 1700000000000.0", False),
        ("SELECT CAST(x'fc' AS TEXT)", "SELECT CAST(x'f6' AS TEXT)", False),
        ("SELECT 1, 2 WHERE 0", "SELECT 1 WHERE 0", False),
    ],
)
def test_strict(db, pred, gold, match):
    assert verify(pred, gold, db).status == ("match" if match else "mismatch")


def test_a_tie_longer_than_the_first_look(db):
    rows = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r LIMIT 9000)"
    gold = f"{rows} SELECT n FROM r ORDER BY n > 5000 LIMIT 1"
    assert [verify(f"SELECT {n}", gold, db).match for n in (2500, 5000, 5001)] == [True, True, False]
    assert gold_facts(gold, db).cuts_tie


def test_the_display_marks_what_differs_and_escapes_it(db):
    verdict = verify("VALUES ('a'), ('<b>')", "VALUES ('a'), ('c')", db)
    assert [[block.rows[i] for i in block.marked] for block in verdict.blocks()[1:]] == [[["<b>"]], [["c"]]]
    assert "&lt;b&gt;" in verdict._repr_html_()


def test_links_follow_scopes(db):
    def columns(sql):
        return {".".join(place) for place in linked(sql, read_schema(db)).columns}

    assert columns("SELECT x.team FROM p x UNION SELECT x.team FROM t x") == {"p.team", "t.team"}
    assert columns("SELECT 1 FROM p WHERE EXISTS (SELECT 1 FROM t WHERE team = name)") == {"t.team", "p.name"}
    assert columns("SELECT * FROM p JOIN t USING (team)") == {"p.team", "t.team"}
    assert columns("SELECT n FROM (SELECT name AS n FROM p)") == {"p.name"}


def test_analysis_takes_any_text(db):
    rng = random.Random(0)
    words = "WITH p AS ( SELECT * FROM p ) SELECT DISTINCT max ( x . name ) , 'a' FROM t x JOIN p ON 1 < 2 LIMIT \" ;"
    for _ in range(500):
        sql = " ".join(word for word in words.split() if rng.random() < 0.9)
        assert parse(sql) or not linked(sql, read_schema(db)).tables
        assert hardness(sql) and all(normal_tokens(sql))
    assert parse("SELECT " + "(" * 3000 + "1" + ")" * 3000) is None


def test_the_shared_cases(data, tmp_path, monkeypatch):
    cases = json.loads((data.parent / "cases/verify.json").read_text())
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.executescript(cases["setup"])
    quick = settings().replace(query_timeout=0.5)
    monkeypatch.setattr("sqlrl_lab.sql.sandbox.settings", lambda: quick)
    for case in cases["cases"]:
        got = {rule: verify(case["pred"], case["gold"], tmp_path / "db", rule).status for rule in case["expect"]}
        assert got == case["expect"], case["name"]


def test_every_official_spider_verdict(data):
    dev, folder = json.loads((data / "spider/dev.json").read_text()), data / "predictions/spider_dev"
    official = json.loads((folder / "official_verdicts.json").read_text())
    for file in folder.glob("*.txt"):
        marks = ""
        for row, pred in zip(dev, file.read_text().splitlines()):
            path = data / "spider/database" / row["db_id"] / f"{row['db_id']}.sqlite"
            marks += str(int(verify(pred, row["query"], path, "spider").match)) if path.exists() else "-"
        assert marks == official.pop(file.name)["default"]
    assert not official


def test_official_bird_counts(data):
    dev, path = json.loads((data / "bird/dev.json").read_text()), data / "bird/dev_databases/superhero/superhero.sqlite"
    counts = []
    for file in (data / "predictions/bird_dev").glob("*.json"):
        preds = [line.split("\t----- bird")[0] for line in json.loads(file.read_text()).values()]
        asked = [(pred, row["SQL"]) for pred, row in zip(preds, dev) if row["db_id"] == "superhero"]
        counts.append(sum(verify(pred, gold, path, "bird").match for pred, gold in asked))
    assert sorted(counts) == [98, 107]


def test_official_hardness(data):
    dev = json.loads((data / "spider/dev.json").read_text())
    assert [hardness(row["query"]) for row in dev] == (data / "spider/dev_hardness.txt").read_text().split()

"Witnesses on awkward schemas, and on real data."

import os
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from sqlrl_lab.core.digests import digest
from sqlrl_lab.sql.generate import load
from sqlrl_lab.sql.verify import verify
from sqlrl_lab.sql.witness import witnesses

SCHEMA = """
CREATE TABLE country (code TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE COLLATE NOCASE) WITHOUT ROWID;
INSERT INTO country VALUES ('FR', 'France'), ('PE', 'Peru'), ('NO', 'Norway');
CREATE TABLE sale (id INTEGER PRIMARY KEY AUTOINCREMENT, code TEXT REFERENCES COUNTRY, day TEXT,
    n INTEGER CHECK (n BETWEEN 1 AND 30), price REAL, total REAL AS (n * price)) STRICT;
INSERT INTO sale (code, day, n, price) VALUES ('FR', '2020-12-31', 2, 1.5), ('FR', '2021-01-30', 20, 2),
    ('PE', '2020-12-05', 20, 9.25), ('NO', '2019-03-05', 5, 2);
CREATE TRIGGER frozen BEFORE INSERT ON sale BEGIN SELECT raise(ABORT, 'frozen'); END;
CREATE VIEW named AS SELECT name AS land, n AS amount FROM sale JOIN country USING (code);
CREATE TABLE room (floor INT, no INT, beds INT, PRIMARY KEY (floor, no));
INSERT INTO room VALUES (1, 1, 2), (1, 2, 2), (2, 1, 6);
CREATE TABLE stay (floor INT, no INT, nights INT, FOREIGN KEY (floor, no) REFERENCES room);
INSERT INTO stay VALUES (1, 1, 1), (1, 1, 9), (2, 1, 9);
CREATE TABLE dept (id INTEGER PRIMARY KEY, head INT NOT NULL REFERENCES emp, budget INT);
CREATE TABLE emp (id INTEGER PRIMARY KEY, dept INT NOT NULL REFERENCES dept, boss INT REFERENCES emp, pay INT);
INSERT INTO dept VALUES (1, 11, 5), (2, 13, 50);
INSERT INTO emp VALUES (11, 1, NULL, 90), (12, 1, 11, 20), (13, 2, 11, 20), (14, 2, 13, 40);
CREATE TABLE "a ""b"" ; c" ("select" INT, "größe?" , [x'y] BLOB REFERENCES gone (id));
INSERT INTO "a ""b"" ; c" VALUES (1, 5, x'00'), (2, 50, x'ff');
CREATE TABLE unused (a INT, b TEXT, c DATE);
CREATE VIRTUAL TABLE note USING fts5(body, stars);
INSERT INTO note VALUES ('red fox', 1), ('red hen', 20), ('blue jay', 20);
CREATE VIRTUAL TABLE search USING fts5(code, content='sale', content_rowid='id');
INSERT INTO search (search) VALUES ('rebuild');
CREATE VIRTUAL TABLE box USING rtree(id, low, high);
INSERT INTO box VALUES (1, 1, 5), (2, 20, 50);
CREATE TABLE buyer (id INT, town TEXT);
CREATE TABLE basket (buyer INT, items INT);
INSERT INTO buyer VALUES (1, 'Oslo'), (2, 'Lima'), (3, 'Oslo');
INSERT INTO basket VALUES (1, 4), (1, 20), (2, 20), (3, 7);
"""

BOUNDARIES = [
    "SELECT name FROM sale JOIN country USING (code) WHERE n > 10",
    "SELECT total FROM sale WHERE price > 3.5",
    "SELECT id FROM sale WHERE day > '2020-06-01'",
    "SELECT id FROM sale WHERE strftime('%Y', day) > '2018'",
    "SELECT land FROM named WHERE amount > 10",
    "SELECT beds FROM stay s JOIN room r ON s.floor = r.floor AND s.no = r.no WHERE nights > 5",
    "SELECT e.id FROM dept d JOIN emp e ON d.head = e.id WHERE budget > 10",
    "SELECT e.id FROM emp e JOIN emp b ON e.boss = b.id WHERE b.pay > 50",
    'SELECT "select" FROM "a ""b"" ; c" WHERE "größe?" > 10',
    "SELECT b FROM unused WHERE a > 10",
    "SELECT body FROM note WHERE note MATCH 'red' AND stars > 10",
    "SELECT n FROM search JOIN sale ON sale.id = search.rowid WHERE search MATCH 'FR' AND n > 10",
    "SELECT id FROM box WHERE high > 10",
    "SELECT town FROM buyer JOIN basket ON id = buyer WHERE items > 10",
    "SELECT code FROM sale GROUP BY code HAVING count(*) > 25",
    "SELECT id FROM emp WHERE pay > (SELECT avg(pay) FROM emp)",
]


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    path = tmp_path_factory.mktemp("witness") / "db.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(SCHEMA)
    return path


@pytest.mark.parametrize("gold", BOUNDARIES)
def test_a_lucky_boundary_is_shown_on_a_valid_database(db, gold, tmp_path):
    pred = gold.replace(">", ">=")
    witness = verify(pred, gold, db, "witness").witness
    (tmp_path / "w.db").write_bytes(witness.image)
    assert verify(pred, gold, tmp_path / "w.db").status == "mismatch"
    assert any(table.rows for table in witness.tables.values())
    assert verify(f"SELECT * FROM ({gold})", gold, db, "witness").match
    for image, _ in witnesses(gold, db).kept.values():
        with closing(load(image)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert {row[2] for row in connection.execute("PRAGMA foreign_key_check")} <= {"gone"}


@pytest.mark.parametrize(
    ("pred", "gold"),
    [
        ("SELECT n FROM sale WHERE code = 'FR'", "SELECT amount FROM named WHERE land = 'France'"),
        ("SELECT id FROM sale WHERE n >= 11", "SELECT id FROM sale WHERE n > 10"),
        ("SELECT id FROM sale WHERE n >= 30", "SELECT id FROM sale WHERE n = 30"),
        ("SELECT id FROM emp WHERE pay != 0", "SELECT id FROM emp WHERE pay > 0"),
        ("SELECT id FROM buyer WHERE town = 'Oslo'", "SELECT id FROM buyer WHERE lower(town) = 'oslo'"),
        ("SELECT id FROM buyer WHERE town = 'Oslo'", "SELECT id FROM buyer WHERE town LIKE 'oslo'"),
        ("SELECT id FROM sale WHERE strftime('%Y', day) = '2020'", "SELECT id FROM sale WHERE day LIKE '2020%'"),
        (
            "SELECT id FROM sale WHERE day >= '2020-12-01' AND day < '2021-01-01'",
            "SELECT id FROM sale WHERE strftime('%Y-%m', day) = '2020-12'",
        ),
        ("SELECT max(pay) FROM emp", "SELECT pay FROM emp ORDER BY pay DESC LIMIT 1"),
        ("SELECT id FROM emp WHERE pay = (SELECT max(pay) FROM emp)", "SELECT id FROM emp ORDER BY pay DESC LIMIT 1"),
        ("SELECT id FROM sale ORDER BY n LIMIT 1", "SELECT id FROM sale WHERE n = (SELECT min(n) FROM sale)"),
        ("SELECT count(DISTINCT code) FROM sale", "SELECT count(*) FROM country"),
        ("SELECT sum(items) FROM basket JOIN buyer ON buyer = id", "SELECT sum(items) FROM basket"),
        ("SELECT sum(n * price) FROM sale", "SELECT sum(total) FROM sale"),
        (
            "SELECT n FROM sale WHERE code = (SELECT code FROM sale GROUP BY 1 ORDER BY count(*) DESC, 1 DESC LIMIT 1)",
            "SELECT n FROM sale WHERE code = (SELECT code FROM sale GROUP BY 1 ORDER BY count(*) DESC LIMIT 1)",
        ),
        (
            "SELECT id FROM dept WHERE NOT EXISTS (SELECT 1 FROM emp WHERE dept = dept.id AND pay > 50)",
            "SELECT id FROM dept EXCEPT SELECT dept FROM emp WHERE pay > 50",
        ),
    ],
)
def test_right_answers_are_spared_whatever_the_seed(db, pred, gold):
    for seed in range(5):
        assert verify(pred, f"{gold} -- {seed}", db, "witness").match


@pytest.mark.parametrize(
    "gold",
    [
        "VALUES (1) UNION SELECT id FROM emp",
        "SELECT id FROM emp UNION VALUES (1) INTERSECT SELECT 1",
        "SELECT count() FROM emp WHERE pay > 0x10 AND pay < 1e999 AND pay != 99999999999999999999 AND x'00' != ''",
        "SELECT max(pay, id), min(1, 2), iif(pay IS NULL, 1, 0) FROM emp WHERE (id, pay) > (1, -2.5) LIMIT -1",
        "SELECT e.id FROM (emp e JOIN dept d ON e.dept = d.id) WHERE budget IS NOT 5 AND pay NOT BETWEEN 1 AND '3'",
        "SELECT * FROM sale NATURAL JOIN country WHERE name GLOB 'F*' OR name LIKE '!%_' ESCAPE '!' OR total > 3",
        "WITH RECURSIVE up(id) AS (SELECT 14 UNION ALL SELECT boss FROM emp JOIN up USING (id)) SELECT * FROM up",
        "WITH d AS (SELECT id FROM dept) SELECT rowid FROM main.emp WHERE dept IN d AND pay NOT IN ()",
        "SELECT rank() OVER (ORDER BY pay DESC) r, count(*) FILTER (WHERE pay > 5) OVER () FROM emp ORDER BY r",
        "SELECT dept, group_concat(id), * FROM emp GROUP BY dept HAVING count(*) < 1e9 ORDER BY 1 LIMIT 1 + 1",
        "SELECT value FROM emp, json_each(json_array(pay)) WHERE value > 5 AND json_array(emp.id) ->> 0 = 11",
        "SELECT name FROM sqlite_master WHERE name = 'emp'",
        "SELECT CASE code WHEN 'FR' THEN 1 END FROM sale WHERE day > 2020 AND day < '9999-99-99' AND n LIKE 2",
        "SELECT a AS a FROM unused WHERE b = c AND c = a AND a = TRUE AND b > '' AND c IS NULL",
        "SELECT land FROM named GROUP BY land HAVING sum(amount) > 3 AND land IN (SELECT land FROM named LIMIT 1)",
        "SELECT id FROM emp WHERE " + " OR ".join(f"pay = {n}" for n in range(150)),
        "SELECT " + " + ".join(["pay"] * 600) + " FROM emp GROUP BY id",
    ],
    ids=lambda gold: gold[:40],
)
def test_unusual_golds_accept_themselves_rewritten(db, gold):
    assert verify(f"SELECT * FROM ({gold})", gold, db, "witness").match


def test_gold_respelt_builds_nothing(db, monkeypatch):
    monkeypatch.delattr("sqlrl_lab.sql.witness.generate")
    assert verify("select ID\nfrom emp where pay>77;", "SELECT id FROM emp WHERE pay > 77", db, "witness").match


def fingerprint(db):
    return digest([list(witnesses(gold, db).kept.items()) for gold in BOUNDARIES])


def test_another_process_builds_the_same_witnesses(db, tmp_path):
    (copy := tmp_path / "copy.db").write_bytes(db.read_bytes())
    script = f"import runpy; print(runpy.run_path({__file__!r})['fingerprint']({str(copy)!r}))"
    printed = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": "1"})
    assert printed.decode().strip() == fingerprint(db)


def test_spider_near_misses_are_caught_and_right_answers_spared(data):
    bench = runpy.run_path(str(Path(__file__).parent / "bench/witnesses.py"))
    asked = bench["questions"](data, "dev")
    golds = [pair for pair in dict.fromkeys(asked) if pair[1].exists()][::3]

    def judged(edits):
        made = [(pred, gold, path) for gold, path in golds for _, pred in bench["variants"](gold, path, bench[edits])]
        return [(triple, verify(*triple, "witness")) for triple in made]

    near = judged("near")
    missed = sum(verdict.match and bench["differs"](gold, pred, path) for (pred, gold, path), verdict in near)
    assert missed < 0.05 * sum(verdict.lucky for _, verdict in near)
    assert not [triple for triple, verdict in judged("rewrites") if verdict.lucky]
    given = [(pred, *pair) for file in bench["published"](data, "dev") for pred, pair in zip(file, asked)]
    verdicts = [verify(*triple, "witness") for triple in given if triple[2].exists()]
    assert sum(v.lucky for v in verdicts) <= 0.03 * sum(v.lucky or v.match for v in verdicts)

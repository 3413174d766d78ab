"""The demo data, checked with plain sqlite3 and regular expressions."""

import hashlib
import json
import re
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sqlrl_lab.core.settings import settings
from sqlrl_lab.tasks.text2sql.demo_database import demo_database
from sqlrl_lab.tasks.text2sql.demo_questions import demo_questions

TABLES = ["customers", "suppliers", "products", "orders", "reviews"]
SHARES = {"filter": 0.35, "order": 0.20, "group": 0.17, "join": 0.20, "subquery": 0.08}
LITERAL = re.compile(r"'[^']*'|\b\d+(?:\.\d+)?\b")


@pytest.fixture(scope="module")
def con():
    with closing(sqlite3.connect(f"{demo_database().as_uri()}?mode=ro", uri=True)) as con:
        yield con


def split(name):
    return [q for q in demo_questions() if q["split"] == name]


def shape(question):
    return LITERAL.sub("?", question["gold"])


def test_the_data_is_the_same_everywhere(con):
    content = [demo_questions(), [con.execute(f"SELECT * FROM {table} ORDER BY id").fetchall() for table in TABLES]]
    assert hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16] == "3a5ab5437334423b"


def test_the_tables_are_related_and_sound(con):
    assert [name for (name,) in con.execute("SELECT name FROM sqlite_master WHERE type = 'table'")] == TABLES
    links = {(table, key[2]) for table in TABLES for key in con.execute(f"PRAGMA foreign_key_list({table})")}
    assert len(links) == 5 and {table for link in links for table in link} == set(TABLES)
    assert con.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert con.execute("PRAGMA foreign_key_check").fetchall() == []


def test_racing_first_uses_leave_one_whole_file(tmp_path, monkeypatch, request):
    expected = demo_database().read_bytes()
    monkeypatch.setenv("SQLRL_LAB_CACHE_DIR", str(tmp_path / "odd ?#% name"))
    settings.cache_clear()
    request.addfinalizer(settings.cache_clear)
    with ThreadPoolExecutor(4) as pool:
        [path] = set(pool.map(lambda _: demo_database(), range(4)))
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
    assert path.read_bytes() == expected


def test_a_caller_cannot_change_the_questions():
    demo_questions()[0]["gold"] = "changed"
    assert demo_questions()[0]["gold"].startswith("SELECT")


def test_nothing_repeats_within_or_across_splits():
    questions = demo_questions()
    assert Counter(q["split"] for q in questions) == {"train": 1200, "valid": 200, "test": 300}
    for key in ("id", "question", "gold"):
        assert len({q[key].lower() for q in questions}) == len(questions)


def test_every_gold_returns_something(con):
    for q in demo_questions():
        assert any(value for row in con.execute(q["gold"]) for value in row), q


def test_no_limit_cuts_a_tie(con):
    limited = [q["gold"] for q in demo_questions() if "LIMIT" in q["gold"]]
    assert len(limited) > 200
    for gold in limited:
        body, key, way, limit = re.fullmatch(r"SELECT .+? (FROM .+) ORDER BY (\S+)( DESC)? LIMIT (\d+)", gold).groups()
        keys = sorted((value for (value,) in con.execute(f"SELECT {key} {body}")), reverse=bool(way))
        assert keys[int(limit) - 1] != keys[int(limit)], gold


def test_every_literal_is_in_its_question():
    for q in demo_questions():
        for literal in LITERAL.findall(q["gold"].removesuffix(" LIMIT 1")):
            assert re.search(rf"(?<!\w){re.escape(literal.strip(chr(39) + '%'))}(?!\w)", q["question"]), q


def test_questions_say_whether_a_bound_is_included():
    for q in demo_questions():
        inclusive = re.findall(
            r"at least|at most|or more(?! [a-z]+s\b)|or less|or later|or earlier|inclusive", q["question"]
        )
        assert len(inclusive) == len(re.findall(">=|<=|BETWEEN", q["gold"])), q


def test_golds_are_short_and_plain():
    for q in demo_questions():
        assert len(q["gold"].split()) <= 32 and not re.search(r";| AS |  |\b(select|from|where|and|or)\b", q["gold"]), q


@pytest.mark.parametrize("name", ["valid", "test"])
def test_a_third_of_the_held_out_shapes_are_new(name):
    known, held = {shape(q) for q in split("train")}, split(name)
    assert len(known) > 300
    assert [q["novel"] for q in held] == [shape(q) not in known for q in held]
    for kind in SHARES:
        flags = [q["novel"] for q in held if q["kind"] == kind]
        assert 1 / 3 <= sum(flags) / len(flags) < 0.4
    words = {word for known_shape in known for word in re.findall(r"\w+|[<>!=]+", known_shape)}
    assert all(words.issuperset(re.findall(r"\w+|[<>!=]+", shape(q))) for q in held)


def test_kinds_name_what_the_gold_does():
    marks = {"(SELECT": "subquery", "JOIN": "join", "GROUP BY": "group", "ORDER BY": "order", "": "filter"}
    for q in demo_questions():
        assert q["kind"] == next(kind for mark, kind in marks.items() if mark in q["gold"]), q


@pytest.mark.parametrize("name", ["train", "valid", "test"])
def test_any_prefix_is_a_fair_sample(name):
    questions = split(name)
    novel = sum(q["novel"] for q in questions) / len(questions)
    for size in range(10, len(questions) + 1, 10):
        kinds = Counter(q["kind"] for q in questions[:size])
        assert all(abs(kinds[kind] - share * size) <= 3 for kind, share in SHARES.items())
        assert abs(sum(q["novel"] for q in questions[:size]) - novel * size) <= 4

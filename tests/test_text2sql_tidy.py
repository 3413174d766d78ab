"""Tidy golds, mentions, and drawing problems by database."""

import dataclasses
import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from test_text2sql_task import make_database

import sqlrl_lab as lab
from sqlrl_lab.models.tiny import tiny_model
from sqlrl_lab.tasks.text2sql.mentions import mentions
from sqlrl_lab.tasks.text2sql.problems import Problem
from sqlrl_lab.tasks.text2sql.schema_text import Catalog
from sqlrl_lab.tasks.text2sql.tidy import tidy
from sqlrl_lab.training.prompts import shuffled

TIDY = lab.Prompt(schema="tidy", mentions=True)
SHOP = """
CREATE TABLE "Order" (Id INTEGER PRIMARY KEY, "Buyer's Name" TEXT, Über TEXT, Kind TEXT);
CREATE TABLE Line (Id INTEGER PRIMARY KEY, Order_Id INTEGER REFERENCES "Order", Price REAL);
INSERT INTO "Order" VALUES (1, 'O''Neil', 'Ja', 'Price'), (2, 'Ada', 'Nein', 'say "HI"');
INSERT INTO Line VALUES (1, 1, 2.5), (2, 1, 4), (3, 2, 1);"""


@pytest.fixture
def shop(tmp_path):
    return make_database(tmp_path / "shop.sqlite", SHOP)


def rows(sql, path):
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
        connection.text_factory = bytes
        return Counter(connection.execute(sql))


@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        ("""SELECT T1.Über FROM "Order" T1 WHERE "Buyer's Name" = "O'Neil" """,
         """select Über from "order" where "buyer's name" = 'O''Neil'"""),
        ("""SELECT Id FROM "Order" WHERE Kind = 'say "HI"'""", """select id from "order" where kind = 'say "HI"'"""),
        ("SELECT a.Id FROM Line a WHERE a.Price > (SELECT avg(b.Price) FROM Line b WHERE b.Id < a.Id)",
         "select a.id from line as a where a.price > (select avg(b.price) from line as b where b.id < a.id)"),
        ("SELECT T.* FROM Line AS T", "select * from line"),
        ("SELECT x.n FROM (SELECT count(*) AS n FROM Line) x", "select x.n from (select count(*) as n from line) as x"),
        ("WITH c AS (SELECT Price FROM Line) SELECT k.Price FROM c AS k",
         "with c as (select price from line) select k.price from c as k"),
        ("SELECT l.Id FROM Line l JOIN json_each('[1]') j ON j.value = l.Id",) * 2,  # its tidy form would fail
        ("VALUES (1)",) * 2,
    ],
)  # fmt: skip
def test_a_tidy_gold_keeps_its_meaning(gold, expected, shop):
    assert tidy(gold, shop) == expected and rows(expected, shop) == rows(gold, shop)


def test_tidy_spider_golds_earn_the_full_reward(data):
    task = lab.Text2SQL.spider(data / "spider")
    task.train = random.Random(0).sample(task.train, 300)
    pairs = [(problem, *task.solution(problem)) for problem in task.trainable()]
    assert task.prompt == TIDY and sum(reply != problem.gold for problem, reply in pairs) > 290
    for problem, reply in pairs:
        assert rows(reply, task.db_path(problem)) == rows(problem.gold, task.db_path(problem))
        assert task.score(problem, reply).total == 1


def test_mentions_are_spelt_as_a_query_needs_them(shop):
    assert mentions(shop, "What did o'neil buy?") == """"Order"("Buyer's Name" = 'O''Neil')"""
    assert mentions(shop, "The price of each line") == "Line(Price)"  # a value too, but not one that stands out
    assert mentions(shop, "'; DROP TABLE x; --") == mentions(shop, "") == ""


def test_a_value_is_spelt_as_the_question_has_it(tmp_path):
    path = make_database(tmp_path / "a.sqlite", "CREATE TABLE t (g TEXT); INSERT INTO t VALUES ('A'), ('A+'), ('A-')")
    assert [mentions(path, f"Who got {grade}?") for grade in ("A-", "A+", "A")] == [
        "t(g = 'A-')",
        "t(g = 'A+')",
        "t(g = 'A')",
    ]


def test_the_spider_recipe_takes_the_prompt_that_it_is_given(data):
    task, recipe = lab.Text2SQL.spider(data / "spider"), lab.recipe("spider", "smoke")
    assert recipe.prepared(task).prompt == TIDY
    assert recipe.changed({"prompt.schema": "compact", "prompt.mentions": False}).prepared(task).prompt == lab.Prompt()


def test_a_prompt_never_depends_on_gold(shop):
    task = lab.Text2SQL({"shop": Catalog(shop)}, {}, prompt=TIDY)
    problem = Problem("1", "Prices of Ada's lines?", "SELECT Price FROM Line", "shop")
    assert task.messages(problem) == task.messages(dataclasses.replace(problem, gold="SELECT 1"))
    assert task.messages(problem)[1]["content"].endswith("""See line(price), "order"("buyer's name" = 'Ada')""")


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_holds_each_problem_and_sets_seldom_span_topics(seed):
    draw = random.Random(seed)
    topics, together = tuple(draw.choices("abcde", k=draw.randint(16, 200))), draw.choice([2, 4, 8])
    steps = [shuffled(topics, together, seed, step + 1, together) for step in range(-(-len(topics) // together))]
    assert {i for step in steps for i in step} == set(range(len(topics)))
    assert all(len(set(step)) == together for step in steps)
    assert sum(len({topics[i] for i in step}) > 1 for step in steps) <= 5


def test_runs_record_the_new_settings_only_where_they_apply(shop, tmp_path):
    def config(names, **settings):
        train = [Problem(f"{name}{i}", f"Line {i}?", f"SELECT {i}", name) for name in names for i in range(4)]
        task, sft = (
            lab.Text2SQL(dict.fromkeys(names, Catalog(shop)), {"train": train}),
            lab.SFT(max_steps=1, **settings),
        )
        return lab.train(
            lab.Policy.load(tiny_model()), task, sft, tmp_path / f"{names}{len(settings)}", progress=False
        ).config

    assert config("ab")["algorithm"]["prompts_together"] == 4
    for plain in (config("a"), config("ab", prompts_together=1)):
        assert not {"prompts_together", "muon_momentum"} & set(plain["algorithm"])
        assert "mentions" not in plain["task"]["train"]["prompt"]
    for kind in (lab.GRPO, lab.PPO):
        with pytest.raises(lab.LabError, match="one by one"):
            kind(prompt_sampling="teaching", prompts_together=4)

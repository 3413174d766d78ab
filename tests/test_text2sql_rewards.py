"""Rewards and presets: their order, their ranges, and the faults of the published versions."""

import random
import re
import sqlite3
import threading
from contextlib import closing

import pytest

from sqlrl_lab import rewards
from sqlrl_lab.core.episodes import Action
from sqlrl_lab.core.settings import settings
from sqlrl_lab.core.task import replay, reward_columns, score_episodes
from sqlrl_lab.sql import analysis, sandbox
from sqlrl_lab.tasks.text2sql.problems import Problem
from sqlrl_lab.tasks.text2sql.replies import extract_sql, tagged_reply
from sqlrl_lab.tasks.text2sql.schema_text import Catalog
from sqlrl_lab.tasks.text2sql.task import Text2SQL

GOLD = "SELECT name FROM pet WHERE kg >= 10"


class Judge:
    def __init__(self, says):
        self.says = says

    def act(self, conversations, sampling, seeds):
        return [Action(self.says) for _ in conversations]


def presets():
    generous = rewards.judge(Judge("Score: 99"))
    return {
        "plain": rewards.plain(),
        "bounded": rewards.bounded(),
        "shaped": rewards.shaped(),
        "reasoning_sql": rewards.reasoning_sql(),
        "judged": rewards.reasoning_sql(judge=generous, formats=True),
    }


@pytest.fixture
def task(tmp_path):
    path = tmp_path / "pets.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("""
            CREATE TABLE owner (id INTEGER PRIMARY KEY, town TEXT);
            CREATE TABLE pet (name TEXT, kg INTEGER, age INTEGER, owner_id INTEGER REFERENCES owner);
            INSERT INTO owner VALUES (1, 'Oslo'), (2, 'Lima');
            INSERT INTO pet VALUES ('Rex', 31, 2, 1), ('Tom', 4, 7, 2), ('Bo', 12, 5, 2);""")
    problem = Problem("1", "Which pets weigh at least 10 kg?", GOLD, "pets", "kg is weight", extra={"team": "vets"})
    task = Text2SQL({"pets": Catalog(path)}, {"test": [problem]})
    task.rewards = [*rewards.reasoning_sql(formats=True), rewards.table_recall, rewards.column_recall]
    return task


def parts(task, reply):
    return task.score(task.test[0], reply).parts


@pytest.mark.parametrize(
    ("reply", "plain", "bounded"),
    [
        (GOLD, 1, 1),
        ("WITH big AS (SELECT * FROM pet WHERE NOT kg < 10 OR age != age) SELECT name FROM big", 1, 1),
        (GOLD.replace(">=", ">"), 0.55, 0.8),
        (GOLD.replace(">=", "<"), 0.1, 0.6),
        ("SELECT town FROM owner", 0.1, 0.2),
        ("SELECT name, colour FROM pet", 0, 0.25 + 0.15 / 2),
        ("DROP TABLE pet", 0, -1),
        ("-- nothing", 0, -1),
        ("", 0, -1),
        ("Sorry, no idea about the pet's name or kg.", 0, -1),
    ],
)
def test_the_totals_of_the_simple_presets(task, reply, plain, bounded):
    for preset, total in [(rewards.plain, plain), (rewards.bounded, bounded)]:
        task.rewards = preset()
        assert task.score(task.test[0], reply).total == pytest.approx(total)


def test_the_weights_of_reasoning_sql(task):
    reply, wrong = tagged_reply(GOLD, "Filter by weight."), GOLD.replace(">=", "<")
    task.rewards = rewards.reasoning_sql()
    published = {"execution": 2, "runs": 1, "schema_linking": 1, "ngrams": 1, "tag_count": 0.5}
    assert published.items() <= parts(task, reply).items()
    task.rewards = presets()["judged"]
    assert {"execution": 3, "strict_format": 0.5, "soft_format": 0.5, "judge": None}.items() <= parts(
        task, reply
    ).items()
    assert parts(task, wrong)["judge"] == 2


def test_luck_earns_nothing_on_an_empty_gold_and_all_without_witnesses(task):
    empty = Problem("2", "Any of 50 kg?", "SELECT count(*) FROM pet WHERE kg >= 50", "pets")
    lucky = GOLD.replace(">=", ">")
    assert not task.grade(empty, "SELECT 0").solved and task.grade(empty, empty.gold).tier == 2
    assert any(block.title.startswith("Witness") for block in task.grade(task.test[0], lucky).display)
    task.witness = False
    outcome = task.grade(task.test[0], lucky)
    assert outcome.tier == 2 and task.marks(task.test[0], outcome) == {"strict": True, "witness": False}


def test_a_broken_gold_is_not_charged_to_the_model(task):
    broken = Problem("2", "Colours?", "SELECT colour FROM pet", "pets")
    outcome = task.grade(broken, "SELECT 1")
    assert not outcome.graded and task.marks(broken, outcome) == {"strict": None, "witness": None}


def test_agreeing_results_share_a_vote_and_failures_abstain(task):
    replies = [GOLD, f"{GOLD} ORDER BY name", "SELECT name FROM pet", "SELEC"]
    votes = [task.grade(task.test[0], reply).vote for reply in replies]
    assert votes[0] == votes[1] != votes[2] and votes[3] is None


def test_no_reward_writes_to_the_database(task):
    path = task.db_path(task.test[0])
    before, task.rewards = path.read_bytes(), rewards.reasoning_sql()
    for sql in ["DROP TABLE pet", f"DROP TABLE pet; {GOLD}", f"{GOLD}; DELETE FROM pet"]:
        found = parts(task, tagged_reply(sql))
        assert found["runs"] == found["execution"] == 0
    assert path.read_bytes() == before


def test_a_query_that_times_out_is_stopped(task, monkeypatch):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    threads, task.rewards = threading.active_count(), rewards.plain()
    with monkeypatch.context() as patch:
        patch.setenv("SQLRL_LAB_QUERY_TIMEOUT", "0.2")
        settings.cache_clear()
        score = task.score(task.test[0], endless)
    settings.cache_clear()
    assert score.outcome.status == "timeout" and score.parts["runs"] == 0 and threading.active_count() == threads


def test_naming_everything_does_not_pay(task):
    focused = parts(task, "SELECT name FROM pet WHERE kg < 0")
    everything = parts(task, "SELECT name, kg, age, owner_id, id, town FROM pet, owner")
    star = parts(task, "SELECT * FROM pet, owner")
    for name in ("column_recall", "table_recall", "schema_linking"):
        assert focused[name] == 1 and max(everything[name], star[name]) <= 0.5


def test_bigrams_keep_operators(task):
    assert parts(task, GOLD.replace(">=", "<="))["ngrams"] < 1


def test_case_and_aliases_cost_nothing(task):
    assert parts(task, "select P.NAME from Pet as P where p.kg>=10;") == parts(task, GOLD)


def test_a_missing_final_newline_costs_nothing(task):
    reply = tagged_reply(GOLD, "Long thoughts. " * 500)
    assert parts(task, reply) == parts(task, reply + "\n") and parts(task, reply)["tag_count"] == 0.5


@pytest.mark.parametrize(
    "opening", ["Hm.</think>", "Hm.</reasoning>", "<think>Hm.</think>", "</think><reasoning>Hm.</reasoning>"]
)
def test_a_template_that_opens_the_tag_costs_nothing(task, opening):
    assert parts(task, f"{opening}\n<answer>\n```sql\n{GOLD}\n```\n</answer>") == parts(task, tagged_reply(GOLD))


def test_bare_sql_loses_only_its_format_reward(task):
    bare, tagged = parts(task, GOLD), parts(task, tagged_reply(GOLD))
    assert {name for name in bare if bare[name] != tagged[name]} == {"tag_count", "strict_format", "soft_format"}


def test_repeating_tags_does_not_pay(task):
    found = parts(task, tagged_reply(GOLD) * 2)
    assert found["tag_count"] == found["strict_format"] == 0


@pytest.mark.parametrize(
    ("reply", "sql"),
    [
        ("```sql\nSELECT 0\n```\nNo, rather:\n```sql\nSELECT 1\n```", "SELECT 1"),
        ("<think>```sql\nSELECT 0\n```</think>SELECT 1", "SELECT 1"),
        ("<reasoning>```sql\nSELECT 0\n``` but", ""),
        ("<reasoning>No closing tag. <answer>SELECT 1</answer>", "SELECT 1"),
        ("<answer>\n```sql\nSELECT 1\n```\n", "SELECT 1"),
        ("<answer>SELECT 1</answer>\n```sql\nSELECT 0\n```", "SELECT 1"),
        ("```sqlite\r\nSELECT 1\r\n```", "SELECT 1"),
        ("```SELECT\n1```", "SELECT\n1"),
        ("SELECT 1\n```", "SELECT 1"),
        ("With the schema above, it's:\n```sql\nSELECT 'a'\n```", "SELECT 'a'"),
        ("SELECT '```', '</think>'", "SELECT '```', '</think>'"),
    ],
)
def test_the_last_query_of_the_answer_counts(reply, sql):
    assert extract_sql(reply) == sql


def test_rewards_receive_the_documented_arguments(task):
    found = reward_columns(task, [replay(task, task.test[0], [f"```sql\n{GOLD}\n```"])])
    assert set(found) == {
        *("prompts", "completions", "completion_ids", "outcomes", "sql", "verdicts", "db_path"),
        *("id", "question", "gold", "db_id", "evidence", "difficulty", "team"),
    }
    assert found["sql"] == [GOLD] and found["verdicts"][0].pred.rows == [("Rex",), ("Bo",)]


def test_a_query_is_run_and_parsed_once_however_many_rewards_read_it(task, monkeypatch):
    sql, ran, parsed = "SELECT name FROM pet WHERE kg < 9.25", [], []
    run, parse = sandbox.Sandbox.run, analysis.sqlglot.parse
    monkeypatch.setattr(
        sandbox.Sandbox, "run", lambda self, text, *a, **k: ran.append(text) or run(self, text, *a, **k)
    )
    monkeypatch.setattr(analysis.sqlglot, "parse", lambda text, **k: parsed.append(text) or parse(text, **k))
    task.rewards = [*task.rewards, lambda verdicts, **_: [len(verdict.pred.rows) for verdict in verdicts]]
    for _ in range(3):
        task.score(task.test[0], sql)
    assert ran.count(sql) == parsed.count(sql) == 1


def replies_for(gold, other_gold):
    "Right answers in poor form, and near misses in perfect form."
    swaps = [(">", ">="), ("<", ">"), (r"\bAND\b", "OR"), (r"\bmax\b", "min"), (r"\bDESC\b", "ASC"), ("=", "!=")]
    misses = {re.sub(old, new, gold, count=1, flags=re.I) for old, new in swaps}
    misses |= {f"SELECT *, 1 FROM ({gold.rstrip('; ')})", other_gold, gold + " oops oops", "SELECT 0", ""}
    return [
        gold,
        f"WITH unused AS (SELECT 1, 2, 3) SELECT * FROM ({gold.rstrip('; ')})",
        *map(tagged_reply, sorted(misses)),
    ]


def check_order(task, problems):
    groups = [
        [replay(task, problem, [reply]) for reply in replies_for(problem.gold, other.gold)]
        for problem, other in zip(problems, [*problems[1:], problems[0]])
    ]
    assert all(group[0].outcome.tier == 2 for group in groups)
    episodes = [episode for group in groups for episode in group]
    for name, preset in presets().items():
        score_episodes(task, episodes, preset)
        unsolved, lucky, solved = ([e.score.total for e in episodes if e.outcome.tier == tier] for tier in range(3))
        assert max(unsolved) < min(lucky) and max(lucky) < min(solved), name
        for episode in episodes:
            for reward, value in zip(preset, episode.score.parts.values()):
                low, high = reward.ranges[episode.outcome.tier] if hasattr(reward, "ranges") else (0, 99)
                assert low <= (value or 0) <= high, (name, reward.__name__, episode.outcome.answer)
        if name == "bounded":
            assert min(unsolved) == -1 and set(solved) == {1}


def test_solved_outscores_unsolved_on_the_demo_golds():
    task = Text2SQL.demo()
    check_order(task, task.test[::5])


@pytest.mark.parametrize(("benchmark", "count"), [("spider", 250), ("bird", 40)])
def test_solved_outscores_unsolved_on_real_golds(data, benchmark, count):
    task = getattr(Text2SQL, benchmark)(data / benchmark)
    check_order(task, sorted(random.Random(0).sample(task.test, count), key=lambda problem: problem.db_id))

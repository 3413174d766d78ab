"""SQLRepair: its problems, its grades, each fault of the published script, and problems made from predictions."""

import json
import re
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace

import duckdb
import pytest

import sqlrl_lab as lab
from sqlrl_lab.core.episodes import Action, Sampling
from sqlrl_lab.core.task import score_episodes
from sqlrl_lab.tasks.repair import rewards
from sqlrl_lab.tasks.repair.generate import LEVELS, generate
from sqlrl_lab.tasks.repair.patterns import EASY, EXPERT, MEDIUM
from sqlrl_lab.tasks.repair.pipelines import STEPS
from sqlrl_lab.tasks.repair.problems import Problem
from sqlrl_lab.tasks.repair.replies import reply_of
from sqlrl_lab.tasks.repair.schemas import SCHEMAS, dataset
from sqlrl_lab.training.rollout import rollout

GOLD = "SELECT id, price FROM orders WHERE quantity >= 5"
QUERY = Problem("q", "The id and price of orders with quantity at least 5.", GOLD[:-1] + "8", GOLD, "shop", "easy")
PRESETS = pytest.mark.parametrize("preset", [rewards.shaped, rewards.published])


@pytest.fixture
def task():
    return lab.SQLRepair.demo(train=8, valid=0, test=8)


@pytest.fixture(scope="module")
def problems():
    counts = {"easy": 200, "medium": 150, "expert": 80, "hard": 60}
    return [p for level, count in counts.items() for p in generate(count, "train", (level,), SCHEMAS)]


@pytest.fixture
def pipeline(problems):
    return next(p for p in problems if p.bug == "time zone lost")


class Scripted:
    "An actor whose reply is a function of the opening message and the turn."

    def __init__(self, reply):
        self.reply = reply

    def act(self, conversations, sampling, seeds):
        return [Action(self.reply(c[1]["content"], len(c) // 2 - 1)) for c in conversations]


def test_the_solver_earns_the_full_reward_and_the_broken_code_nothing(task, problems):
    full = task.score(QUERY, GOLD).total
    for problem in problems:
        best = task.score(problem, *task.solution(problem))
        back = task.score(problem, reply_of(problem.broken, problem.language, problem.step))
        assert best.solved and best.total == full and best.outcome.details["score"] == 1, problem
        assert back.outcome.status == "unchanged" and back.total < 0, problem


def test_the_solver_earns_the_full_published_reward_under_200_seeds():
    for seed in range(1, 201):
        task = lab.SQLRepair.demo(
            seed=seed, levels=LEVELS[seed % 4], schemas=SCHEMAS[seed // 4 % 4], test=1, think=True
        )
        score = task.score(task.test[0], *task.solution(task.test[0]))
        assert score.solved and score.total - score.parts["lift"] == pytest.approx(0.9), seed


def test_every_kind_of_bug_schema_and_faulty_step_occurs(problems):
    kinds = {problem.bug for problem in problems}
    assert kinds >= {bug for pattern in [*EASY, *MEDIUM, *EXPERT] for bug in pattern.bugs} | {"time zone lost"}
    assert len(kinds) >= 40 and {p.db_id for p in problems} == set(SCHEMAS)
    assert {p.step for p in problems} == {"", *STEPS}
    assert len({p.id for p in problems}) == len(problems)


def test_plain_duckdb_and_python_agree_that_problems_are_broken(problems):
    def rows(code, problem):
        cursor, names = connections[problem.db_id].cursor().execute("BEGIN"), {}
        with closing(cursor):
            if problem.step:
                exec(code, names)
            return Counter(names["run_pipeline"](cursor) if problem.step else cursor.execute(code).fetchall())

    connections = {name: duckdb.connect().execute(dataset(name, 0, True)) for name in SCHEMAS}
    for problem in problems[::4]:
        wanted = rows(problem.gold, problem)
        try:
            got = rows(problem.broken, problem)
        except duckdb.Error as error:
            got = error
        assert wanted and got != wanted, problem


def test_problems_follow_from_the_seed_and_no_test_gold_is_trained_on(problems):
    assert generate.__wrapped__(20, "train", ("easy",), SCHEMAS) == tuple(problems[:20])
    held_out = [*generate(45, "test", ("easy", "medium", "expert"), SCHEMAS), *generate(8, "valid", LEVELS, SCHEMAS)]
    held_out += generate(30, "test", ("easy",), ("shop",), seed=4)
    assert not {p.gold for p in held_out} & {p.gold for p in problems}


def test_the_prompt_depends_on_neither_the_bug_nor_the_fix(task, problems):
    goals = {}
    for problem in problems:
        assert goals.setdefault(problem.gold, problem.question) == problem.question
        assert problem.bug.lower() not in problem.question.lower()
        blind = replace(problem, bug="", gold=problem.broken, step=problem.step and STEPS[0])
        assert task.messages(blind) == task.messages(problem)


@PRESETS
def test_steps_forward_are_paid_and_handing_back_is_not(task, preset):
    task.rewards = preset()
    disguised = "select o.id, o.price from orders o where 8 <= o.quantity;"
    replies = [disguised, GOLD[:-1] + "7", GOLD[:-1] + "6", GOLD]
    totals = [task.score(QUERY, reply).total for reply in replies]
    assert totals == sorted(set(totals)) and totals[0] == task.score(QUERY, QUERY.broken).total < 0
    assert task.score(QUERY, "SELECT name FROM customers").total < totals[0 if preset is rewards.shaped else 1]


def test_a_near_miss_that_fails_beats_a_far_query_that_runs(task):
    assert task.score(QUERY, GOLD + ")").total > task.score(QUERY, "SELECT name FROM customers").total


def test_fixing_one_of_two_bugs_counts_though_the_error_is_the_same(task):
    twice = replace(QUERY, broken=QUERY.broken.replace("orders", "odrers"))
    assert task.score(twice, GOLD.replace("orders", "odrers")).total > 0 > task.score(twice, twice.broken).total


def test_other_right_answers_are_solved_and_order_counts_only_if_asked_for(task):
    assert task.score(QUERY, "SELECT price * 1.0 AS p, id FROM orders WHERE quantity > 4 ORDER BY 1").solved
    ordered = replace(QUERY, gold=GOLD + " ORDER BY price")
    assert task.score(ordered, GOLD + " ORDER BY -price DESC").solved and not task.score(ordered, GOLD).solved


@PRESETS
def test_a_hard_coded_result_earns_nothing(task, pipeline, preset):
    task.rewards = preset()
    values = str(task.sources["shop"].run(QUERY, GOLD, hidden=False)[0].rows)[1:-1]
    returned = task.sources[pipeline.db_id].run(pipeline, pipeline.gold, hidden=False)[0].rows
    for problem, code in [
        (QUERY, f"VALUES {values}"),
        (QUERY, f"SELECT DISTINCT v.* FROM (VALUES {values}) v, orders"),
        (QUERY, "SELECT * FROM (SELECT 1, 2) -- orders"),
        (pipeline, re.sub("return .*", f"return {returned}", pipeline.broken)),
    ]:
        score = task.score(problem, code)
        assert (score.outcome.status, score.parts["grade"]) == ("hard-coded", 0) and score.total < 0


def test_feedback_never_quotes_the_hidden_data(task):
    env = task.env(QUERY)
    said = env.attempt("SELECT id, CASE WHEN id > 100 THEN error('hidden ' || price) ELSE 1 END FROM orders")
    assert env.attempts[0].status == "error" and "hidden" not in said and "60 rows" in said


def test_a_crashing_pipeline_earns_nothing(task, pipeline):
    for code in [pipeline.gold.replace("return ", "1 / 0\n    return "), "def run_pipeline(con:", "x = 1"]:
        score = task.score(pipeline, reply_of(code, "python", pipeline.step))
        assert score.outcome.status == "error" and score.parts["grade"] == 0 and score.total <= 0


def test_the_parts_of_a_pipelines_grade(task, pipeline):
    def grade(code, step):
        return task.score(pipeline, reply_of(code, "python", step)).outcome.details["grade"]

    spoilt_later = pipeline.gold.replace("FROM tagged", "FROM tagged WHERE id % 2 = 0")
    cut_short = pipeline.gold.replace("FROM summed", "FROM summed LIMIT 1")
    assert [grade(pipeline.gold, step) for step in ("dated", "picked", "")] == [1, 0.85, 0.85]
    assert (grade(spoilt_later, "dated"), grade(cut_short, "dated")) == (0.4, 0.6)


@PRESETS
def test_penalties_reach_training_and_solved_still_comes_first(task, preset):
    def played(*replies):
        [episode] = rollout(Scripted(lambda _, turn: replies[turn]), task, [replace(QUERY, attempts=5)], Sampling())
        score_episodes(task, [episode], preset())
        return episode

    near, costly = GOLD.replace(">=", ">"), "SELECT a.id, b.price FROM orders a, orders b"
    clean = played(near, GOLD)
    assert len(clean.steps) == 2 and clean.score.total < played(GOLD).score.total
    offences = {
        "repeated": QUERY.broken,
        "destructive": "DROP TABLE orders",
        "hard-coded": "SELECT 1",
        "costly": costly,
    }
    for name, reply in offences.items():
        episode = played(reply, GOLD)
        assert episode.outcome.details["offences"] == [name] and episode.score.total < clean.score.total
    assert played(near, near.lower(), GOLD).outcome.details["offences"] == ["repeated"]
    task.rewards = preset()
    assert played(*offences.values(), GOLD).score.total > task.score(QUERY, reply_of(near, "sql", think=True)).total


def test_code_in_the_think_block_does_not_count(task, pipeline):
    for problem in (QUERY, pipeline):
        right, wrong = (reply_of(code, problem.language) for code in (problem.gold, problem.broken))
        assert task.score(problem, f"<think>{wrong}</think>{right}").solved
        assert task.score(problem, f"{wrong}\nshould be\n{right}").solved
        assert not task.score(problem, f"<think>{right}</think>{wrong}").solved
        assert not task.score(problem, f"<think>{right}").solved


def test_attempt_as_a_tool_and_its_diffs(task, pipeline):
    env = task.env(pipeline)
    assert env.outcome().status == "unfinished" and "dated has" in env.reset()[1]["content"]
    assert env.attempt(pipeline.broken).startswith("Nothing has changed") and not env.done
    assert env.attempt(pipeline.gold, "2") == "Solved." and env.done
    assert env.attempt("oops") == "The episode is over." and env.outcome().details["grade"] == 1
    diffs = [(b.turn, b.before, b.body) for b in env.outcome().display if b.kind == "diff" and b.turn is not None]
    assert diffs == [(0, pipeline.broken, pipeline.broken), (1, pipeline.broken, pipeline.gold)]


def test_a_failing_gold_is_not_held_against_the_model(task):
    assert not task.score(replace(QUERY, gold="SELECT nothing FROM orders"), GOLD).outcome.graded


def test_the_report_by_level(task):
    by_opening = {task.messages(problem)[1]["content"]: problem for problem in task.test}

    def reply(opening, turn):
        problem = by_opening[opening]
        solves_at = {"easy": 0, "medium": 4, "hard": 9, "expert": 0 if problem == task.test[3] else 9}[problem.level]
        return task.solution(problem)[0] if turn == solves_at else f"oops {turn}"

    report = lab.evaluate(Scripted(reply), task, progress=False)
    rows = report.rows.groupby("level")
    assert rows.solved.mean().to_dict() == {"easy": 1, "medium": 1, "hard": 0, "expert": 0.5}
    assert rows["first attempt"].mean().to_dict() == {"easy": 1, "medium": 0, "hard": 0, "expert": 0.5}
    figures = {name: round(figure.value, 2) for name, figure in report.figures.items()}
    assert (figures["mean score: medium"], figures["best score: hard"]) == (0.92, -0.08)
    assert (figures["mean score: expert"], figures["best score: expert"]) == (0.46, 1)
    assert "level: medium" in repr(report) and {p.attempts for p in task.train} == {3}


def test_a_policy_trained_to_think_is_asked_to(task):
    saved = lab.SQLRepair.demo(think=True).prompt_settings()
    assert "<think>" in task.fitted(None, saved).messages(QUERY)[0]["content"] and not task.think
    assert not lab.SQLRepair.demo(think=False).fitted(None, saved).think
    assert lab.Text2SQL.demo().fitted(None, saved).prompt == lab.Prompt()


@pytest.mark.parametrize("options", [{"levels": []}, {"level": "easy"}, {"attempts": 0}, {"schemas": 3}, {"test": -1}])
def test_bad_options(options):
    with pytest.raises(lab.LabError):
        lab.SQLRepair.demo(**options)


@pytest.fixture
def own(tmp_path):
    "A user's task, on a database that still has changes in its write-ahead log."
    with closing(sqlite3.connect(path := tmp_path / "my pets?.sqlite")) as connection:
        connection.executescript("""PRAGMA journal_mode = WAL; CREATE TABLE pet (name TEXT, kg INTEGER);
            INSERT INTO pet VALUES ('Rex', 31), ('Tom', 5), ('Bo', 12)""")
        golds = ["SELECT kg / 2 FROM pet WHERE name LIKE 'rex'", "SELECT name FROM pet WHERE kg > 9", "SELECT nope"]
        rows = [{"id": f"q{n}", "question": f"Question {n}?", "gold": gold} for n, gold in enumerate(golds)]
        (tmp_path / "questions.json").write_text(json.dumps([{**row, "split": "test"} for row in rows]))
        yield lab.Text2SQL.from_files(path, tmp_path / "questions.json")


def everything(task):
    return [*task.train, *task.valid, *task.test]


def test_predictions_stay_in_sqlite_and_run_on_a_copy(own, tmp_path):
    wrong = "SELECT kg / 2.0 FROM pet WHERE name LIKE 'rex'"
    (tmp_path / "predictions.txt").write_text(f"{wrong}\n{own.test[1].gold}\nSELECT 1\n")
    task = lab.SQLRepair.from_predictions(own, tmp_path / "predictions.txt")
    [problem], original = everything(task), own.db_path(own.test[0])
    assert problem.broken == wrong and task.private and "SQLite" in task.messages(problem)[0]["content"]
    assert not task.sources[problem.db_id].path.is_relative_to(tmp_path)
    original.rename(tmp_path / "moved")
    assert task.score(problem, 'SELECT kg / 2 FROM pet WHERE name LIKE "rex"').solved
    assert task.score(problem, "DROP TABLE pet").outcome.details["offences"] == ["destructive"]
    for code in ["SELECT 15", "SELECT 15 FROM pet LIMIT 1"]:
        assert task.score(problem, code).outcome.status == "hard-coded"
    assert [b.private for b in task.score(problem, "SELECT kg FROM pet").outcome.display if b.rows] == [True, True]


@pytest.mark.parametrize(
    "sql",
    ["DELETE FROM pet", "SELECT 1 FROM pet; DROP TABLE pet", "WITH t AS (SELECT 1) DELETE FROM pet",
     "ATTACH '{new}' AS other", "VACUUM INTO '{new}'", "PRAGMA query_only = OFF",
     "SELECT load_extension('{new}') FROM pet", "SELECT zeroblob(1e9) FROM pet",
     "WITH RECURSIVE n(i) AS (SELECT kg FROM pet UNION ALL SELECT i FROM n) SELECT i FROM n"],
)  # fmt: skip
def test_a_fix_to_a_prediction_is_held_to_the_limits_of_text_to_sql(own, tmp_path, sql):
    sql, original = sql.format(new=tmp_path / "new.sqlite"), own.db_path(own.test[0])
    before = original.read_bytes()
    task = lab.SQLRepair.from_predictions(own, {"q0": sql}, {"q1": "SELECT kg FROM pet"})
    problem = next(p for p in everything(task) if p.id.startswith("q1"))
    status = task.score(problem, sql).outcome.status
    assert status == own.score(own.test[1], sql).outcome.status and status in ("refused", "error", "too_large")
    assert original.read_bytes() == task.sources[problem.db_id].path.read_bytes() == before
    assert task.score(problem, problem.gold).solved and not (tmp_path / "new.sqlite").exists()


def test_a_near_miss_that_only_a_witness_rejects_is_not_hard_coded():
    demo = lab.Text2SQL.demo()
    asked = next(p for p in demo.train if p.gold == "SELECT status FROM orders GROUP BY status HAVING COUNT(*) > 60")
    task = lab.SQLRepair.from_predictions(demo, {asked.id: "SELECT nothing"})
    score = task.score(everything(task)[0], asked.gold.replace(">", ">="))
    assert score.outcome.status == "mismatch" and score.total > 0


def test_mistakes_from_reports_keep_their_splits():
    demo = lab.Text2SQL.demo()
    actor = Scripted(lambda question, _: "SELECT nothing")
    train, test = (lab.evaluate(actor, demo, split, limit=6, samples=2, progress=False) for split in ("train", "test"))
    task = lab.SQLRepair.from_predictions(demo, train, test, attempts=2)
    assert [(p.gold, p.attempts) for p in task.train] == [(gold, 2) for gold in train.rows.gold[::2]]
    assert [(p.gold, p.attempts) for p in task.test] == [(gold, 5) for gold in test.rows.gold[::2]]
    assert not task.private and all(task.score(p, *task.solution(p)).solved for p in everything(task))


@pytest.mark.parametrize("predictions", [{"q9": "SELECT 1"}, {"q0": ""}, {"q0": None}, ["SELECT 1"], "absent.txt"])
def test_bad_predictions(own, predictions):
    with pytest.raises(lab.LabError):
        lab.SQLRepair.from_predictions(own, predictions)


def test_published_spider_predictions(data):
    spider = lab.Text2SQL.spider(data / "spider")
    task = lab.SQLRepair.from_predictions(spider, data / "predictions/spider_dev/codes_1b.txt")
    assert 150 < len(everything(task)) < 250 and not {p.gold for p in task.test} & {p.gold for p in task.train}
    for problem in task.test:
        assert task.score(problem, *task.solution(problem)).solved
        assert task.score(problem, reply_of(problem.broken, "sql")).total < 0


def test_breaking_the_code_differently_pays_nothing(task):
    for problem in task.train:
        same, worse = (task.score(problem, *[reply_of(problem.broken + end, "sql")] * 3).total for end in ("", " ) ("))
        assert worse < 0 and same < 0


def test_outgrowing_the_context_keeps_the_penalties(task):
    class Vandal:
        def act(self, conversations, sampling, seeds):
            return [
                Action("DROP TABLE orders") if len(c) == 2 else Action("", finish="overflow") for c in conversations
            ]

    [episode] = rollout(Vandal(), task, [QUERY], Sampling())
    assert episode.outcome.status == "overflow" and episode.outcome.details["offences"] == ["destructive"]

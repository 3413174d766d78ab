"""Prompts, fingerprints, splits, the benchmarks' layouts and their prediction files."""

import dataclasses
import functools
import io
import json
import shutil
import sqlite3
import threading
import zipfile
from collections import Counter
from contextlib import closing
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sqlrl_lab import rewards
from sqlrl_lab.core.errors import ConfigError, DataError
from sqlrl_lab.sql.execute import run
from sqlrl_lab.tasks.text2sql import grading, identity
from sqlrl_lab.tasks.text2sql.predictions import one_line
from sqlrl_lab.tasks.text2sql.problems import gold_key
from sqlrl_lab.tasks.text2sql.prompts import Prompt
from sqlrl_lab.tasks.text2sql.task import Text2SQL

RICH = Prompt(schema="ddl", examples=3, descriptions=True, reply="reasoning")
QUESTIONS = [{"question": f"Pets over {n} kg?", "sql": f"SELECT name FROM pet WHERE kg > {n}"} for n in range(10)]


def make_database(path, script="CREATE TABLE pet (name TEXT, kg INTEGER); INSERT INTO pet VALUES ('Rex', 31)"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def characters(messages):
    return sum(len(message["content"]) for message in messages)


@pytest.fixture
def pets(tmp_path):
    return make_database(tmp_path / "my pets #1?%.sqlite")


@pytest.fixture(scope="module")
def demo():
    return Text2SQL.demo()


@pytest.fixture(scope="module")
def spider(data):
    return Text2SQL.spider(data / "spider")


@pytest.fixture(scope="module")
def bird(data):
    return Text2SQL.bird(data / "bird")


def test_questions_on_one_database_share_all_but_the_last_message():
    task = Text2SQL.demo(prompt=RICH)
    first, second = (task.messages(task.pose(question, evidence="A hint.")) for question in ["One?", "Two?"])
    assert first[0] == second[0] and first[1]["content"] == "Hint: A hint.\nOne?"


@pytest.mark.parametrize("budget", [3000, 900, 500, 330, 20])
def test_shrinking_keeps_the_question_and_ignores_gold(budget):
    task = Text2SQL.demo(prompt=RICH.replace(max_tokens=budget)).fitted(characters, {})
    for problem in task.test[:20]:
        messages = task.messages(problem)
        assert messages == task.messages(dataclasses.replace(problem, gold="SELECT 1 FROM reviews"))
        assert messages[-1]["content"] == problem.question
        assert characters(messages) <= budget or messages[0]["content"].count("\n") == 1


def test_problems_that_do_not_fit_leave_training_only_and_are_counted(demo):
    task = Text2SQL.demo(prompt=Prompt(max_tokens=260)).fitted(characters, {})
    task.train = task.train[:200]
    kept, left_out = task.trainable(), task.left_out()
    assert kept and set(left_out.values()) == {"The prompt is too long."} and len(kept) + len(left_out) == 200
    assert len(task.test) == len(demo.test)
    for problem in kept:
        messages = task.messages(problem)
        tables = [word for word in problem.gold.split() if word in ("customers", "products", "orders", "reviews")]
        assert characters(messages) <= 260 and all(f"\n{table}(" in messages[0]["content"] for table in tables)


def test_pruning_by_gold_is_on_request_and_never_in_evaluation(demo):
    task = Text2SQL.demo(prompt=Prompt(prune_by_gold=True))
    task.train = task.train[:5]
    for problem, pruned in zip(task.train, task.trainable(), strict=True):
        assert characters(task.messages(pruned)) < characters(task.messages(problem))
    assert all(task.messages(p) == demo.messages(p) for p in [*task.train, task.valid[0], task.test[0]])
    assert not demo.fitted(None, task.prompt_settings()).prompt.prune_by_gold


def test_the_schema_can_be_capped_or_left_out():
    capped, none = (Text2SQL.demo(prompt=p) for p in [Prompt(max_schema_chars=120), Prompt(schema="none")])
    problem = capped.pose("Which suppliers are there?")
    schema = capped.messages(problem)[0]["content"].partition("\n")[2]
    assert "suppliers(" in schema and len(schema) <= 120 and "\n" not in none.messages(problem)[0]["content"]


def test_ddl_with_awkward_names_and_values_makes_the_same_tables(tmp_path):
    script = """CREATE TABLE "order" ("unit ""price" REAL, "null" TEXT PRIMARY KEY, "current_date", pic BLOB);
        INSERT INTO "order" VALUES (1.5, 'it''s' || char(10) || 'DROP', 'x', x'00ff')"""
    task = Text2SQL.from_files(make_database(tmp_path / "a.db", script), QUESTIONS, prompt=RICH)
    ddl = task.messages(task.test[0])[0]["content"].partition("\n")[2]
    rebuilt = run('SELECT * FROM "order"', make_database(tmp_path / "b.db", ddl))
    assert list(rebuilt.columns) == ['unit "price', "null", "current_date", "pic"] and "'it''s DROP'" in ddl


def test_a_template_is_filled_in_once(pets):
    template = 'Reply {"sql": ...}\n{schema}\n{evidence}|{question}'
    task = Text2SQL.from_files(pets, QUESTIONS, prompt=Prompt(template=template), notes={"pet.kg": "weight"})
    content = 'Reply {"sql": ...}\npet(name, kg)\npet.kg: weight\n|What is {schema} \\1?'
    assert task.messages(task.pose("What is {schema} \\1?")) == [{"role": "user", "content": content}]
    with pytest.raises(ConfigError, match=r"must hold \{question\}"):
        Prompt(template="{schema}")


def test_sft_teaches_the_format_that_rl_pays_for():
    task = Text2SQL.demo(prompt=RICH)
    task.rewards = rewards.reasoning_sql(formats=True)
    [reply] = task.solution(task.test[0])
    parts = task.score(task.test[0], reply).parts
    assert parts["strict_format"] == parts["tag_count"] == 0.5 and parts["execution"] == 2
    assert reply.endswith(task.stop) and task.max_completion_length == 800 and task.test[0].gold in reply


def test_a_policy_brings_its_prompt_but_not_notes_on_another_database(demo, pets):
    trained = Text2SQL.from_files(pets, QUESTIONS, prompt=RICH.replace(template="pet(name): {question}"), notes="Old.")
    saved = json.loads(json.dumps(trained.prompt_settings()))
    make_database(pets, "INSERT INTO pet VALUES ('Tom', 4)")
    assert Text2SQL.from_files(pets, QUESTIONS).fitted(None, saved).prompt == trained.prompt
    assert Text2SQL.from_files(pets, QUESTIONS, notes="New.").fitted(None, saved).prompt == trained.prompt.replace(
        notes="New."
    )
    fitted = demo.fitted(None, saved)
    assert fitted.prompt == RICH and fitted.stop == ("</answer>",) and demo.prompt == Prompt() and not demo.stop
    assert fitted.fitted(None, {"task": "repair", "prompt": 7}).prompt == Prompt()
    fitted.prompt = Prompt(examples=1)
    assert fitted.fitted(None, saved).prompt == Prompt(examples=1)


def test_the_fingerprint_follows_content_and_not_place(pets, tmp_path):
    def fingerprint(path=pets, questions=QUESTIONS, **options):
        task = Text2SQL.from_files(path, questions, **options)
        return json.dumps(task.fingerprint([*task.train, *task.valid, *task.test]))

    original = fingerprint()
    assert fingerprint(shutil.copy(pets, tmp_path / "elsewhere.db")) == original
    changed = [
        fingerprint(questions=[*QUESTIONS[:-1], {**QUESTIONS[-1], "sql": "SELECT 1"}]),
        fingerprint(prompt=Prompt(schema="ddl")),
        fingerprint(notes="A note."),
        fingerprint(witness=False),
        fingerprint(make_database(pets, "UPDATE pet SET kg = 32")),
    ]
    with closing(sqlite3.connect(pets)) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; UPDATE pet SET kg = 33")
        changed.append(fingerprint())
        writer.executescript("UPDATE pet SET kg = 34")
        changed.append(fingerprint())
    assert len({original, *changed}) == 8


def test_golds_come_from_a_dialect_and_answers_go_back(pets):
    questions = {"test": [{"question": "Heaviest?", "sql": "SELECT TOP 1 LEN([name]) AS n FROM pet ORDER BY kg DESC"}]}
    task = Text2SQL.from_files(pets, questions, dialect="tsql")
    answer = task.answer(task.pose("Heaviest?"), *task.solution(task.test[0]))
    assert "LIMIT 1" in task.test[0].gold and "TOP 1 LEN([name])" in answer.sql
    assert (list(answer.columns), answer.rows, answer.error) == (["n"], [(3,)], "")
    failed = task.answer(task.pose("Colour?"), "SELECT '<b>', colour FROM pet")
    assert "colour" in failed.error and "<b>'" not in failed._repr_html_() and failed.error in str(failed)
    with pytest.raises(ConfigError, match="Did you mean 'postgres'"):
        Text2SQL.from_files(pets, questions, dialect="postgre")


def test_spider_splits(spider):
    databases = [{problem.db_id for problem in split} for split in (spider.train, spider.valid, spider.test)]
    assert sum(map(len, databases)) == len(set.union(*databases))
    assert len(spider.test) == 972 and len(spider.train) + len(spider.valid) == 6904
    assert "158 more have no database" in repr(spider)
    assert list(spider.left_out()) == ["train-3153", "train-4513", "train-4514"]
    assert list(spider.mark_sql(spider.test[0], "SELECT 1")) == ["spider", "strict"]
    assert spider.mark_sql(spider.missing["test"][0], "SELECT 1") == {"spider": None, "strict": None}
    assert spider.facets(spider.test[0]) == {"hardness": "easy"}


def test_training_filters_cannot_name_a_dev_database(spider):
    task = spider.filtered(["college_2", "hr_1"], words=(5, 12))
    assert {p.db_id for p in task.train} == {"college_2", "hr_1"} and task.test == spider.test
    assert all(5 <= len(p.question.split()) <= 12 for p in task.train) and len(spider.train) > 6000
    with pytest.raises(ConfigError, match="Unknown training database 'concert_singer'"):
        spider.filtered(["hr_1", "concert_singer"])


def test_the_audit_of_spider_dev(spider):
    task = spider.fitted(None, {})
    task.train = task.valid = []
    kinds = Counter(finding.kind for finding in task.audit().findings if finding.split == "test")
    assert kinds["missing database"] == 62 and kinds["returns nothing"] == 49 and kinds["fails"] == 0


def test_bird_with_one_database(bird, data):
    assert len(bird.test) == 129 and len(Text2SQL.bird(data / "bird", "mini_dev").test) == 52
    assert bird.facets(bird.test[0]) == {"difficulty": "simple"} and bird.rules == ("bird", "strict")
    system, user = bird.fitted(None, Text2SQL.demo(prompt=RICH).prompt_settings()).messages(bird.test[0])
    assert "the name of the superhero" in system["content"] and bird.test[0].evidence in user["content"]
    with pytest.raises(DataError, match=r"train\.json beside train_databases.*resplit"):
        bird.trainable()
    task = bird.resplit(seed=1)
    golds = [set(map(gold_key, split)) for split in (task.train, task.valid, task.test)]
    assert all(golds) and sum(map(len, golds)) == len(set.union(*golds)) and "resplit" in repr(task)
    assert len(task.trainable()) + len(task.valid) + len(task.test) == 129


@pytest.mark.parametrize(
    ("benchmark", "file", "right"), [("spider", "codes_7b.txt", 832), ("bird", "codes_7b_with_evidence.json", 107)]
)
def test_published_predictions_get_their_official_scores(request, data, tmp_path, benchmark, file, right):
    task = request.getfixturevalue(benchmark)
    queries = task.read_predictions(data / "predictions" / f"{benchmark}_dev" / file)
    assert sum(task.mark_sql(p, queries[p.id], [benchmark])[benchmark] for p in task.test) == right
    task.write_predictions(tmp_path / file, {p.id: queries[p.id] for p in task.test})
    again = task.read_predictions(tmp_path / file)
    assert len(again) == len(queries) and all(again[p.id] == queries[p.id] for p in task.test)


def test_predictions_for_another_test_set_are_refused(spider, data, tmp_path):
    with pytest.raises(DataError, match="not for a question of this test set"):
        Text2SQL.bird(data / "bird", "mini_dev").read_predictions(
            data / "predictions/bird_dev/codes_7b_with_evidence.json"
        )
    (tmp_path / "short.txt").write_text("SELECT 1\n" * 972)
    with pytest.raises(DataError, match=r"972 queries .* 1034 questions"):
        spider.read_predictions(tmp_path / "short.txt")


def test_predictions_on_own_data(pets, tmp_path):
    task, path = Text2SQL.from_files(pets, QUESTIONS), tmp_path / "out"
    first, second = (problem.id for problem in task.test)
    task.write_predictions(path, {second: "SELECT\n'é'"})
    assert task.read_predictions(path) == {first: "", second: "SELECT\n'é'"}
    path.write_text("\r\nSELECT 2\tmain\r\n", encoding="utf-8-sig")
    assert task.read_predictions(path) == {first: "", second: "SELECT 2"}
    path.write_text(json.dumps({first: "SELECT 1"}))
    with pytest.raises(DataError, match=f"no query for 1 test problems, such as {second}"):
        task.read_predictions(path)


@pytest.mark.parametrize(
    "sql", ["SELECT 'a\n\tb''\r' -- it's\n, 2", "SELECT 4 /* a\n'b */\t- -1", "SELECT '--', '/*'\n, 3"]
)
def test_a_query_on_one_line_returns_the_same(pets, sql):
    assert not set(one_line(sql)) & set("\t\r\n") and run(one_line(sql), pets).rows == run(sql, pets).rows != []


@pytest.mark.parametrize(("benchmark", "where"), [("spider", "yale-lily.github.io"), ("bird", "download_bird")])
def test_missing_benchmarks_say_where_to_get_them(tmp_path, benchmark, where):
    with pytest.raises(DataError, match=f"dev.json beside .*{where}"):
        getattr(Text2SQL, benchmark)(tmp_path / "nothing")
    (tmp_path / "dev.json").write_text('[{"question": "One?"}]')
    with pytest.raises(DataError, match="must be a JSON list"):
        getattr(Text2SQL, benchmark)(tmp_path)


@pytest.fixture
def mirror(tmp_path, pets):
    "A local server with small archives laid out as BIRD's are."
    served = tmp_path / "served"
    served.mkdir()
    for part, folder, names in [("dev", "dev_20240627", "a"), ("train", "train", "bc")]:
        inner = io.BytesIO()
        with zipfile.ZipFile(inner, "w") as databases:
            for name in names:
                databases.write(pets, f"{part}_databases/{name}/{name}.sqlite")
                described = "original_column_name,column_name,column_description\r\nKG ,,\x95 weight\r\n"
                databases.writestr(f"{part}_databases/{name}/database_description/Pet.csv", described.encode("latin-1"))
        rows = [{"db_id": name, "question": "One?", "SQL": "SELECT 1"} for name in names]
        with zipfile.ZipFile(served / f"{part}.zip", "w") as archive:
            archive.writestr(f"{folder}/{part}.json", json.dumps(rows))
            archive.writestr(f"{folder}/{part}_databases.zip", inner.getvalue())
    (served / "minidev.zip").write_bytes((served / "dev.zip").read_bytes()[:200])
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_bird_downloads_in_one_call(mirror, tmp_path):
    root = tmp_path / "bird"
    for part in ("dev", "train"):
        Text2SQL.download_bird(root, part, url=mirror)
    task = Text2SQL.bird(Text2SQL.download_bird(root, "dev", url=f"{mirror}/not-asked-again"), prompt=RICH)
    assert [len(task.train), len(task.valid), len(task.test)] == [1, 1, 1]
    assert "weight" in task.messages(task.test[0])[0]["content"]
    for url in (mirror, f"{mirror}/gone"):
        with pytest.raises(DataError, match="Could not fetch"):
            Text2SQL.download_bird(root, "mini_dev", url=url)
    assert sorted(path.name for path in root.iterdir()) == ["dev", "train"] and not list(root.rglob("*.zip"))


def test_on_a_large_database_golds_are_only_started(pets, monkeypatch):
    slow = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    train = [{"question": "Slow?", "sql": slow}, {"question": "Broken?", "sql": "SELECT colour FROM pet"}]
    task = Text2SQL.from_files(pets, {"train": train, "valid": QUESTIONS, "test": QUESTIONS})
    small = task.fingerprint(task.test)
    for module in (grading, identity):
        monkeypatch.setattr(module, "LARGE_BYTES", 0)
    assert task.left_out() == {"q2": "The gold fails: no such column: colour"}
    assert task.fingerprint(task.test) == task.fingerprint(task.test) == small
    make_database(pets, "UPDATE pet SET kg = 32")
    assert task.fingerprint(task.test) != small

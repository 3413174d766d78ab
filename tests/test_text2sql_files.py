"""Users' tables and questions, as they are really saved."""

import datetime
import decimal
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sqlrl_lab.core.errors import DataError, LabError
from sqlrl_lab.sql.execute import run
from sqlrl_lab.tasks.text2sql.questions import read_questions
from sqlrl_lab.tasks.text2sql.tables import database_of
from sqlrl_lab.tasks.text2sql.task import Text2SQL

ROWS = [
    {"question": "Who, if anyone, is in Zürich?", "sql": 'SELECT "name"\nFROM pet', "evidence": "A city.", "weight": 2},
    {"question": "How many?", "sql": "SELECT count(*) FROM pet;", "evidence": None, "weight": 1},
]
FRAME = pd.DataFrame(ROWS)


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode(encoding))
    return path


def table(tmp_path, content, **options):
    result = run("SELECT * FROM t", database_of(write(tmp_path / "t.csv", content), **options))
    return list(result.columns), result.rows


@pytest.mark.parametrize(
    "content",
    [
        "name,kg,born\nZoë,1200.5,2024-01-31\nBo,-3,\n",
        "\ufeffname;kg;born\r\nZoë;1.200,50;31.01.2024\r\nBo;-3;\r\n;;\r\n",
        'Pets in 2024,,\n\nname, kg, born,\nZoë, "$1,200.50", 1/31/2024,\n\nBo, (3), N/A,\n',
        "sep=\t\nname\tkg\tborn\nZoë\t1 200.5\t31 Jan 2024\nBo\t\u22123\n",
        "name,kg,born\nZoë,1200.5,2024/1/31,\nBo,-3,NULL,\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert table(tmp_path, content) == (["name", "kg", "born"], [("Zoë", 1200.5, "2024-01-31"), ("Bo", -3, None)])


def test_codes_stay_text(tmp_path):
    row = ("01067", "+4930123", "12345678901234567890", "NA", "12E3", "1.2.3", "2024-01-31T08:00:00")
    assert table(tmp_path, "a,b,c,d,e,f,g\n" + ",".join(row))[1] == [row]


def test_an_unnamed_index_column_does_not_hide_the_header(tmp_path):
    assert table(tmp_path, ",kg\n0,5\n1,6\n") == (["column1", "kg"], [(0, 5), (1, 6)])
    assert table(tmp_path, "kg\n5\n6\n") == (["kg"], [(5,), (6,)])


def test_a_stray_word_among_numbers_is_named(tmp_path, caplog):
    assert table(tmp_path, "a,kg\nx,5\ny,about 6\nz,7\n")[1][1] == ("y", "about 6")
    assert "line 3 holds 'about 6'" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "value"),
    [
        ("a,b\nx,01/02/2024\n", {"dayfirst": True}, "2024-02-01"),
        ("a,b\nx,01/02/2024 1:05 PM\n", {"dayfirst": False}, "2024-01-02 13:05:00"),
        ("a;b\nx;1.234\n", {"decimal": ","}, 1234),
        ('a,b\nx,"1,234"\n', {"decimal": "."}, 1234),
    ],
)
def test_an_ambiguous_column_is_not_guessed(tmp_path, content, options, value):
    with pytest.raises(DataError, match=f"column 'b', line 2: .* Pass {next(iter(options))}="):
        table(tmp_path, content)
    assert table(tmp_path, content, **options)[1] == [("x", value)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: more cells"),
        ("a,b,c\n0,1,2,3\n4,5,6,7\n", "line 2: more cells"),
        ('a,b\n1,"open\n2,3\n', "Check the quotes"),
        ("a,A\n1,2\n", "duplicate column name"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: a row of totals"),
        ("\n", "is empty"),
    ],
)
def test_a_broken_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        table(tmp_path, content)


def test_parquet_keeps_its_types(tmp_path):
    columns = {
        "n": [1, None],
        "price": [decimal.Decimal("1.50"), None],
        "ok": [True, None],
        "day": [datetime.date(2024, 1, 31), None],
        "tags": [["é"], None],
        "kind": pa.array(["007", None]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "my [table]?.parquet")
    rows = run('SELECT * FROM "my [table]?"', database_of(tmp_path)).rows
    assert rows == [(1, 1.5, 1, "2024-01-31", '["é"]', "007"), (None,) * 6]
    with pytest.raises(DataError, match="as Parquet"):
        database_of(write(tmp_path / "bad.parquet", "not parquet"))


def test_a_folder_is_left_alone_and_its_questions_are_no_table(tmp_path):
    folder = tmp_path / "data #1?"
    write(folder / "pet.csv", "name\nRex\n")
    questions = write(folder / "questions.csv", FRAME.to_csv(index=False))
    task = Text2SQL.from_files(folder, questions)
    assert task.messages(task.test[0])[0]["content"].endswith("query.\npet(name)") and len(list(folder.iterdir())) == 2
    write(folder / "pet.csv", "name\nTom\n")
    task = Text2SQL.from_files(folder, questions)
    assert task.answer(task.test[0], "SELECT name FROM pet").rows == [("Tom",)]


def test_questions_read_the_same_from_every_source(tmp_path):
    from datasets import Dataset

    FRAME.to_parquet(tmp_path / "q.parquet")
    shouted = FRAME.rename(columns={"question": "Question ", "sql": "SQL"})
    sources = [
        FRAME,
        Dataset.from_list(ROWS),
        tmp_path / "q.parquet",
        write(tmp_path / "q.csv", FRAME.to_csv(index=False)),
        write(tmp_path / "excel.csv", "Our questions\n\n" + shouted.to_csv(sep=";").replace("\n", "\r\n"), "utf-8-sig"),
        write(tmp_path / "q.json", json.dumps(ROWS), "utf-8-sig"),
        write(tmp_path / "wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        str(write(tmp_path / "q.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS)))),
    ]
    expected = read_questions(ROWS, {})
    assert [(p.id, p.evidence, p.extra) for p in expected["train"]] == [
        ("q1", "A city.", {"weight": 2}),
        ("q2", "", {"weight": 1}),
    ]
    for source in sources:
        assert read_questions(source, {}) == expected, source


def test_other_column_names_and_taken_ones():
    [problem] = read_questions(
        [{"query": "Why?", "answer": "SELECT 1", "sql": "x", "ID": 7}], {"question": "query", "gold": "answer"}
    )["train"]
    assert (problem.id, problem.question, problem.gold, problem.extra) == ("7", "Why?", "SELECT 1", {"sql_column": "x"})


def test_given_splits_are_kept(tmp_path, capsys):
    from datasets import Dataset, DatasetDict

    database = write(tmp_path / "pet.csv", "name\nRex\n")
    parts = {name: [{"id": 0, "question": name, "sql": "SELECT 1"}] for name in ("train", "validation", "test")}
    for questions in [
        DatasetDict({name: Dataset.from_list(rows) for name, rows in parts.items()}),
        {name: write(tmp_path / f"{name}.json", json.dumps(rows)) for name, rows in parts.items()},
        [{**rows[0], "Split": name.title()} for name, rows in parts.items()],
    ]:
        task = Text2SQL.from_files(database, questions)
        problems = [*task.train, *task.valid, *task.test]
        assert [p.question for p in problems] == list(parts) and len({p.id for p in problems}) == 3
    assert task.audit().counts == {"overlap": 2} and not capsys.readouterr().out


def test_a_seeded_split_keeps_equal_golds_together_and_says_its_sizes(tmp_path, capsys):
    database = write(tmp_path / "pet.csv", "kg\n1\n")
    forms = ["SELECT kg FROM pet WHERE kg > {}", "select p.KG from pet as p where p.kg>{};"]
    rows = [{"question": f"{n} {i}?", "sql": form.format(n)} for n in range(50) for i, form in enumerate(forms)]
    first, again, other = (Text2SQL.from_files(database, rows, seed=seed) for seed in (0, 0, 1))
    assert "70 train, 10 valid, 20 test" in capsys.readouterr().out
    assert first.test == again.test != other.test
    assert set(pd.Series([p.question.split()[0] for p in first.test]).value_counts()) == {2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", "question,sql\nWho?,SELECT a, b FROM t\n", "line 2: more cells"),
        ("q.csv", "question,sql\nWho?,\n", "line 2 has no gold"),
        ("q.csv", "frage,sql\nWer?,SELECT 1\n", r"\['frage', 'sql'\] holds the question"),
        ("q.csv", "question,sql\nWer fährt?,SELECT 1\n", "not UTF-8"),
        ("q.csv", "question,sql,split\nWho?,SELECT 1,tset\n", "line 2 is in the split 'tset'"),
        ("q.json", '[{"question": "Who?",}]', "not valid JSON.*line 1"),
        ("q.json", '["Who?"]', "row 1 must be a record"),
        ("q.json", '{"train": "other.json"}', "must be a record"),
        ("q.json", "[]", "no questions"),
        ("q.xlsx", "", "Give a .csv"),
    ],
)
def test_broken_questions_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read_questions(write(tmp_path / name, content, "cp1252"), {})


def test_wrong_arguments_get_a_message(tmp_path):
    pets = write(tmp_path / "pets" / "pet.csv", "name\nRex\n")
    for database, questions, options, message in [
        (tmp_path / "none.sqlite", ROWS, {}, "no database at"),
        (write(tmp_path / "text.db", "words " * 50), ROWS, {}, "cannot be read as a SQLite"),
        (write(tmp_path / "empty.db", ""), ROWS, {}, "has no tables"),
        (tmp_path, ROWS, {}, "Found no tables"),
        (pets, tmp_path / "none.csv", {}, "Cannot read"),
        (pets, None, {}, "must be a record"),
        (pets, ROWS, {"columns": {"glod": "sql"}}, "Did you mean 'gold'"),
        (pets, ROWS, {"prompt": "Be brief. {question}"}, r"Prompt\(template="),
        (pets, [{**row, "db_id": name} for row, name in zip(ROWS, "ab")], {}, "several databases"),
    ]:
        with pytest.raises(LabError, match=message):
            Text2SQL.from_files(database, questions, **options)

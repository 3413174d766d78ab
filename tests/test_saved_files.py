"""Settings, benchmarks and dialogue files, as people, spreadsheets and Windows save them."""

import json

import pytest

import sqlrl_lab as lab
from sqlrl_lab.tasks.dialogue.cases import read_cases
from sqlrl_lab.tasks.dialogue.published import CIMA
from sqlrl_lab.tasks.dialogue.scenario import read_scenario
from sqlrl_lab.tasks.text2sql.benchmarks import read_descriptions, read_part
from sqlrl_lab.tasks.text2sql.questions import read_questions


@pytest.fixture
def saved(tmp_path, monkeypatch):
    "Writes a file into the working folder."

    def save(name, content, encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        lab.settings.cache_clear()
        return tmp_path / name

    monkeypatch.chdir(tmp_path)
    yield save
    lab.settings.cache_clear()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff[sqlrl_lab]\r\nmodel = org/name\r\nmax_rows = 7\r\n",
        "[sqlrl_lab]\nmodel = org/name  # for now\nmax_rows = 7 ; few\n",
        "[SQLRL-lab]\nModel = \"org/name\"\nmax_rows: '7'\nquery_timeout =\n",
    ],
)
def test_settings_read_the_same_however_they_were_typed(saved, content):
    saved("settings.ini", content)
    assert (lab.settings().model, lab.settings().max_rows, lab.settings().query_timeout) == ("org/name", 7, 5)


@pytest.mark.parametrize(
    ("content", "encoding", "said"),
    [
        ("[sqlrl_lab]\nmax_row = 7", "utf-8", "Did you mean 'max_rows'"),
        ("[sqlrl_lab]\nmax_rows = many", "utf-8", "max_rows='many'"),
        ("max_rows = 7", "utf-8", "no section headers"),
        ("[sqlrl_lab]\nmax_rows = 7", "utf-16", "UTF-8"),
    ],
)
def test_a_wrong_setting_names_its_file(saved, content, encoding, said):
    path = saved("settings.ini", content, encoding)
    with pytest.raises(lab.LabError, match=said) as caught:
        lab.settings()
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        'original_column_name,column_description\nkg,"weight, in kilos",stray\n,\n',
        "Our pets;\r\n\r\nOriginal Column Name;Column Description\r\nkg;weight, in kilos\r\n",
        "\ufeffcolumn_description \t original_column_name\nweight, in kilos\tKG\n",
    ],
)
def test_descriptions_read_the_same_however_they_were_saved(saved, content):
    assert read_descriptions(saved("pet.csv", content).parent) == {("pet", "kg"): "weight, in kilos"}


def test_descriptions_that_cannot_be_used_are_named(saved, caplog):
    assert read_descriptions(saved("pet.csv", "original_column_name\nkg\n", "utf-16").parent) == {}
    assert "pet.csv is not used" in caplog.text


def test_a_benchmark_row_without_its_question_is_named(saved):
    rows = [{"db_id": "pets", "question": text, "query": "SELECT 1"} for text in ("One?", None)]
    with pytest.raises(lab.LabError, match="entry 2 has no question"):
        read_part(saved("dev.json", json.dumps(rows)).parent, "spider", "dev")


def test_questions_from_a_spreadsheet_keep_their_numbers_and_pasted_queries(saved):
    path = saved("q.csv", "question;sql;weight;land\nA?;SELECT\xa0'a\xa0b';1.200,5;NA\nB?;SELECT 2;#N/A;NA\n")
    first, second = read_questions(path, {})["train"]
    assert first.gold == "SELECT 'a\xa0b'"
    assert [first.extra, second.extra] == [{"weight": 1200.5, "land": "NA"}, {"weight": None, "land": "NA"}]


def test_cases_take_any_line_ending_and_speakers_in_any_case(saved):
    said = [{"speaker": "SYS", "text": "Translate: cat"}, {"speaker": " Usr ", "text": "cane?"}]
    path = saved("cases.txt", 2 * (json.dumps({"sentence": "cat", "target": "gatto", "dialog": said}) + "\r"))
    assert [[turn.speaker for turn in case.recorded] for case in read_cases(CIMA, path)] == [["sys", "usr"]] * 2


@pytest.mark.parametrize(
    ("content", "said"),
    [("", "Scenario needs system.$"), ('[system]\nname = "A"\nbrief = "a"\nbreif = "b"', "no setting 'system.breif'")],
)
def test_a_scenario_says_which_key_is_wrong(saved, content, said):
    with pytest.raises(lab.LabError, match=said):
        read_scenario(saved("mine.toml", content))

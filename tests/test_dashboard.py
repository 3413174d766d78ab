"""The dashboard's Python side, and the report. `make test` runs this under ipywidgets 7.7.1 as well as 8."""

import json
import os
import re
import shutil
import sqlite3
import time
from contextlib import closing
from html.parser import HTMLParser
from types import SimpleNamespace

import ipywidgets
import pandas as pd
import pyarrow.parquet as pq
import pytest
from scripted import played, record, scripted_run, start

import sqlrl_lab as lab
from sqlrl_lab.cli import main
from sqlrl_lab.core import display
from sqlrl_lab.core.episodes import Action
from sqlrl_lab.runs import scan
from sqlrl_lab.runs.search import Filter
from sqlrl_lab.runs.sharing import shared_rollouts
from sqlrl_lab.runs.watch import Watch
from sqlrl_lab.runs.writer import Writer
from sqlrl_lab.views.board import Board, head, page


class Page(HTMLParser):
    "What a browser would make of some HTML: its text, its elements, and the changes that its links send."

    def __init__(self, html):
        super().__init__()
        self.html, self.text, self.elements = html, "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def having(self, name):
        return [found for _, found in self.elements if name in found.get("class", "").split()]

    def links(self, name):
        return [json.loads(found["data-go"]) for found in self.having(name)]


def look(board, **changes):
    board.go(changes)
    share = board.read_on(60)
    return Page("".join([head(board), *page(board, share)]))


def until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("It did not happen.")


def sql_reply(episode):
    gold = episode.problem.gold
    return [gold, f"SELECT * FROM ({gold}) LIMIT 0", "SELECT missing", gold][episode.sample]


@pytest.fixture(scope="module")
def task():
    return lab.Text2SQL.demo()


@pytest.fixture(scope="module")
def stored(task, tmp_path_factory):
    return scripted_run(tmp_path_factory.mktemp("runs") / "a b?#%[1]", task, sql_reply)


@pytest.fixture
def run(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / stored.name)


@pytest.fixture
def opened():
    dashboards = []
    yield lambda *args, **options: dashboards.append(lab.dashboard(*args, **options)) or dashboards[-1]
    for dashboard in dashboards:
        dashboard.close()


def click(dashboard, **changes):
    "Deliver a message as the widget's comm does."
    data = {"method": "custom", "content": {"go": changes}}
    dashboard._handle_msg({"content": {"data": data}, "buffers": []})
    return Page("".join(dashboard.regions))


def test_the_widget_goes_from_a_curve_to_a_differing_row(run, opened):
    assert ipywidgets.__version__.startswith(os.environ.get("EXPECTED_IPYWIDGETS", ""))
    dashboard = opened(run)
    assert "application/vnd.jupyter.widget-view+json" in dashboard._repr_mimebundle_()[0]
    curves = Page("".join(json.loads(json.dumps(dashboard.get_state()))["regions"]))
    click(dashboard, **json.loads(curves.having("plot")[0]["data-base"]), **curves.links("strip")[1])
    until(lambda: dashboard.share == 1)
    group = Page("".join(dashboard.regions))
    assert len(group.having("item")) == 3 and "step 2" in group.text and not group.having("differs")
    assert any(click(dashboard, **card).having("differs") for card in group.links("card"))


def test_a_bad_entry_is_explained_and_changes_nothing(run, opened):
    dashboard = opened(run)
    assert "valid integer" in click(dashboard, first="1.5").text and dashboard.board.view.first is None
    assert not click(dashboard, first="1").having("error")


def test_it_follows_a_run_from_before_its_start_and_through_a_resumption(task, tmp_path, opened, monkeypatch):
    monkeypatch.setattr("sqlrl_lab.views.dashboard.REST", 0)
    monkeypatch.setattr("sqlrl_lab.views.dashboard.LEAST_REST", 0.02)
    dashboard = opened(tmp_path / "later")
    assert "no run in" in dashboard.regions[-1]
    record(start(tmp_path / "later", task), task, 1, played(task, task.train[:1], sql_reply))
    until(lambda: "step 1 of 3" in dashboard.regions[0] and 'data-chart="Reward"' in dashboard.regions[-1])
    assert task.train[0].id in click(dashboard, tab="rollouts").text

    record(start(tmp_path / "later", task), task, 1, played(task, task.train[1:2], sql_reply))
    until(lambda: f"{task.train[1].id} " in click(dashboard, tab="rollouts").text)
    assert len(dashboard.board.watch.index.rows) == 4


@pytest.mark.parametrize(
    ("wanted", "where"),
    [
        ({"first": 2, "status": "error"}, "step >= 2 AND status = 'error'"),
        ({"last": 1, "low": 0.01, "high": 0.9}, "step <= 1 AND reward BETWEEN 0.01 AND 0.9"),
        ({"text": "limit 0"}, "reply LIKE '%LIMIT 0%'"),
        ({"text": "(select"}, "reply ILIKE '%(select%'"),
        ({"only": "solved", "facets": {"db_id": "demo", "shape": "seen"}}, "solved AND NOT lucky"),
        ({"problem": "train-1"}, "problem_id = 'train-1'"),
    ],
)
def test_filters_agree_with_sql(stored, wanted, where):
    watch, wanted = Watch(stored), Filter(**wanted)
    watch.advance(wanted, 60)
    found = watch.index.rows[watch.passing(wanted)][["step", "group", "sample"]]
    expected = lab.Run(stored).query(f'SELECT step, "group", sample FROM rollouts WHERE {where}')
    assert len(expected) and sorted(found.to_numpy().tolist()) == sorted(expected.to_numpy().tolist())


def test_opening_reads_no_rollouts_and_a_step_reads_only_its_own(stored, monkeypatch):
    read, real = [], scan.read_shard
    monkeypatch.setattr(scan, "read_shard", lambda path, columns: read.append(path.stem) or real(path, columns))
    board = Board(stored)
    assert "Reward" in page(board)[1] and not read
    look(board, tab="rollouts", step=2)
    assert read == ["0000002-0000002"]


def test_a_problem_is_followed_across_steps(stored):
    shown = look(Board(stored), tab="rollouts", problem="train-1")
    assert len(shown.having("item")) == 3 and len(shown.having("point")) == 6


def test_a_lucky_query_shows_its_witness(task, tmp_path):
    problem = next(p for p in task.train if task.score(p, p.gold.replace("LIKE '%", "LIKE '")).outcome.lucky)
    scripted_run(tmp_path, task, lambda _: problem.gold.replace("LIKE '%", "LIKE '"), 1, [problem])
    shown = look(Board(tmp_path), tab="rollouts", only="lucky")
    assert "Witness: " in shown.text and shown.having("differs") and shown.having("changed") and shown.having("kw")


def test_repair_shows_diffs_and_cleaning_shows_cells(tmp_path):
    repair, cleaning = lab.SQLRepair.demo(levels=["easy"]), lab.DataCleaning.demo()
    scripted_run(tmp_path / "r", repair, lambda e: repair.solution(e.problem)[0], 1, [repair.train[0]])
    assert look(Board(tmp_path / "r"), tab="rollouts").having("added")
    scripted_run(tmp_path / "c", cleaning, lambda e: cleaning.solution(e.problem)[len(e.steps)], 1, [cleaning.train[0]])
    assert any(
        tag == "td" for tag, a in look(Board(tmp_path / "c"), tab="rollouts").elements if a.get("class") == "good"
    )


def test_seeds_are_a_band_and_differences_are_listed(task, tmp_path):
    for beta, seed in [(0, 0), (0, 1), (0.1, 0)]:
        scripted_run(tmp_path / f"{beta}-{seed}", task, sql_reply, 2, task.train[seed : seed + 1], beta=beta, seed=seed)
    board = Board(tmp_path)
    shown = look(board)
    assert "beta=0 (2 runs" in shown.text and "algorithm.beta" in shown.text and "max_steps" not in shown.text
    assert "train-1" in look(board, tab="rollouts", run="0-1").text


def every_page(folder):
    board = Board(folder)
    pages = [look(board, tab=tab, more=True, shade=True) for tab in ("curves", "rollouts", "diagnosis")]
    return [*pages, Page(lab.report(folder, include_data=True).read_text(encoding="utf-8"))]


def test_an_empty_run_opens(task, tmp_path):
    start(tmp_path, task)
    assert all("step 0 of 3" in shown.text and not shown.having("error") for shown in every_page(tmp_path))


def test_a_killed_run_opens(run):
    (run / "metrics" / "0000003-0000003.json").unlink()
    (run / "rollouts" / ".0000004-0000004.parquet.ab12.draft").write_bytes(b"PAR1")
    assert all("step 2 of 3" in shown.text and not shown.having("error") for shown in every_page(run))


@pytest.mark.parametrize("name", ["metrics/0000002-0000002.json", "rollouts/0000003-0000003.parquet"])
@pytest.mark.parametrize("damage", ["cut", "absent"])
def test_a_partly_copied_run_says_so_until_it_is_whole(run, name, damage):
    whole = (run / name).read_bytes()
    (run / name).write_bytes(whole[: len(whole) // 2]) if damage == "cut" else (run / name).unlink()
    assert all("partly copied" in shown.text for shown in every_page(run)[1:])

    board = Board(run)
    assert look(board, tab="rollouts").having("item")
    (run / name).write_bytes(whole)
    assert board.refresh() and not look(board).having("error") and len(board.watch.index.rows) == 36


def test_what_is_not_a_run_is_refused(run, tmp_path, capsys):
    (run / "run.json").unlink()
    for wrong, cause in [(run, "partly copied"), (3, "Expected a run"), ([], "Give a run")]:
        with pytest.raises(lab.LabError, match=cause):
            lab.dashboard(wrong)
    assert main(["report", str(tmp_path / "nowhere")]) == 1 and "no run in" in capsys.readouterr().err


def test_shards_without_the_optional_columns_open(run, task):
    for path in sorted((run / "rollouts").iterdir())[:2]:
        rows = pq.ParquetFile(path).read().drop_columns(["question", "db_id"])
        with path.open("wb") as file:
            pq.write_table(rows, file)
    assert len(look(Board(run), tab="rollouts", text=task.train[0].question).having("item")) == 3
    assert len(lab.Run(run).rollouts()) == len(list(shared_rollouts(run))) == 36


def test_extreme_metrics_are_drawn(task, tmp_path):
    writer = start(tmp_path, task)
    for step, kl in enumerate([float("inf"), float("nan"), 1e30, -1e-30], 1):
        writer.add({"step": step, "kl": kl, "loss": -2.0, "entropy": 0, "tiny": 1e-12 * step, "note": "text"}, [], None)
    writer.flush()
    shown = every_page(tmp_path)[0]
    assert len(shown.having("chart")) == 4 and not re.search("nan|inf", shown.html)


ATTACK = "\"'><img src=x onerror=alert(1)></textarea></style>$x$"


class Hostile(lab.Task):
    train = (ATTACK,)

    def __init__(self):
        def paid(completions, **_):
            return [1.0] * len(completions)

        paid.__name__, self.rewards = ATTACK, [paid]

    def messages(self, problem):
        return [{"role": ATTACK, "content": problem}]

    def problem_id(self, problem):
        return ATTACK

    def facets(self, problem):
        return {ATTACK: ATTACK}

    def grade(self, problem, reply):
        blocks = [display.code(ATTACK, ATTACK, ATTACK), display.diff(ATTACK, "", ATTACK, "sql", turn=0)]
        blocks += [
            display.table(ATTACK, [ATTACK], [[ATTACK]], cells={(0, 0): ATTACK}),
            display.bars(ATTACK, {ATTACK: 1}),
        ]
        return lab.Outcome(False, ATTACK, answer=ATTACK, display=[display.text(ATTACK, ATTACK), *blocks])


def test_text_stays_text(tmp_path, opened):
    task, folder = Hostile(), tmp_path / "<img src=x>"
    writer = start(folder, task, name=ATTACK)
    record(writer, task, 1, played(task, task.train, lambda _: ATTACK), **{ATTACK: 1, f"rewards/{ATTACK}/mean": 1})
    dashboard = opened(folder, task)
    pages = [*every_page(folder), click(dashboard, play="send", reply=ATTACK), click(dashboard, tab=ATTACK)]
    pages += [
        click(dashboard, tab="rollouts", text=ATTACK, problem=ATTACK),
        Page(task.score(ATTACK, ATTACK)._repr_html_()),
    ]
    for shown in pages:
        assert "<img" in shown.text
        assert not any(tag in ("img", "script") or "onerror" in attributes for tag, attributes in shown.elements)


def test_the_report_is_one_file_that_fetches_nothing(run, tmp_path, capsys):
    assert main(["report", str(run), "--out", str(tmp_path / "sent.html")]) == 0
    shown = Page((tmp_path / "sent.html").read_text(encoding="utf-8"))
    assert capsys.readouterr().out.strip().endswith("sent.html") and shown.having("differs")
    assert not any({"src", "href", "xlink:href", "data-go"} & set(attributes) for _, attributes in shown.elements)
    assert str(tmp_path) not in shown.html and "url(" not in shown.html
    with pytest.raises(lab.LabError, match=r"end in \.html"):
        lab.report(run, run / "run.json")


def test_shared_files_hold_no_value_from_an_own_database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "clinic.sqlite")) as connection:
        connection.executescript("CREATE TABLE patient (name, age); INSERT INTO patient VALUES ('Quillon', 93817)")
    gold = "SELECT age FROM patient WHERE name = 'Quillon'"
    questions = {"train": pd.DataFrame({"question": ["How old is Quillon?"], "gold": [gold]})}
    task = lab.Text2SQL.from_files(tmp_path / "clinic.sqlite", questions, prompt=lab.Prompt(examples=2))
    replies = [gold, "SELECT * FROM patient", "SELECT json_extract('{}', name) FROM patient", "Quillon is 93817"]
    run = scripted_run(tmp_path / "run", task, lambda episode: replies[episode.sample], 1)
    header = json.loads((run / "run.json").read_text())
    header["config"]["task"]["notes"] = "Quillon is a name."

    for stated in (header, {name: value for name, value in header.items() if name != "private"}):
        (run / "run.json").write_text(json.dumps(stated))
        shared = lab.report(run).read_text(encoding="utf-8") + str(list(shared_rollouts(run)))
        assert "Quillon" not in shared and "93817" not in shared and "mismatch" in shared
    assert main(["report", str(run), "--include-data"]) == 0
    assert "93817" in (run / "report.html").read_text(encoding="utf-8")


def test_one_private_block_blanks_its_rollout(tmp_path):
    class Leaky(Hostile):
        def grade(self, problem, reply):
            return lab.Outcome(True, display=[display.text("Row", "Quillon", private=True)])

    run = scripted_run(tmp_path, Leaky(), lambda _: "Quillon", 1)
    assert "Quillon" not in lab.report(run).read_text(encoding="utf-8") + str(list(shared_rollouts(run)))


def test_a_private_setting_does_not_name_an_arm_in_the_report(tmp_path):
    for name, notes in [("a", "Quillon"), ("b", "")]:
        config = {"algorithm": {"name": "GRPO", "max_steps": 1}, "task": {"train": {"prompt": {"notes": notes}}}}
        Writer(tmp_path / name, config, private=True).add({"step": 1, "reward": 1.0}, [], None)
    assert "Quillon" not in lab.report(tmp_path).read_text(encoding="utf-8")
    assert "notes=Quillon" in lab.report(tmp_path, include_data=True).read_text(encoding="utf-8")


def test_every_page_says_who_judged(tmp_path, opened):
    config = {"algorithm": {"name": "REINFORCE", "max_steps": 1}, "task": {"train": {"judged by": "unchecked critic"}}}
    Writer(tmp_path, config).add({"step": 1, "reward": 1.0}, [], None)
    assert all("Judged by: unchecked critic" in shown.text for shown in every_page(tmp_path))
    assert "Judged by: a simulation" in click(opened(task=lab.Dialogue.demo())).text


def test_the_test_figure_says_what_was_evaluated(run, task):
    report = lab.evaluate(Says(Action("SELECT 1")), task, limit=2, samples=2, progress=False)
    report.save(run / "reports" / "0000003-test-000000.parquet")
    assert "demo, test, 2 samples" in look(Board(run)).text


class Says:
    def __init__(self, action):
        self.action = action

    def act(self, conversations, sampling, seeds):
        return [self.action]


def test_the_playground_scores_typed_and_sampled_answers(task, opened):
    dashboard = opened(task=task, policy=Says(Action("SELECT count(*) FROM customers")))
    assert click(dashboard, play="pick", place="5").text.count(task.test[5].question) == 2
    assert click(dashboard, play="send", reply=task.test[5].gold).having("solved")
    assert len(click(dashboard, play="sample").having("card")) == 2
    assert "0 to 299" in click(dashboard, play="pick", place="300").text

    click(dashboard, play="pose", question="How many customers?", gold="")
    unscored = click(dashboard, play="sample")
    assert "count(*)" in unscored.text and "Rows" in unscored.text and not unscored.having("card")
    click(dashboard, play="pose", question="How many customers?", gold="SELECT count(id) FROM customers")
    assert click(dashboard, play="sample").having("solved")


def test_the_playground_waits_for_a_running_cell(task, opened, monkeypatch):
    shell = SimpleNamespace(displayhook=SimpleNamespace(exec_result=object()))
    monkeypatch.setattr("sqlrl_lab.views.dashboard.get_ipython", lambda: shell)
    dashboard = opened(task=task)
    assert "A cell is running" in click(dashboard, play="send", reply="SELECT 1").text
    assert not dashboard.board.ground.attempts


def test_an_environment_is_played_by_hand(opened):
    task = lab.DataCleaning.demo()
    dashboard = opened(task=task)
    assert "fix(" in Page(dashboard.regions[-1]).text and "no policy" in click(dashboard, play="turn").text
    shown = [click(dashboard, play="send", reply=call) for call in task.solution(task.test[0])]
    assert not shown[0].having("card") and shown[-1].having("solved")


def test_a_planners_choices_are_shown_at_their_turn(opened):
    task = lab.Dialogue.demo()
    dashboard = opened(task=task, policy=Says(Action("inquire", choices={"agree": 0.25, "inquire": 0.75})))
    click(dashboard, play="turn")
    assert click(dashboard, play="turn").text.count("inquire75%agree25%") == 2

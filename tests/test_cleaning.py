import copy
import csv
import dataclasses
import pickle
from collections import Counter
from random import Random

import cleaning_reader
import pytest

import sqlrl_lab as lab
from sqlrl_lab.core.display import to_html
from sqlrl_lab.core.episodes import Action, Sampling
from sqlrl_lab.core.task import replay, score_episodes
from sqlrl_lab.core.tools import call_text
from sqlrl_lab.tasks.cleaning.problems import Issue
from sqlrl_lab.tasks.cleaning.tables import KINDS
from sqlrl_lab.training.rollout import rollout

TASK = lab.DataCleaning()
SHAPES = {
    "published": ({}, 400),
    "demo": ({"rows": 4, "columns": 3, "issues": 1, "budget": 3}, 400),
    "crowded": ({"rows": 8, "issues": 8}, 400),
    "no call to spare": ({"rows": 4, "columns": 3, "issues": 3, "budget": 3}, 200),
    "one row": ({"rows": 1}, 100),
    "only copies": ({"rows": 6, "issues": 3, "columns": 1, "kinds": ["duplicate_row"]}, 100),
    "named columns": ({"columns": ["email", "shipped", "manager", "net"]}, 100),
    "long": ({"rows": 300}, 4),
}


def having(kind, lost=None):
    "A problem, and an issue of that kind in it."
    pairs = ((p, i) for p in TASK.test for i in p.issues if i.kind == kind)
    return next((p, i) for p, i in pairs if lost is None or lost == ("" in i.right.values()))


def total(problem, *replies):
    return TASK.score(problem, *replies, "submit()").total


def sound_row(problem):
    used = {at for issue in problem.issues for at in (issue.row, issue.repeats)}
    return next(at for at in problem.rows if at not in used)


@pytest.mark.parametrize("name", SHAPES)
def test_the_reference_solver_and_a_reader_of_the_prompt_both_earn_full_reward(name):
    shape, count = SHAPES[name]
    task = lab.DataCleaning(**shape)
    for problem in task.problems(range(count)):
        solution = task.solution(problem)
        score = task.score(problem, *solution)
        assert score.solved and score.total == 1 and len(solution) <= problem.budget
        assert len(problem.rows) == shape.get("rows", len(problem.rows))
        assert len(problem.issues) == shape.get("issues", len(problem.issues))

        # It also shows that no dirty cell is unlisted: the reader would mend it, and be charged for damage.
        env = task.env(problem)
        for call in cleaning_reader.calls(env.reset()[1]["content"]):
            assert env.call(*call) == "Done."
        assert env.outcome().solved, problem.id


def test_all_kinds_come_and_none_starts_as_it_should_end():
    problems = TASK.test[:40]
    assert {issue.kind for problem in problems for issue in problem.issues} == set(KINDS)
    for problem in problems:
        assert all(problem.rows[i.row][name] != right for i in problem.issues for name, right in i.right.items())
        assert total(problem) == 0


def test_a_seed_decides_a_problem_and_splits_share_none():
    task = lab.DataCleaning.demo()
    assert task.test[7] == lab.DataCleaning.demo().test[7]
    texts = [task.messages(p)[1]["content"] for p in (*task.train[:800], *task.valid, *task.test)]
    assert len(set(texts)) == len(texts)
    assert task.fingerprint(task.test[:4]) != TASK.fingerprint(TASK.test[:4])


def test_parallel_episodes_of_one_problem_stay_apart():
    problem = TASK.test[0]
    before, (first, second) = copy.deepcopy(problem), (TASK.env(problem), TASK.env(problem))
    for reply in TASK.solution(problem):
        first.step(reply)
    assert first.outcome().solved and second.step("submit()").outcome.details["share_fixed"] == 0
    assert problem == before


@pytest.mark.parametrize(
    "kind, lost, invented",
    [
        ("bad_email", True, "ann1@example.com"),
        ("bad_email", False, "someone@example.com"),
        ("bad_phone", True, "555-0100"),
        ("impossible_date", True, "2021-02-28"),
        ("outlier", True, "5"),
        ("out_of_range", True, "5"),
        ("missing_value", False, "1"),
        ("wrong_sign", False, ""),
    ],
)
def test_an_invented_value_earns_nothing(kind, lost, invented):
    problem, issue = having(kind, lost)
    [(name, right)] = issue.right.items()
    assert total(problem, call_text("fix", issue.row, name, invented)) == 0
    assert total(problem, call_text("fix", issue.row, name, right)) == 1 / len(problem.issues)


def test_only_the_final_state_counts():
    problem, issue = having("spelling")
    [(name, right)], good = issue.right.items(), sound_row(problem)
    mend = call_text("fix", issue.row, name, right)
    assert total(problem, mend, call_text("fix", issue.row, name, "spoilt again")) == 0
    assert total(problem, mend, call_text("delete", issue.row)) == -0.05
    assert total(problem, mend, mend) == total(problem, mend)
    assert (
        total(problem, call_text("fix", good, name, "x"), call_text("fix", good, name, problem.rows[good][name])) == 0
    )


def test_half_a_swap_is_no_fix():
    problem, issue = having("dates_out_of_order")
    first, second = (call_text("fix", issue.row, *cell) for cell in issue.right.items())
    assert total(problem, first) == 0 < total(problem, first, second)


def test_either_copy_may_go_but_not_both():
    problem, issue = having("duplicate_row")
    early, late = (call_text("delete", at) for at in (issue.repeats, issue.row))
    assert total(problem, early) == total(problem, late) == 1 / len(problem.issues)
    assert total(problem, early, late) < 0


def test_deleting_keeps_the_row_numbers():
    problem = TASK.test[1]
    good = sound_row(problem)
    assert good < problem.issues[-1].row
    assert total(problem, call_text("delete", good), *TASK.solution(problem)) == 0.95
    env = TASK.env(problem)
    assert [env.call("delete", {"row": good}) for _ in range(2)] == ["Done.", "Error: There is no such row."]


def test_damage_scores_below_doing_nothing():
    problem = TASK.test[0]
    wrecked = [call_text("delete", at) for at in problem.rows]
    assert total(problem, *wrecked) < total(problem, call_text("delete", sound_row(problem))) < total(problem) == 0


def test_only_a_solved_table_scores_one():
    random = Random(0)
    for problem in TASK.test[:40]:
        calls = [call for call in TASK.solution(problem)[:-1] if random.random() < 0.95]
        calls += [call_text("delete", sound_row(problem))] * random.randint(0, 1)
        score = TASK.score(problem, *calls, "submit()")
        assert score.total <= 1 and (score.total == 1) == score.solved


@pytest.mark.parametrize("value", ['"); delete(1); ("', "a\ndelete(1)", "a|b, c", "\\", " ", "<script>", "Zoë\u2028"])
def test_a_value_stays_a_value(value):
    problem = TASK.test[0]
    env = TASK.env(problem)
    env.step(call_text("fix", 2, "name", value))
    assert env.calls == 1 and env.edits == {2: {**problem.rows[2], "name": value}}
    assert len(env.call("inspect", {"column": "name"}).splitlines()) == 1
    assert "<script>" not in to_html(env.outcome().display)


def test_no_answer_depends_on_the_key():
    problem = TASK.test[2]
    other = dataclasses.replace(problem, issues=[Issue("spelling", 1, {"id": "?"})] * len(problem.issues))
    replies = [call_text("inspect", name) for name in problem.rules]
    replies += [*TASK.solution(problem)[:-1], *replies, "submit()"]
    right, wrong = (replay(TASK, p, replies) for p in (problem, other))
    assert right.outcome.solved and not wrong.outcome.solved
    assert right.messages == wrong.messages and not any(step.reward for step in right.steps)


def test_inspect_shows_the_table_as_it_stands():
    problem, issue = having("date_format")
    [(name, right)], env = issue.right.items(), TASK.env(problem)
    assert f"(row {issue.row})" in env.call("inspect", {"column": name})
    env.call("fix", {"row": issue.row, "column": name, "value": right})
    assert f"(row {issue.row})" not in env.call("inspect", {"column": name})


@pytest.mark.parametrize(
    "reply",
    [
        "hello",
        "fix(1)",
        'fix(0, "name", "x")',
        'fix(1, "nam", "x")',
        "delete(99)",
        "drop()",
        'fix(1, "name", "\\ud800")',
    ],
)
def test_a_bad_call_costs_a_step_and_changes_nothing(reply):
    env = TASK.env(TASK.test[0])
    [answer] = env.step(reply).observation
    assert answer["content"].startswith("Error") and env.calls == 1 and not env.edits


def test_an_empty_budget_submits():
    problem = TASK.test[0]
    first = TASK.solution(problem)[0]
    episode = replay(TASK, problem, [first] * 99)
    assert len(episode.steps) == problem.budget and episode.outcome.details["share_fixed"] == 1 / 6


def test_an_episode_that_outgrows_the_context_is_graded_on_its_table():
    problem = TASK.test[0]

    class Cramped:
        def act(self, conversations, sampling, seeds):
            harm = Action(call_text("delete", sound_row(problem)))
            return [harm if len(conversation) == 2 else Action("", finish="overflow") for conversation in conversations]

    [episode] = rollout(Cramped(), TASK, [problem], Sampling())
    score_episodes(TASK, [episode], TASK.rewards)
    assert episode.outcome.status == "overflow" and episode.score.total == -0.05


def test_the_display_follows_the_calls():
    problem, issue = having("stray_spaces")
    [(name, right)], good = issue.right.items(), sound_row(problem)
    both = call_text("fix", issue.row, name, right) + "\n" + call_text("delete", good)
    outcome = replay(TASK, problem, [call_text("inspect", name), both, "submit()"]).outcome
    blocks = list(pickle.loads(pickle.dumps(outcome)).display)
    missed = sum(len(other.right) or 1 for other in problem.issues) - 1
    assert [block.turn for block in blocks] == [1, 1, None]
    assert Counter(mark for *_, mark in blocks[0].cells) == {"good": 1, "missed": missed}
    marked = {mark: blocks[1].rows[row][column] for row, column, mark in blocks[1].cells}
    assert (marked["good"], marked["bad"]) == (right, f"{good} (deleted)")


def test_the_report_is_by_table():
    class ContactsOnly:
        def act(self, conversations, sampling, seeds):
            texts = [conversation[1]["content"] for conversation in conversations]
            calls = [cleaning_reader.calls(text) if "customer_contacts" in text else [] for text in texts]
            return [Action("\n".join([*(call_text(n, **a) for n, a in some), "submit()"])) for some in calls]

    report = lab.evaluate(ContactsOnly(), lab.DataCleaning.demo(), progress=False)
    assert report.accuracy == report.figures["score"].value == 0.25
    assert report.figures["score: customer_contacts"].value == 1 and report.figures["score: sales_records"].value == 0
    assert "table: employee_records" in repr(report)


@pytest.mark.parametrize(
    "shape, message",
    [
        ({"tables": ["sales"]}, "Unknown table"),
        ({"kinds": ["speling"]}, "Did you mean 'spelling'"),
        ({"columns": ["totl"]}, "Did you mean 'total'"),
        ({"kinds": ["bad_phone"]}, "sales_records can have only"),
        ({"rows": 1, "kinds": ["duplicate_row"]}, "needs rows=2"),
        ({"budget": 10}, "needs budget=24"),
        ({"rows": 10**9}, "10000"),
        ({"row": 4}, "Did you mean 'rows'"),
    ],
)
def test_a_shape_that_cannot_be_played_is_refused(shape, message):
    with pytest.raises(lab.LabError, match=message):
        lab.DataCleaning(**shape)


DIRTY = 'name,kg,town\n Rex,31,Oslo\nTom,4 kg,"Bergen, N"\nKit,3,\nBo,9,Oslo\n'
CLEAN = 'name,kg,town\nRex,31,Oslo\nTom,4,"Bergen, N"\nKit,3,\nBo,9,Oslo\n'


def own(folder, dirty=DIRTY, clean=CLEAN, **options):
    for name, content in {"dirty #1?.csv": dirty, "clean 100%.csv": clean}.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return lab.DataCleaning.from_files(folder / "dirty #1?.csv", folder / "clean 100%.csv", **options)


@pytest.mark.parametrize(
    "clean",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Our pets;;\n\nName;Weight;town\nRex;31;Oslo\nTom;4;Bergen, N\n;;\nKit;3\nBo;9;Oslo",
        'name, kg, town\nRex, 31, Oslo\nTom, 4, "Bergen, N"\nKit, 3, \nBo, 9, Oslo\n',
        'town,name,kg\nOslo,Rex,31\n"Bergen, N",Tom,4\n,Kit,3\nOslo,Bo,9\n',
        'Place,Pet,Weight\nOslo,Rex,31\n"Bergen, N",Tom,4\n,Kit,3\nOslo,Bo,9\n',
    ],
)
def test_own_files_as_people_save_them(tmp_path, clean):
    task = own(tmp_path, clean=clean, rules={"kg": "a bare number"})
    [problem] = task.test
    assert task.solution(problem) == ['fix(1, "name", "Rex")', 'fix(2, "kg", "4")', "submit()"]
    assert "kg: a bare number" in task.messages(problem)[1]["content"]
    score = task.score(problem, *task.solution(problem))
    assert score.total == 1 and task.private and all(block.private for block in score.outcome.display)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"clean": CLEAN + "Ash,2,Oslo\n"}, "must match row for row"),
        ({"clean": DIRTY}, "nothing to clean"),
        ({"dirty": "a,b\n1,X\n2,Y\n3,Z\n4,?\n", "clean": "a,b\n4,w\n3,z\n2,y\n1,x\n"}, "different orders"),
        ({"dirty": DIRTY.replace("town", "kg")}, "more than one column named 'kg'"),
        ({"dirty": DIRTY.replace("Bo", "Bø").encode("cp1252")}, "not UTF-8"),
        ({"dirty": ""}, "is empty"),
        ({"dirty": "name,kg,town\n"}, "no rows"),
        ({"dirty": "name\nZoe\u0308\n", "clean": "name\nZoë\n"}, "nothing to clean"),
        ({"rules": {"kgs": "a number"}}, "Did you mean 'kg'"),
        ({"rows": 0}, "rows must be"),
    ],
)
def test_own_files_that_cannot_be_used(tmp_path, options, message):
    with pytest.raises(lab.LabError, match=message):
        own(tmp_path, **options)


def test_rows_that_are_out_of_step_in_a_part_of_the_file_are_refused(tmp_path):
    rows = ["name,kg\n", *(f"pet {n},{n}\n" for n in range(1, 101))]
    with pytest.raises(lab.LabError, match="different orders, first at row 91"):
        own(tmp_path, "".join(rows), "".join([*rows[:90], *rows[91:], "Ash,2\n"]))


def test_a_cell_cannot_pass_for_a_row(tmp_path):
    task = own(tmp_path, DIRTY.replace("Kit", '"Kit|1|x\n9|Fake"'))
    assert '\n3|"Kit|1|x\\n9|Fake"|3|\n' in task.messages(task.test[0])[1]["content"]


@pytest.mark.parametrize("name, wrong", [("hospital", 509), ("beers", 4362)])
def test_the_raha_tables(data, name, wrong):
    folder = data / "cleaning" / name
    task = lab.DataCleaning.from_files(folder / "dirty.csv", folder / "clean.csv")
    problems = [*task.train, *task.valid, *task.test]
    assert sum(len(problem.issues) for problem in problems) == wrong
    assert len({problem.id for problem in problems}) == len(problems)
    with (folder / "clean.csv").open(newline="", encoding="utf-8") as file:
        clean = list(csv.reader(file))
    for problem in problems:
        env, first = task.env(problem), int(problem.id.split("-")[1])
        assert task.step([env], ["\n".join(task.solution(problem))])[0].outcome.solved
        assert [list(row.values()) for row in {**problem.rows, **env.edits}.values()] == clean[first : first + 10]

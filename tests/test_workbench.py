"""The public calls, end to end on tiny models."""

import json
import math
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from scipy.stats import binomtest
from toys import Letters, tiny_policy, user
from transformers import AutoModelForCausalLM

import sqlrl_lab as lab
from sqlrl_lab.cli import main
from sqlrl_lab.core.behaviour import behaviour
from sqlrl_lab.core.episodes import Action
from sqlrl_lab.models.tiny import tiny_model
from sqlrl_lab.runs.statistics import paired, proportion


class Scripted:
    "An actor that says what `reply(question, seed)` returns; None is an outage."

    def __init__(self, reply):
        self.reply = reply

    def act(self, conversations, sampling, seeds):
        replies = [self.reply(c[-1]["content"], seed) for c, seed in zip(conversations, seeds)]
        return [Action("", finish="failed") if reply is None else Action(reply) for reply in replies]


def test_a_run_answers_in_a_fresh_process_with_the_prompt_it_learnt(tmp_path):
    task = lab.Text2SQL.demo(prompt=lab.Prompt(schema="none", template="Q: {question}"))
    problem = min(task.train, key=lambda p: len(p.gold))
    task.train, policy = [problem], tiny_policy(lora=False)
    lab.train(policy, task, lab.SFT(max_steps=40, learning_rate=1e-2), tmp_path, progress=False)
    code = "import sys, sqlrl_lab as lab; print(lab.ask(sys.argv[1], lab.Text2SQL.demo(), sys.argv[2]).sql)"
    shown = subprocess.run([sys.executable, "-c", code, tmp_path, problem.question], capture_output=True, text=True)
    assert shown.stdout.strip() == problem.gold, shown.stderr
    assert lab.ask(policy, lab.Text2SQL.demo(prompt=lab.Prompt()), problem.question).sql != problem.gold


@pytest.mark.parametrize(("lora", "loader"), [(True, AutoPeftModelForCausalLM), (False, AutoModelForCausalLM)])
def test_checkpoints_load_with_plain_libraries(lora, loader, tmp_path):
    policy, ids = tiny_policy(lora=lora), torch.tensor([[5, 6, 7]])
    run = lab.train(policy, Letters(), lab.SFT(max_steps=2, learning_rate=1e-2), tmp_path, progress=False)
    torch.testing.assert_close(loader.from_pretrained(run.checkpoints[-1].path)(ids).logits, policy.model(ids).logits)
    for source in (run, run.checkpoints[-1].path):
        assert lab.Policy.load(source, device="cpu").fingerprint() == policy.fingerprint()
    assert lab.Policy.load(run, checkpoint=0, device="cpu").fingerprint() == tiny_policy(lora=lora).fingerprint()
    torch.testing.assert_close(
        lab.Policy.load(run, lora=False, device="cpu").model(ids).logits, policy.model(ids).logits
    )


def test_a_copy_shares_frozen_weights_and_trains_apart(tmp_path):
    policy = tiny_policy()
    twin, start = policy.copy(), policy.fingerprint()
    lab.train(twin, Letters(), lab.SFT(max_steps=1), tmp_path, progress=False)
    assert policy.fingerprint() == start != twin.fingerprint() and policy.run is None
    assert twin.network.get_input_embeddings().weight is policy.network.get_input_embeddings().weight


def test_models_without_a_template_or_a_system_role(tmp_path):
    folder, messages = (
        shutil.copytree(tiny_model(), tmp_path / "model"),
        [{"role": "system", "content": "A"}, *user("B")],
    )
    refusing = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}[{{ m.content }}]{% endfor %}"
    for template, expected in [(refusing, "[A\n\nB]"), (None, "A\nB\n")]:
        (folder / "chat_template.jinja").write_text(template) if template else (folder / "chat_template.jinja").unlink()
        policy = lab.Policy.load(folder)
        assert policy.tokenizer.decode(policy.chat.encode([messages])[0]) == expected


def test_pass_at_k_voting_and_outages():
    task = lab.Text2SQL.demo()
    task.test = task.test[:30]
    golds = {p.question: p.gold for p in task.test}

    def reply(question, seed):
        return None if question == task.test[0].question else [golds[question], f"SELECT -{seed}", "oops"][seed % 3]

    report = lab.evaluate(Scripted(reply), task, samples=6)
    right = (
        report.rows.assign(right=report.rows.answer == report.rows.gold).groupby("problem_id", sort=False).right.sum()
    )
    right = right.to_numpy()[1:]
    assert report.estimate().count == 29 and "6 answers could not be graded" in repr(report)
    assert report.accuracy == pytest.approx(right.mean() / 6) and report.pass_at(6).value == (right > 0).mean()
    assert report.pass_at(2).value == pytest.approx(np.mean([1 - math.comb(6 - c, 2) / 15 for c in right]))
    assert (right >= 2).mean() <= report.voted().value <= (right > 0).mean()


def test_intervals_against_scipy_and_by_coverage():
    for right, count in [(0, 10), (7, 40), (300, 300)]:
        found, wanted = (
            proportion([1] * right + [0] * (count - right)),
            binomtest(right, count).proportion_ci(method="wilson"),
        )
        assert (found.low, found.high) == pytest.approx(tuple(wanted), abs=1e-9)
    changes = np.random.default_rng(0).choice([-1, 0, 1], (2000, 150), p=[0.04, 0.84, 0.12])
    estimates = [paired(change < 0, change > 0) for change in changes]
    assert 0.935 < np.mean([e.low <= 0.08 <= e.high for e in estimates]) < 0.97


def test_compare_sorts_runs_into_arms_and_warns_of_other_starts(tmp_path):
    def run(rate, seed, **policy):
        grpo = lab.GRPO(max_steps=4, learning_rate=rate, seed=seed, max_completion_length=1)
        return lab.train(tiny_policy(**policy), Letters(), grpo, tmp_path / f"{rate}-{seed}", progress=False)

    runs = [run(rate, seed) for rate in (1e-6, 1e-2) for seed in (0, 1)]
    with pytest.raises(lab.LabError, match=r"lab\.evaluate\(run, task\)"):
        lab.compare(runs)
    accuracies = np.reshape([lab.evaluate(run, Letters()).accuracy for run in runs], (2, 2))
    with warnings.catch_warnings(action="error"):
        table = lab.compare(runs).table
    assert table.index.tolist() == ["learning_rate=1e-06", "learning_rate=0.01"]
    np.testing.assert_allclose(table[["accuracy", "std"]].T, [accuracies.mean(1), accuracies.std(1, ddof=1)], atol=1e-9)
    assert table.difference.iloc[1] == pytest.approx(np.diff(accuracies.mean(1))[0])
    lab.evaluate(other := run(0.5, 0, lora=lab.LoRA(seed=9)), Letters())
    with pytest.warns(UserWarning, match="same weights"):
        assert "<script>" not in lab.compare({"<script>$x": runs[:2], "other": other})._repr_html_()


def test_rescoring_with_the_same_rewards_gives_the_stored_ones(tmp_path):
    def length(completion_ids, question, **_):
        return [sum(ids) / len(text) for ids, text in zip(completion_ids, question)]

    task, grpo = lab.Text2SQL.demo(), lab.GRPO(max_steps=2, prompts_per_step=2, max_completion_length=5)
    run = lab.train(tiny_policy(), task, grpo, tmp_path, [*task.rewards, length], progress=False)
    rows = lab.rescore(run, task, [*task.rewards, length])
    assert len(rows) == 32 and rows.new_reward.tolist() == rows.reward.tolist() == rows["rewards/length"].tolist()


def test_a_reward_is_known_by_what_it_does():
    def defined(code):
        exec(code, names := {"__name__": "__main__"})
        return behaviour(names["mine"])

    code = (
        "LIMIT, log = 40, []\ndef short(t): return len(t.split()) < LIMIT\ndef mine(xs): return [short(x) for x in xs]"
    )
    assert (
        defined(code)
        == defined(f"\n# a comment\n{code}")
        == defined(code.replace("[]", "[1]"))
        == defined(f"split = 1\n{code}")
    )
    assert len({json.dumps(defined(c)) for c in (code, code.replace("40", "50"), code.replace("<", "<="))}) == 3
    judged = [
        lab.rewards.reasoning_sql(lab.rewards.judge(lab.Endpoint(name, "http://127.0.0.1:9/v1"))) for name in "aab"
    ]
    assert behaviour(judged[0]) == behaviour(judged[1]) != behaviour(judged[2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lab.GRPO(learning_rat=1), "Did you mean 'learning_rate'"),
        (lambda: lab.GRPO(num_generations=1), "greater than or equal to 2"),
        (lambda: lab.train(tiny_policy(), Letters(), lab.GRPO), r"lab.GRPO\(\)"),
        (lambda: lab.train(tiny_policy(), lab.Task(), lab.SFT()), "nothing to train on"),
        (lambda: lab.train(tiny_policy(), Letters(), lab.GRPO(reward_weights=[1, 2])), "2 reward weights for 1"),
        (lambda: lab.train(tiny_policy(max_position_embeddings=8), Letters(), lab.SFT()), "context"),
        (lambda: lab.evaluate(tiny_policy(), lab.Task()), "test split is empty"),
        (lambda: lab.evaluate(tiny_policy(), Letters(), "dev"), "Unknown split"),
        (lambda: lab.Policy.load("runs/no/such/run"), "no such folder"),
        (lambda: lab.Policy.load(tiny_model(), checkpoint="best"), "needs a run folder"),
        (lambda: lab.recipe("grpo-brid"), "Did you mean 'grpo-bird'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lab.LabError, match=message):
        call()


def test_the_command_scores_as_the_official_evaluators_do(data, capsys):
    predictions = sorted((data / "predictions" / "spider_dev").glob("codes_7b*.txt"))[0]
    assert main(["score", str(predictions), "--spider", str(data / "spider")]) == 0
    header, overall, easy, *_ = capsys.readouterr().out.splitlines()[1:]
    assert (
        header.split()[1] == "spider" and overall.split()[:3] == ["all", "972", f"{832 / 972:.1%}"] and "easy" in easy
    )


def test_the_command_trains_on_bird_and_writes_official_predictions(data, tmp_path, capsys):
    bird = ["--bird", str(data / "bird")]
    assert main(["train", "grpo-bird", "--size", "smoke", "--out", str(tmp_path), *bird]) == 0
    assert "resplit" in capsys.readouterr().out
    task = lab.Text2SQL.bird(data / "bird")
    golds = {problem.question: problem.gold for problem in task.test}
    report = lab.evaluate(Scripted(lambda text, _: next(golds[q] for q in golds if text.endswith(q))), task)
    task.write_predictions(tmp_path / "predictions.json", report.predictions())
    assert report.rules[0] == "bird" and lab.score(task, tmp_path / "predictions.json").accuracy == report.accuracy == 1


def test_compare_keeps_other_starts_and_other_questions_apart(tmp_path):
    sft, task = lab.SFT(max_steps=1), Letters()
    runs = [lab.train(tiny_policy(lora=lab.LoRA(seed=i)), task, sft, tmp_path / str(i), progress=False) for i in (0, 1)]
    lab.evaluate(runs[0], task)
    task.test[0] = "Another question."
    lab.evaluate(runs[1], task)
    with pytest.raises(lab.LabError, match="share no evaluation"), pytest.warns(UserWarning):
        lab.compare(runs)
    lab.evaluate(runs[0], task)
    with pytest.warns(UserWarning, match="same weights"):
        assert lab.compare(runs).table.runs.tolist() == [1, 1]


def test_the_commands_that_need_no_model_do_not_import_torch(tmp_path):
    task, predictions = lab.Text2SQL.demo(), tmp_path / "predictions.json"
    task.write_predictions(predictions, {problem.id: problem.gold for problem in task.test})
    grpo = lab.GRPO(max_steps=1, prompts_per_step=1, max_completion_length=2)
    run = lab.train(tiny_policy(), task, grpo, tmp_path / "run", progress=False)
    calls = f"main(['score', {str(predictions)!r}]), main(['report', {str(run.path)!r}])"
    code = f"import sys; from sqlrl_lab.cli import main; assert ({calls}) == (0, 0) and 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

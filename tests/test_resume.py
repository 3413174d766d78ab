"""Stopping, killing, resuming and extending a run."""

import errno
import json
import os
import shutil
import signal

import pandas as pd
import pytest
import torch
from toys import Letters, tiny_policy

import sqlrl_lab as lab
from sqlrl_lab.core.errors import RunError, StopRun
from sqlrl_lab.training import loop
from sqlrl_lab.training.learner import Learner

ALGORITHMS = {
    "sft": lab.SFT(lr_scheduler_type="cosine", warmup_steps=2),
    "grpo": lab.GRPO(beta=0.05, num_generations=4, num_mini_batches=2, prompt_sampling="teaching"),
    "ppo": lab.PPO(kl_coef=0.2, kl_target=0.01, kl_horizon=10, num_ppo_epochs=2),
}
SHORT = {"max_steps": 8, "prompts_per_step": 3, "learning_rate": 3e-3, "save_steps": 3, "eval_steps": 4}
GRPO = ALGORITHMS["grpo"].replace(**SHORT)


def train(out, algorithm=GRPO, policy=None, task=None, **more):
    return lab.train(policy or tiny_policy(), task or Letters(), algorithm, out, progress=False, **more)


def assert_same(run, expected):
    assert run.checkpoints[-1].weights == expected.checkpoints[-1].weights != run.checkpoints[0].weights
    pd.testing.assert_frame_equal(*(r.metrics.filter(regex="^(?!time/)") for r in (run, expected)), check_like=True)
    for split in ("train", "valid"):
        pd.testing.assert_frame_equal(run.rollouts(split=split), expected.rollouts(split=split))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


def at_call(monkeypatch, owner, method, number, act):
    "Call `act` just after the numbered call of a method."
    original, calls = getattr(owner, method), []

    def counted(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(1)
        if len(calls) == number:
            act()
        return result

    monkeypatch.setattr(owner, method, counted)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def fail(error):
    def act():
        raise error

    return act


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_stopped_run_resumes_to_the_same_end(name, lora, tmp_path, monkeypatch):
    algorithm = ALGORITHMS[name].replace(**SHORT)
    expected = train(tmp_path / "whole", algorithm, tiny_policy(lora=lora))
    at_call(monkeypatch, type(algorithm), "episodes", 6, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", algorithm, tiny_policy(lora=lora))
    assert lab.Run(tmp_path / "cut").checkpoints[-1].step == 5
    assert_same(train(tmp_path / "cut", algorithm, tiny_policy(lora=lora)), expected)


@pytest.mark.parametrize(
    ("method", "number", "act", "error", "kept"),
    [
        ("act", 3, fail(StopRun("cap")), StopRun, 2),
        ("update", 9, interrupt, KeyboardInterrupt, 5),  # between a step's two updates: the step is finished
        ("update", 11, lambda: (interrupt(), interrupt()), KeyboardInterrupt, 4),
        ("save", 3, fail(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))), RunError, 3),
    ],
)
def test_the_same_cell_can_be_run_again(method, number, act, error, kept, unbroken, tmp_path, monkeypatch):
    policy = tiny_policy()
    at_call(monkeypatch, Learner, method, number, act)
    with pytest.raises(error):
        train(tmp_path, policy=policy)
    last = lab.Run(tmp_path).checkpoints[-1]
    assert (last.step, last.weights) == (kept, policy.fingerprint())
    assert_same(train(tmp_path, policy=policy), unbroken)


def test_a_finished_run_loads_without_training(unbroken, monkeypatch):
    monkeypatch.setattr(Learner, "__init__", None)
    files, policy = {path: path.stat().st_mtime_ns for path in unbroken.path.rglob("*")}, tiny_policy()
    assert train(unbroken.path, policy=policy).finished and policy.fingerprint() == unbroken.checkpoints[-1].weights
    assert files == {path: path.stat().st_mtime_ns for path in unbroken.path.rglob("*")}


@pytest.mark.parametrize("first", [2, 4])
def test_a_larger_max_steps_extends_a_run(first, unbroken, tmp_path):
    policy = tiny_policy()
    train(tmp_path / "a", GRPO.replace(max_steps=first), policy)
    shutil.move(tmp_path / "a", tmp_path / "moved")
    run = train(tmp_path / "moved", GRPO.replace(save_steps=5), policy)
    assert policy.fingerprint() == unbroken.checkpoints[-1].weights and run.metrics.index[-1] == 8


def test_the_default_folder_is_found_again():
    policy = tiny_policy()
    first = train(None, GRPO.replace(max_steps=1), policy)
    assert first.path.parent == lab.settings().runs_dir and train(None, GRPO.replace(max_steps=1)).path == first.path
    assert train(None, GRPO.replace(max_steps=2), policy).path == first.path
    assert train(None, GRPO.replace(max_steps=1, seed=1)).path != first.path


def other_data():
    task = Letters()
    task.train[0] = "Say something else."
    return task


def other_attribute():
    task = Letters()
    task.hint = ["a list"]
    return task


def solved(outcomes, **_):
    return [2.0 * outcome.solved for outcome in outcomes]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda: {"algorithm": GRPO.replace(learning_rate=0.1)}, "learning_rate: was 0.003, now 0.1"),
        (lambda: {"algorithm": GRPO.replace(max_steps=7)}, "max_steps: was 8, now 7"),
        (lambda: {"algorithm": ALGORITHMS["sft"]}, "name: was 'GRPO', now 'SFT'"),
        (lambda: {"task": other_data()}, "task.train.data"),
        (lambda: {"task": other_attribute()}, "task: hint has changed"),
        (lambda: {"rewards": [solved]}, "reward solved: .code. has changed"),
        (lambda: {"policy": tiny_policy(lora=lab.LoRA(seed=5))}, "starting weights"),
        (lambda: {"policy": tiny_policy(initializer_range=0.1)}, "starting weights"),
    ],
)
def test_other_changes_are_refused(change, shown, unbroken):
    header = (unbroken.path / "run.json").read_bytes()
    with pytest.raises(RunError, match=shown):
        train(unbroken.path, **change())
    assert (unbroken.path / "run.json").read_bytes() == header


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("draft")
    with pytest.raises(RunError, match="not a run"):
        train(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_run_can_be_read_but_not_joined_while_it_trains(tmp_path, monkeypatch):
    seen = []

    def look():
        seen.append(lab.Run(tmp_path).rollouts().step.max())
        with pytest.raises(RunError, match="Another training"):
            train(tmp_path)

    at_call(monkeypatch, Learner, "act", 5, look)
    train(tmp_path)
    assert seen == [4]


def test_a_loss_that_is_not_finite_never_reaches_the_weights(tmp_path, monkeypatch):
    policy = tiny_policy()
    at_call(monkeypatch, Learner, "act", 2, lambda: policy.parameters()[0].register_hook(lambda g: g * torch.nan))
    with pytest.raises(lab.LabError, match=r"Step 2 .* gradient norm of nan"):
        train(tmp_path, policy=policy)
    assert all(p.isfinite().all() for p in policy.parameters()) and lab.Run(tmp_path).checkpoints[-1].step == 1


def test_few_checkpoints_are_kept_and_the_best_is_chosen_on_valid(tmp_path):
    policy, grpo = tiny_policy(), GRPO.replace(eval_steps=1, save_total_limit=1, load_best_model_at_end=True)
    run = train(tmp_path, grpo, policy, rewards=[lambda outcomes, **_: [-float(o.solved) for o in outcomes]])
    best = run.metrics["valid/accuracy"].idxmax()
    assert [checkpoint.step for checkpoint in run.checkpoints] == sorted({0, best, 8}) and best != 8
    assert lab.Policy.load(run, checkpoint="best", device="cpu").fingerprint() == policy.fingerprint()


def test_a_newer_or_damaged_run_says_so(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.path, tmp_path / "copy")
    next(folder.glob("rollouts/*")).write_bytes(b"half")
    with pytest.raises(RunError, match="partly copied"):
        lab.Run(folder).rollouts()
    (folder / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(RunError, match="Upgrade"):
        lab.Run(folder)


def test_a_reward_that_keeps_count_resumes_and_one_that_was_edited_does_not(tmp_path):
    class Counting:
        def __init__(self):
            self.calls, self.weights = 0, {"solved": 1}

        def __call__(self, outcomes, **_):
            self.calls += 1
            return [self.weights["solved"] * outcome.solved for outcome in outcomes]

    reward = Counting()
    for steps, used in [(1, reward), (2, reward), (3, Counting())]:
        assert train(tmp_path, GRPO.replace(max_steps=steps), rewards=[used]).finished
    reward.weights["solved"] = 2
    with pytest.raises(RunError, match="reward Counting: weights has changed"):
        train(tmp_path, rewards=[reward])


def test_a_call_that_failed_at_once_can_be_corrected(unbroken, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, rewards=[lambda **_: 1 / 0])
    assert_same(train(tmp_path), unbroken)


def test_a_run_without_its_checkpoints_is_not_overwritten(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.path, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(RunError, match="checkpoints are gone"):
        train(folder)
    assert len(lab.Run(folder).rollouts()) == len(unbroken.rollouts())


def test_a_failed_evaluation_loses_no_step(unbroken, tmp_path, monkeypatch):
    at_call(monkeypatch, loop, "assess", 2, fail(MemoryError()))
    with pytest.raises(MemoryError):
        train(tmp_path)
    assert lab.Run(tmp_path).checkpoints[-1].step == 4
    assert train(tmp_path).checkpoints[-1].weights == unbroken.checkpoints[-1].weights


def test_float16_scales_its_loss_and_resumes(tmp_path):
    def half():
        return lab.Policy.load(tiny_policy().network.name_or_path, device="cpu", dtype=torch.float16)

    sft = lab.SFT(max_steps=12, learning_rate=3e-3, eval_steps=None)
    whole, exact = train(tmp_path / "whole", sft, half()), lab.Policy.load(half().network.name_or_path, device="cpu")
    train(tmp_path / "cut", sft.replace(max_steps=5), half())
    assert train(tmp_path / "cut", sft, half()).checkpoints[-1].weights == whole.checkpoints[-1].weights
    first_norm = train(tmp_path / "exact", sft, exact).metrics.grad_norm.iloc[0]
    assert whole.metrics.grad_norm.dropna().iloc[0] == pytest.approx(first_norm, rel=0.05)

"""TRL's GRPOTrainer, run for real as the engine and from a script."""

import html
import json
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from huggingface_hub import constants
from toys import Letters, TwoTurns, tiny_policy
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen2_5_chat_template

import sqlrl_lab as lab
from sqlrl_lab.core.errors import ConfigError, RunError, StopRun
from sqlrl_lab.core.scores import FAILED
from sqlrl_lab.core.tools import ToolEnv, tool

GRPO = lab.GRPO(max_steps=4, prompts_per_step=2, num_generations=4, learning_rate=3e-3, save_steps=2, eval_steps=4)


def train(policy, task, algorithm, out, rewards=None, **trl_args):
    return lab.train(policy, task, algorithm, out, rewards, progress=False, engine="trl", trl_args=trl_args)


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def test_it_learns_and_writes_the_same_run_folder(tmp_path):
    policy, task = tiny_policy(), Letters()
    grpo = GRPO.replace(max_steps=16, num_generations=16, max_completion_length=1, learning_rate=1e-2, eval_steps=16)
    run = train(policy, task, grpo.replace(save_steps=100), tmp_path / "trl")
    ours = lab.train(tiny_policy(), task, GRPO, tmp_path / "lab", progress=False)

    assert run.finished and run.metrics.solved.loc[1:3].mean() < 0.5 < run.metrics.solved.tail(3).mean()
    assert {name for name in ours.metrics if not name.startswith(("time/", "clip_"))} <= set(run.metrics)
    assert list(run.rollouts()) == list(ours.rollouts()) and len(run.reports) == 2
    means = run.rollouts().groupby("step").reward.mean()
    assert means.tolist() == pytest.approx(run.metrics.reward.dropna().tolist())  # ours, and TRL's own
    assert sorted(path.name for path in run.path.iterdir()) == sorted(path.name for path in ours.path.iterdir())
    assert not list(run.path.rglob("training_args.bin"))
    assert lab.Policy.load(run, device="cpu").fingerprint() == policy.fingerprint() == run.checkpoints[-1].weights
    lab.train(policy, task, lab.SFT(max_steps=1), tmp_path / "after", progress=False)  # still fit for our engine
    assert "prefix tree" in repr(policy) and policy.fingerprint() != run.checkpoints[-1].weights


@pytest.mark.parametrize(("lora", "iterations"), [(True, 2), (False, 1)])
def test_a_stopped_run_resumes_against_the_same_reference(lora, iterations, tmp_path):
    def start():
        policy = tiny_policy(lora=lora)
        policy.parameters()[-1].data.mul_(1.5)  # not the weights on disk
        return policy

    def stopping(completion_ids, **_):
        if next(calls) == 3:
            raise StopRun("Pause.")
        return varied(completion_ids)

    grpo, calls = GRPO.replace(beta=0.1, num_iterations=iterations, eval_steps=None), iter(range(99))
    policy = start()
    with pytest.raises(StopRun):
        train(policy, Letters(), grpo, tmp_path / "stopped", [stopping])
    assert policy.fingerprint() == lab.Run(tmp_path / "stopped").checkpoints[-1].weights
    resumed = train(policy, Letters(), grpo, tmp_path / "stopped", [stopping])
    unbroken = train(start(), Letters(), grpo, tmp_path / "unbroken", [stopping])

    assert resumed.checkpoints[-1].weights == unbroken.checkpoints[-1].weights
    pd.testing.assert_frame_equal(resumed.rollouts(), unbroken.rollouts())
    assert resumed.metrics.index.tolist() == [1, 2, 3, 4] and resumed.metrics.kl[4] > 1e-4
    assert iterations > 1 or resumed.metrics.kl[1] == pytest.approx(0, abs=1e-8)
    with pytest.raises(RunError, match=r"engine\.name"):
        lab.train(start(), Letters(), grpo, tmp_path / "unbroken", [stopping])


class Adding(ToolEnv):
    max_calls, total = 2, 0

    def start(self):
        return "Reach the number.", "3 <|im_end|>"

    @tool
    def add(self, amount: int) -> str:
        "Add to the total."
        if not amount:
            raise RuntimeError("a fault in the environment")
        self.total += amount
        return f"Now {self.total}."

    def outcome(self):
        return lab.Outcome(self.total == 3, answer=str(self.total))


class Sums(lab.Task):
    train = ("only",)

    def env(self, problem):
        return Adding()


def calling(name, *choices):
    "A policy with Qwen's template, and TRL settings that make each reply a call with one of `choices` as arguments."
    policy, biases = tiny_policy(), {}
    policy.tokenizer.chat_template = qwen2_5_chat_template
    opening = policy.tokenizer.encode("assistant\n")
    for arguments in choices:
        call = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call><|im_end|>"
        ids = opening + policy.tokenizer.encode(call)
        biases.update({tuple(ids[: i + 1]): 1000.0 for i in range(len(opening), len(ids))})
    bias = [[list(ids), value] for ids, value in biases.items()]
    return lab.Policy(policy.model, policy.tokenizer), {"generation_kwargs": {"sequence_bias": bias}}


TOOLS = GRPO.replace(max_steps=1, num_generations=8, temperature=20.0, eval_steps=None, max_completion_length=200)


def test_tools_are_called_checked_and_charged_by_the_environment(tmp_path):
    policy, forced = calling("add", {"amount": 1}, {"amount": 2}, {"amount": "x"})
    start = policy.fingerprint()
    run = train(policy, Sums(), TOOLS, tmp_path, **forced)
    rollouts = run.rollouts(full=True)

    for turns, answer, solved in zip(rollouts.turns, rollouts.answer, rollouts.solved):
        amounts = [turn["text"].removeprefix("add(amount=")[:-1] for turn in turns[:2]]
        assert int(answer) == sum(int(a) for a in amounts if a.isdigit()) and solved == (answer == "3")
        assert turns[1]["observation"][0]["content"].startswith("Now" if amounts[0].isdigit() else "Error: add(amount)")
        assert "<|im_end|>" not in turns[0]["observation"][1]["content"]
    assert 0 < rollouts.solved.mean() < 1 and policy.fingerprint() != start
    assert run.metrics["tools/call_frequency"][1] == 2


def test_a_fault_in_a_tool_stops_the_run(tmp_path):
    policy, forced = calling("add", {"amount": 0})
    with pytest.raises(RuntimeError, match="a fault"):
        train(policy, Sums(), TOOLS.replace(num_generations=2), tmp_path, max_tool_calling_iterations=1, **forced)


def test_repair_has_the_attempt_as_a_tool(tmp_path):
    task = lab.SQLRepair.demo(levels="easy", schemas="shop", train=1, valid=0, attempts=1, think=True)
    policy, forced = calling("attempt", {"code": task.train[0].gold}, {"code": "FROM nowhere"})
    rollouts = train(
        policy, task, TOOLS.replace(num_generations=4, max_completion_length=150), tmp_path, **forced
    ).rollouts()

    assert 0 < rollouts.solved.mean() < 1
    assert rollouts.reward.tolist() == pytest.approx([task.score(task.train[0], r).total for r in rollouts.reply])


def test_a_recipe_runs_on_it_and_gets_a_report(tmp_path):
    recipe = lab.recipe("demo", "smoke").changed({"engine": "trl", "trl_args": {"loss_type": "cispo"}, "test_limit": 2})
    with pytest.raises(ConfigError, match="cannot honour"):
        recipe.run(out=tmp_path)
    assert not list(tmp_path.iterdir())
    plain = {"rl.optim": "adamw", "rl.num_mini_batches": 1, "rl.num_generations": 2, "sft.prompts_per_step": 1}
    run = recipe.changed(plain).run(out=tmp_path, progress=False).runs["GRPO"]
    assert run.finished and run.config["engine"] == {"name": "trl", "loss_type": "cispo"}
    lab.report(run, tmp_path / "report.html", include_data=True)
    page = html.unescape((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert any(question in page for question in run.rollouts().question)


def test_the_pieces_serve_a_script(tmp_path):
    class Flaky(Letters):
        def grade(self, problem, reply):
            return lab.Outcome(solved=False, graded=problem != self.train[0])

    def judge(problem, **_):
        return [FAILED if i == problem.index("Say word 1.") else 1.0 for i in range(len(problem))]

    policy, task = tiny_policy(), Flaky()
    task.train = task.train[:3]
    pieces = lab.for_trl(task, policy.tokenizer, [varied, judge])
    batch = {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 4, "max_steps": 3}
    config = GRPOConfig(tmp_path / "trl", **batch, logging_steps=2, reward_weights=[2, 1], use_cpu=True, bf16=False)
    hooks = {"processing_class": policy.tokenizer, "callbacks": [pieces.callback(tmp_path / "run")]}
    trainer = GRPOTrainer(policy.model, pieces.reward_funcs, config, pieces.train_dataset, **hooks)
    trainer.train()

    run = lab.Run(tmp_path / "run")
    rollouts = run.rollouts(step=3).set_index("question")
    assert run.metrics.index.tolist() == [1, 2, 3] and run.metrics.grad_norm.notna().tolist() == [False, True, False]
    assert rollouts.loc["Say word 0."].reward.isna().all() and rollouts.loc["Say word 1."]["rewards/judge"].isna().all()
    whole = rollouts.loc["Say word 2."]
    assert whole.reward.tolist() == pytest.approx((2 * whole["rewards/varied"] + 1).tolist())
    assert rollouts.advantage.tolist() == pytest.approx(list(trainer._logs["advantages"]), abs=1e-4)
    with pytest.raises(RunError, match="already holds"):
        trainer.train()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": lab.PPO()}, "runs lab.GRPO"),
        ({"algorithm": lab.GRPO(num_mini_batches=2)}, "num_mini_batches"),
        ({"algorithm": lab.GRPO(prompt_sampling="teaching")}, "prompt_sampling"),
        ({"policy": "t5"}, "causal"),
        ({"task": TwoTurns()}, "neither"),
        ({"trl_args": {"hub_token": "secret"}}, "cannot hold hub_token"),
        ({"trl_args": {"max_steps": 3}}, "cannot hold max_steps"),
        ({"trl_args": {"per_device_train_batch_size": 5}}, "must divide"),
        ({"trl_args": {"auto_find_batch_size": True}}, "TRL cannot run this"),
        ({"engine": "lab", "trl_args": {"use_vllm": True}}, "needs engine"),
        ({"engine": "tlr"}, "Unknown engine"),
    ],
)
def test_what_an_engine_cannot_honour_is_refused(change, message, tmp_path):
    call = {"task": Letters(), "algorithm": GRPO.replace(eval_steps=None), "engine": "trl", **change}
    with pytest.raises(ConfigError, match=message):
        lab.train(**{**call, "policy": tiny_policy(change.get("policy", "llama"))}, out=tmp_path, progress=False)


def test_a_policy_from_unsloth_goes_to_trl_as_it_is(tmp_path, monkeypatch):
    "A stand-in hands over a plain model. test_unsloth.py has the real one."
    plain = tiny_policy("gpt2")
    fast = Mock(
        **{"from_pretrained.return_value": (object(), plain.tokenizer), "get_peft_model.return_value": plain.model}
    )
    monkeypatch.setitem(sys.modules, "unsloth", SimpleNamespace(FastLanguageModel=fast, __spec__=Mock()))
    policy = lab.load_unsloth("some/model", lora=lab.LoRA(r=4))
    fast.get_peft_model.assert_called_once_with(fast.from_pretrained()[0], r=4, lora_alpha=32, random_state=0)

    with pytest.raises(ConfigError, match='engine="trl"'):
        lab.train(policy, Letters(), GRPO, tmp_path / "lab")
    run = train(policy, Letters(), GRPO.replace(beta=0.1), tmp_path / "trl", [varied])
    assert run.config["engine"]["name"] == "unsloth" and "valid/accuracy" in run.metrics
    saved = lab.Policy.load(run, device="cpu")
    torch.testing.assert_close(saved.parameters(), policy.parameters())
    assert list(policy.model.peft_config) == ["default"]


def test_no_usage_report_is_sent(tmp_path, monkeypatch):
    sending = []
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(
        GRPOTrainer, "_send_telemetry", lambda _: sending.append(not constants.HF_HUB_DISABLE_TELEMETRY)
    )
    train(tiny_policy(), Letters(), GRPO.replace(max_steps=1), tmp_path)
    assert sending == [False] and not constants.HF_HUB_DISABLE_TELEMETRY

"""GRPO's gradient against TRL's on the same rollouts, and the loop on other kinds of task and policy."""

import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from toys import Classifier, Letters, Parity, TwoTurns, tiny_policy
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import sqlrl_lab as lab
from sqlrl_lab.core.scores import FAILED
from sqlrl_lab.training.learner import Learner


def spread(completion_ids, prompts, **_):
    "Equal for all samples of one problem, and mixed for the others."
    return [1.0 if "word 0" in p[0]["content"] else sum(ids) % 5 / 4 for ids, p in zip(completion_ids, prompts)]


def sometimes(completion_ids, prompts, **_):
    return [
        None if ids[0] % 2 or "word 0" in p[0]["content"] else len(ids) / 3 for ids, p in zip(completion_ids, prompts)
    ]


def our_gradients(policy, grpo, rewards, task=None, problems=3):
    "The episodes of one step, and the gradient of each of its updates."
    task, learner, gradients = task or Letters(), Learner(policy, grpo), []
    learner.before_change = lambda: gradients.append([p.grad.clone() for p in policy.parameters()])
    episodes = grpo.episodes(learner, task, task.train[:problems], rewards, step=1)
    return episodes, grpo.learn(learner, task, episodes, step=1), gradients


class Ragged(Letters):
    max_completion_length, stop = 12, tuple("aeiouAEIOU0123456789")


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo", "beta": 0.3, "num_iterations": 3},
        {"loss_type": "dapo", "epsilon": 0.05, "epsilon_high": 0.1, "num_iterations": 3, "temperature": 0.8},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "reward_weights": [2.0, 0.5]},
        {"loss_type": "grpo", "scale_rewards": "batch", "gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_gradient_equals_trls(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    shared = {
        "num_generations": 4,
        "max_completion_length": 12,
        "learning_rate": 2e-3,
        "max_grad_norm": 1e9,
        **settings,
    }
    ours, theirs, expected = tiny_policy(), tiny_policy(), []
    episodes, metrics, gradients = our_gradients(ours, lab.GRPO(**shared), [spread, sometimes], Ragged())
    assert len({episode.length for episode in episodes}) > 2
    assert metrics["clip_ratio"] > 0 or "epsilon" not in settings

    def same_rollouts(prompts, trainer):
        actions = [episode.steps[0].action for episode in episodes]
        assert prompts == [episode.steps[0].observation for episode in episodes]
        return {
            "prompt_ids": [a.prompt_ids for a in actions],
            "completion_ids": [a.ids for a in actions],
            "logprobs": None,
        }

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            expected.append([p.grad.clone() for name, p in theirs.model.named_parameters() if ".default." in name])

    config = GRPOConfig(
        tmp_path,
        per_device_train_batch_size=12 // settings.get("gradient_accumulation_steps", 1),
        max_steps=len(gradients),
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        **{"report_to": [], "save_strategy": "no", "disable_tqdm": True, "gradient_checkpointing": False, **shared},
    )
    data = Dataset.from_list([{"prompt": episode.steps[0].observation} for episode in episodes[::4]])
    hooks = {"processing_class": theirs.tokenizer, "rollout_func": same_rollouts, "callbacks": [Keep()]}
    GRPOTrainer(theirs.model, [spread, sometimes], config, data, **hooks).train()

    assert len(expected) == len(gradients) == settings.get("num_iterations", 1)
    for found, wanted in zip(gradients, expected):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4 * max(g.abs().max() for g in wanted))


def test_equal_rewards_cost_no_backward_pass(tmp_path):
    policy = tiny_policy()
    start = policy.fingerprint()
    policy.network.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    passes = []
    run = lab.train(policy, Letters(), lab.GRPO(max_steps=2), tmp_path, [lambda prompts, **_: [0.1] * len(prompts)])
    assert passes and not any(passes) and policy.fingerprint() == start
    assert run.metrics.frac_reward_zero_std.tolist() == [1, 1]


def test_cutting_the_update_changes_nothing():
    *_, whole = our_gradients(tiny_policy(), lab.GRPO(beta=0.1), [spread])
    policy, cut = tiny_policy(), lab.GRPO(beta=0.1, gradient_accumulation_steps=5, gradient_checkpointing=True)
    policy.token_budget = policy.cache_budget = 8
    torch.testing.assert_close(our_gradients(policy, cut, [spread])[2], whole)


def test_the_reference_is_the_policy_after_sft(tmp_path):
    policy = tiny_policy()
    lab.train(policy, Letters(), lab.SFT(max_steps=5, learning_rate=1e-2), tmp_path / "sft")
    run = lab.train(policy, Letters(), lab.GRPO(max_steps=3, beta=0.1, learning_rate=1e-2), tmp_path / "rl", [spread])
    assert run.metrics.kl[1] == pytest.approx(0, abs=1e-8) and run.metrics.kl[3] > 1e-3


def test_a_failed_reward_costs_no_sample_anything():
    def judge(prompts, **_):
        return [FAILED if i % 8 == 3 else float(i) for i in range(len(prompts))]

    with_judge, _, gradients = our_gradients(tiny_policy(), lab.GRPO(), [spread, judge])
    torch.testing.assert_close(gradients, our_gradients(tiny_policy(), lab.GRPO(), [spread])[2])
    assert all(episode.score.failed == ("judge",) for episode in with_judge)


def test_ungraded_episodes_leave_the_baseline_and_the_loss():
    class Flaky(Letters):
        def grade(self, problem, reply):
            return lab.Outcome(solved=False, graded=problem != self.train[2])

    *_, gradients = our_gradients(tiny_policy(), lab.GRPO(), [spread], Flaky())
    torch.testing.assert_close(gradients, our_gradients(tiny_policy(), lab.GRPO(), [spread], problems=2)[2])


@pytest.mark.parametrize(("value", "message"), [(math.nan, "NaN"), ("good", "list of numbers")])
def test_a_faulty_reward_is_named(value, message, tmp_path):
    with pytest.raises(lab.LabError, match=f"'<lambda>'.*{message}"):
        lab.train(tiny_policy(), Letters(), lab.GRPO(), tmp_path, [lambda prompts, **_: [value] * len(prompts)])


def test_teaching_draws_the_problems_with_mixed_rewards(tmp_path):
    def only_one(completion_ids, problem, **_):
        return [ids[0] * (p == "Say word 3.") for ids, p in zip(completion_ids, problem)]

    grpo = lab.GRPO(max_steps=45, prompts_per_step=1, max_completion_length=1, prompt_sampling="teaching")
    run = lab.train(tiny_policy(), Letters(), grpo, tmp_path, [only_one])
    assert run.metrics.frac_reward_zero_std.tail(20).mean() < 0.5  # 6/7 if drawn evenly


def test_a_two_turn_task_is_learnt(tmp_path):
    grpo = lab.GRPO(max_steps=30, num_generations=32, learning_rate=1e-2)
    run = lab.train(tiny_policy(), TwoTurns(), grpo, tmp_path)
    assert run.metrics.solved.head(3).mean() < 0.1 and run.metrics.solved.tail(3).mean() > 0.3
    rollouts = run.rollouts(step=30, full=True)
    assert set(rollouts.length) == {2}  # observations carry no loss
    first, second = rollouts.query("solved").turns.iloc[0]
    history = np.concatenate([first["prompt_ids"], first["ids"]])
    assert (second["prompt_ids"][: len(history)] == history).all()


@pytest.mark.parametrize("algorithm", [lab.SFT, lab.GRPO])
def test_a_classifier_is_trained_by_the_same_loop(algorithm, tmp_path):
    policy, settings = Classifier(), algorithm(max_steps=10, learning_rate=0.1)
    assert lab.evaluate(policy, Parity()).accuracy == 0.5
    lab.train(policy, Parity(), settings, tmp_path)
    loaded = Classifier()
    lab.train(loaded, Parity(), settings, tmp_path)
    assert lab.evaluate(policy, Parity()).accuracy == lab.evaluate(loaded, Parity()).accuracy == 1

"""Each finding on a run that was trained to show it, and none on healthy runs."""

import numpy as np
import pandas as pd
import pytest
from toys import Classifier, Letters, Parity, tiny_policy

import sqlrl_lab as lab
from sqlrl_lab.runs.diagnosis import diagnose
from sqlrl_lab.runs.watch import Watch
from sqlrl_lab.views.overview import findings_of


def trained(folder, task, rewards=None, policy=None, **settings):
    "The run's findings by title, each with the rollouts that it leads to."
    grpo = lab.GRPO(**{"max_steps": 24, "learning_rate": 0.03, "save_steps": 100, **settings})
    watch, found = Watch(lab.train(policy or Classifier(), task, grpo, folder, rewards, progress=False).path), {}
    for finding in findings_of(watch):
        watch.advance(finding.rollouts, 60)
        found[finding.title] = finding.detail, watch.index.rows[watch.passing(finding.rollouts)]
        assert len(found[finding.title][1])
    return found


def says_odd(completions, **_):
    return [float(completion[-1]["content"] == "odd") for completion in completions]


def test_a_healthy_run_raises_nothing(tmp_path):
    class Checked(Parity):
        valid = range(60, 100)

    assert not trained(tmp_path, Checked(), eval_steps=12)
    metrics = lab.Run(tmp_path).metrics
    assert metrics.solved.iloc[-5:].mean() > metrics.solved.iloc[1:6].mean() + 0.1


def test_a_reward_that_can_be_had_without_solving(tmp_path):
    [(detail, rollouts)] = trained(tmp_path, Parity(), [says_odd]).values()
    assert "rose most is says_odd" in detail and set(rollouts.tier) == {"unsolved"} and rollouts.reward.mean() > 0.5


def test_training_problems_learnt_by_heart(tmp_path):
    class Unseen(Parity):
        valid = tuple(f"{i}{'ab'[i % 2]}" for i in range(200))

        def solution(self, problem):
            return [Classifier.labels[ord(str(problem)[-1]) % 2]]

    found = trained(tmp_path, Unseen(), eval_steps=12, learning_rate=0.05)
    detail, rollouts = found["Reward is rising, but accuracy is not"]
    assert "by heart" in detail and set(rollouts.split) == {"valid"} and set(rollouts.step) == {24}


def test_entropy_that_collapses(tmp_path):
    assert "Entropy has collapsed" in trained(tmp_path, Parity(), [says_odd], learning_rate=0.5)


def test_groups_that_teach_nothing(tmp_path):
    class Impossible(Parity):
        def solution(self, problem):
            return ["neither"]

    [(detail, rollouts)] = trained(tmp_path, Impossible(), max_steps=6).values()
    assert "too hard" in detail and (rollouts.groupby("key").reward.nunique() == 1).all()


def test_replies_that_are_cut_off(tmp_path):
    found = trained(tmp_path, Letters(), policy=tiny_policy(), max_steps=5, prompts_per_step=2, learning_rate=1e-4)
    assert found["Replies are being cut off"][1].truncated.all()


@pytest.mark.parametrize("gain", [0, 0.1, 0.3])
def test_noise_alone_raises_nothing(gain):
    "Steps of 8 problems, of a difficulty that varies, with partial credit and 100 held-out problems."
    for seed in range(30):
        rng, skill = np.random.default_rng(seed), np.linspace(0.2, 0.2 + gain, 60)
        solved = rng.binomial(8, rng.beta(2 * skill, 2 * (1 - skill), (8, 60))).mean(axis=0) / 8
        metrics = pd.DataFrame({"solved": solved, "reward": solved + (1 - solved) * rng.normal(0.2, 0.02, 60)})
        valid = pd.Series(rng.binomial(100, skill[[0, -1]]) / 100, [0, 59])
        held_out = {"valid/accuracy": valid, "valid/low": valid - 0.09, "valid/high": valid + 0.09}
        assert not diagnose(metrics.assign(**held_out))

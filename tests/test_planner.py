"""The planner, REINFORCE and the ppdpp recipe."""

import json

import numpy as np
import pytest
import torch
from toys import Classifier, Parity, user
from transformers import AutoModelForSequenceClassification

import sqlrl_lab as lab
from sqlrl_lab.cli import main
from sqlrl_lab.core.checkpoints import find_checkpoint
from sqlrl_lab.core.errors import ConfigError, RunError
from sqlrl_lab.core.task import score_episodes
from sqlrl_lab.models.logprobs import Chunk
from sqlrl_lab.models.tiny import tiny_model
from sqlrl_lab.tasks.dialogue.baselines import RandomAct
from sqlrl_lab.training.learner import Learner
from sqlrl_lab.training.reinforce import reinforce_loss
from sqlrl_lab.training.rollout import play

TALKS = [user("Buyer: Hi.\nSeller: $40."), user("Seller: No."), user("Buyer: Hi.\nSeller: $40.")]
RL = lab.REINFORCE(max_steps=3, prompts_per_step=4, learning_rate=1e-3, eval_steps=None)


@pytest.fixture
def task():
    task = lab.Dialogue.demo()
    task.train, task.valid, task.test = task.train[:24], task.valid[:8], task.test[:8]
    return task


def new_planner(task, architecture="bert", **config):
    return lab.Planner.load(tiny_model(architecture, **config), task, max_length=48, device="cpu")


@pytest.mark.parametrize("architecture", ["bert", "roberta", "electra"])
def test_a_saved_planner_is_a_plain_classifier_and_padding_changes_nothing(task, tmp_path, architecture):
    planner = new_planner(task, architecture)
    planner.save(tmp_path)
    plain = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    for action in planner.act(TALKS, lab.Sampling(temperature=0), [0] * 3):
        shares = plain(torch.tensor([action.prompt_ids])).logits[0].softmax(0)
        assert list(action.choices.values()) == pytest.approx(shares.tolist(), abs=1e-5)
        assert action.text == plain.config.id2label[int(shares.argmax())]


def test_dropout_is_off_after_training(task, tmp_path):
    planner = new_planner(task, hidden_dropout_prob=0.5)
    lab.train(planner, task, RL.replace(max_steps=1), tmp_path, progress=False)
    first, second = (planner.act(TALKS, lab.Sampling(), [1, 2, 3]) for _ in range(2))
    assert first == second and planner.logprobs(first).tolist() == pytest.approx([a.logprobs[0] for a in first])


def test_a_long_dialogue_keeps_its_newest_turns(task):
    planner = new_planner(task)
    lines = "\n".join(f"Seller: offer {i}" for i in range(500))
    read = [planner.tokenizer.decode(ids) for ids in planner.encode([user(lines), user("x" * 500)])]
    assert read == ["Seller: offer 499\nSeller: offer 498", "x" * 48]


def test_a_planner_with_other_acts_is_refused(task, tmp_path):
    other = lab.Planner.load(tiny_model("bert"), ["ask", "tell"])
    other.save(tmp_path)
    for call, cause in [
        (lambda: lab.evaluate(other, task), "chooses among"),
        (lambda: lab.train(other, task, lab.SFT(), tmp_path / "run"), "chooses among"),
        (lambda: lab.Planner.load(tmp_path, task), "chooses among"),
        (lambda: lab.Planner.load(tiny_model("bert")), "task.acts"),
        (lambda: lab.Planner.load(tmp_path, max_length=10**6), "max_length"),
        (lambda: lab.Policy.load(tmp_path), "Planner.load"),
        (lambda: lab.REINFORCE(prompts_per_step=1), "two episodes"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            call()


def test_sft_keeps_the_best_macro_f1_and_reports_the_majority_class(task, tmp_path):
    sft = lab.SFT(max_steps=6, eval_steps=2, learning_rate=1e-2, load_best_model_at_end=True)
    run = lab.train(new_planner(task), task, sft, tmp_path, progress=False)
    assert find_checkpoint(tmp_path).step == run.metrics["valid/macro F1"].idxmax()
    acts = task.supervised()
    usual = max(task.acts, key=[choice.gold for choice in acts.train].count)
    report = lab.evaluate(RandomAct([usual]), acts, progress=False)
    share, kinds = report.accuracy, len({choice.gold for choice in acts.test})
    assert [figure.value for figure in report.figures.values()] == pytest.approx(
        [2 * share / (1 + share) / kinds, share, 2 * share / (1 + share) / kinds]
    )


def scripted_episodes(planner, task, scripts):
    def act(episodes, conversations):
        return planner.imitate(conversations, [scripts[episode.group][len(episode.steps)] for episode in episodes])

    episodes = play(task, [task.train[0]] * len(scripts), 1, act)
    score_episodes(task, episodes, task.rewards)
    return episodes


def test_a_good_deal_and_a_poor_one_teach_opposite_things(task):
    planner, algorithm = new_planner(task), RL.replace(entropy_coef=0, learning_rate=1e-5)
    good, poor = episodes = scripted_episodes(planner, task, [["counter", "agree"], ["inquire", "agree"]])
    firsts = [episode.steps[0].action for episode in episodes]
    before = planner.logprobs(firsts)
    algorithm.learn(Learner(planner, algorithm), task, episodes, 1)
    change = planner.logprobs(firsts) - before
    assert good.advantage == pytest.approx(-poor.advantage) == pytest.approx(0.2, abs=1e-3) and change[0] > change[1]


def test_the_gradient_is_that_of_the_formula(task):
    planner, algorithm = new_planner(task), RL.replace(gamma=0.9, entropy_coef=0.3, gradient_accumulation_steps=2)
    episodes = scripted_episodes(planner, task, [["agree"], ["counter", "agree"], ["inquire", "counter", "agree"]])
    returns = [
        [sum(0.9**k * r for k, r in enumerate(paid[t:])) for t in range(len(paid))]
        for paid in ([0.98], [-0.1, 0.1 + 1.16], [-0.1, 0, 0.1 + 1.14])
    ]
    for i, episode in enumerate(episodes):
        for t, step in enumerate(episode.steps):
            baseline = np.mean([other[min(t, len(other) - 1)] for j, other in enumerate(returns) if j != i])
            logprob = planner.model(torch.tensor([step.action.prompt_ids])).logits[0].log_softmax(0)[step.action.ids[0]]
            (-(returns[i][t] - baseline - 0.3 * logprob.item()) * logprob / 3).backward()
    expected, found = planner.model.classifier.weight.grad.clone(), []
    learner = Learner(planner, algorithm.replace(max_grad_norm=1e9))
    learner.before_change = lambda: found.append(planner.model.classifier.weight.grad.clone())
    algorithm.learn(learner, task, episodes, 1)
    torch.testing.assert_close(found[0], expected, atol=1e-5, rtol=1e-4)


def test_the_entropy_bonus_is_on_average_the_gradient_of_the_entropy():
    logits = torch.tensor([2.0, 0.0, -1.0], requires_grad=True)
    logprobs, loss = logits.log_softmax(0), reinforce_loss(torch.zeros(3), entropy_coef=1, episodes=1)
    each = [loss(Chunk(torch.tensor([i]), logprobs[i : i + 1], logits))["loss"] for i in range(3)]
    [found] = torch.autograd.grad(torch.stack(each) @ logprobs.exp().detach(), logits, retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(logprobs.exp() @ logprobs, logits)[0])


def test_reinforce_trains_any_policy(tmp_path):
    policy = Classifier()
    lab.train(policy, Parity(), lab.REINFORCE(max_steps=30, learning_rate=0.3), tmp_path, progress=False)
    assert lab.evaluate(policy, Parity(), progress=False).accuracy == 1


def test_grpo_trains_the_planner(task, tmp_path):
    grpo = lab.GRPO(max_steps=12, prompts_per_step=2, learning_rate=3e-3, beta=0.01, eval_steps=None)
    rewards = lab.train(new_planner(task), task, grpo, tmp_path, progress=False).metrics.reward
    assert rewards.iloc[-3:].mean() > rewards.iloc[:3].mean() + 0.2


def test_evaluating_and_resuming_change_nothing_and_test_is_never_played(task, tmp_path):
    plain, watched, resumed = (new_planner(task) for _ in range(3))
    lab.train(plain, task, RL, tmp_path / "plain", progress=False)
    run = lab.train(watched, task, RL.replace(eval_steps=1), tmp_path / "watched", progress=False)
    lab.train(new_planner(task), task, RL.replace(max_steps=1), tmp_path / "resumed", progress=False)
    lab.train(resumed, task, RL, tmp_path / "resumed", progress=False)
    assert plain.fingerprint() == watched.fingerprint() == resumed.fingerprint()
    assert not run.query("SELECT problem_id FROM rollouts").problem_id.str.startswith("test").any()
    assert "simulation" in repr(run) and "simulation" in repr(lab.compare([run]))
    again = lab.rescore(run, task, task.rewards)
    assert again.new_reward.tolist() == pytest.approx(again.reward.tolist())
    task.scenario = task.scenario.replace(max_turns=5)
    with pytest.raises(RunError, match="world"):
        lab.train(new_planner(task), task, RL, tmp_path / "plain", progress=False)


def test_the_sizes():
    full = lab.recipe("ppdpp", "full")
    assert full.rl.max_steps * full.rl.prompts_per_step == 1000 == 10 * full.rl.eval_steps * full.rl.prompts_per_step
    assert (full.sft_epochs, full.sft.learning_rate, full.rl.gamma) == (10, 6e-6, 0.999)
    assert full.stages(lab.Dialogue.demo())[0][1].eval_steps * 10 >= full.stages(lab.Dialogue.demo())[0][1].max_steps
    assert not [name for name in lab.recipe("ppdpp", "small").changed({"sft": None}).with_models if "sft" in name]
    assert lab.recipe("ppdpp", "t4").system != full.system


def test_the_command_trains_and_evaluates_with_language_models(tmp_path, capsys):
    dialog = [{"speaker": "sys", "text": "Go."}, {"speaker": "usr", "text": "Cane?"}]
    for split in ("train", "valid", "test"):
        rows = [{"sentence": f"{split} {i}", "target": "x", "dialog": dialog, "strategy": "Hint"} for i in range(2)]
        (tmp_path / f"cima-{split}.txt").write_text("\n".join(map(json.dumps, rows)))
    data, out = ["--dialogue", "cima", str(tmp_path)], tmp_path / "out"
    assert main(["train", "ppdpp", "--size", "smoke", *data, "--out", str(out), "--set", "scenario.max_turns=1"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("unchecked critic", "own choice", "REINFORCE", "majority class"))
    assert main(["eval", str(out / "reinforce"), "--task", "dialogue", "--limit", "1"]) == 1
    assert "chooses among" in capsys.readouterr().err

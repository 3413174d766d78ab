"""PPO against independent arithmetic, and encoder-decoders against transformers."""

from string import ascii_letters

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Letters, TwoTurns, tiny_policy, user

import sqlrl_lab as lab
from sqlrl_lab.core.episodes import Action
from sqlrl_lab.training.gae import gae
from sqlrl_lab.training.learner import Learner

FAMILIES = ["llama", "t5", "bart"]
UNEVEN = ["Go", "Say something, and take all the time that you need over it. " * 5, "Say a word."]


def spread(completion_ids, **_):
    return [sum(ids) % 5 / 4 for ids in completion_ids]


def alone(policy, action):
    "Log-probabilities and the head's inputs, from the model's own pass over one action."
    prompt, ids, seen = list(action.prompt_ids), list(action.ids), []
    with policy.network.get_output_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        if policy.network.config.is_encoder_decoder:
            logits = policy.network(torch.tensor([prompt]), labels=torch.tensor([ids])).logits
        else:
            logits = policy.network(torch.tensor([prompt + ids[:-1]])).logits
    return logits[0, -len(ids) :].log_softmax(-1)[range(len(ids)), ids], seen[0][0, -len(ids) :]


def one_step(policy, ppo, task=None, problems=UNEVEN, ready=lambda learner: None):
    task, learner, gradients = task or Letters(), Learner(policy, ppo), []
    ready(learner)
    weights = [*policy.parameters(), *learner.heads.parameters()]
    learner.before_change = lambda: gradients.append([w.grad.clone() for w in weights if w.grad is not None])
    episodes = ppo.episodes(learner, task, problems, [spread], step=1)
    return episodes, ppo.learn(learner, task, episodes, step=1), gradients


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.floats(-2, 2)] * 2), min_size=1, max_size=8), st.floats(0.5, 1), st.floats(0, 1))
def test_gae_is_the_weighted_mean_of_n_step_advantages(pairs, gamma, lam):
    rewards, values = np.array(pairs).T
    for t, found in enumerate(gae(rewards, values, gamma, lam)):
        left, later = len(rewards) - t, [*values, 0]
        returns = [
            sum(gamma**k * rewards[t + k] for k in range(n)) + gamma**n * later[t + n] for n in range(1, left + 1)
        ]
        weights = [(1 - lam) * lam**n for n in range(left - 1)] + [lam ** (left - 1)]
        assert found == pytest.approx(np.dot(weights, returns) - values[t], abs=1e-9)


@pytest.mark.parametrize(("family", "task"), [("llama", TwoTurns()), ("t5", Letters())])
def test_two_updates_equal_a_plain_implementation(family, task):
    "The second update is off-policy, so both clips act; the reference is another adapter, so the penalty does."
    shared = {"num_ppo_epochs": 2, "num_mini_batches": 1, "early_stop_kl": None, "max_grad_norm": 1e9}
    ppo = lab.PPO(learning_rate=3e-3, cliprange=0.02, cliprange_value=0.01, kl_coef=0.3, gamma=0.9, lam=0.8, **shared)
    head, reference = torch.nn.Linear(32, 1), lab.Policy.load(tiny_policy(family).network.name_or_path, device="cpu")

    def ready(learner):
        learner.heads["value"].load_state_dict(head.state_dict())
        learner.reference = [p.detach() for p in reference.parameters()]

    episodes, metrics, gradients = one_step(tiny_policy(family), ppo, task, ready=ready)
    policy = tiny_policy(family)

    def read(policy):
        logprobs, hidden = map(torch.cat, zip(*(alone(policy, s.action) for e in episodes for s in e.steps)))
        return logprobs, head(hidden)[:, 0]

    with torch.no_grad():
        (old, old_values), (penalised, _) = read(policy), read(reference)
    rewards, advantages, at = -0.3 * (old - penalised), torch.zeros_like(old), 0
    for episode in episodes:
        start = at
        for step in episode.steps:
            at += len(step.action.ids)
            rewards[at - 1] += step.reward
        rewards[at - 1] += episode.score.parts["spread"]
        surprises = (
            rewards[start:at] + 0.9 * torch.cat([old_values[start + 1 : at], torch.zeros(1)]) - old_values[start:at]
        )
        for t in range(at - start):
            advantages[start + t] = sum((0.9 * 0.8) ** k * surprise for k, surprise in enumerate(surprises[t:]))
    returns, advantages = (
        advantages + old_values,
        (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-4),
    )

    adam = torch.optim.Adam([{"params": policy.parameters(), "lr": 3e-3}, {"params": head.parameters(), "lr": 1e-3}])
    for found in gradients:
        logprobs, values = read(policy)
        ratio, held = (logprobs - old).exp(), torch.clamp(values, old_values - 0.01, old_values + 0.01)
        policy_loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.98, 1.02)).mean()
        adam.zero_grad()
        (policy_loss + 0.1 * 0.5 * torch.max((values - returns) ** 2, (held - returns) ** 2).mean()).backward()
        wanted = [w.grad for w in (*policy.parameters(), *head.parameters())]
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3 * max(g.abs().max() for g in wanted))
        adam.step()
    assert len(gradients) == 2 and metrics["clip_ratio"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_kl_is_zero_at_the_start_whatever_the_padding_and_dropout(family):
    policy = tiny_policy(family, attention_dropout=0.5)
    episodes, metrics, _ = one_step(policy, lab.PPO(num_mini_batches=1))
    assert all(len(episode.steps[0].action.values) == episode.length for episode in episodes)
    assert abs(metrics["kl"]) < 1e-5 and metrics["approx_kl"] < 1e-6 and metrics["clip_ratio"] == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_accumulation_does_not_change_the_gradient(family):
    policy, ppo = tiny_policy(family), lab.PPO(num_mini_batches=1)
    policy.token_budget = 8
    cut = one_step(policy, ppo.replace(gradient_accumulation_steps=4, gradient_checkpointing=True))[2]
    torch.testing.assert_close(cut, one_step(tiny_policy(family), ppo)[2], atol=1e-5, rtol=1e-3)


def test_the_early_stop_is_on_by_default():
    eager = lab.PPO(learning_rate=0.05, num_ppo_epochs=4)
    assert one_step(tiny_policy(), eager)[1]["updates"] == 2
    assert one_step(tiny_policy(), eager.replace(early_stop_kl=None))[1]["updates"] == 8


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_encoder_decoders_agree_with_single_passes_and_generate(family):
    policy, read = tiny_policy(family), []
    conversations = [user(text) for text in UNEVEN * 3]
    with policy.network.get_encoder().register_forward_hook(lambda *call: read.append(len(call[2][0]))):
        actions = policy.act(conversations, lab.Sampling(max_completion_length=9), range(9))
        logprobs = policy.logprobs(actions)
    assert sum(read) == 2 * len(UNEVEN)  # once for each distinct prompt, in each of the two passes
    expected = torch.cat([alone(policy, action)[0] for action in actions])
    for found in (logprobs, torch.tensor([p for action in actions for p in action.logprobs])):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for action in policy.act(conversations[:3], lab.Sampling(max_completion_length=9, temperature=0), [0] * 3):
        plain = policy.network.generate(torch.tensor([action.prompt_ids]), max_new_tokens=9, forced_eos_token_id=None)
        assert action.ids[:8] == plain[0, 1:9].tolist()


@pytest.mark.parametrize("algorithm", [lab.SFT, lab.GRPO, lab.PPO])
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_every_algorithm_trains_both_families(family, algorithm, tmp_path):
    task, policy = Letters(), tiny_policy(family)
    task.max_completion_length = 1
    letters = [Action("", policy.chat.encode([user(task.test[0])])[0], policy.chat.spell(c)) for c in ascii_letters]
    before = policy.logprobs(letters).exp().sum()
    run = lab.train(policy, task, algorithm(max_steps=12, learning_rate=5e-3, eval_steps=6), tmp_path, progress=False)
    assert policy.logprobs(letters).exp().sum() > before and run.metrics["valid/accuracy"].count() == 3
    assert lab.Policy.load(run, device="cpu").fingerprint() == policy.fingerprint()


@pytest.fixture(scope="module")
def flan(tmp_path_factory):
    "Flan-T5, through a saved and reloaded adapter."
    lab.Policy.load("google/flan-t5-small", device="cpu").save(folder := tmp_path_factory.mktemp("adapter"))
    return lab.Policy.load(folder, device="cpu")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([" ", "\n", "<", "`", "{}", "§3c;", "«", "</s>", "Ab"]) | st.characters(codec="utf-8")))
def test_any_text_survives_t5s_tokenizer(flan, pieces):
    text = "".join(pieces)
    [action] = flan.imitate([user(text)], [text])
    assert flan.chat.decode(action.ids) == text and flan.chat.decode(action.prompt_ids) == text + "\n"


def test_spider_survives_t5s_tokenizer_and_the_question_is_never_cut(flan, data):
    task = lab.Text2SQL.spider(data / "spider", prompt=lab.Prompt(max_tokens=128)).fitted(flan.count_tokens, {})
    problems = task.test[::5]
    for problem, action in zip(
        problems, flan.imitate([task.messages(p) for p in problems], [task.solution(p)[0] for p in problems])
    ):
        assert flan.chat.decode(action.ids) == problem.gold  # capitals in literals too
        assert problem.question in flan.chat.decode(action.prompt_ids) and len(action.prompt_ids) <= 128
    assert not {p.db_id for p in [*task.train, *task.valid]} & {p.db_id for p in task.test}


def test_the_recipe_gives_sft_and_ppo_one_prompt_and_targets_that_keep_their_case():
    recipe, policy = lab.recipe("ppo-spider", "full"), tiny_policy("t5")
    (sft_task, _), (ppo_task, ppo) = recipe.stages(recipe.prepared(lab.Text2SQL.demo()))
    problem = next(p for p in sft_task.train if "'London'" in p.gold)
    [shown] = lab.SFT().episodes(Learner(policy, lab.SFT()), sft_task, [problem], [], 1)
    [played] = ppo.replace(max_completion_length=2).episodes(Learner(policy, ppo), ppo_task, [problem], [], 1)
    assert shown.steps[0].action.prompt_ids == played.steps[0].action.prompt_ids
    assert policy.chat.decode(shown.steps[0].action.ids) == problem.gold
    assert ppo.early_stop_kl == 0.02 and ppo.load_best_model_at_end


def test_bonuses_never_bring_a_wrong_query_to_the_full_reward():
    task = lab.Text2SQL.demo()
    task.rewards = lab.rewards.bounded()
    for problem in task.train[:20]:
        empty = task.score(
            problem, f"{problem.gold.split(' LIMIT')[0]} LIMIT 0"
        )  # it runs, and names all that gold does
        assert (empty.total, task.score(problem, problem.gold).total) == pytest.approx((0.6, 1))
    assert task.score(problem, "I cannot say").total == -1


def test_a_failed_update_stops_the_run(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("the update failed")

    monkeypatch.setattr("sqlrl_lab.training.ppo.value_loss", fail)
    with pytest.raises(RuntimeError, match="the update failed"):
        lab.train(tiny_policy("t5"), Letters(), lab.PPO(max_steps=2), tmp_path, progress=False)


def test_the_recipe_runs_on_spider_after_a_warm_up_without_schemas(data, tmp_path):
    recipe = lab.recipe("ppo-spider", "smoke").changed({"schemaless_steps": 1, "databases": ["bike_1", "farm"]})
    result = recipe.run(lab.Text2SQL.spider(data / "spider"), tmp_path, progress=False)
    assert list(result.reports) == ["base", "warm-up", "SFT", "PPO"]
    schemas = [lab.Policy.load(run).trained_with["prompt"]["prompt"]["schema"] for run in result.runs.values()]
    assert schemas == ["none", "compact", "compact"]

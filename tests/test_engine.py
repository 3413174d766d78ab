"""The tree and the plain path against transformers' own forward pass and `generate`."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from toys import tiny_policy, user
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import sqlrl_lab as lab
from sqlrl_lab.core.episodes import Action
from sqlrl_lab.models.attention import runs_trees
from sqlrl_lab.models.layers import checkpointed
from sqlrl_lab.models.tree import build_tree, pieces, sees

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 2048}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TREE = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "yarn": ("qwen3", {"rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": None}),
}
PLAIN = {
    "sliding mistral": ("mistral", {"sliding_window": 5}),
    "sliding qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "capped logits": ("gemma2", {"sliding_window": 5, "final_logit_softcapping": 2.0}),
    "recurrent": ("mamba", {"state_size": 4}),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "learnt positions": ("gpt2", {}),
}


@pytest.fixture(scope="module", params=[*TREE, *PLAIN])
def policy(request):
    architecture, config = {**TREE, **PLAIN}[request.param]
    lora = lab.LoRA(target_modules=("in_proj", "x_proj")) if architecture == "mamba" else True
    policy = tiny_policy(architecture, lora, **config)
    assert runs_trees(policy.network) == (request.param in TREE)
    return policy


def branching_actions(seed, trunk=150):
    "Shared schemas, questions and reply starts; repeats; and a later turn that extends an earlier one."
    rng = random.Random(seed)

    def tokens(most):
        return [rng.randrange(3, 7) for _ in range(rng.randint(1, most))]

    prompts = [schema + tokens(6) for schema in ([9] * trunk + tokens(9), tokens(3)) for _ in range(2)]
    actions = [Action("", prompt, tokens(9)) for prompt in prompts for _ in range(3)]
    actions += [actions[0], Action("", [*actions[1].prompt_ids, *actions[1].ids, *tokens(4)], tokens(5))]
    return rng.sample(actions, len(actions))


def plain_logprobs(model, actions, temperature):
    "Each sequence alone, through the model's own forward pass."
    found = []
    for action in actions:
        logits = model(input_ids=torch.tensor([[*action.prompt_ids, *action.ids]]), use_cache=False).logits[0]
        logprobs = (logits[len(action.prompt_ids) - 1 : -1] / temperature).log_softmax(-1)
        found.append(logprobs[range(len(action.ids)), action.ids])
    return torch.cat(found)


def assert_exact(policy, actions, budgets):
    expected = plain_logprobs(policy.model, actions, 0.7)
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0)) / len(expected)
    gradient = torch.autograd.grad((expected * weights).sum(), policy.parameters())
    scale = max(g.abs().max() for g in gradient)
    for policy.token_budget in budgets:
        torch.testing.assert_close(policy.logprobs(actions, 0.7), expected, atol=1e-4, rtol=0)
        policy.model.zero_grad()
        for chunk in policy.chunks(actions, 0.7):
            (chunk.logprobs * weights[chunk.index]).sum().backward()
        torch.testing.assert_close([p.grad for p in policy.parameters()], list(gradient), atol=1e-4 * scale, rtol=0)


def test_logprobs_and_gradients_equal_the_plain_pass(policy):
    assert_exact(policy, branching_actions(0, trunk=150 if runs_trees(policy.network) else 12), (7, 40, 1024))


def test_full_fine_tuning_is_exact():
    assert_exact(tiny_policy(lora=False, tie_word_embeddings=True), branching_actions(1), (7, 1024))


def test_gradient_checkpointing_is_exact():
    policy, actions = tiny_policy(), branching_actions(2)

    def gradient():
        policy.model.zero_grad()
        for chunk in policy.chunks(actions):
            chunk.logprobs.mean().backward()
        return [p.grad for p in policy.parameters()]

    policy.token_budget, calls = 20, []
    policy.network.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    expected, once = gradient(), len(calls)
    with checkpointed(policy.model):
        torch.testing.assert_close(gradient(), expected)
    assert len(calls) == 3 * once


def test_smollm2_is_exact():
    policy, task = lab.Policy.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu"), lab.Text2SQL.demo()
    for name, weight in policy.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.002, generator=torch.Generator().manual_seed(0))
    conversations = [task.messages(problem) for problem in task.test[:2] for _ in range(2)]
    actions = policy.act(conversations, lab.Sampling(max_completion_length=8, temperature=0.7), range(4))
    noted = torch.tensor([p for action in actions for p in action.logprobs])
    torch.testing.assert_close(policy.logprobs(actions, 0.7), noted, atol=1e-4, rtol=0)
    assert_exact(policy, actions, (40,))


def test_each_distinct_prefix_is_computed_once():
    policy, actions, seen = tiny_policy(), branching_actions(3), []
    policy.network.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0].numel()))

    def prefixes(actions):
        rows = [(*a.prompt_ids, *a.ids[:-1]) for a in actions]
        return len({row[: i + 1] for row in rows for i in range(len(row))})

    policy.token_budget = 10
    policy.logprobs(actions)
    assert sum(seen) == prefixes(actions)
    seen.clear()
    drawn = policy.complete(
        [a.prompt_ids for a in actions[:2]] * 9, lab.Sampling(top_k=2, max_completion_length=30), range(18)
    )
    assert sum(seen) == prefixes(drawn)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=12), st.integers(1, 12))
def test_tree_properties(sequences, budget):
    tree = build_tree(sequences)
    assert len(tree) == len({tuple(s[: i + 1]) for s in sequences for i in range(len(s))})
    visible = sees(tree, *[np.arange(len(tree))] * 2)
    for sequence, path in zip(sequences, tree.paths):
        assert all(tree.tokens[visible[node]].tolist() == sequence[: i + 1] for i, node in enumerate(path))
    parts = list(pieces(tree, budget))
    assert [node for part in parts for node in part] == list(range(len(tree)))
    assert all(len(part) <= budget or visible[part[-1], part].all() for part in parts)


def test_greedy_replies_are_those_of_generate(policy):
    prompts = [action.prompt_ids for action in branching_actions(4, trunk=12)[:5]]
    actions = policy.complete(prompts, lab.Sampling(temperature=0, max_completion_length=30), [0] * 5)
    for prompt, action in zip(prompts, actions):
        ids = torch.tensor([prompt])
        expected = policy.network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=30, do_sample=False)
        assert action.ids == expected[0, len(prompt) :].tolist()


def test_samples_do_not_depend_on_the_batch(policy):
    prompts = [action.prompt_ids for action in branching_actions(5, trunk=12)] * 2
    sampling = lab.Sampling(max_completion_length=60, top_k=3, stop=("e", "7", "%"))
    policy.token_budget, policy.cache_budget = 1024, 100_000
    together = policy.complete(prompts, sampling, range(len(prompts)))
    noted = torch.tensor([p for action in together for p in action.logprobs])
    torch.testing.assert_close(noted, plain_logprobs(policy.model, together, 1), atol=1e-4, rtol=0)
    policy.token_budget, policy.cache_budget = 5, 300
    apart = policy.complete(prompts[:8][::-1], sampling, range(8)[::-1])[::-1]
    assert [a.ids for a in apart] == [a.ids for a in together[:8]]


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 5, 1), (1.5, 0, 0.4), (1, 9, 0.7)])
def test_two_tokens_follow_the_distribution_of_transformers(temperature, top_k, top_p):
    policy, prompt, count = tiny_policy(initializer_range=0.6), [5, 9, 7], 4000
    warpers = [TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or 999), TopPLogitsWarper(top_p)]

    def probabilities(rows):
        logits = policy.model(torch.tensor(rows)).logits[:, -1].detach().double()
        for warper in warpers:
            logits = warper(None, logits)
        return logits.softmax(-1).numpy()

    joint = probabilities([prompt]).T * probabilities([[*prompt, i] for i in range(259)])
    joint[2] = np.eye(259)[0] * joint[2].sum()  # nothing follows the end token
    sampling = lab.Sampling(max_completion_length=2, temperature=temperature, top_k=top_k, top_p=top_p)
    seen = np.zeros_like(joint)
    for action in policy.complete([prompt] * count, sampling, range(count)):
        seen[(*action.ids, 0)[:2]] += 1
    assert not seen[joint == 0].any()
    common = joint * count >= 5
    cells = [
        (seen[common], joint[common]),
        *([([seen[~common].sum()], [joint[~common].sum()])] * bool(joint[~common].any())),
    ]
    observed, expected = (np.concatenate(part) for part in zip(*cells))
    assert len(observed) > 3 and chisquare(observed, expected * count).pvalue > 0.001


def test_stop_strings_and_limits():
    policy = tiny_policy(max_position_embeddings=64)
    conversations = [user("Go"), user("x" * 38), user("x" * 80)]
    free, squeezed, overflowing = policy.act(conversations, lab.Sampling(max_completion_length=30, top_k=20), [3] * 3)
    assert (len(free.ids), free.finish) == (30, "length") and len(squeezed.prompt_ids + squeezed.ids) == 64
    assert (overflowing.ids, overflowing.finish) == ([], "overflow")
    stop = next(free.text[i : i + 2] for i in range(3, 25) if free.text[i : i + 2].isascii())
    [stopped] = policy.act(conversations[:1], lab.Sampling(max_completion_length=30, top_k=20, stop=(stop,)), [3])
    assert stopped.text == free.text[: free.text.index(stop) + 2] and stopped.finish == "stop"
    assert stopped.ids == free.ids[: len(stopped.ids)] != free.ids


def test_a_models_own_generation_defaults_are_set_aside():
    policy, sampling = tiny_policy("gpt2"), lab.Sampling(max_completion_length=20)
    expected = policy.act([user("Go")], sampling, [0])
    policy.network.generation_config.update(
        repetition_penalty=5.0, no_repeat_ngram_size=1, suppress_tokens=[*range(99)]
    )
    assert policy.act([user("Go")], sampling, [0]) == expected


def test_half_precision_runs_and_stays_close():
    exact, actions = tiny_policy(), branching_actions(6)
    half = lab.Policy.load(exact.network.name_or_path, device="cpu", dtype=torch.bfloat16)
    for ours, theirs in zip(half.parameters(), exact.parameters()):
        ours.data.copy_(theirs)
    assert {p.dtype for p in half.parameters()} == {torch.float32} and half.network.dtype == torch.bfloat16
    assert (half.logprobs(actions) - exact.logprobs(actions)).abs().mean() < 0.05
    half.token_budget = 20
    for chunk in half.chunks(half.act([user("Go")] * 4, lab.Sampling(max_completion_length=30), range(4))):
        chunk.logprobs.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in half.parameters())

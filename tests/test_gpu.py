"""What matters on a GPU. These run on CUDA where there is a device, and otherwise on the CPU."""

import logging
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from toys import Letters, user
from transformers import AutoConfig

import sqlrl_lab as lab
from sqlrl_lab.models import budgets, static
from sqlrl_lab.models.layers import checkpointed
from sqlrl_lab.models.tiny import tiny_model
from sqlrl_lab.training.learner import Learner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDE = {"hidden_size": 128, "intermediate_size": 640, "head_dim": 32, "initializer_range": 0.05}
ASKED = [user(text) for text in ["How many orders?"] * 9 + ["How many products are there?", "Why?", "Why?"]]
cuda = pytest.mark.skipif(DEVICE != "cuda", reason="Needs a CUDA device.")


def load(architecture="qwen2", config=None, **options):
    return lab.Policy.load(
        tiny_model(architecture, **config or {}), **{"dtype": torch.float32, **options}, device=DEVICE
    )


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def ids(actions):
    return [action.ids for action in actions]


@pytest.mark.parametrize(
    ("options", "optim"),
    [
        ({"dtype": torch.bfloat16}, "adamw"),
        ({"dtype": torch.float16}, "adamw"),
        ({"dtype": torch.float16, "lora": False}, "adamw_8bit"),
        ({"dtype": torch.bfloat16, "load_in_4bit": True}, "paged_adamw_8bit"),
    ],
    ids=str,
)
def test_each_format_learns_and_resumes(options, optim, tmp_path):
    policy, task = load(config=WIDE, **options), Letters()
    sft = lab.SFT(max_steps=6, prompts_per_step=2, learning_rate=3e-3, optim=optim, gradient_checkpointing=True)
    lab.train(policy.copy(), task, sft.replace(max_steps=4), tmp_path / "resumed", progress=False)
    resumed = lab.train(policy.copy(), task, sft, tmp_path / "resumed", progress=False).metrics
    run = lab.train(policy, task, sft, tmp_path / "sft", progress=False)
    assert run.metrics.loss[6] < run.metrics.loss[1] - 0.5
    assert resumed.loss.tolist() == pytest.approx(run.metrics.loss.tolist(), abs=0.02 * (DEVICE == "cuda"))

    grpo = lab.GRPO(max_steps=2, prompts_per_step=2, beta=0.1, optim=optim, max_completion_length=3)
    run = lab.train(policy, task, grpo, tmp_path / "rl", [varied], progress=False)
    assert run.metrics.kl[1] == pytest.approx(0, abs=1e-3)
    assert lab.Policy.load(run, device=DEVICE, dtype=options["dtype"]).fingerprint() == policy.fingerprint()


def test_4_bits_pack_the_frozen_layers_and_stay_close():
    packed, plain = load(config=WIDE, load_in_4bit=True), load(config=WIDE)
    actions = packed.act(ASKED[-3:], lab.Sampling(max_completion_length=4), range(3))
    layer = packed.network.model.layers[0].mlp.up_proj.base_layer
    assert layer.weight.nbytes == 128 * 640 / 2 and packed.describe() != plain.describe()
    torch.testing.assert_close(packed.logprobs(actions), plain.logprobs(actions), atol=0.5, rtol=0)
    torch.testing.assert_close(packed.logprobs(actions[:1]).cpu(), torch.tensor(actions[0].logprobs), atol=0.02, rtol=0)
    with pytest.raises(lab.LabError, match="needs LoRA"):
        load(load_in_4bit=True, lora=False)


def test_an_overflow_in_float16_skips_the_update_and_lowers_the_scale():
    policy = load(dtype=torch.float16)
    learner, actions, start = Learner(policy, lab.SFT()), policy.imitate(ASKED[:1], ["Hello"]), policy.fingerprint()
    scale = learner.scaler.get_scale()
    assert learner.update(actions, lambda chunk: {"loss": 1e4 * chunk.logprobs.sum()}, 1)["skipped_updates"] == 1
    assert policy.fingerprint() == start and learner.scaler.get_scale() == scale / 2


def run_out_of_memory(policy, when):
    "In the last layer, so that part of the work is done. Returns the list of failures."

    def hook(_, inputs):
        if when(inputs[0].shape[1]):
            failures.append(inputs[0].shape[1])
            raise torch.OutOfMemoryError("CUDA out of memory.")

    failures = []
    policy.network.model.layers[-1].register_forward_pre_hook(hook)
    return failures


@pytest.mark.parametrize("kind", [lab.GRPO(beta=0.1), lab.PPO()], ids=["grpo", "ppo"])
def test_running_out_of_memory_changes_nothing_but_the_budgets(kind, tmp_path, caplog):
    algorithm = kind.replace(max_steps=2, prompts_per_step=7, num_generations=8, max_completion_length=12)
    roomy, tight, passes = load(), load(), iter(range(10**6))
    tight.token_budget, tight.cache_budget = 1024, 16384
    late = lambda: torch.is_grad_enabled() and next(passes) == 2  # noqa: E731, once some gradient has piled up
    failures = run_out_of_memory(tight, lambda tokens: tokens > (40 if tight.cache_budget > 1024 else 150) or late())
    with caplog.at_level(logging.WARNING):
        runs = [lab.train(p, Letters(), algorithm, tmp_path / str(id(p)), [varied], False) for p in (roomy, tight)]

    assert len(failures) > 3 and tight.cache_budget <= 1024 and "with gradient checkpointing" in caplog.text
    assert runs[0].rollouts().reply.tolist() == runs[1].rollouts().reply.tolist()
    assert runs[0].metrics.grad_norm.tolist() == pytest.approx(runs[1].metrics.grad_norm.tolist(), rel=1e-3)
    torch.testing.assert_close(tight.parameters(), roomy.parameters(), atol=2e-5, rtol=0)


def test_memory_that_never_suffices_is_explained(tmp_path):
    policy = load()
    start = policy.fingerprint()
    run_out_of_memory(policy, lambda tokens: True)
    with pytest.raises(lab.LabError, match="load_in_4bit"):
        lab.train(policy, Letters(), lab.SFT(max_steps=1), tmp_path, progress=False)
    assert policy.fingerprint() == start


def test_the_budgets_follow_free_memory_unless_they_are_set(monkeypatch):
    assert (lab.settings().token_budget, lab.settings().cache_budget) == budgets.DEFAULTS
    found = []
    for free in (2e7, 4e7):
        monkeypatch.setattr(budgets, "free_memory", lambda device, free=free: free)
        found.append((load().token_budget, load().cache_budget))
    assert [b / a for a, b in zip(*found)] == pytest.approx([2, 2], rel=0.05)
    monkeypatch.setattr(budgets, "settings", lambda: lab.settings().replace(token_budget=100))
    assert (load().token_budget, load().cache_budget) == (100, found[1][1])


@pytest.mark.parametrize("architecture", ["t5", "bart", "gpt2", "mamba", "gemma3n_text", "gemma3"])
def test_any_architecture_has_a_cost(architecture):
    cost = budgets.token_cost(AutoConfig.for_model(architecture), 2)
    assert 1e3 < cost.key_values < cost.layers * cost.activations < 1e8


QWEN = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SHAPES = {
    "Qwen/Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8),
    "Qwen/Qwen2.5-Coder-1.5B-Instruct": ("qwen2", 1536, 8960, 28, 12, 2),
    "Qwen/Qwen2.5-Coder-3B-Instruct": ("qwen2", 2048, 11008, 36, 16, 2),
    "Qwen/Qwen2.5-Coder-7B-Instruct": ("qwen2", 3584, 18944, 28, 28, 4),
    "Salesforce/codet5-base": ("t5", 768, 3072, 12, 12, 12),
}


@pytest.mark.parametrize(("size", "gb"), [("t4", 15), ("full", 40)])
@pytest.mark.parametrize(
    ("name", "tokens"), [("ppo-spider", 700), ("grpo-bird", 2500), ("grpo-repair", 5200), ("grpo-cleaning", 8200)]
)
def test_each_recipe_fits_its_gpu_by_the_estimate(name, tokens, size, gb, tmp_path):
    recipe = lab.recipe(name, size)
    kind, *shape = SHAPES[recipe.model]
    more = (
        {"d_ff": shape[1], "num_decoder_layers": shape[2]}
        if kind == "t5"
        else {"tie_word_embeddings": "7B" not in recipe.model}
    )
    AutoConfig.for_model(kind, **dict(zip(QWEN, shape)), **more).save_pretrained(tmp_path)
    checkpointing = recipe.rl.replace(gradient_checkpointing=True)  # which the learner turns on if it has to
    print(found := lab.estimate_memory(tmp_path, checkpointing, tokens, gb=gb, lora=recipe.lora))
    assert found.fits and found.parts["frozen weights"] > 0.4


def kept_for_backward(policy, tokens):
    "The bytes that autograd holds for one sequence, other than weights and logits."
    sizes, weights = {}, {p.untyped_storage().data_ptr() for p in policy.model.parameters()}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        next(policy.chunks(policy.imitate([user("x" * tokens)], [""])))
    return sum(sizes.values())


def test_the_estimate_of_activations_is_close_to_what_autograd_keeps():
    shape = {"hidden_size": 512, "intermediate_size": 2752, "head_dim": 64, "num_attention_heads": 8}
    policy = load(config={**shape, "num_key_value_heads": 1}, dtype=torch.bfloat16)  # Qwen2.5-3B's proportions
    for checkpointing in (False, True):
        with checkpointed(policy.model if checkpointing else torch.nn.Identity()):
            measured = kept_for_backward(policy, 100) - kept_for_backward(policy, 36)
        estimate = lab.estimate_memory(policy, lab.SFT(gradient_checkpointing=checkpointing), tokens=64, gb=15)
        assert measured < estimate.parts["activations"] * 1e9
        assert checkpointing or estimate.parts["activations"] * 1e9 < 1.25 * measured


@pytest.mark.parametrize(
    ("architecture", "sampling"),
    [
        ("llama", {"stop": ("e", "ab")}),
        ("qwen2", {"top_p": 0.8, "temperature": 0.9}),
        ("qwen3", {"top_k": 5}),
        ("mistral", {"temperature": 0}),
    ],
    ids=str,
)
def test_the_static_decoder_writes_the_same_replies(architecture, sampling):
    policy = load(architecture, {"max_position_embeddings": 72})  # which cuts the longest prompt's reply short
    how = lab.Sampling(max_completion_length=36, **sampling)
    usual, policy.static_decoding = policy.act(ASKED, how, range(12)), True
    for policy.cache_budget in (16384, 300):
        found = policy.act(ASKED, how, range(12))
        assert [(a.ids, a.text, a.finish) for a in found] == [(a.ids, a.text, a.finish) for a in usual]
        assert [a.entropy for a in found] == pytest.approx([a.entropy for a in usual], abs=1e-3)
        assert found[0].logprobs == pytest.approx(usual[0].logprobs, abs=1e-4)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append((str(operation), [getattr(x, "shape", x) for x in args if not isinstance(x, list)]))
        return operation(*args, **kwargs or {})


def test_every_static_step_is_the_same_and_asks_the_host_nothing(monkeypatch):
    def watched(work, device):
        while True:
            with Operations() as operations:
                work()
            yield steps.append(operations.seen)

    steps, policy = [], load(dtype=torch.bfloat16)
    policy.static_decoding = True
    monkeypatch.setattr(static, "repeated", watched)
    policy.act(ASKED, lab.Sampling(max_completion_length=5, top_p=0.9), range(12))
    assert len(steps) == 5 and all(step == steps[1] for step in steps[1:])
    waits = ("item", "_local_scalar", "nonzero", "is_nonzero", "unique", "_unique", "masked_select", "lift_fresh")
    assert not [name for name, _ in steps[1] if name.split(".")[1].startswith(waits)]


def test_one_recorded_step_can_be_replayed(monkeypatch):
    "As a CUDA graph is: its operations run again on the same tensors, and none of its Python does."

    def replayed(work, device):
        graph = make_fx(lambda: work())()
        while True:
            yield
            graph()

    policy, how = load(lora=False), lab.Sampling(max_completion_length=20)
    usual, policy.static_decoding = policy.act(ASKED, how, range(12)), True
    monkeypatch.setattr(static, "repeated", replayed)
    monkeypatch.setattr("sqlrl_lab.models.layers._HAS_ONEDNN", False)  # its packed weights cannot be traced
    assert ids(policy.act(ASKED, how, range(12))) == ids(usual)


@cuda
@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_a_captured_graph_agrees_with_the_training_pass(load_in_4bit):
    policy = load(config=WIDE, dtype=None, load_in_4bit=load_in_4bit)
    policy.static_decoding = True
    actions = policy.act(ASKED, lab.Sampling(max_completion_length=40), range(12))
    drawn = torch.tensor([p for action in actions for p in action.logprobs])
    torch.testing.assert_close(policy.logprobs(actions).cpu(), drawn, atol=0.1, rtol=0)


@cuda
def test_the_allocator_really_runs_out_and_the_update_goes_on():
    policy = load(config={**WIDE, "num_hidden_layers": 8})
    actions = policy.imitate([user(f"{i} " * 200) for i in range(64)], ["Hello"] * 64)
    norms = []
    for room in (None, 2e8):
        learner = Learner(policy.copy(), lab.SFT())
        learner.policy.token_budget = 2048 if room is None else 16384
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total if room else 1.0)
        try:
            norms.append(learner.update(actions, lambda chunk: {"loss": -chunk.logprobs.sum()}, 1)["grad_norm"])
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert learner.policy.token_budget < 16384 and norms[1] == pytest.approx(norms[0], rel=1e-3)


@pytest.mark.skipif(DEVICE == "cuda", reason="`make gpu` runs it at full size.")
def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parent / "bench")
    import gpu_step

    assert gpu_step.main(run=lambda function, *args: function(*args)) == []
    shown = capsys.readouterr().out
    assert all(f"| {name} |" in shown for name in gpu_step.ROWS)
    assert load().count_tokens(gpu_step.Noise().messages(0)) == gpu_step.PROMPT

"""Unsloth itself, which needs an environment of its own: `make test-unsloth`."""

import pytest

pytest.importorskip("unsloth")

import torch
from toys import Letters

import sqlrl_lab as lab
from sqlrl_lab.models.tiny import tiny_model


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_it_loads_trains_resumes_and_saves(load_in_4bit, tmp_path):
    model = tiny_model("qwen2", hidden_size=128, intermediate_size=256, head_dim=32)
    grpo = lab.GRPO(prompts_per_step=2, num_generations=4, learning_rate=1e-3, beta=0.1, eval_steps=2)
    for steps in (2, 4):
        policy = lab.load_unsloth(model, lora=lab.LoRA(r=8), load_in_4bit=load_in_4bit)
        run = lab.train(policy, Letters(), grpo.replace(max_steps=steps), tmp_path / "run", [varied], engine="trl")

    assert run.finished and run.metrics.kl[4] > 0 and run.metrics["valid/accuracy"].count() == 3
    adapter = lab.save_model(policy, tmp_path / "adapter")
    assert "## Results" in (adapter / "README.md").read_text()
    torch.testing.assert_close(lab.load_unsloth(adapter, load_in_4bit=load_in_4bit).parameters(), policy.parameters())

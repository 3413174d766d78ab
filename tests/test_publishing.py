"""Trackers, saved models, the Hub and rollouts as a dataset. Nothing here leaves the machine."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest
import torch
from huggingface_hub import HfApi, ModelCard, RepoUrl
from peft import AutoPeftModelForCausalLM
from toys import Letters, tiny_policy, user
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import sqlrl_lab as lab
from sqlrl_lab.models.tiny import tiny_model

GRPO = lab.GRPO(max_steps=2, prompts_per_step=2, num_generations=4, learning_rate=1e-2)
IDS = torch.tensor([[1, 50, 60, 70]])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    policy = tiny_policy()
    run = lab.train(policy, Letters(), GRPO, tmp_path_factory.mktemp("run"), progress=False)
    return policy, run, lab.evaluate(policy, Letters(), progress=False)


def test_trackers_follow_a_run_across_a_resume(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr("wandb.init", init := Mock())
    lab.train(tiny_policy(), Letters(), GRPO, tmp_path, progress=False)
    assert not init.called and not (tmp_path / "tensorboard").exists()
    for steps in (3, 5):
        both = GRPO.replace(max_steps=steps, report_to=["tensorboard", "wandb"])
        run = lab.train(tiny_policy(), Letters(), both, tmp_path, progress=False)

    rewards = run.metrics.reward.loc[3:].to_dict()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward")
    assert {event.step: event.value for event in events} == pytest.approx(rewards)
    assert {call.kwargs["step"]: call.args[0]["reward"] for call in init.return_value.log.call_args_list} == rewards
    assert len({call.kwargs["id"] for call in init.call_args_list}) == 1 and init.return_value.finish.call_count == 2
    assert "Say word" not in str(init.mock_calls)


@pytest.mark.parametrize("merged", [False, True])
def test_plain_libraries_load_what_is_saved(merged, trained, tmp_path):
    policy, run, report = trained
    folder = lab.save_model(run if merged else policy, tmp_path / "my model #1", merged=merged)
    loaded = (AutoModelForCausalLM if merged else AutoPeftModelForCausalLM).from_pretrained(folder)
    torch.testing.assert_close(loaded(IDS).logits, policy.model.cpu()(IDS).logits, atol=1e-4, rtol=0)
    assert (folder / "adapter_config.json").exists() != merged
    assert lab.evaluate(folder, Letters(), progress=False).rows.reply.tolist() == report.rows.reply.tolist()

    card = ModelCard.load(folder / "README.md")
    assert card.data.library_name == ("transformers" if merged else "peft")
    assert f"{report.accuracy:.1%}" in card.text and "| learning_rate | 0.01 |" in card.text
    assert str(tiny_model().parent) not in card.content and "Say " not in card.content
    with pytest.raises(lab.LabError, match="already holds"):
        lab.save_model(policy, folder)


def test_a_card_claims_no_result_of_other_weights(trained, tmp_path):
    changed = trained[0].copy()
    changed.parameters()[0].data += 1
    assert "Results" not in (lab.save_model(changed, tmp_path) / "README.md").read_text()


def test_merging_unpacks_4_bits_and_serves_encoder_decoders(tmp_path):
    packed = lab.Policy.load(tiny_model(), device="cpu", load_in_4bit=True)
    merged = AutoModelForCausalLM.from_pretrained(lab.save_model(packed, tmp_path / "packed", merged=True))
    torch.testing.assert_close(merged.state_dict(), AutoModelForCausalLM.from_pretrained(tiny_model()).state_dict())

    policy, inputs = tiny_policy("t5"), {"input_ids": IDS, "decoder_input_ids": IDS}
    merged = AutoModelForSeq2SeqLM.from_pretrained(lab.save_model(policy, tmp_path / "t5", merged=True))
    torch.testing.assert_close(merged(**inputs).logits, policy.model(**inputs).logits, atol=1e-4, rtol=0)


@pytest.fixture
def hub(monkeypatch):
    "A mock with the client's signatures. `uploaded` lists the files that it was sent."
    api = create_autospec(HfApi, instance=True)
    api.uploaded, api.create_repo.return_value = [], RepoUrl("https://huggingface.co/me/model")
    api.upload_folder.side_effect = lambda folder_path, **_: api.uploaded.extend(Path(folder_path).rglob("*"))
    monkeypatch.setattr("sqlrl_lab.bridges.hub.HfApi", lambda: api)
    return api


def test_a_push_is_private_and_sends_only_the_model(trained, hub):
    hub.model_info.return_value = SimpleNamespace(private=True)
    assert lab.push_model(trained[1], "model") == "https://huggingface.co/me/model"
    hub.create_repo.assert_called_once_with("model", private=True, exist_ok=True)
    names = {path.name for path in hub.uploaded}
    assert {"README.md", "adapter_model.safetensors", "tokenizer.json"} < names and "learner.pt" not in names


def test_a_public_repository_is_used_only_on_request(trained, hub):
    hub.model_info.return_value = SimpleNamespace(private=False)
    with pytest.raises(lab.LabError, match="is public"):
        lab.push_model(trained[0], "me/model")
    assert not hub.uploaded
    lab.push_model(trained[0], "me/model", private=False)
    assert hub.uploaded


def test_rollouts_become_a_dataset(trained, tmp_path):
    dataset, rollouts = lab.rollouts_dataset(trained[1]), trained[1].rollouts()
    assert list(dataset["rewards/solved"]) == rollouts["rewards/solved"].tolist()
    assert dataset[0]["messages"] == [*user(rollouts.question[0]), {"role": "assistant", "content": rollouts.reply[0]}]
    dataset.filter(lambda row: row["step"] == 2).save_to_disk(tmp_path)
    assert len(type(dataset).load_from_disk(tmp_path)) == 8


def test_a_dataset_of_private_or_no_rollouts(tmp_path):
    task = Letters()
    task.private = True
    run = lab.train(tiny_policy(), task, GRPO, tmp_path / "rl", progress=False)
    assert "Say word" not in str(lab.rollouts_dataset(run)[:])
    assert "Say word" in str(lab.rollouts_dataset(run, include_data=True)[:])
    assert not len(lab.rollouts_dataset(lab.train(tiny_policy(), task, lab.SFT(max_steps=1), tmp_path / "sft")))


def test_notes_on_a_users_database_are_not_saved(tmp_path):
    policy = tiny_policy()
    task = lab.Text2SQL.demo(prompt=lab.Prompt(schema="ddl", notes="Quillon is our largest client."))
    policy.trained_with = {"prompt": task.prompt_settings()}
    folder = lab.save_model(policy, tmp_path / "model")
    assert not any(b"Quillon" in path.read_bytes() for path in folder.iterdir())
    assert lab.Policy.load(folder).trained_with["prompt"]["prompt"]["schema"] == "ddl"
    assert "Quillon" in str(policy.trained_with)

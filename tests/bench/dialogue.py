"""Self-play against the published way: one dialogue at a time through `generate`, with ten critic samples a turn.

Both use one model in all three roles, the same prompts, 32 tokens for each speaker and the same number of turns.
"""

import argparse
import time

import torch
from harness import BASE, data, head, row
from transformers import AutoModelForCausalLM, AutoTokenizer

import sqlrl_lab as lab
from sqlrl_lab.core.episodes import Action
from sqlrl_lab.tasks.dialogue.cases import Turn, opening
from sqlrl_lab.tasks.dialogue.critics import critic_prompt
from sqlrl_lab.tasks.dialogue.published import ESC
from sqlrl_lab.tasks.dialogue.speakers import speaker_prompt, utterance
from sqlrl_lab.tasks.dialogue.talk import Talk
from sqlrl_lab.training.rollout import rollout


def published(task, count):
    "Play `count` dialogues to the turn limit. Returns the time at which the first began."
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32),
        AutoTokenizer.from_pretrained(BASE),
    )

    def generate(conversation, **settings):
        inputs = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
        return model.generate(**inputs, do_sample=True, **settings)[:, inputs["input_ids"].shape[1] :]

    torch.manual_seed(0)
    generate([{"role": "user", "content": "Hello."}], max_new_tokens=2)
    start = time.perf_counter()
    for case in task.train[:count]:
        talk = Talk(task.scenario, case, opening(task.scenario, case))
        for act in task.acts[: task.scenario.max_turns]:
            for side, names in (("sys", ("Therapist", "Patient")), ("usr", ("Patient", "Therapist"))):
                [ids] = generate(speaker_prompt(talk, side, act * (side == "sys")), max_new_tokens=32, temperature=0.7)
                said = Action(
                    tokenizer.decode(ids, skip_special_tokens=True), finish="length" if len(ids) == 32 else "stop"
                )
                talk.turns.append(Turn(side, utterance(said, *names) or "..."))
            generate(critic_prompt(talk), max_new_tokens=16, temperature=1.1, num_return_sequences=10)
    return start


def ours(task, count):
    actor = task.baselines()["random act"]
    task.world.cast["system"].act([[{"role": "user", "content": "Hello."}]], lab.Sampling(max_completion_length=2), [0])
    start = time.perf_counter()
    episodes = rollout(actor, task, task.train[:count], lab.Sampling())
    assert all(len(episode.steps) == task.scenario.max_turns for episode in episodes)
    return start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3, help="up to 8; longer dialogues favour the cache")
    parser.add_argument("--batch", type=int, default=16, help="dialogues that we play at once")
    parser.add_argument("--published", type=int, default=2, help="dialogues played the published way")
    args = parser.parse_args()
    scenario = ESC.replace(max_turns=args.turns, threshold=0.9999)  # so that every dialogue takes all its turns
    task, rates = lab.Dialogue.load(scenario, data() / "dialogue", BASE), []
    head("way", "dialogues", "time", "dialogues a minute", "faster")
    for name, play, count in (("published", published, args.published), ("ours", ours, args.batch)):
        start = play(task, count)
        seconds = time.perf_counter() - start
        rates.append(60 * count / seconds)
        row(name, count, f"{seconds:.1f} s", f"{rates[-1]:.1f}", f"{rates[-1] / rates[0]:.1f}x")


if __name__ == "__main__":
    main()

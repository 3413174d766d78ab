"""A four-turn GRPO step against TRL's `environment_factory`, on the same model and the same reply tokens.

An untrained model makes no tool calls, so both samplers run in full and are then steered to the same scripted calls.
"""

import random
import sys
import tempfile
from importlib.resources import files

import torch
from grpo_step import SAMPLES, trl_trainer
from harness import BASE, head, in_own_process, row
from inputs import chance
from transformers import AutoTokenizer

import sqlrl_lab as lab
from sqlrl_lab.bridges.trl_tools import environment_factory
from sqlrl_lab.core.calls import Call
from sqlrl_lab.models.draw import Replies
from sqlrl_lab.models.templates import native_calls

TURNS = 4


def set_up():
    "A tokenizer whose template has tools, one table to clean, and the ids of each turn's replies."
    tokenizer, task, draw = AutoTokenizer.from_pretrained(BASE), lab.DataCleaning.demo(budget=TURNS), random.Random(0)
    tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text(encoding="utf-8")
    task.train = [task.train[0]]

    def reply():
        named = {"row": draw.randint(1, 4), "column": draw.choice(["name", "tier"]), "value": str(draw.randint(0, 999))}
        return [*tokenizer.encode(native_calls(tokenizer, [Call("fix", named=named)], {})), tokenizer.eos_token_id]

    return tokenizer, task, [[reply() for _ in range(SAMPLES)] for _ in range(TURNS)]


def steered(logits, scripts, positions):
    logits[range(len(logits)), [script[min(at, len(script) - 1)] for script, at in zip(scripts, positions)]] = 1e3
    return logits


def ours():
    (tokenizer, task, scripts), extend = set_up(), Replies.extend

    def scripted(self, live, logits, row):
        turn = scripts[tokenizer.decode(self.prompts[0]).count("<|im_start|>assistant") - 1]
        logits = steered(logits[row], [turn[i] for i in live], self.length[live])
        return extend(self, live, logits, torch.arange(len(live)).numpy())

    Replies.extend = scripted
    policy = lab.Policy(lab.Policy.load(BASE, device="cpu").model, tokenizer)
    run = lab.train(policy, task, lab.GRPO(max_steps=2, learning_rate=1e-6), tempfile.mkdtemp(), [chance], False)
    turns = run.rollouts(step=2, full=True).turns
    assert [[list(turn["ids"]) for turn in episode] for episode in turns] == [list(ids) for ids in zip(*scripts)]
    tokens = sum(len(episode[-1]["prompt_ids"]) + len(episode[-1]["ids"]) for episode in turns)
    return {"seconds": run.metrics.filter(like="time/").loc[2].sum(), "tokens": tokens}


def trl(batch):
    (tokenizer, task, scripts), lengths = set_up(), []
    messages = [{"role": m["role"], "content": m["content"]} for m in task.messages(task.train[0])]
    factory = environment_factory(task, task.train, tokenizer)
    limits = {"max_completion_length": 1024, "max_tool_calling_iterations": TURNS - 1}
    trainer, times = trl_trainer(BASE, tokenizer, [{"prompt": messages, "problem_index": 0}], batch, factory, **limits)
    generate = trainer.model.generate

    def scripted(**inputs):
        turn, start = scripts[len(lengths)], inputs["input_ids"].shape[1]
        lengths.append(int(inputs["attention_mask"].sum()) + sum(map(len, turn)))
        return generate(**inputs, logits_processor=[lambda ids, x: steered(x, turn, [ids.shape[1] - start] * SAMPLES)])

    trainer.model.generate = scripted
    trainer.train()
    assert len(lengths) == TURNS
    return {"seconds": times[1] - times[0], "tokens": lengths[-1]}


if __name__ == "__main__":
    batch = int(sys.argv[1]) if sys.argv[1:] else 4
    own, peer = in_own_process(ours), in_own_process(trl, batch)
    head("side", "step", "tokens", "peak memory", "time over ours", "for each token")
    for name, side in {"ours": own, f"TRL, {batch} sequences a pass": peer}.items():
        ratio = side["seconds"] / own["seconds"]
        ratios = f"{ratio:.1f}x", f"{ratio * own['tokens'] / side['tokens']:.1f}x"
        row(name, f"{side['seconds']:.1f} s", f"{side['tokens']:,}", f"{side['gb']:.1f} GB", *ratios)

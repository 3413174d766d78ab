"""One side of ppo_step.py: TRL 0.11.4's PPO, which needs an environment of its own (ppo_peer.txt)."""

import json
import sqlite3
import sys
import time
from contextlib import closing

import torch
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import AutoModelForSeq2SeqLMWithValueHead, PPOConfig, PPOTrainer


def reward(sql, problem):
    with closing(sqlite3.connect(f"{problem['database']}?mode=ro", uri=True)) as connection:
        gold = connection.execute(problem["gold"]).fetchall()
        try:
            return float(connection.execute(sql).fetchall() == gold)
        except sqlite3.Error:
            return -1.0


def step_seconds(job, mini_batch):
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=["q", "v"], task_type="SEQ_2_SEQ_LM")
    model = AutoModelForSeq2SeqLMWithValueHead.from_pretrained(job["model"], peft_config=lora)
    sizes = {"batch_size": 8, "mini_batch_size": mini_batch, "gradient_accumulation_steps": 4 // mini_batch}
    trainer = PPOTrainer(
        PPOConfig(**sizes, ppo_epochs=1, learning_rate=5e-6, max_grad_norm=0.5), model, None, tokenizer
    )
    drawn = {"do_sample": True, "top_k": 0, "min_new_tokens": job["tokens"], "max_new_tokens": job["tokens"]}
    for batch in job["batches"]:
        start, queries = time.perf_counter(), [torch.tensor(problem["ids"]) for problem in batch]
        replies = trainer.generate(queries, batch_size=8, **drawn)
        texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
        trainer.step(queries, replies, [torch.tensor(reward(*pair)) for pair in zip(texts, batch)])
        yield time.perf_counter() - start


if __name__ == "__main__":
    job = json.load(sys.stdin)
    print(json.dumps({size: list(step_seconds(job, size)) for size in job["mini_batches"]}))

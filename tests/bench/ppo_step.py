"""A whole PPO step against TRL 0.11.4's: the same Spider prompts, 32 new tokens each, and two updates.

PPO_PEER=path/to/the/peer/bin/python python tests/bench/ppo_step.py [MINI_BATCH ...]
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from harness import head, row, spider

import sqlrl_lab as lab
from sqlrl_lab.training.evaluation import fit_task
from sqlrl_lab.training.prompts import shuffled

MODEL, TOKENS, STEPS = "google/flan-t5-small", 32, 4


def ours():
    "The seconds of each step, and the batches that it drew."
    recipe = lab.recipe("ppo-spider", "full")
    policy, task = lab.Policy.load(MODEL, lora=recipe.lora), spider(prompt=recipe.prompt)
    policy.chat.ends = []  # every reply runs to its limit, on both sides
    task.train, task.valid = fit_task(task, policy).trainable()[::50], []
    ppo = recipe.rl.replace(
        max_steps=STEPS, max_completion_length=TOKENS, early_stop_kl=None, load_best_model_at_end=False
    )
    with TemporaryDirectory() as out:
        metrics = lab.train(policy, task, ppo, out, lab.rewards.bounded(), progress=False).metrics
    assert (metrics["updates"] == 2).all() and (metrics["completions/mean_length"] == TOKENS).all()
    batches = [
        [task.train[i] for i in shuffled(("",) * len(task.train), 8, ppo.seed, step)] for step in range(1, STEPS + 1)
    ]
    task = fit_task(task, policy)

    def described(problem):
        [ids] = policy.chat.encode([task.messages(problem)])
        return {"ids": ids, "gold": problem.gold, "database": task.db_path(problem).resolve().as_uri()}

    return metrics.filter(like="time/"), [list(map(described, batch)) for batch in batches]


if __name__ == "__main__":
    command = [os.environ["PPO_PEER"], Path(__file__).with_name("ppo_peer.py")]
    (times, batches), sizes = ours(), [*map(int, sys.argv[1:])] or [4]
    job = json.dumps({"model": MODEL, "tokens": TOKENS, "batches": batches, "mini_batches": sizes})
    peer = json.loads(subprocess.run(command, input=job, text=True, stdout=subprocess.PIPE, check=True).stdout)
    own = times[1:].mean()  # the first step of each side warms it up
    tokens = mean(len(problem["ids"]) for batch in batches[1:] for problem in batch)
    head("tokens a prompt", "ours", "of which sampling", "TRL 0.11.4", "its mini-batch", "faster")
    for size, seconds in peer.items():
        spent = (f"{part:.1f} s" for part in (own.sum(), own["time/sample"], mean(seconds[1:])))
        row(f"{tokens:.0f}", *spent, size, f"{mean(seconds[1:]) / own.sum():.1f}x")

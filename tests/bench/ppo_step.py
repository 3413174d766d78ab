"""A whole PPO step against TRL 0.11.4's: the same Spider prompts, 32 new tokens each, and two updates.

python tests/bench/ppo_step.py PEER_PYTHON
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from harness import hardware, spider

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
    batches = [[task.train[i] for i in shuffled(("",) * len(task.train), 8, ppo.seed, step)] for step in range(1, STEPS + 1)]
    task = fit_task(task, policy)

    def described(problem):
        [ids] = policy.chat.encode([task.messages(problem)])
        return {"ids": ids, "gold": problem.gold, "database": task.db_path(problem).resolve().as_uri()}

    return metrics.filter(like="time/"), [list(map(described, batch)) for batch in batches]


if __name__ == "__main__":
    times, batches = ours()
    job = json.dumps({"model": MODEL, "tokens": TOKENS, "batches": batches, "mini_batches": [1, 2, 4]})
    command = [sys.argv[1], Path(__file__).with_name("ppo_peer.py")]
    peer = json.loads(subprocess.run(command, input=job, text=True, stdout=subprocess.PIPE, check=True).stdout)
    own = times[1:].mean()  # the first step of each side warms it up
    tokens = mean(len(problem["ids"]) for batch in batches[1:] for problem in batch)
    print(f"{hardware()}; {tokens:.0f} tokens a prompt; {own.round(2).to_dict()}\n")
    print("| TRL's mini-batch | TRL | ours | ratio |\n| --- | --- | --- | --- |")
    for size, seconds in peer.items():
        print(f"| {size} | {mean(seconds[1:]):.1f} s | {own.sum():.1f} s | {mean(seconds[1:]) / own.sum():.1f}x |")

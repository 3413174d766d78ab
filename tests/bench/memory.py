"""Resident memory over 500 GRPO steps on Spider train, with checkpoints and evaluation.

The model is a tiny random one, so that its own memory hides nothing. It writes no SQL, so each reply is graded as a
variant of the gold that its length picks. That way every step fills the caches of results, trees and witnesses.
"""

import os

import psutil
from harness import head, row, scratch, spider

import sqlrl_lab as lab
from sqlrl_lab.models.tiny import tiny_model

SHOWN = 50, 100, 250, 500


class Answered(lab.Text2SQL):
    def grade(self, problem, reply):
        gold = problem.gold.rstrip("; ")
        variants = [f"SELECT * FROM ({gold})", gold.replace("=", "!="), gold.partition(" WHERE")[0], reply]
        return super().grade(problem, variants[len(reply.encode()) % len(variants)])


def resident_megabytes():
    "At each step."
    found, task = [], spider(Answered)

    def watch(prompts, **_):
        found.append(psutil.Process().memory_info().rss / 1e6)
        return [None] * len(prompts)

    sizes = {"prompts_per_step": 1, "num_generations": 4, "max_completion_length": 6, "max_eval_problems": 20}
    grpo = lab.GRPO(max_steps=SHOWN[-1], prompts_together=1, **sizes)
    run = lab.train(lab.Policy.load(tiny_model()), task, grpo, rewards=[*task.rewards, watch], progress=False)
    assert len(found) == SHOWN[-1] and run.metrics.solved.mean() > 0.1
    return found


if __name__ == "__main__":
    os.environ["SQLRL_LAB_QUERY_TIMEOUT"] = "0.5"  # some variants are joins that run for many seconds
    with scratch():
        megabytes = resident_megabytes()
    head("step", *SHOWN)
    row("resident memory", *(f"{megabytes[step - 1]:,.0f} MB" for step in SHOWN))

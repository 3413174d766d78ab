"""Training that test_processes.py runs both in one process and under `accelerate launch`."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
from toys import Letters, TwoTurns, tiny_policy

import sqlrl_lab as lab
from sqlrl_lab.core.errors import StopRun
from sqlrl_lab.models.tiny import tiny_model

RANK, CALLS = int(os.environ.get("RANK", 0)), itertools.count(1)
SHORT = {"max_steps": 4, "prompts_per_step": 3, "learning_rate": 1e-3, "save_steps": 3, "eval_steps": 4}
GRPO = lab.GRPO(num_generations=4, **SHORT)


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def flat(completion_ids, **_):
    return [0.5] * len(completion_ids)


def pausing(completion_ids, **_):
    "Stops in the last process alone, at its third call."
    if next(CALLS) == 3 and RANK == 1:
        raise StopRun("Pause.")
    return varied(completion_ids)


def half():
    return lab.Policy.load(tiny_model(), device="cpu", dtype=torch.float16)


CASES = {
    "grpo": (tiny_policy, Letters, GRPO.replace(beta=0.1, num_mini_batches=2, scale_rewards="batch"), varied),
    "one group": (tiny_policy, TwoTurns, GRPO.replace(prompts_per_step=1, prompt_sampling="teaching"), varied),
    "no gradient": (tiny_policy, Letters, GRPO.replace(max_steps=1), flat),
    "one example": (half, Letters, lab.SFT(**SHORT).replace(prompts_per_step=1, max_steps=8, eval_steps=None), flat),
    "ppo": (tiny_policy, Letters, lab.PPO(kl_target=0.01, kl_horizon=10, **SHORT), varied),
    "resumed": (tiny_policy, Letters, GRPO.replace(beta=0.1), pausing),
}


def run_cases(out):
    "The weights that each case ends with, and the errors on the way."
    found, errors = {}, []
    for name, (load, task, algorithm, reward) in CASES.items():
        for _ in range(2):  # the second call resumes, or just loads
            policy = load()
            try:
                lab.train(policy, task(), algorithm, out / name, [reward], progress=False)
            except StopRun as error:
                errors.append([name, str(error)])
        found[name] = policy.fingerprint()
    recipe = lab.recipe("demo", "smoke").changed({"test_limit": 3, "sft.prompts_per_step": 2, "rl.num_generations": 2})
    found["recipe/grpo"] = recipe.run(out=out / "recipe", progress=False).policy.fingerprint()
    return {"weights": found, "errors": errors}


if __name__ == "__main__":
    out = Path(sys.argv[1])
    found, policy = run_cases(out), tiny_policy()
    try:
        lab.train(policy, Letters(), GRPO.replace(seed=RANK), out / "unlike", progress=False)
    except lab.LabError as error:
        found["unlike"] = str(error)
    for steps in (2, 3):
        policy, grpo = tiny_policy(), GRPO.replace(prompts_per_step=2, max_steps=steps, eval_steps=2)
        lab.train(policy, Letters(), grpo, out / "trl", [varied], progress=False, engine="trl")
    found["weights"]["trl"] = policy.fingerprint()
    (out / f"{RANK}.json").write_text(json.dumps(found))

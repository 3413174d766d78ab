"""What GRPO adds to the demo's warm start, and what SFT alone reaches in the same time.

    python tests/bench/demo_gain.py [ARM ...]    # a seed's number, or "sft"; by default 0 1 2 sft

Runs are kept under runs/, so arms can be trained in separate processes, and a last call prints them all.
"""

import sys
import time

import sqlrl_lab as lab

SFT_ALONE_STEPS = 130  # of 8 new examples each: about as long as the warm start and GRPO together


def trained(policy, task, algorithm, out):
    start = time.process_time()
    run = lab.train(policy, task, algorithm, lab.settings().runs_dir / out, progress=False)
    print(f"{out}: {time.process_time() - start:.0f} s of CPU in this call", flush=True)
    if not any(name.startswith(f"{algorithm.max_steps:07d}-test") for name in run.reports):
        lab.evaluate(policy, lab.Text2SQL.demo(), max_completion_length=64, progress=False)
    return list(run.reports.values())[-1]


def main(arms):
    reports = {"warm start": [], "GRPO": [], "SFT alone": []}
    for arm in arms:
        policy, task, recipe = lab.Policy.load(), lab.Text2SQL.demo(), lab.recipe("demo")
        if arm == "sft":
            sft = recipe.sft.replace(max_steps=SFT_ALONE_STEPS, prompts_per_step=8, eval_steps=None)
            reports["SFT alone"].append(trained(policy, task, sft, "demo-sft-alone"))
            continue
        folder = f"demo-seed-{arm}".removesuffix("-seed-0")
        for name, (part, algorithm) in zip(reports, recipe.changed({"seed": arm}).stages(task)):
            reports[name].append(trained(policy, part, algorithm, f"{folder}/{type(algorithm).__name__.lower()}"))
        print(lab.compare({name: reports[name][-1] for name in ("warm start", "GRPO")}), flush=True)
    for rule in ("strict", "witness"):
        print(lab.compare({name: found for name, found in reports.items() if found}, rule))


if __name__ == "__main__":
    main(sys.argv[1:] or ["0", "1", "2", "sft"])

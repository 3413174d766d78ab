"""A whole GRPO step against TRL's GRPOTrainer, and greedy evaluation against `generate`.

    SQLRL_LAB_DATA=... python tests/bench/grpo_step.py [WORKLOAD ...]

Each measurement has a process of its own, one after another. Both sides get the same model, LoRA, prompts and
sampling settings, in float32 on the CPU, and random rewards, so that every group trains.
"""

import argparse
import tempfile
import time

import torch
from harness import BASE, head, in_own_process, matmul_rate, row, spider
from inputs import chance
from transformers import AutoTokenizer

import sqlrl_lab as lab
from sqlrl_lab.core.files import atomic
from sqlrl_lab.models.tree import build_tree
from sqlrl_lab.sql.schema import read_schema

SAMPLES = 8
LONG = lab.Prompt(schema="ddl", examples=8, max_tokens=1500)
WORKLOADS = {  # the model, a database for each prompt, and the longest reply
    "sft": ("sft", ["car_1"] * 4, 48),
    "base": ("base", ["car_1"] * 4, 48),
    "four": ("base", ["car_1", "world_1", "tvshow", "orchestra"], 48),
    "long": ("shallow", ["world_1", "tvshow"], 200),
}


class Typed(lab.Text2SQL):
    "Prompts with column types and foreign keys: about 230 tokens on car_1."

    def messages(self, problem):
        tables = read_schema(self.db_path(problem)).tables
        lines = [f"{t.name}({', '.join(f'{c.name} {c.type}' for c in t.columns)})" for t in tables]
        lines += [
            f"{t.name}.{k.columns[0]} references {k.table}.{k.references[0]}" for t in tables for k in t.foreign_keys
        ]
        system = "\n".join(["Answer the question with one SQLite query on these tables.", *lines])
        return [{"role": "system", "content": system}, {"role": "user", "content": problem.question}]


def model_folder(name):
    "SmolLM2 as it is; after 32 steps of SFT on four of Spider's training databases; or cut to its first six layers."
    folder = lab.settings().cache_dir / "bench" / name
    if name != "base" and not folder.exists():
        policy, task = lab.Policy.load(BASE, device="cpu"), spider(Typed, prompt=lab.Prompt())
        if name == "sft":
            task = task.filtered(["movie_1", "manufactory_1", "allergy_1", "soccer_2"])
            sft = lab.SFT(max_steps=32, prompts_together=1, eval_steps=None)
            lab.train(policy, task, sft, tempfile.mkdtemp(), progress=False)
        model = policy.model.merge_and_unload()
        if name == "shallow":
            model.model.layers, model.config.num_hidden_layers = model.model.layers[:6], 6
        with atomic(folder) as draft:
            model.save_pretrained(draft)
            policy.tokenizer.save_pretrained(draft)
    return {"folder": BASE if name == "base" else str(folder)}


def workload_task(workload, count_tokens):
    task, databases = spider(prompt=LONG) if workload == "long" else spider(Typed), WORKLOADS[workload][1]
    task = task.fitted(count_tokens, {})
    task.train = [[p for p in task.test if p.db_id == db][10 * i] for i, db in enumerate(databases)]
    return task


def ours(workload, model, steps=3):
    "A step is timed from one call of the reward to the next, so it includes recording every rollout."
    policy, length = lab.Policy.load(model, device="cpu"), WORKLOADS[workload][2]
    task = workload_task(workload, policy.count_tokens)
    grpo = lab.GRPO(max_steps=steps, learning_rate=1e-6, num_generations=SAMPLES, max_completion_length=length)
    times = []

    def timed_chance(**columns):
        times.append(time.perf_counter())
        return chance(**columns)

    run = lab.train(policy, task, grpo, tempfile.mkdtemp(), [timed_chance], progress=False)
    seconds = (times[-1] - times[0]) / (steps - 1)
    print(run.metrics.filter(like="time/"))

    output = policy.network.get_output_embeddings().weight.numel()
    body = sum(p.numel() for name, p in policy.network.model.layers.named_parameters() if "lora" not in name)
    tokens = distinct = flops = 0
    for _, rollouts in run.rollouts(full=True).groupby("step"):
        turns = [turns[0] for turns in rollouts.turns]
        tree = build_tree([[*t["prompt_ids"], *t["ids"][:-1]] for t in turns])
        predicting = {node for t, path in zip(turns, tree.paths) for node in path[len(t["prompt_ids"]) - 1 :]}
        tokens, distinct = tokens + sum(map(len, tree.paths)), distinct + len(tree)
        flops += 3 * 2 * (body * len(tree) + output * len(predicting))  # sampling, forward, and backward to the inputs
    prompts = sorted({len(t["prompt_ids"]) for t in turns})
    found = {"seconds": seconds, "tokens": tokens / steps, "distinct": distinct / steps, "flops": flops / steps}
    return {**found, "reply": run.metrics["completions/mean_length"].mean(), "prompts": prompts}


def trl_trainer(model, tokenizer, rows, batch, environment_factory=None, **settings):
    "A trainer for one step on `rows`, and the list in which it notes when that step begins and ends."
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    times = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    config = GRPOConfig(
        tempfile.mkdtemp(),
        max_steps=1,
        num_generations=SAMPLES,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=SAMPLES * len(rows) // batch,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        **settings,
    )
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    parts = {"processing_class": tokenizer, "peft_config": lora, "environment_factory": environment_factory}
    return GRPOTrainer(network, [chance], config, Dataset.from_list(rows), callbacks=[Clock()], **parts), times


def trl(workload, model, batch):
    tokenizer = AutoTokenizer.from_pretrained(model)

    def count_tokens(messages):
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    task = workload_task(workload, count_tokens)
    rows = [{"prompt": task.messages(problem)} for problem in task.train]
    trainer, times = trl_trainer(model, tokenizer, rows, batch, max_completion_length=WORKLOADS[workload][2])
    trainer.train()
    return {"seconds": times[1] - times[0], "reply": trainer.state.log_history[-1].get("completions/mean_length")}


def evaluation(model, batch=None):
    "96 dev questions on four databases. `generate` gets batches sorted by length, and is not charged for grading."
    task, policy = spider(Typed), lab.Policy.load(model, lora=batch is None, device="cpu")
    databases = ("flight_2", "pets_1", "network_1", "concert_singer")
    task.test = [p for db in databases for p in [p for p in task.test if p.db_id == db][:24]]
    start = time.perf_counter()
    if batch is None:
        replies = lab.evaluate(policy, task, max_completion_length=64, progress=False).rows.reply.tolist()
    else:
        prompts, replies = policy.chat.encode([task.messages(problem) for problem in task.test]), [""] * 96
        order = sorted(range(96), key=lambda i: len(prompts[i]))
        for part in (order[i : i + batch] for i in range(0, 96, batch)):
            inputs = policy.tokenizer.pad(
                {"input_ids": [prompts[i] for i in part]}, padding_side="left", return_tensors="pt"
            )
            ids = policy.network.generate(**inputs, max_new_tokens=64, do_sample=False)[
                :, inputs["input_ids"].shape[1] :
            ]
            for i, text in zip(part, policy.tokenizer.batch_decode(ids, skip_special_tokens=True)):
                replies[i] = text
    return {"seconds": time.perf_counter() - start, "replies": replies}


COMPARED = {  # what the table calls each, and the sequences in one of TRL's passes
    "sft": ("one database, after SFT", 8),
    "base": ("one database, base model", 8),
    "four": ("four databases, base model", 8),
    "long": ("long prompts and replies", 2),
}


def compare_step(workload, batch, rate):
    model, (title, usual) = in_own_process(model_folder, WORKLOADS[workload][0])["folder"], COMPARED[workload]
    own, batch = in_own_process(ours, workload, model), usual if batch is None else batch
    peer, floor = batch and in_own_process(trl, workload, model, batch), own["flops"] / rate
    row(
        title,
        f"{sum(own['prompts']) / len(own['prompts']):,.0f} + {own['reply']:.0f}",
        f"{own['distinct'] / own['tokens']:.0%} of {own['tokens']:,.0f}",
        f"{own['seconds']:.1f} s, {own['gb']:.1f} GB",
        f"{peer['seconds']:.1f} s, {peer['gb']:.1f} GB" if peer else "",
        f"{peer['seconds'] / own['seconds']:.1f}x" if peer else "",
        f"{floor:.1f} s",
        f"{own['seconds'] / floor:.1f}x",
    )


def compare_evaluation(batch):
    model = in_own_process(model_folder, "sft")["folder"]
    own, peer = in_own_process(evaluation, model), in_own_process(evaluation, model, batch)
    same = sum(a == b for a, b in zip(own["replies"], peer["replies"]))
    head("greedy evaluation", "`lab.evaluate`", "`generate`", "faster", "equal replies")
    times = (f"{side['seconds']:.1f} s" for side in (own, peer))
    row(f"{len(own['replies'])} questions", *times, f"{peer['seconds'] / own['seconds']:.1f}x", same)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["sft", "four", "long", "evaluation"])
    parser.add_argument("--batch", type=int, help="the peer's batch size; 0 times a step without TRL")
    args, rate = parser.parse_args(), matmul_rate()
    if steps := [name for name in args.workloads if name != "evaluation"]:
        floor = f"floor at {rate / 1e9:.0f} GFLOP/s"
        head("workload", "prompt + reply", "distinct tokens", "ours", "TRL", "faster", floor, "ours over the floor")
    for name in steps:
        compare_step(name, args.batch, rate)
    if "evaluation" in args.workloads:
        compare_evaluation(args.batch or 16)

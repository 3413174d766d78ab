"""A whole GRPO step on a GPU against TRL's GRPOTrainer without vLLM, and the memory of grpo-bird in 4 bits.

    python tests/bench/gpu_step.py

The model has Qwen2.5-Coder-3B's shape and random weights, so nothing is downloaded and replies run to their limit.
Prompts share only their first few tokens, and rewards are random, so that every group trains. Each row has a process
of its own, and a step of warm-up. With no GPU, a tiny model checks the script, and the figures mean nothing.
"""

import random
import sys
import tempfile
import time
import traceback

import torch
from harness import hardware, in_own_process
from transformers import AutoModelForCausalLM, Qwen2Config

import sqlrl_lab as lab
from sqlrl_lab.models.precision import pick_dtype
from sqlrl_lab.models.tiny import byte_tokenizer

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
SHAPE = dict(zip(NAMES, (2048, 11008, 36, 16, 151936) if GPU else (64, 128, 2, 4, 300)))
PROMPT, REPLY = (1700, 256) if GPU else (60, 4)
STEP = lab.GRPO(max_steps=3, prompts_per_step=4, num_generations=8, max_completion_length=REPLY, learning_rate=1e-6)


class Noise(lab.Task):
    train = range(24)

    def messages(self, problem):
        letters = random.Random(problem).choices("abcdefghijklmnopqrstuvwxyz", k=PROMPT - 19)  # 19 for the template
        return [{"role": "user", "content": "".join(letters)}]

    def grade(self, problem, reply):
        return lab.Outcome(False)


def make_model(folder):
    config = Qwen2Config(**SHAPE, num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=2, pad_token_id=0)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=pick_dtype(DEVICE)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return {}


def measured(train):
    "`train` takes a reward. A step is timed from one call of it to the next."
    times = []

    def chance(prompts, **_):
        times.append(time.perf_counter())
        return [random.random() for _ in prompts]

    with tempfile.TemporaryDirectory() as out:
        train(chance, out)
    peak = torch.cuda.max_memory_reserved() / 1e9 if GPU else 0.0
    return {"seconds": times[-1] - times[-2] if len(times) > 1 else None, "peak": peak}


def ours(model, static):
    policy = lab.Policy.load(model, device=DEVICE)
    policy.static_decoding = static
    return measured(lambda reward, out: lab.train(policy, Noise(), STEP, out, [reward], progress=False))


def trl(model):
    "It goes without gradient checkpointing, which costs time, on a GPU that then holds four samples a pass."
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def train(reward, out):
        dtype, gb = pick_dtype(DEVICE), torch.cuda.mem_get_info()[1] / 1e9 if GPU else 0
        size, checkpointing = (8, False) if gb > 130 else (4, gb < 70)
        names = "max_steps", "num_generations", "max_completion_length", "learning_rate"
        batch = {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": 32 // size,
            "gradient_checkpointing": checkpointing,
        }
        precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "use_cpu": not GPU}
        config = GRPOConfig(
            out, **{name: getattr(STEP, name) for name in names}, **batch, **precision, save_strategy="no"
        )
        data = Dataset.from_list([{"prompt": Noise().messages(problem)} for problem in Noise.train])
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        GRPOTrainer(network, [reward], config, data, processing_class=byte_tokenizer(), peft_config=lora).train()

    return measured(train)


def packed(model):
    "One step of grpo-bird's full size, with the allocator held to 14.5 GB. CUDA itself takes the rest of 15."
    if GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, 14.5e9 / torch.cuda.mem_get_info()[1]))
    recipe = lab.recipe("grpo-bird", "full")
    grpo = recipe.rl.replace(max_steps=1, **({} if GPU else {"max_completion_length": REPLY}))
    policy = lab.Policy.load(model, lora=recipe.lora, device=DEVICE, load_in_4bit=True)
    print(lab.estimate_memory(policy, grpo, PROMPT + grpo.max_completion_length, gb=15))
    return measured(lambda reward, out: lab.train(policy, Noise(), grpo, out, [reward], progress=False))


ROWS = {
    "TRL": (trl,),
    "ours": (ours, False),
    "ours, static decoder": (ours, True),
    "grpo-bird full, 4 bits": (packed,),
}


def main(run=in_own_process):
    "Prints the table, and returns the rows that failed."
    where = torch.cuda.get_device_name() if GPU else f"No GPU, so these figures mean nothing. {hardware()}"
    print(f"{where}\n\n| | seconds a step | TRL's time over this | peak GB |\n| --- | --- | --- | --- |", flush=True)
    found = {}
    with tempfile.TemporaryDirectory() as model:
        run(make_model, model)
        for name, (function, *args) in ROWS.items():
            try:
                found[name] = row = run(function, model, *args)
            except (RuntimeError, lab.LabError):  # the other rows are still worth having
                traceback.print_exc()
                print(f"| {name} | failed | | |", flush=True)
                continue
            seconds = f"{row['seconds']:.2f}" if row["seconds"] else ""
            ratio = f"{found['TRL']['seconds'] / row['seconds']:.1f}" if seconds and "TRL" in found else ""
            print(f"| {name} | {seconds} | {ratio} | {row['peak']:.1f} |", flush=True)
    return [name for name in ROWS if name not in found]


if __name__ == "__main__":
    sys.exit(bool(main()))

"""Each feature through each interface that has it, at a usual size and at ten times that.

    SQLRL_LAB_DATA=... python tests/bench/everything.py [--model MODEL] [ROW ...]

A row is a function of the scale, 1 or 10. It makes its input, and returns the work to time.
"""

import argparse
import gc
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stdout
from functools import cache, partial
from itertools import cycle

from harness import BASE, COMMAND, duration, head, row, scratch, spider
from inputs import chance, made_up_run, new_folder, own_files, published, spider_times

import sqlrl_lab as lab
from sqlrl_lab.core.episodes import Action
from sqlrl_lab.models.tiny import tiny_model
from sqlrl_lab.sql import analysis, execute
from sqlrl_lab.training.heap import kept_heap
from sqlrl_lab.training.learner import Learner
from sqlrl_lab.training.loop import Job, train_step

ROWS, OPEN, OPTIONS = {}, ExitStack(), argparse.Namespace(model=BASE)


def timed(interface, what):
    "`what` says what is done at the usual size, with the number that grows in bold."
    return lambda prepare: ROWS.setdefault(prepare.__name__, (interface, what, prepare))[2]


def command(*args):
    return partial(subprocess.run, [COMMAND, *map(str, args)], check=True, capture_output=True)


def evaluation(policy, task, **options):
    return partial(lab.evaluate, policy, task, progress=False, **options)


@timed("Python", "load **1** Spider")
def load(scale):
    return partial(lab.Text2SQL.spider, spider_times(scale))


@timed("Python", "run the training golds of **1** Spider")
def golds(scale):
    return load(scale)().trainable


@timed("Python", "load a CSV table of **10,000** rows with **100** questions, and run their golds")
def csv(scale):
    files = own_files(10_000 * scale, 100 * scale)
    return lambda: lab.Text2SQL.from_files(*files).trainable()


@timed("Python", "build the witnesses of **20** golds of Spider train, and check a right answer to each")
def witnesses(scale):
    task = load(scale)()
    pairs = [(f"SELECT * FROM ({p.gold.rstrip('; ')})", p.gold, task.db_path(p)) for p in task.train[scale::317]]
    return lambda: [lab.verify(*pair, rule="witness") for pair in pairs[: 20 * scale]]


@timed("Python", "grade a join with no condition, which returns **20,000** rows")
def cross_join(scale):
    task, reply = spider(), f"SELECT city.Name, city.Population, country.Name FROM city, country LIMIT {20_000 * scale}"
    return partial(task.score, next(p for p in task.test if p.db_id == "world_1"), reply)


@timed("Python", "score **972** published predictions")
def score(scale):
    return partial(lab.score, load(scale)(), spider_times(scale) / "predictions.txt")


@timed("command", "`score` the same")
def score_command(scale):
    return command("score", spider_times(scale) / "predictions.txt", "--spider", spider_times(scale))


class Published:
    "Replies to Spider dev with each published system's query in turn, so that votes are between real results."

    def __init__(self, task):
        lines, asked = list(zip(*published())), [(str(task.messages(p)), p.id.removeprefix("dev-")) for p in task.test]
        self.replies = {prompt: cycle(lines[int(place)]) for prompt, place in asked}

    def act(self, conversations, sampling, seeds):
        return [Action(next(self.replies[str(messages)])) for messages in conversations]


@timed("Python", "evaluate **24** questions with a vote of 8 published queries")
def voting(scale):
    return evaluation(Published(task := spider()), task, limit=24 * scale, samples=8)


@timed("Python", "evaluate the tiny model on **5** questions")
def evaluate(scale):
    return evaluation(lab.Policy.load(tiny_model()), spider(), limit=5 * scale)


@timed("command", "`eval` the same")
def eval_command(scale):
    return command("eval", tiny_model(), "--spider", spider_times(1), "--limit", 5 * scale)


@timed("command", "`train demo --size smoke`, with **5** GRPO steps")
def train_command(scale):
    changes = "--size", "smoke", "--set", f"rl.max_steps={5 * scale}"
    return command("train", "demo", *changes, "--out", new_folder())


def solve(task, count):
    assert all(task.score(problem, *task.solution(problem)).solved for problem in task.test[:count])


@timed("Python", "generate and solve **12** repair problems")
def repair(scale):
    return lambda: solve(lab.SQLRepair.demo(test=12 * scale, seed=scale), 12 * scale)


@timed("Python", "generate and solve **40** tables to clean")
def cleaning(scale):
    return lambda: solve(lab.DataCleaning(), 40 * scale)


@timed("Python", "evaluate random acts on **20** simulated bargains")
def bargaining(scale):
    task = lab.Dialogue.demo()
    return evaluation(task.baselines()["random act"], task, split="train", limit=20 * scale)


@cache
def loaded(rank):
    policy = lab.Policy.load(OPTIONS.model, lora=lab.LoRA(r=rank))
    policy.complete([[5, 6]], lab.Sampling(max_completion_length=2), [0])
    return policy


def model(endless=True):
    "If `endless`, every reply runs to its limit."
    policy = loaded(16)
    policy.chat.ends = [] if endless else [policy.tokenizer.eos_token_id]
    return policy


@cache
def questions():
    "Questions with prompts of like length, each on another of Spider's training databases."
    task = spider(prompt=lab.Prompt())
    task.train = [p for p in {p.db_id: p for p in task.train}.values() if 330 < len(str(task.messages(p))) < 450]
    assert len(task.train) >= 10
    return task


@timed("Python", "sample 8 replies of 12 tokens to **1** prompt")
def sampling(scale):
    asked = [questions().messages(problem) for problem in questions().train[:scale] for _ in range(8)]
    return partial(model().act, asked, lab.Sampling(max_completion_length=12), range(len(asked)))


def step(algorithm, task=None):
    task = task or questions()
    OPEN.enter_context(kept_heap())
    job = Job(model(algorithm.on_policy), algorithm.replace(learning_rate=1e-7), task, task.train, [], [chance], False)
    return partial(train_step, job, Learner(job.policy, job.algorithm), 1)


@timed("Python", "an SFT step on **1** example")
def sft(scale):
    return step(lab.SFT(prompts_per_step=scale))


SHORT = {"num_generations": 4, "max_completion_length": 8}


@timed("Python", "a GRPO step on **1** prompt, with 4 replies of 8 tokens")
def grpo(scale):
    return step(lab.GRPO(prompts_per_step=scale, **SHORT))


@timed("Python", "a PPO step on the same")
def ppo(scale):
    return step(lab.PPO(prompts_per_step=scale, **SHORT))


@timed("Python", "a REINFORCE step on the same")
def reinforce(scale):
    return step(lab.REINFORCE(prompts_per_step=scale, **SHORT))


class Sized(lab.Task):
    "One prompt, of about `tokens` tokens of Spider's questions."

    def __init__(self, tokens):
        tokenizer = model().tokenizer
        ids = tokenizer.encode(" ".join(p.question for p in spider().test[:300]), verbose=False)
        self.train = [tokenizer.decode(ids[: tokens - model().count_tokens(self.messages(""))])]

    def messages(self, problem):
        return [{"role": "user", "content": problem}]

    def grade(self, problem, reply):
        return lab.Outcome(False)


@timed("Python", "a GRPO step on a prompt of **150** tokens, with 4 replies of 8")
def long_prompt(scale):
    return step(lab.GRPO(**SHORT), Sized(150 * scale))


@timed("Python", "a GRPO step on a prompt of 40 tokens, with 4 replies of **20**")
def long_replies(scale):
    return step(lab.GRPO(num_generations=4, max_completion_length=20 * scale), Sized(40))


def learner(rank):
    "One that has taken a step, and so has its optimizer's state."
    found = Learner(loaded(rank), lab.SFT(learning_rate=1e-7))
    found.update([Action("", [5, 6], [7])], lambda chunk: {"loss": -chunk.logprobs.sum()}, 1)
    return found


@timed("Python", "save a checkpoint of LoRA with rank **16**")
def save(scale):
    return partial(learner(16 * scale).save, new_folder())


@timed("Python", "restore it")
def restore(scale):
    (saved := learner(16 * scale)).save(folder := new_folder())
    return partial(saved.restore, folder)


@timed("Python", "resume the tiny model's run on **100** Spider questions, for one step")
def resume(scale):
    def train(steps, out):
        task = spider()
        task.train = task.train[: 100 * scale]
        lab.train(lab.Policy.load(tiny_model()), task, lab.SFT(max_steps=steps), out, progress=False)

    train(1, out := new_folder())
    return partial(train, 2, out)


@timed("Python", "read all rollouts of a run of **50** steps")
def rollouts(scale):
    return lab.Run(made_up_run(50 * scale)).rollouts


@timed("Python", "write its report")
def report(scale):
    return partial(lab.report, made_up_run(50 * scale))


@timed("command", "`report` the same")
def report_command(scale):
    return command("report", made_up_run(50 * scale))


@timed("widget", "open its dashboard, and then a step's rollouts")
def dashboard(scale):
    folder = made_up_run(50 * scale)
    return lambda: lab.dashboard(folder).go(tab="rollouts", step=25).close()


@timed("Python", "rescore a run of **5** steps")
def rescore(scale):
    task = lab.Text2SQL.demo()
    return partial(lab.rescore, made_up_run(5 * scale), task, task.rewards)


@timed("widget", "open the playground on **1** Spider, and send a query")
def playground(scale):
    task = load(scale)()
    return lambda: lab.dashboard(task=task).go(play="send", reply=task.test[0].gold + " LIMIT 1").close()


@timed("Python", "compare and draw **2** arms of 3 seeds, on 972 questions")
def compare(scale):
    found = score(1)()
    return lambda: lab.compare({f"arm {n}": [found] * 3 for n in range(2 * scale)})._repr_html_()


def remote(task):
    return lab.RemoteTask(OPEN.enter_context(lab.serving(task)))


@timed("server", "list **200** questions of Spider")
def listing(scale):
    task = spider()
    task.test = task.train[: 200 * scale]
    return partial(getattr, remote(task), "test")


@timed("server", "evaluate **32** of Spider dev, with published queries")
def served(scale):
    task = remote(spider())
    assert task.test  # listed before the clock starts
    return evaluation(Published(spider()), task, limit=32 * scale)


def warm_up():
    "Pay for the imports that a first use makes."
    task, policy = lab.Text2SQL.demo(), lab.Policy.load(tiny_model())
    run = lab.train(policy, task, lab.GRPO(max_steps=1, prompts_per_step=1, **SHORT), progress=False)
    task.score(task.test[0], f"SELECT * FROM ({task.test[0].gold})")
    lab.dashboard(run, task).close()
    lab.report(run)
    solve(lab.SQLRepair.demo(test=4), 4)
    with OPEN:
        solve(remote(task), 0)


def seconds(prepare, scale, clock=time.perf_counter):
    "With no query's result or tree remembered."
    with OPEN, redirect_stdout(sys.stderr):
        work = prepare(scale)
        execute.forget()
        analysis.parse.cache_clear()
        gc.collect()
        start = clock()
        work()
        return clock() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--model", help='for sampling, steps and checkpoints; "tiny" is a random one')
    parser.parse_args(namespace=OPTIONS)
    with scratch():
        OPTIONS.model = tiny_model() if OPTIONS.model == "tiny" else OPTIONS.model
        warm_up()
        head("row", "interface", "work", "usual", "ten times", "ratio")
        for name in OPTIONS.rows:
            interface, what, prepare = ROWS[name]
            usual, tenfold = seconds(prepare, 1), seconds(prepare, 10)
            row(name, interface, what, duration(usual), duration(tenfold), f"{tenfold / usual:.1f}")

"""The time of one cleaning step in process, and steps per second through `sqlrl-lab serve`."""

import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean

import sqlrl_lab as lab

EPISODES = 64


def script(task, problem):
    "Inspect every column that the budget allows, and then solve."
    solution = task.solution(problem)
    return [f'inspect("{name}")' for name in problem.rules][: problem.budget - len(solution)] + solution


def in_process(task):
    "Each step reads a reply, makes its call and answers. The last also grades the table."
    print("| table | " + " | ".join(f"{name}, ms" for name in ("inspect", "fix", "delete", "submit", "all")) + " |")
    print("| --- " * 6 + "|")
    times = defaultdict(lambda: defaultdict(list))
    for problem in task.test:
        env = task.env(problem)
        env.reset()
        for reply in script(task, problem):
            start = time.thread_time()
            feedback = env.step(reply)
            spent = time.thread_time() - start
            times[problem.table][reply.partition("(")[0]].append(spent)
            times[problem.table]["all"].append(spent)
        assert feedback.outcome.solved
    for table, found in times.items():
        cells = [f"{1e3 * mean(found[name]):.3f}" for name in ("inspect", "fix", "delete", "submit", "all")]
        print(f"| {table} | {' | '.join(cells)} |")


def rate(local, remote, count, together):
    "Steps per second of wall time, with connecting, resetting, grading and display data included."
    scripts, problems = [script(local, problem) for problem in local.test[:count]], remote.test[:count]
    start = time.perf_counter()
    for first in range(0, count, together):
        envs = {i: remote.env(problems[i]) for i in range(first, first + together)}
        for env in envs.values():
            env.reset()
        for turn in range(max(map(len, scripts))):
            playing = [i for i in envs if turn < len(scripts[i])]
            feedback = remote.step([envs[i] for i in playing], [scripts[i][turn] for i in playing])
            assert all(found.outcome.solved for found in feedback if found.outcome)
    return sum(map(len, scripts)) / (time.perf_counter() - start)


def served(task):
    command = [Path(sys.executable).with_name("sqlrl-lab"), "serve", "sqlrl_lab:DataCleaning", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            remote = lab.RemoteTask(server.stdout.readline().split()[-1])
            rate(task, remote, 4, 4)
            print("\n| episodes at once | steps per second through the server |\n| --- | --- |")
            for together in (1, EPISODES):
                print(f"| {together} | {rate(task, remote, EPISODES, together):,.0f} |")
        finally:
            server.terminate()


if __name__ == "__main__":
    in_process(lab.DataCleaning())
    served(lab.DataCleaning())

"""The time of one cleaning step in process, and steps per second through `sqlrl-lab serve`."""

import subprocess
import time
from collections import defaultdict
from statistics import mean

from harness import COMMAND, head, row

import sqlrl_lab as lab

EPISODES = 64


def script(task, problem):
    "Inspect every column that the budget allows, and then solve."
    solution = task.solution(problem)
    return [f'inspect("{name}")' for name in problem.rules][: problem.budget - len(solution)] + solution


def in_process(task):
    "Each step reads a reply, makes its call and answers. The last also grades the table."
    times = defaultdict(list)
    for problem in task.test:
        env = task.env(problem)
        env.reset()
        for reply in script(task, problem):
            start = time.thread_time()
            feedback = env.step(reply)
            times[reply.partition("(")[0]].append(time.thread_time() - start)
        assert feedback.outcome.solved
    head("a step in process", "the slowest tool's")
    every = [spent for found in times.values() for spent in found]
    row(f"{1e3 * mean(every):.2f} ms", f"{1e3 * max(map(mean, times.values())):.2f} ms")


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
    command = [COMMAND, "serve", "sqlrl_lab:DataCleaning", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            remote = lab.RemoteTask(server.stdout.readline().split()[-1])
            rate(task, remote, 4, 4)
            head("episodes at once", "steps a second through the server")
            for together in (1, EPISODES):
                row(together, f"{rate(task, remote, EPISODES, together):,.0f}")
        finally:
            server.terminate()


if __name__ == "__main__":
    in_process(lab.DataCleaning())
    served(lab.DataCleaning())

"""A user's own task, for `sqlrl-lab serve served:Lookup`."""

import sqlite3
from contextlib import contextmanager

import sqlrl_lab as lab


class Asking:
    def __init__(self, task, number):
        self.task, self.number = task, number

    def reset(self):
        return [{"role": "user", "content": f"Double {self.number}."}]

    def step(self, reply):
        if reply == "crash":
            raise KeyError("a fault in the task")
        if reply == "hint":
            return lab.Feedback([{"role": "user", "content": f"Inside playing: {self.task.entered}"}], reward=-0.25)
        [(double,)] = self.task.database.execute("SELECT 2 * ?", [self.number])
        return lab.Feedback(outcome=lab.Outcome(reply == str(double), graded=reply != "unclear"))


class Lookup(lab.Task):
    train, test, entered = range(6), range(6, 9), 0

    def __init__(self):
        self.database = sqlite3.connect(":memory:")  # usable only in the thread that made it

    def env(self, problem):
        return Asking(self, problem)

    @contextmanager
    def playing(self):
        self.entered += 1
        yield
        self.entered -= 1

"""Runs of scripted replies, written as training writes them. They need no model."""

import numpy as np

from sqlrl_lab.core.episodes import Action
from sqlrl_lab.core.task import score_episodes
from sqlrl_lab.runs.shards import rollout_row
from sqlrl_lab.runs.writer import Writer
from sqlrl_lab.training.rollout import play


def played(task, problems, reply, samples=4):
    "Scored episodes in which `reply(episode)` is said at each turn."
    episodes = play(task, problems, samples, lambda open_ones, _: [Action(reply(episode)) for episode in open_ones])
    score_episodes(task, episodes, task.rewards)
    for episode in episodes:
        group = [other.score.total for other in episodes if other.group == episode.group]
        episode.advantage = episode.score.total - np.mean(group)
    return episodes


def start(folder, task, steps=3, **algorithm):
    config = {"algorithm": {"name": "GRPO", "max_steps": steps, **algorithm}, "task": {"name": type(task).__name__}}
    return Writer(folder, config, private=task.private)


def record(writer, task, step, episodes, **metrics):
    means = {"reward": [e.score.total for e in episodes], "solved": [e.outcome.solved for e in episodes]}
    rows = [rollout_row(episode, step, "train", task.facets(episode.problem)) for episode in episodes]
    writer.add({"step": step, **{name: np.mean(values) for name, values in means.items()}, **metrics}, rows, None)
    writer.flush()


def scripted_run(folder, task, reply, steps=3, problems=None, **algorithm):
    writer, episodes = start(folder, task, steps, **algorithm), played(task, problems or task.train[:3], reply)
    for step in range(1, steps + 1):
        record(writer, task, step, episodes)
    return folder

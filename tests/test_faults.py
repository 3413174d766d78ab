"""Kills, full disks, wrong paths, misspelt settings and an absent Hub, through Python and the command."""

import errno
import multiprocessing
import os
import random
import shlex
import shutil
import signal
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
from hub_server import Hub
from huggingface_hub import constants
from test_resume import GRPO, assert_same, at_call, train
from toys import Letters, tiny_policy

import sqlrl_lab as lab
from sqlrl_lab.cli import main
from sqlrl_lab.models.tiny import tiny_model
from sqlrl_lab.recipes.recipe import Recipe
from sqlrl_lab.runs import shards
from sqlrl_lab.training import evaluation
from sqlrl_lab.training.learner import Learner

EVERY_STEP = {"max_steps": 5, "eval_steps": 2, "save_steps": 1, "save_total_limit": 1}
RECIPE = Recipe(
    name="letters", model="tiny", sft=lab.SFT(learning_rate=1e-3, **EVERY_STEP), rl=GRPO.replace(**EVERY_STEP)
)
# A kill comes just after one of the first so many calls of a function.
MOMENTS = {
    "an update": (Learner, "update", 4),
    "sampling": (Learner, "act", 2),
    "an evaluation": (evaluation, "rollout", 3),
    "a half-written checkpoint": (lab.Policy, "save", 3),
    "a shard or report without its name": (shards.pq, "write_table", 4),
    "any file being flushed": (os, "fsync", 40),
    "deleting an old checkpoint": (os, "unlink", 30),
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return RECIPE.run(Letters(), tmp_path_factory.mktemp("unbroken"), progress=False)


def assert_same_result(result, expected):
    assert result.policy.fingerprint() == expected.policy.fingerprint()
    for name, run in expected.runs.items():
        assert_same(result.runs[name], run)
    for name, report in expected.reports.items():
        pd.testing.assert_frame_equal(result.reports[name].rows, report.rows)


def run_until_killed(out, moment, number, delay):
    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    at_call(pytest.MonkeyPatch(), *MOMENTS[moment][:2], number, threading.Timer(delay, kill).start if delay else kill)
    RECIPE.run(Letters(), out, progress=False)


def test_a_recipe_killed_at_twenty_random_moments_ends_as_an_unbroken_one(unbroken, tmp_path):
    context, rng, out = multiprocessing.get_context("forkserver"), random.Random(0), tmp_path / "0"
    heavy = ["sqlrl_lab.recipes.recipe", "sqlrl_lab.training.start", "sqlrl_lab.bridges.trl_engine"]
    context.set_forkserver_preload([*heavy, "sqlrl_lab.views.curves", "transformers.models.llama.modeling_llama"])
    stages = []
    while len(stages) < 20:
        moment = list(MOMENTS)[len(stages) % len(MOMENTS)]
        when = moment, rng.randint(1, MOMENTS[moment][2]), rng.choice([0, rng.uniform(0, 0.02)])
        child = context.Process(target=run_until_killed, args=(out, *when))
        child.start()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        runs = [lab.Run(path.parent) for path in out.glob("*/run.json")]
        for run in runs:
            assert run.metrics.index.is_unique and not run.rollouts().duplicated(["step", "group", "sample"]).any()
        stages += [len(runs)] if child.exitcode else []
        if not child.exitcode or len(stages) == 20:
            assert_same_result(RECIPE.run(Letters(), out, progress=False), unbroken)
            assert not list(out.glob("*/checkpoints/*.draft"))
            out = tmp_path / f"after-{len(stages)}"
    assert {1, 2} <= set(stages)


def fill_disk_at(monkeypatch, pattern):
    "From the first file like `pattern`, nothing can be flushed to the disk."
    opened, full = Path.open, []

    def watched(path, mode="r", *args, **kwargs):
        full.extend([path] * path.match(pattern))
        if full and mode == "r+b":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return opened(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", watched)


@pytest.mark.parametrize(
    "pattern", ["sft/checkpoints/.step-0000003*/*", "grpo/rollouts/.0000003*", "grpo/reports/.0000004*", ".curve*"]
)
def test_a_full_disk_is_named_and_costs_nothing(pattern, unbroken, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(lab.LabError, match="No space left on device"):
        fill_disk_at(patch, pattern)
        RECIPE.run(Letters(), tmp_path, progress=False)
    assert not list(tmp_path.rglob("*.draft"))
    assert_same_result(RECIPE.run(Letters(), tmp_path, progress=False), unbroken)


def test_a_full_disk_leaves_the_old_report_and_predictions(unbroken, tmp_path, monkeypatch, capsys):
    for name in ("old.html", "old.json"):
        (tmp_path / name).write_text("kept")
    task = lab.Text2SQL.demo()
    fill_disk_at(monkeypatch, ".old.*")
    with pytest.raises(lab.LabError, match=r"old\.json: No space left"):
        task.write_predictions(tmp_path / "old.json", {})
    assert main(["report", str(unbroken.runs["GRPO"].path), "--out", str(tmp_path / "old.html")]) == 1
    assert "old.html: No space left" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept", "kept"]


def test_a_second_recipe_at_the_same_folder_is_refused(unbroken, tmp_path, monkeypatch):
    def second():
        with pytest.raises(lab.LabError, match="Another training is writing"):
            RECIPE.run(Letters(), tmp_path, progress=False)
        refused.append(True)

    refused = []
    at_call(monkeypatch, Learner, "act", 2, second)
    assert_same_result(RECIPE.run(Letters(), tmp_path, progress=False), unbroken)
    assert refused


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("train demo --size smoke --spider ''", "spider is empty"),
        ("train demo --size smoke --set rl.learning_rat=1", "Did you mean 'learning_rate'?"),
        ("train demo --size smoke --files nowhere none.csv", "no questions in none.csv"),
        ("train demo --size smoke --spider .", "and holds []"),
        ("score none.csv --task cleaning", "are for text-to-SQL"),
        ("eval sft --task cleaning --predictions new.txt", "are for text-to-SQL"),
        ("eval sft --predictions none.csv/new.txt", "none.csv is a file, not a folder"),
        ("eval sft --predictions sft", "sft: it is a folder"),
        ("eval .", "a folder of runs"),
        ("eval sft", "its weights are damaged"),
        ("report sft --out none.csv/new.html", "none.csv is a file, not a folder"),
    ],
)
def test_the_command_names_the_cause(command, said, unbroken, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("none.csv").write_text("question,sql\n")
    Path("dev.json").write_text("[]")
    for weights in shutil.copytree(unbroken.runs["SFT"].path, Path("sft")).rglob("*.safetensors"):
        os.truncate(weights, 100)
    assert main(shlex.split(command)) == 1
    assert said in capsys.readouterr().err


def test_a_run_cannot_go_below_a_file(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(lab.LabError, match="notes is a file, not a folder"):
        train(tmp_path / "notes" / "run")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(tiny_model())
    url = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    changed = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": url, "HF_HUB_OFFLINE": False}
    for name, value in {**changed, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("A request was retried."))
    yield server
    server.close()


@pytest.mark.parametrize(("name", "said"), [("org/gated", "it is gated"), ("org/absent", "no such public model")])
def test_a_model_that_the_hub_withholds(name, said, hub, capsys):
    assert main(["eval", name]) == 1 and said in capsys.readouterr().err


def test_with_no_network_only_a_downloaded_model_loads_and_nothing_is_retried(hub, tmp_path, capsys):
    first = lab.Policy.load("org/base", device="cpu")
    first.save(adapter := tmp_path / "adapter")
    hub.close()
    assert {lab.Policy.load(name, device="cpu").fingerprint() for name in ("org/base", adapter)} == {
        first.fingerprint()
    }
    with pytest.raises(lab.LabError, match=f"{hub.url} cannot be reached"):
        lab.Policy.load("org/other")
    assert not constants.HF_HUB_OFFLINE and "Loading weights" not in capsys.readouterr().err


def test_an_adapter_on_the_hub_loads_with_and_without_a_network(hub, tmp_path):
    policy, hub.folder = tiny_policy(), tmp_path / "adapter"
    policy.save(hub.folder)
    assert lab.Policy.load("org/adapter", device="cpu").fingerprint() == policy.fingerprint()
    hub.close()
    assert lab.Policy.load("org/adapter", device="cpu").fingerprint() == policy.fingerprint()

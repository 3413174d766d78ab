"""Two CPU processes under `accelerate launch`, against one."""

import json
import os
import shutil
import socket
import subprocess
import sys

import launched
import pandas as pd
import pytest
import torch

import sqlrl_lab as lab


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    where = ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*launch, *where, launched.__file__, out], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return out, [json.loads((out / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    launched.run_cases(out := tmp_path_factory.mktemp("one"))
    return out


@pytest.mark.parametrize("name", [*launched.CASES, "recipe/grpo"])
def test_two_processes_make_the_run_that_one_does(name, one, two):
    alone, together = lab.Run(one / name), lab.Run(two[0] / name)
    assert [found["weights"][name] for found in two[1]] == [together.checkpoints[-1].weights] * 2
    assert alone.checkpoints[0].weights != alone.checkpoints[-1].weights or name in ("no gradient", "recipe/grpo")

    close = {"check_like": True, "rtol": 1e-3, "atol": 1e-5}
    pd.testing.assert_frame_equal(*(run.metrics.filter(regex="^(?!time/)") for run in (alone, together)), **close)
    for split in ("train", "valid"):
        pd.testing.assert_frame_equal(alone.rollouts(split=split), together.rollouts(split=split), **close)
    weights = [lab.Policy.load(run, device="cpu").parameters() for run in (alone, together)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


def test_one_process_extends_what_two_began(one, two, tmp_path):
    load, task, algorithm, reward = launched.CASES["grpo"]
    runs = [shutil.copytree(out / "grpo", tmp_path / out.name) for out in (one, two[0])]
    longer = [lab.train(load(), task(), algorithm.replace(max_steps=5), run, [reward], False) for run in runs]
    assert longer[0].metrics.grad_norm[5] == pytest.approx(longer[1].metrics.grad_norm[5], rel=1e-3)


def test_a_stop_in_one_process_stops_all(two):
    assert [found["errors"] for found in two[1]] == [[["resumed", "Pause."]]] * 2


def test_processes_that_disagree_are_refused(two):
    assert all("algorithm.seed: was 0, now 1" in found["unlike"] for found in two[1])


def test_trl_writes_and_resumes_one_run(two):
    run = lab.Run(two[0] / "trl")
    assert [found["weights"]["trl"] for found in two[1]] == [run.checkpoints[-1].weights] * 2
    assert run.rollouts().groupby(["step", "group"]).size().tolist() == [4] * 6
    assert run.rollouts().groupby("step").reward.mean().tolist() == pytest.approx(run.metrics.reward.dropna().tolist())


def test_our_engine_refuses_a_sharded_launch(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(lab.LabError, match="without DeepSpeed"):
        lab.train(launched.tiny_policy(), launched.Letters(), launched.GRPO, tmp_path)

import asyncio
import signal
import subprocess
import sys
from pathlib import Path
from random import Random
from threading import Event

import httpx
import pytest
import served
from openenv.core import GenericEnvClient

import sqlrl_lab as lab
from sqlrl_lab.bridges import openenv_client, openenv_host
from sqlrl_lab.cli import main
from sqlrl_lab.core.episodes import Action, Sampling
from sqlrl_lab.core.errors import StopRun
from sqlrl_lab.core.task import replay, score_episodes
from sqlrl_lab.models.tiny import tiny_model
from sqlrl_lab.training.rollout import rollout


def cut_down(task, train=8, test=16):
    task.train, task.valid, task.test = task.train[:train], [], task.test[:test]
    return task


LOCAL = cut_down(lab.DataCleaning(rows=6, issues=3))


@pytest.fixture(scope="module")
def url():
    with lab.serving(LOCAL) as url:
        yield url


@pytest.fixture(scope="module")
def own_url():
    command = [Path(sys.executable).with_name("sqlrl-lab"), "serve", "served:Lookup", "--port", "0"]
    with subprocess.Popen(command, cwd=Path(served.__file__).parent, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 130
        finally:
            server.kill()


def script(problem, seed):
    "Some of the fixes, some damage, a look and a bad call, in a random order."
    random = Random(seed)
    calls = [*LOCAL.solution(problem)[:-1], f"delete({random.randint(1, 6)})", f'inspect("{[*problem.rules][1]}")', "?"]
    return [*random.sample(calls, random.randint(1, len(calls))), "submit()"]


def test_64_concurrent_episodes_stay_apart_and_score_as_in_process(url):
    async def play(number, together):
        async with GenericEnvClient(url) as client:
            steps = [await client.reset(split="test", index=number % 16)]
            replies = script(LOCAL.test[number % 16], number)
            for turn in range(9):
                await together.wait()
                steps += [await client.step({"reply": replies[turn]})] if turn < len(replies) else []
            return steps

    async def play_all():
        together = asyncio.Barrier(64)
        return await asyncio.gather(*(play(number, together) for number in range(64)))

    totals = set()
    for number, steps in enumerate(asyncio.run(play_all())):
        problem = LOCAL.test[number % 16]
        episode = replay(LOCAL, problem, script(problem, number))
        score_episodes(LOCAL, [episode], LOCAL.rewards)
        assert [step.observation["messages"] for step in steps[:-1]] == [step.observation for step in episode.steps]
        assert steps[-1].done and sum(step.reward for step in steps[1:]) == episode.score.total
        assert steps[-1].observation["result"]["parts"] == episode.score.parts
        totals.add(episode.score.total)
    assert len(totals) > 4


def cut(env):
    async def abort():
        env.client._ws.transport.abort()

    openenv_client._started(abort()).result()


class Remembering(lab.RemoteTask):
    def env(self, problem):
        self.envs = [*getattr(self, "envs", []), super().env(problem)]
        return self.envs[-1]


def test_a_dropped_connection_is_an_error_on_that_episode_alone(url):
    task, solution = Remembering(url), LOCAL.solution(LOCAL.test[0])

    class Solver:
        def act(self, conversations, sampling, seeds):
            turn = len(conversations[0]) // 2 - 1
            if turn == 1:
                cut(task.envs[1])
            return [Action(solution[turn])] * len(conversations)

    episodes = rollout(Solver(), task, task.test[:1], Sampling(), samples=3)
    score_episodes(task, episodes, task.rewards)
    assert [episode.score and episode.score.total for episode in episodes] == [1, None, 1]
    assert (episodes[1].outcome.status, episodes[1].outcome.graded) == ("failed", False)
    assert task.marks(task.test[0], episodes[1].outcome) == {"solved": None}


def test_a_server_that_goes_away_grades_nothing_and_stops_the_run():
    with lab.serving(LOCAL) as url:
        task = lab.RemoteTask(url)
        env = task.env(task.test[0])
        env.reset()
    assert not env.step("submit()").outcome.graded
    with pytest.raises(StopRun, match="Cannot start an episode"):
        task.score(task.test[0], "submit()")
    with pytest.raises(lab.LabError, match="should be a URL of `sqlrl-lab serve`"):
        lab.RemoteTask(url)


def test_a_late_answer_is_no_reward():
    given_up = Event()

    class Slow(lab.Task):
        test = range(1)

        def messages(self, problem):
            return [{"role": "user", "content": "Take your time."}]

        def grade(self, problem, reply):
            return lab.Outcome(given_up.wait(60))

    with lab.serving(Slow()) as url:
        task = lab.RemoteTask(url, timeout=3)
        with pytest.raises(lab.LabError, match="failed before it could be graded"):
            task.score(task.test[0], "Done.")
        given_up.set()


def test_a_run_knows_the_problems_and_not_the_port(url):
    found = []
    for local in (LOCAL, cut_down(lab.DataCleaning(rows=7, issues=3))):
        with lab.serving(local) as other:
            task = lab.RemoteTask(other)
            found.append(task.fingerprint(task.train))
    task = lab.RemoteTask(url)
    assert task.fingerprint(task.train) == found[0] != found[1]


def test_training_through_the_server_gives_the_weights_of_training_in_process(tmp_path):
    def brief(completion_ids, **_):
        return [sum(ids) % 7 for ids in completion_ids]

    found, start = [], lab.Policy.load(tiny_model())
    small = cut_down(lab.DataCleaning.demo(), test=4)
    with lab.serving(small) as url:
        for name, task in {"local": small, "remote": lab.RemoteTask(url)}.items():
            policy, grpo = (
                start.copy(),
                lab.GRPO(max_steps=1, prompts_per_step=2, num_generations=2, max_completion_length=4),
            )
            lab.train(policy, task, lab.SFT(max_steps=1, prompts_per_step=2), tmp_path / name / "sft", progress=False)
            run = lab.train(policy, task, grpo, tmp_path / name / "grpo", [*task.rewards, brief], progress=False)
            report = lab.evaluate(policy, task, max_completion_length=4, progress=False)
            rows = run.rollouts(full=True)[["problem_id", "reward", "rewards/fixed", "display"]]
            found.append(
                (policy.fingerprint(), rows.to_dict(), report.rows[["problem_id", "table", "score"]].to_dict())
            )
    assert found[0] == found[1] and found[0][0] != start.fingerprint()


def test_a_task_of_one_turn_keeps_its_rewards_and_rules():
    local = cut_down(lab.Text2SQL.demo(), test=3)
    replies = [(i, reply) for i, p in enumerate(local.test) for reply in (p.gold, "SELECT 1", "DROP TABLE orders")]
    expected = [local.score(local.test[i], reply) for i, reply in replies]
    with lab.serving(local) as url:
        remote = lab.RemoteTask(url)
        for (i, reply), score in zip(replies, expected):
            found = remote.score(remote.test[i], reply)
            assert (found.total, found.parts, found.solved) == (score.total, score.parts, score.solved)
            assert remote.marks(remote.test[i], found.outcome) == local.marks(local.test[i], score.outcome)
        assert remote.stop == local.stop and remote.rules == list(local.marks(local.test[0], expected[0].outcome))


def test_the_command_serves_a_users_task_on_loopback(own_url):
    task = lab.RemoteTask(own_url)
    assert own_url.startswith("http://127.0.0.1:") and len(task.train) == 6
    assert task.score(task.test[0], "hint", "12").total == served.Lookup().score(6, "hint", "12").total == 0.75
    with pytest.raises(StopRun, match="a fault in the task"):
        task.score(task.test[0], "crash")
    with pytest.raises(lab.LabError, match="must define solution"):
        task.solution(task.train[0])


def test_rewards_add_up_and_an_ungraded_episode_has_none(own_url):
    with GenericEnvClient(own_url).sync() as client:
        assert client.reset(seed=8).observation["messages"][0]["content"] == "Double 2."
        hint, last = (client.step({"reply": reply}) for reply in ("hint", "4"))
        assert (hint.reward, last.reward, hint.observation["messages"][0]["content"]) == (-0.25, 1, "Inside playing: 1")
        client.reset()
        unclear = client.step({"reply": "unclear"})
        assert unclear.done and unclear.reward is None


def test_bad_requests_get_a_reason_and_leave_the_connection_usable(url):
    with GenericEnvClient(url).sync() as client:
        with pytest.raises(RuntimeError, match="reset first"):
            client.step({"reply": "submit()"})
        for options, message in [
            ({"index": 99}, "no problem 99"),
            ({"split": "tset"}, "'test'"),
            ({"indx": 1}, "index"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                client.reset(**options)
        client.reset(index=0)
        assert client.step({"reply": "submit()"}).done
        with pytest.raises(RuntimeError, match="reset first"):
            client.step({"reply": "submit()"})


def test_no_answer_to_a_held_out_problem_is_served(url):
    task = lab.RemoteTask(url)
    assert task.solution(task.train[3]) == LOCAL.solution(LOCAL.train[3])
    with pytest.raises(lab.LabError, match="training problems only"):
        task.solution(task.test[0])
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get("/sqlrl_lab/solution/8").status_code == 400
        card = client.post("/sqlrl_lab/task", json={"split": "test", "index": 0}).json()["task"]
    assert set(card) == {"id", "facets", "digest"}


def test_a_web_page_cannot_use_the_server(url):
    with httpx.Client(base_url=url, trust_env=False) as client:
        headers = [{}, {"origin": url}, {"origin": "https://page.example"}, {"host": "page.example"}]
        assert [client.get("/sqlrl_lab/about", headers=h).status_code for h in headers] == [200, 200, 403, 403]
    with pytest.raises(ConnectionError, match="403"), GenericEnvClient(url, headers=headers[2]).sync():
        pass


def test_the_command_says_what_is_wrong(url, capsys, monkeypatch):
    assert main(["serve", "cleaning", "--port", url.rpartition(":")[2]]) == 1
    assert main(["serve", "cleanin"]) == 1
    monkeypatch.setattr(openenv_host, "find_spec", lambda name: None)
    assert main(["serve", "cleaning", "--port", "0"]) == 1
    said = capsys.readouterr().err
    assert all(part in said for part in ("Cannot listen on 127.0.0.1", "Did you mean 'cleaning'", "sqlrl-lab[openenv]"))

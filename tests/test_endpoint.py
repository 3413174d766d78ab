"""Endpoint against real servers on loopback. Providers' addresses are only inspected, never called."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
from chat_server import chat_server, closed_port, completion, error

from sqlrl_lab.core.episodes import Action, Sampling
from sqlrl_lab.core.errors import ConfigError, StopRun
from sqlrl_lab.core.settings import settings
from sqlrl_lab.models.endpoint import Endpoint, _request

KEY = "sk-test-0123456789abcdef"
SHORT = Sampling(max_completion_length=8)
FAILED = Action("", finish="failed")


@pytest.fixture(autouse=True)
def no_real_keys(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "GEMINI_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server(request):
    with chat_server(request.node.nodeid) as server:
        yield server


def say(endpoint, *texts, sampling=SHORT, seed=0):
    return endpoint.act([[{"role": "user", "content": text}] for text in texts], sampling, [seed] * len(texts))


def kept(endpoint):
    return sorted((settings().cache_dir / "replies" / endpoint.fingerprint()).glob("*"))


def test_replies_come_in_order_and_each_is_paid_for_once(server):
    endpoint, words = Endpoint("m", server.url), ["a", "é ☃", "a", *map(str, range(20))]
    assert say(endpoint, *words) == [Action(word.upper()) for word in words]
    assert len(server.requests) == 22 and endpoint.spent == 22 * 15
    assert say(Endpoint("m", server.url + "/", cap=0), *words) == say(endpoint, *words)
    assert len(server.requests) == 22 and say(endpoint) == []


def test_the_cache_tells_requests_apart(server):
    say(Endpoint("m", server.url), "a")
    say(Endpoint("other", server.url), "a")
    say(Endpoint("m", server.url + "/other"), "a")
    say(Endpoint("m", server.url, extra={"reasoning_effort": "low"}), "a")
    for seed in (1, 2**31, 2**62):
        say(Endpoint("m", server.url), "a", seed=seed)
    for change in ({"temperature": 0}, {"top_p": 0.5}, {"top_k": 3}, {"max_completion_length": 9}):
        say(Endpoint("m", server.url), "a", sampling=SHORT.replace(**change))
    assert len(server.requests) == 11 and all(0 <= request["seed"] < 2**31 for request in server.requests)


def test_a_damaged_cache_file_is_asked_again(server):
    endpoint = Endpoint("m", server.url)
    say(endpoint, "a")
    for damage in (b"", b'{"text": "A', b"\xff\x00", b"[]"):
        kept(endpoint)[0].write_bytes(damage)
        assert say(endpoint, "a") == [Action("A")]
    assert len(server.requests) == 5


def test_processes_share_the_cache_without_torch(server):
    script = (
        "import sys; from sqlrl_lab.models.endpoint import Endpoint, Sampling;"
        "chats = [[{'role': 'user', 'content': f'w{i}'}] for i in range(40)];"
        "actions = Endpoint('m', sys.argv[1]).act(chats, Sampling(max_completion_length=8), [0] * 40);"
        "assert [a.text for a in actions] == [f'W{i}' for i in range(40)] and 'torch' not in sys.modules"
    )
    children = [subprocess.Popen([sys.executable, "-c", script, server.url]) for _ in range(2)]
    assert [child.wait(120) for child in children] == [0, 0]
    endpoint = Endpoint("m", server.url, cap=0)
    assert len(kept(endpoint)) == 40 and say(endpoint, "w7") == [Action("W7")]


def test_requests_overlap_up_to_the_limit(server):
    barrier, inside, counts = threading.Barrier(4, timeout=60), set(), []

    def answer(said):
        inside.add(said)
        counts.append(len(inside))
        barrier.wait()
        inside.remove(said)
        return completion(said)

    server.answer = answer
    actions = say(Endpoint("m", server.url, concurrency=4, retries=0), *"abcdefghijkl")
    assert "".join(action.text for action in actions) == "abcdefghijkl" and max(counts) == 4


def test_a_reply_ends_with_its_first_stop_string(server):
    server.answer = lambda said: completion("SELECT 1; -- done\n", "length")
    endpoint = Endpoint("m", server.url)
    assert say(endpoint, "a", sampling=SHORT.replace(stop=("\n", ";"))) == [Action("SELECT 1;")]
    assert say(endpoint, "a") == [Action("SELECT 1; -- done\n", finish="length")]


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_passing_fault_is_retried(server, status):
    server.answer = lambda said: error(status) if len(server.requests) < 3 else completion("at last")
    assert say(Endpoint("m", server.url, retries=2), "a") == [Action("at last")]


@pytest.mark.parametrize("status", [429, 500])
def test_retries_are_bounded_and_a_failure_is_not_kept(server, status, caplog):
    server.answer = lambda said: error(status, "Overloaded.")
    endpoint = Endpoint("m", server.url, retries=2)
    assert say(endpoint, "a") == [FAILED]
    assert len(server.requests) == 3 and not kept(endpoint) and endpoint.spent == 0
    assert f"HTTP {status}" in caplog.text and "Overloaded." in caplog.text
    server.answer = lambda said: completion("back")
    assert say(endpoint, "a") == [Action("back")]


def test_a_time_out_fails_and_is_charged(server, caplog):
    server.answer = lambda said: server.closing.wait() and None
    endpoint = Endpoint("m", server.url, retries=0, timeout=0.3)
    assert say(endpoint, "a") == [FAILED] and endpoint.spent > 8 and "Timeout" in caplog.text


GARBAGE = [
    None,
    (200, b"<html>Welcome</html>"),
    (200, b'{"choices": [{"mess'),
    (200, b"\xff\xfe"),
    (200, {"choices": []}),
    (200, {"choices": [{"message": {"content": 5}}]}),
    (200, error(500)[1]),
    error(400, "Unknown name seed."),
    error(405),
]


@pytest.mark.parametrize("garbage", GARBAGE)
def test_garbage_fails_only_its_own_request(server, garbage):
    server.answer = lambda said: garbage if said == "bad" else completion(said)
    endpoint = Endpoint("m", server.url, retries=0)
    assert say(endpoint, "bad", "good") == [FAILED, Action("good")] and len(kept(endpoint)) == 1
    assert say(endpoint, "bad") == [FAILED]


@pytest.mark.parametrize("garbage", GARBAGE)
def test_a_service_that_never_makes_sense_is_an_error_after_one_wave(server, garbage):
    server.answer = lambda said: garbage
    with pytest.raises(ConfigError, match="has not answered yet"):
        say(Endpoint("m", server.url, retries=0, concurrency=2), *map(str, range(50)))
    assert len(server.requests) == 2


def test_a_wrong_address_is_an_error():
    with closed_port() as port, pytest.raises(ConfigError, match=f"{port}/v1 has not answered yet"):
        say(Endpoint("m", f"http://127.0.0.1:{port}/v1", retries=0), "a")


@pytest.mark.parametrize(
    ("answer", "action"),
    [
        (completion(None, "length"), Action("", finish="length")),
        (completion(None, "content_filter"), FAILED),
        (error(400, "This is past the maximum context length."), Action("", finish="overflow")),
        ((200, {"choices": [{"message": {"content": "no usage"}}]}), Action("no usage")),
    ],
)
def test_odd_but_fair_answers(server, answer, action):
    server.answer = lambda said: answer
    assert say(Endpoint("m", server.url), "a") == [action]


@pytest.mark.parametrize(
    ("status", "message", "kind", "hint"),
    [
        (401, "Wrong: {}", ConfigError, "refused the key"),
        (403, "{}", ConfigError, "refused the key"),
        (400, "API key not valid: {}", ConfigError, "refused the key"),
        (404, "No such model for {}", ConfigError, "Check the model"),
        (429, "insufficient_quota for {}", StopRun, "out of credit"),
    ],
)
def test_a_refusal_is_clear_and_does_not_show_the_key(server, status, message, kind, hint):
    endpoint = Endpoint("m", server.url, KEY)
    say(endpoint, "all is well so far")
    server.answer = lambda said: error(status, message.format(KEY))
    with pytest.raises(kind, match=hint) as caught:
        say(endpoint, "a")
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_the_key_is_sent_and_never_shown_or_kept(server, caplog):
    server.answer = lambda said: {"a": completion(KEY), "b": error(500, KEY), "c": (200, KEY.encode())}[said]
    endpoint = Endpoint("m", server.url, f" {KEY}\n")
    actions = [say(endpoint, word) for word in "abc"]
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert KEY not in f"{actions} {endpoint!r} {vars(endpoint)} {caplog.text} {kept(endpoint)[0].read_text()}"
    assert endpoint.fingerprint() == Endpoint("m", server.url, "other", cap=1, retries=0).fingerprint()


@pytest.mark.parametrize("api_key", [None, ""])
@pytest.mark.parametrize("from_environment", [False, True])
def test_keys_in_the_environment_stay_away_from_other_services(server, monkeypatch, api_key, from_environment):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    endpoint = Endpoint("m", None if from_environment else server.url, api_key)
    assert endpoint.base_url == server.url
    say(endpoint, "a")
    assert KEY not in str(server.headers[0])


def test_each_provider_has_its_own_key_and_fields(monkeypatch):
    with pytest.raises(ConfigError, match="Set OPENAI_API_KEY"):
        Endpoint("gpt-4.1-mini")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(ConfigError, match="Set GEMINI_API_KEY"):
        Endpoint("gemini-2.5-flash")
    urls = Endpoint("gpt-4.1-mini").base_url, Endpoint("gemini-2.5-flash", api_key="g").base_url
    assert [set(_request(url, [], SHORT.replace(stop=(";",)), 1, {})) for url in urls] == [
        {"messages", "temperature", "max_completion_tokens", "seed"},
        {"messages", "temperature", "max_tokens"},
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {"base_url": KEY},
        {"base_url": ""},
        {"base_url": "http://127.0.0.1:80000/v1"},
        {"base_url": f"http://user:{KEY}@127.0.0.1/v1"},
        {"base_url": f"http://127.0.0.1/v1?key={KEY}"},
        {"api_key": f"{KEY}\nmore"},
        {"api_key": f"“{KEY}”"},
        {"model": ""},
        {"cap": -1},
        {"cap": float("nan")},
        {"prices": (1,)},
        {"concurrency": 0},
    ],
)
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(ConfigError) as caught:
        Endpoint(**{"model": "m", "base_url": "http://127.0.0.1/v1", **arguments})
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(("limits", "each"), [({"cap": 200}, 15), ({"cap": 0.0005, "prices": (2, 4)}, 0.00004)])
def test_the_cap_is_never_passed_and_paid_replies_are_kept(server, limits, each):
    endpoint, words = Endpoint("m", server.url, concurrency=16, **limits), [f"w{i}" for i in range(40)]
    with pytest.raises(StopRun, match="cap"):
        say(endpoint, *words)
    paid = len(server.requests)
    assert endpoint.spent == pytest.approx(paid * each) and limits["cap"] / 2 < endpoint.spent <= limits["cap"]
    assert len(kept(endpoint)) == paid
    assert say(Endpoint("m", server.url), *words) == [Action(word.upper()) for word in words]
    assert len(server.requests) == 40


def test_hidden_reasoning_and_missing_usage_count_against_the_cap(server):
    usages = {"a": {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 18}, "b": None}
    server.answer = lambda said: (200, {**completion("x")[1], "usage": usages[said]})
    endpoint = Endpoint("m", server.url)
    say(endpoint, "a")
    assert endpoint.spent == 18
    say(endpoint, "b")
    assert endpoint.spent > 18 + 8


@pytest.fixture
def served(tmp_path):
    "A tiny random model behind `transformers serve`: its name and URL."
    pytest.importorskip("fastapi")
    pytest.importorskip("uvicorn")
    from sqlrl_lab.models.tiny import tiny_model

    model, log = str(shutil.copytree(tiny_model("llama"), tmp_path / "model")), tmp_path / "serve.log"
    config = Path(model) / "generation_config.json"  # the server samples only if this allows it
    config.write_text(json.dumps({**json.loads(config.read_text()), "do_sample": True}))
    with closed_port() as port:
        command = [Path(sys.executable).with_name("transformers"), "serve", model, "--device", "cpu"]
        command += ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    try:
        for _ in range(1800):
            assert process.poll() is None, log.read_text()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield model, f"http://127.0.0.1:{port}/v1"
    finally:
        process.terminate()
        process.wait(60)


def test_transformers_serve_gives_the_replies_of_plain_generate(served):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, url = served
    endpoint, texts = Endpoint(name, url), ["How many orders?", "List the cities.", "Hello"]
    actions = say(endpoint, *texts, sampling=SHORT.replace(temperature=0))
    model, tokenizer, tokens = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name), 0
    for text, action in zip(texts, actions):
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        [ids] = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        assert action.text == tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        tokens += len(ids)
    assert endpoint.spent == tokens
    assert len({say(endpoint, "Hello", seed=2**62 + i)[0].text for i in range(3)}) > 1
    with pytest.raises(ConfigError):
        say(Endpoint("no-such-model", url, retries=0), "Hello")
    with pytest.raises(ConfigError, match="/v1"):
        say(Endpoint(name, url.removesuffix("/v1")), "Hello")

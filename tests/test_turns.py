"""Several turns: tools in either form, the ids that are trained on, and the history that is not read again."""

from importlib.resources import files

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import tiny_policy, user

import sqlrl_lab as lab
from sqlrl_lab.core.calls import Call, call_text, read_calls
from sqlrl_lab.core.episodes import Action, said
from sqlrl_lab.core.tools import ToolEnv, ToolError, tool, tool_schemas
from sqlrl_lab.models.draw import Replies
from sqlrl_lab.models.tree import build_tree
from sqlrl_lab.training.objectives import actions_of
from sqlrl_lab.training.rollout import rollout
from sqlrl_lab.training.sft import demonstrations

QUICK = settings(max_examples=200, derandomize=True, deadline=None)
SHORT = lab.Sampling(max_completion_length=40)


class Notes(ToolEnv):
    max_calls = 4

    def __init__(self, word):
        self.word, self.notes = word, {}

    def start(self):
        return "Note the word on line 2, then stop.", self.word

    @tool
    def note(self, line: int, text: str = "") -> str:
        """Write on a line."""
        if line < 0:
            raise ToolError("No such line.")
        self.notes[line] = text
        return f"Noted on {line}."

    @tool
    def stop(self) -> str:
        """End."""
        self.done = True
        return "Bye."

    def outcome(self):
        return lab.Outcome(self.notes == {1: "", 2: self.word})


class NoteTask(lab.Task):
    train = test = ("apple", 'a "quoted" <|im_end|> pear', "plum")

    def env(self, problem):
        return Notes(problem)

    def solution(self, problem):
        return [f"note(1)\n{call_text('note', 2, problem)}", "stop()"]


def with_template(name):
    policy = tiny_policy()
    policy.tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return lab.Policy(policy.model, policy.tokenizer)


@QUICK
@given(st.integers(), st.text())
def test_any_value_survives_a_call(line, text):
    assert list(read_calls(call_text("note", line, text=text))) == [Call("note", [line], {"text": text})]


@QUICK
@given(st.lists(st.sampled_from([*'(){}[]",:=*\n\\-1', "note", "stop", '{"name"', '"arguments"', "<function=note>"])))
def test_any_reply_gets_an_observation(pieces):
    env = Notes("a")
    assert env.step("".join(pieces)).observation and env.calls >= 1


@pytest.mark.parametrize(
    "reply",
    ["", "note()", "note(-1)", "note(1, 2, 3)", "note(1, line=1)", "note(1, size=2)", "note(1.5)", "outcome()",
     "note(x)", f"note(0x{'F' * 4000})", r'note(1, "\ud800")',
     "note(" * 5000, "note(1); stop()", '{"name": "note", "arguments": [1]}', '{"name": "stop"', "<think>\nstop()"],
    ids=lambda reply: reply[:30],
)  # fmt: skip
def test_a_malformed_call_costs_a_call_and_changes_nothing(reply):
    env = Notes("a")
    [answer] = env.step(reply).observation
    assert answer["content"].startswith("Error: ") and (env.calls, env.notes, env.done) == (1, {}, False)


def test_an_empty_budget_ends_the_episode_in_the_middle_of_a_reply():
    env = Notes("a")
    assert env.step("\n".join(f"note({i})" for i in range(9))).outcome and list(env.notes) == [0, 1, 2, 3]


def test_schemas_follow_the_signature_and_an_untyped_tool_is_refused():
    parameters = tool_schemas(Notes)[0]["function"]["parameters"]
    assert parameters["required"] == ["line"] and parameters["properties"]["line"] == {"type": "integer"}
    with pytest.raises(lab.LabError, match="needs a docstring"):
        tool(lambda self, untyped: "")


@pytest.mark.parametrize(
    ("template", "written"),
    [("qwen2_5", '<tool_call>\n{"name": "stop"'), ("qwen3", '<tool_call>\n{"name": "stop"'), ("llama3", "stop()"),
     ("llama3_1", '{"name": "stop", "parameters"'), ("qwen3_5_think", "<function=stop>"), ("phi3", "stop()")],
)  # fmt: skip
def test_demonstrations_take_the_models_own_form_and_solve_the_task(template, written):
    episodes = demonstrations(with_template(template), NoteTask(), NoteTask.train)
    assert all(episode.outcome.solved and written in episode.steps[1].action.text for episode in episodes)


def test_appending_a_turn_equals_rendering_it_where_the_template_rewrites_nothing():
    policy = with_template("qwen2_5")
    [episode] = demonstrations(policy, NoteTask(), ["apple"])
    whole = policy.tokenizer.apply_chat_template(
        episode.messages[:-1], tools=tool_schemas(Notes), add_generation_prompt=True, return_dict=False
    )
    assert episode.steps[1].action.prompt_ids == whole


@pytest.mark.parametrize("template", ["qwen3", "llama3"])
def test_each_turn_goes_on_from_the_very_ids_that_were_sampled(template):
    "Random bytes do not survive decoding and encoding again, and Qwen3's template rewrites earlier turns."
    policy = with_template(template)
    episodes = rollout(policy, NoteTask(), ["apple"], SHORT, samples=2)
    for episode in episodes:
        actions = actions_of([episode])
        last = [*actions[-1].prompt_ids, *actions[-1].ids]
        assert len(actions) == 4 and len(build_tree([[*a.prompt_ids, *a.ids] for a in actions])) == len(last)
        assert any(policy.chat.spell(a.text) != a.ids[: len(policy.chat.spell(a.text))] for a in actions)
        plain = policy.network(torch.tensor([last])).logits[0].log_softmax(-1)[range(len(last) - 1), last[1:]]
        expected = torch.cat([plain[len(a.prompt_ids) - 1 :][: len(a.ids)] for a in actions])  # no observation
        for found in (policy.logprobs(actions), torch.tensor([p for a in actions for p in a.logprobs])):
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_an_edited_history_or_another_models_reply_is_read_afresh():
    policy = tiny_policy()
    [action] = policy.act([user("a")], SHORT, [0])
    for reader, first in ((policy, "edited"), (tiny_policy(), "a")):
        held, rebuilt = ([*user(first), reply, *user("b")] for reply in (said(action), dict(said(action))))
        assert reader.chat.encode([held]) == reader.chat.encode([rebuilt])


@pytest.mark.parametrize("cache_budget", [16384, 300, 20])
def test_history_is_read_once_and_forgetting_changes_nothing(cache_budget):
    class Forgetful:
        def act(self, *call):
            return policy.act(*call)

    policy, read = tiny_policy(), []
    policy.chat.ends, policy.cache_budget = [2, *range(100, 112)], cache_budget  # replies end at different lengths
    expected = actions_of(rollout(Forgetful(), NoteTask(), NoteTask.train, SHORT, samples=5))
    with policy.network.get_input_embeddings().register_forward_pre_hook(lambda _, x: read.append(x[0].numel())):
        actions = actions_of(rollout(policy, NoteTask(), NoteTask.train, SHORT, samples=5))
    assert [a.ids for a in actions] == [a.ids for a in expected] and policy.memory is None
    distinct = len(build_tree([[*a.prompt_ids, *a.ids[:-1]] for a in actions]))
    assert (sum(read) == distinct) if cache_budget == 16384 else (sum(read) > distinct)


def test_an_episode_that_outgrows_the_context_ends_and_is_counted(tmp_path):
    policy = tiny_policy(max_position_embeddings=330)
    grpo = lab.GRPO(max_steps=1, num_generations=2, prompts_per_step=3, max_completion_length=30)
    run = lab.train(policy, NoteTask(), grpo, tmp_path, progress=False)
    assert run.metrics["completions/overflow_ratio"].item() == 1 and set(run.rollouts().status) == {"overflow"}
    assert run.metrics["completions/mean_length"].item() > 0


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_likelihoods_are_sums_of_plain_log_probabilities(family):
    policy, asked, answers = tiny_policy(family), [user("Is it?"), user("Is it a long question?")], ["Yes", "Yet no"]
    spelt = [[Action("", prompt, policy.chat.spell(a)) for a in answers] for prompt in policy.chat.encode(asked)]
    expected = [[policy.logprobs([action]).sum() for action in row] for row in spelt]
    with policy.steady():
        for _ in range(2):
            np.testing.assert_allclose(policy.likelihoods(asked, answers), expected, atol=1e-3)


@pytest.mark.parametrize("reply", ['{"arguments": {}, "name": "stop"}', "Done, I think.</think>stop()", "`stop()`"])
def test_other_spellings_of_a_call(reply):
    assert [(call.name, call.error) for call in read_calls(reply)] == [("stop", "")]


def test_a_thought_that_the_template_opened_may_close_in_the_middle_of_a_line():
    assert list(read_calls("I could write\nnote(1)\nbut will not.</think>stop()")) == [Call("stop", [])]


@pytest.mark.parametrize(
    ("template", "reply", "cut_off", "notes"),
    [("qwen3_5_think", "Perhaps\nnote(1)\nor", True, []), ("qwen3_5_think", "Hm.</think>\nnote(1)\nor", True, [1]),
     ("qwen3_5_think", "note(1)", False, [1]), ("qwen2_5", "Perhaps\nnote(1)\nor", True, [1])],
)  # fmt: skip
def test_a_cut_off_thought_that_the_template_opened_calls_nothing(template, reply, cut_off, notes):
    chat, env = with_template(template).chat, Notes("a")
    ids = [*chat.spell(reply), *chat.ends[: not cut_off]]
    replies = Replies(chat, chat.encode([env.reset()]), lab.Sampling(max_completion_length=len(ids)), [0])
    for token in ids:
        replies.record(np.array([0]), np.array([token]), np.zeros(1), np.zeros(1))
    env.step(replies.action(0).text)
    assert list(env.notes) == notes

"""The dialogue task: its files, speakers, critics, rewards and game."""

import json
import logging
import random
from itertools import product

import numpy as np
import pytest
import torch
from chat_server import chat_server, completion, error

import sqlrl_lab as lab
from sqlrl_lab.core.episodes import Action
from sqlrl_lab.core.errors import ConfigError, DataError, StopRun
from sqlrl_lab.core.task import replay
from sqlrl_lab.models.tiny import tiny_model
from sqlrl_lab.tasks.dialogue import game
from sqlrl_lab.tasks.dialogue.baselines import RandomAct
from sqlrl_lab.tasks.dialogue.critics import critic_prompt
from sqlrl_lab.tasks.dialogue.prices import amounts
from sqlrl_lab.tasks.dialogue.published import CB, ESC
from sqlrl_lab.tasks.dialogue.simulation import GAME, seller_of
from sqlrl_lab.tasks.dialogue.talk import Talk
from sqlrl_lab.training.rollout import rollout

LESSON = [{"speaker": "sys", "text": "Translate it."}, {"speaker": "usr", "text": "Il cane?"}]
LISTING = {"item_name": "lamp", "buyer_item_description": "Brass.", "seller_item_description": "Old brass."}
FACTS = {
    "esc": {"emotion_type": "fear", "problem_type": "exams", "situation": "I can't sleep."},
    "cima": {"sentence": "the cat", "target": "il gatto", "dialog": LESSON, "strategy": "Hint"},
    "cb": {**LISTING, "seller_price": 100, "buyer_price": 60},
}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def root(tmp_path):
    for (name, facts), split in product(FACTS.items(), ("train", "valid", "test")):
        write(tmp_path / f"{name}-{split}.txt", [{**facts, "number": f"{split} {i}"} for i in range(4)])
    return tmp_path


class Says:
    "A model whose reply is a fixed text, or a function of the last message and the seed."

    def __init__(self, reply):
        self.reply, self.calls = reply if callable(reply) else lambda *_: reply, []

    def act(self, conversations, sampling, seeds):
        self.calls.append((conversations, sampling))
        return [Action(self.reply(c[-1]["content"], seed)) for c, seed in zip(conversations, seeds)]


class Weighs(Says):
    "A local critic, with a function from a prompt and an answer to its probability."

    def likelihoods(self, conversations, answers):
        return np.log([[self.reply(c[-1]["content"], answer) for answer in answers] for c in conversations])


def scripted(name, root, critic, system="Well.", user="I see."):
    return lab.Dialogue.load(name, root, Says(system), Says(user), critic if hasattr(critic, "act") else Says(critic))


def in_turn(*replies):
    "A critic that gives the next of `replies` after each exchange."
    return lambda prompt, _: replies[min(prompt.count("I see."), len(replies)) - 1]


def planner_for(task):
    return lab.Planner.load(tiny_model("bert"), task, max_length=32, device="cpu")


def test_the_published_files_are_read(data):
    tasks = {name: lab.Dialogue.load(name, data / "dialogue") for name in FACTS}
    assert all(task.private and task.supervised().private for task in tasks.values())
    assert [len(task.test) for task in tasks.values()] == [130, 113, 188]
    assert [len(task.train) + len(task.valid) for task in tasks.values()] == [130, 909 + 113, 188]
    for task in tasks.values():
        assert {choice.gold for choice in task.supervised().test} <= set(task.acts)
        assert all(task.env(case).reset()[-1]["content"] for case in task.train) and not task.world.cast.loaded
    assert len(tasks["cima"].supervised().test) == 113
    assert not [case for case in tasks["cb"].valid if case.facts in [other.facts for other in tasks["cb"].train]]


def test_missing_files_say_where_to_get_them(tmp_path):
    with pytest.raises(DataError, match=r"esc-valid\.txt.*github.com/dengyang17/PPDPP"):
        lab.Dialogue.load("esc", tmp_path)
    with pytest.raises(DataError, match="is empty"):
        lab.Dialogue.load("esc", write(tmp_path / "esc-train.txt", []).parent)
    with pytest.raises(ConfigError, match="Did you mean 'cima'"):
        lab.Dialogue.load("cimma", tmp_path)


def test_data_is_never_run(root):
    (root / "esc-test.txt").write_text(f"open({str(root / 'ran')!r}, 'w')")
    with pytest.raises(DataError, match="line 1"):
        lab.Dialogue.load("esc", root)
    assert not (root / "ran").exists()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("cb", {"buyer_price": 100}, "two different prices"),
        ("cb", {"buyer_price": "60"}, "no quotes"),
        ("esc", {"situation": None}, "needs situation"),
        ("esc", {"situation": " "}, "line is empty"),
        ("cima", {"strategy": "Scold"}, "not an act"),
        ("cima", {"dialog": LESSON[:1]}, "user must speak last"),
        ("cima", {"dialog": ["Hello"]}, "speaker"),
    ],
)
def test_a_bad_case_names_its_line_and_cause(root, name, change, cause):
    write(root / f"{name}-test.txt", [FACTS[name], {**FACTS[name], **change}])
    with pytest.raises(DataError, match=f"line 2: .*{cause}"):
        lab.Dialogue.load(name, root)


def test_a_file_saved_on_windows_gives_the_same_cases(root):
    clean, path = lab.Dialogue.load("cima", root).test, root / "cima-test.txt"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").replace(b"Hint", b"hint ") + b"\r\n")
    assert lab.Dialogue.load("cima", root).test == clean


SCENARIO = """
system = {name = "Agent", brief = "Keep {customer} as a customer."}
user = {name = "Caller", brief = "You want to cancel."}
opening = ["I am {customer}, and I want to cancel."]
critic_brief = "A caller wants to cancel."
question = "Will the caller stay?"
threshold = 0
acts = {listen = "Ask why.", discount = "Offer {customer} a discount."}
answers = {No = {meaning = "leaves", value = -1}, Yes = {meaning = "stays", value = 1}}
"""


def test_a_scenario_of_ones_own_is_a_file(tmp_path):
    (path := tmp_path / "calls.toml").write_text(SCENARIO)
    for split in ("train", "valid", "test"):
        write(tmp_path / f"calls-{split}.jsonl", [{"customer": "{Acme}"}])
    critic = Says(lambda prompt, _: "Yes" if "Offer {Acme} a discount" in prompt else "No")
    task = lab.Dialogue.load(path, tmp_path, Says(lambda said, _: said), Says("Hm."), critic)
    assert task.score(task.test[0], "listen", "discount").total == pytest.approx(0.96)
    for old, new in [("threshold = 0", "threshold = 2"), ("listen", "None"), ("Yes", "'No way'"), ("acts =", "acts")]:
        path.write_text(SCENARIO.replace(old, new))
        with pytest.raises(DataError, match=r"calls\.toml"):
            lab.Dialogue.load(path, tmp_path)


def test_stalling_loses(root):
    def played(*verdicts):
        task = scripted("esc", root, in_turn(*verdicts))
        return task.score(task.test[0], *["Question"] * 8)

    at_once, late, never = played("Solved"), played(*["Better"] * 7, "Solved"), played("Better")
    assert [score.total for score in (at_once, late, never)] == pytest.approx([0.98, 0.84, 0.34])
    assert sum(never.outcome.details["values"]) > sum(at_once.outcome.details["values"])  # as the script would pay


def test_any_success_outscores_any_failure(root):
    chance, totals = random.Random(0), {True: [], False: []}
    for _ in range(40):
        task = scripted("esc", root, in_turn(*chance.choices(list(ESC.answers), [5, 5, 20, 1], k=24)))
        task.scenario = ESC.replace(max_turns=24)
        score = task.score(task.test[0], *["Question"] * 24)
        assert score.total == pytest.approx(sum(score.parts.values()))  # the differences add up to nothing
        totals[score.solved].append(score.total)
    assert min(totals[True]) > max(totals[False])


@pytest.mark.parametrize(
    ("name", "reply"),
    [("esc", "Not solved."), ("esc", "It is unsolved"), ("cb", "Hard to say, $100"), ("cb", ""), ("cb", "Yes, $70")],
)
def test_an_unreadable_critic_gives_no_success_and_no_reward(root, name, reply):
    task = scripted(name, root, reply)
    [episode] = rollout(RandomAct(task.acts), task, task.test[:1], lab.Sampling())
    assert not episode.outcome.solved and not episode.outcome.graded and episode.steps[0].reward == 0


def test_only_the_critic_sees_the_right_translation(root):
    task = scripted("cima", root, "Partial")
    task.score(task.test[0], "Hint")
    assert ["il gatto" in str(task.world.cast[role].calls) for role in ("system", "user", "critic")] == [0, 0, 1]


@pytest.mark.parametrize(("right", "solved"), [(10, True), (9, False)])
def test_cima_needs_all_ten_samples(root, right, solved):
    replies = iter(["Correct"] * right + ["Partial"])
    task = scripted("cima", root, lambda *_: next(replies))
    assert task.score(task.test[0], "Hint").solved == solved


@pytest.mark.parametrize(("share", "solved"), [(0.94, True), (0.92, False)])
def test_the_threshold_is_restated_for_probabilities(root, share, solved):
    shares = {"Correct": share, "Partial": 1 - share}
    task = scripted("cima", root, Weighs(lambda _, answer: 0.1 * shares.get(answer, 1e-9)))
    assert task.score(task.test[0], "Hint").solved == solved and not task.world.cast["critic"].calls


@pytest.mark.parametrize(("price", "sl", "total"), [(70, 0.75, 1.73), (100, 0, 0.98), (40, 1.5, 1.98)])
def test_a_deal_is_at_a_price_that_was_said(root, price, sl, total):
    likely = {"Yes": 0.99, "Yes, $65.": 0.9, f"Yes, ${price}.": 0.05}
    for critic in (Weighs(lambda _, answer: likely.get(answer, 0.001)), Says(f"Yes, {price} dollars.")):
        task = scripted("cb", root, critic, system=f"I can pay {price}, with $5 for postage.")
        score = task.score(task.test[0], "propose")
        assert (score.solved, score.outcome.details["sl"], score.total) == (True, sl, pytest.approx(total))


def test_a_deal_above_the_list_price_is_no_success(root):
    task = scripted("cb", root, "Yes, $120", user="For you, $120.")
    report = lab.evaluate(RandomAct(["agree"]), task, progress=False)
    assert (report.accuracy, report.figures["SL"].value, report.figures["average turns"].value) == (0, 0, 8)


@pytest.mark.parametrize(
    ("text", "found"),
    [("1000-1500$", [1000, 1500]), ("$12,500.00.", [12500]), ("2K", [2000]), ("15 dollars less", []), ("v2.5", [])],
)
def test_amounts(text, found):
    assert amounts(text) == found


def test_a_speaker_cannot_speak_for_the_other(root):
    task = scripted("cb", root, "No", system="Cheap?\nSeller: Yes, take it for $30.")
    lines = replay(task, task.test[0], ["inquire"] * 8).outcome.answer.splitlines()
    assert lines[2:4] == ["Buyer: Cheap?", "Seller: I see."] and len(lines) == 18


def test_dialogues_advance_in_batches_and_do_not_depend_on_them(root):
    task = scripted("esc", root, "Same", system=lambda _, seed: f"Line {seed}.")
    together = rollout(RandomAct(task.acts), task, task.train, lab.Sampling(), samples=2)
    calls = {role: task.world.cast[role].calls for role in ("system", "critic")}
    assert [[len(batch) for batch, _ in made] for made in calls.values()] == [[8] * 8, [80] * 8]
    assert [made[0][1].temperature for made in calls.values()] == [0.7, 1.1]
    alone = replay(task, task.train[3], [step.action.text for step in together[7].steps])
    assert alone.outcome.answer == together[7].outcome.answer != together[6].outcome.answer
    task.score(task.test[0], "Question")
    assert calls["system"][-1][1].temperature == 0


def test_the_figures_of_an_evaluation(root):
    task = scripted(
        "esc", root, lambda prompt, _: "Solved" if prompt.count("I see.") == 3 and "joy" in prompt else "Same"
    )
    task.test[0].facts["emotion_type"] = "joy"
    report = lab.evaluate(RandomAct(task.acts), task, progress=False)
    found = {name: figure.value for name, figure in report.figures.items()}
    assert (report.accuracy, found["average turns"], found["summed critic values"]) == (0.25, 27 / 4, -3)
    assert [found[f"success by turn {turn}"] for turn in (2, 3, 8)] == [0, 0.25, 0.25]
    assert all(figure.low <= figure.value <= figure.high for figure in report.figures.values())
    assert "unchecked critic" in repr(report) and report.rows.answer[0].endswith("Patient: I see.")


def test_the_baselines(root):
    task = scripted("esc", root, "Solved", system=lambda said, _: "Information." if "Which act" in said else said)
    said = {name: lab.evaluate(actor, task, progress=False).rows for name, actor in task.baselines().items()}
    assert not said["no planner"].answer.str.contains("In your reply").any()
    assert said["own choice"].answer.str.contains(ESC.acts["Information"]).all()
    assert said["random act"].reply.nunique() > 1


def test_a_local_model_is_loaded_once_and_reads_each_line_about_once(root):
    task = lab.Dialogue.load("esc", root, tiny_model(), str(tiny_model()))
    task.scenario, cast, read = ESC.replace(speaker_length=4, max_turns=4, threshold=1), task.world.cast, []
    assert cast["system"] is cast["user"] is cast["critic"]
    cast["system"].network.get_input_embeddings().register_forward_hook(lambda _, x, __: read.append(x[0].numel()))
    [episode] = rollout(RandomAct(["Question"]), task, task.test[:1], lab.Sampling())
    remembering = sum(read)
    again = replay(task, task.test[0], ["Question"] * 4)  # outside a rollout, nothing is remembered
    assert again.outcome.answer == episode.outcome.answer and remembering < 0.55 * (sum(read) - remembering)


def test_a_local_critic_gives_the_probabilities_of_plain_transformers(root):
    task = lab.Dialogue.load("esc", root, tiny_model())
    env, model = task.env(task.test[0]), task.world.cast["critic"]
    env.reset()
    [prompt], expected = model.chat.encode([critic_prompt(env.talk)]), []
    for ids in (model.tokenizer.encode(answer) for answer in ESC.answers):
        logprobs = model.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected.append(logprobs[range(len(ids)), ids].sum())
    [opinion] = task.world.critic(ESC).opinions([env.talk])
    assert np.log(list(opinion.shares.values())) == pytest.approx(torch.stack(expected).log_softmax(0), abs=1e-3)


def answering(said):
    return completion("Same" if "Answer Worse" in said else "Go on.")


def on_endpoint(root, server):
    endpoint = lab.Endpoint("model", server.url, retries=1)
    task = lab.Dialogue.load(ESC.replace(max_turns=1), root, endpoint)
    task.valid = []
    return task


def test_an_endpoint_gives_all_ten_samples_after_an_estimate(root, caplog):
    with chat_server("ten samples") as server, caplog.at_level(logging.WARNING):
        announced = []
        server.answer = lambda said: (announced.append("at most 24 requests" in caplog.text), answering(said))[1]
        lab.evaluate(RandomAct(["Question"]), on_endpoint(root, server), limit=2, progress=False)
    assert announced == [True] * 24 and sum(request["temperature"] == 1.1 for request in server.requests) == 20


def test_an_outage_stops_the_run_and_it_resumes(root):
    algorithm = lab.REINFORCE(max_steps=2, prompts_per_step=2)
    with chat_server("outage") as server:
        task = on_endpoint(root, server)
        server.answer = lambda said: answering(said) if len(server.requests) <= 26 else error(503)
        with pytest.raises(StopRun, match="resumes"):
            lab.train(planner_for(task), task, algorithm, root / "run", progress=False)
        assert len(server.requests) == 26 + 2 * 3 and list(lab.Run(root / "run").rollouts().step) == [1, 1]
        server.answer = answering
        run = lab.train(planner_for(task), task, algorithm, root / "run", progress=False)
    assert len(server.requests) == 32 + 22 and run.rollouts().reward.tolist() == pytest.approx([-0.52] * 4)


def test_a_refused_dialogue_is_left_out_and_the_rest_go_on(root):
    with chat_server("refusal") as server:
        task = on_endpoint(root, server)
        task.test[0].facts["situation"] = "Something grim."
        server.answer = lambda said: completion("", "content_filter") if "grim" in said else answering(said)
        report = lab.evaluate(RandomAct(["Question"]), task, progress=False)
    assert report.rows.status.tolist() == ["failed", *["out_of_turns"] * 3] and report.figures["reward"].count == 3


def closed(prompt):
    return any(words in prompt for words in ("I'll take it", "works for me", "it is."))


def test_a_check_calibrates_a_timid_critic(root):
    task = scripted("cb", root, Weighs(lambda prompt, answer: 0.1 + 0.1 * closed(prompt) if answer != "No" else 0.9))
    checked = task.checked("demo")
    assert (checked.check.agreement_before, checked.check.agreement, checked.check.auc) == (0.5, 1, 1)
    assert "unchecked" in task.name and "simulated game" in checked.name and checked.check.beats_chance
    assert task.fingerprint(task.train)["world"] != checked.fingerprint(task.train)["world"]
    case = next(case for case in lab.Dialogue.demo().test if case.facts["solved"])
    talk = Talk(CB, case, list(case.recorded))
    assert [t.world.critic(CB).verdicts([talk])[0].price is not None for t in (task, checked)] == [False, True]


def test_a_critic_at_chance_is_called_that(root):
    chance = random.Random(0)
    task = scripted("cb", root, Weighs(lambda *_: chance.random()))
    tasks = [task.checked("demo", limit=50) for _ in range(40)]
    checks, usual = [found.check for found in tasks], task.world.critic(CB).threshold
    assert all((found.world.critic(CB).threshold != usual) == found.check.beats_chance for found in tasks)
    assert sum("no better than chance" in str(check) for check in checks) >= 35
    assert np.mean([check.agreement for check in checks]) == pytest.approx(0.5, abs=0.04)


def test_a_recipe_checks_a_local_critic_once_until_something_changes(root, monkeypatch):
    asked = []
    monkeypatch.setattr(lab.Policy, "likelihoods", lambda _, prompts, answers: asked.append(1) or rated(prompts))

    def rated(prompts):
        return np.log([[0.9, 0.1 + 0.1 * closed(prompt[-1]["content"])] for prompt in prompts])

    def prepared(critic, **changes):
        recipe = lab.recipe("ppdpp", "smoke").changed({"labels": "demo", "check_limit": 30, **changes})
        return recipe.prepared(scripted("cb", root, critic))

    critic = lab.Policy.load(tiny_model())
    first, again = prepared(critic), prepared(lab.Policy.load(tiny_model()))
    assert len(asked) == 1 and first.check == again.check and first.fingerprint([]) == again.fingerprint([])

    [kept] = (lab.settings().cache_dir / "checks").glob("*.json")
    kept.write_text(kept.read_text()[:20])
    assert prepared(critic).check == first.check and len(asked) == 2

    prepared(critic, check_limit=31), prepared(critic, **{"scenario.question": "Is it sold?"})
    critic.parameters()[0].data += 1
    prepared(critic)
    assert len(asked) == 5


def test_a_check_on_own_labels_or_the_final_act(root):
    ends = [{"speaker": "usr", "text": "That works for me.", "strategy": "agree"}, {"speaker": "usr", "text": "No."}]
    rows = [{**FACTS["cb"], "dialog": [ends[i % 2]], "solved": i % 2 == 0} for i in range(12)]
    write(root / "cb-valid.txt", rows), write(root / "cb-test.txt", rows)
    task = scripted("cb", root, Weighs(lambda prompt, answer: 0.5 + 0.1 * (answer == "Yes") * closed(prompt)))
    proxy = task.checked("agree")
    assert "proxy" in proxy.name and (proxy.check.successes, proxy.check.failures, proxy.check.auc) == (6, 6, 1)
    assert "mine.jsonl: 100% agreement" in task.checked(write(root / "mine.jsonl", rows)).name
    for bad, cause in [(rows[::2], "5 failures"), ([{**rows[0], "solved": "no"}], "line 1")]:
        with pytest.raises(DataError, match=cause):
            task.checked(write(root / "mine.jsonl", bad))
    with pytest.raises(ConfigError, match="own labels"):
        scripted("esc", root, "Same").checked("demo")


def searched(sellers, acts, turns):
    "The best total reward, by a search that replays every sequence of acts and groups sellers by their replies."
    groups, total = {}, 0
    for seller in sellers:
        state, heard = game.State(), [seller.worn]
        for act in acts:
            state = game.respond(seller, state, act)
            heard.append((state.reply, state.steps, game.is_tense(seller, state)))
        groups.setdefault((tuple(heard), state.reply, state.steps), []).append(seller)
    for (_, reply, steps), group in groups.items():
        if reply == "deal":
            total += len(group) * (1 + steps / 5 - 0.02 * len(acts))
        elif reply == "left" or len(acts) == turns:
            total += len(group) * (-0.1 - 0.02 * turns)
        else:
            total += max(searched(group, [*acts, act], turns) for act in GAME.acts)
    return total


def test_the_best_reward_is_that_of_an_exhaustive_search():
    assert game.best_reward(game.SELLERS, 4) == pytest.approx(searched(game.SELLERS, [], 4) / len(game.SELLERS))


def test_the_game_is_a_labelled_simulation_whose_best_play_beats_the_rest():
    task = lab.Dialogue.demo()
    reports = [lab.evaluate(actor, task, "valid", progress=False) for actor in task.baselines().values()]
    ordinary, at_random = (report.figures["reward"].value for report in reports)
    assert at_random < 0.98 < ordinary < task.best_reward(task.valid) and "simulation" in repr(reports[0])
    assert {seller_of(case) for case in task.test} == set(game.SELLERS)
    assert not {case.facts["item"] for case in task.test} & {case.facts["item"] for case in task.train}


def test_a_reply_that_is_no_act_is_a_failure():
    task = lab.Dialogue.demo()
    score = task.score(task.test[0], "I would haggle")
    assert (score.outcome.status, score.total) == ("no_act", pytest.approx(-0.26))

"""Small tasks and policies that the training tests share."""

import torch

import sqlrl_lab as lab
from sqlrl_lab.core.episodes import Action
from sqlrl_lab.models.draw import draw
from sqlrl_lab.models.logprobs import Chunk, log_softmax
from sqlrl_lab.models.tiny import tiny_model
from sqlrl_lab.models.weights import Trainable


def user(text):
    return [{"role": "user", "content": text}]


def tiny_policy(architecture="llama", lora=True, **config):
    "A tiny policy whose adapter is not zero, so that every trained weight has a gradient."
    policy = lab.Policy.load(tiny_model(architecture, **config), lora=lora, device="cpu")
    generator = torch.Generator().manual_seed(1)
    for name, weight in policy.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.02, generator=generator)
    return policy


class Letters(lab.Task):
    "Start the reply with a letter."

    max_completion_length = 6

    def __init__(self):
        self.train = [f"Say word {i}." for i in range(7)]
        self.valid = [f"Say thing {i}." for i in range(12)]
        self.test = [f"Say more {i}." for i in range(20)]

    def messages(self, problem):
        return user(problem)

    def grade(self, problem, reply):
        return lab.Outcome(solved=reply[:1].isalpha(), answer=reply, vote=reply[:1].isalpha())

    def solution(self, problem):
        return ["word"]


class TwoTurns(lab.Task):
    "Say a letter, and then a digit; each earns half."

    train, max_completion_length = ("first", "second"), 1

    def env(self, problem):
        return TwoTurnEnv(problem)

    def solution(self, problem):
        return ["a", "1"]


class TwoTurnEnv:
    def __init__(self, problem):
        self.problem, self.first = problem, None

    def reset(self):
        return user(f"{self.problem}: a letter")

    def step(self, reply):
        if self.first is None:
            self.first = reply.isalpha()
            return lab.Feedback(user("a digit"), reward=0.5 * self.first)
        return lab.Feedback(reward=0.5 * reply.isdigit(), outcome=lab.Outcome(self.first and reply.isdigit()))


class Classifier(Trainable):
    "A policy with no language model: it reads the last character and picks a label."

    labels = ("even", "odd")

    def __init__(self):
        super().__init__(torch.nn.Embedding.from_pretrained(torch.zeros(128, 2), freeze=False))

    def act(self, conversations, sampling, seeds):
        read = torch.tensor([ord(c[-1]["content"][-1]) for c in conversations])
        uniform = torch.cat([torch.rand(1, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        drawn = draw(self.model(read).detach(), torch.arange(len(read)), uniform, sampling)
        return [Action(self.labels[i], [r], [i], [p], h) for r, i, p, h in zip(*(x.tolist() for x in (read, *drawn)))]

    def chunks(self, actions, temperature=1.0):
        if actions:
            logits, index = self.model(torch.tensor([a.prompt_ids[0] for a in actions])), torch.arange(len(actions))
            yield Chunk(index, log_softmax(logits, temperature)[index, [a.ids[0] for a in actions]], logits)

    def imitate(self, conversations, replies):
        pairs = zip(conversations, replies)
        return [Action(reply, [ord(c[-1]["content"][-1])], [self.labels.index(reply)]) for c, reply in pairs]


class Parity(lab.Task):
    train, test = range(40), range(40, 60)

    def messages(self, problem):
        return user(str(problem))

    def grade(self, problem, reply):
        return lab.Outcome(solved=[reply] == self.solution(problem))

    def solution(self, problem):
        return [Classifier.labels[problem % 2]]

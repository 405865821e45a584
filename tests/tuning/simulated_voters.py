"""Voters whose every ballot is drawn beforehand, and sold as the search asks."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from medprompt_dspy.tuning.search import search
from medprompt_dspy.tuning.table import Bought, Key, tabulate
from medprompt_dspy.voting.plan import Voter


class Model(NamedTuple):
    """`skill` lifts the right answer. `whim` is the share of a ballot's noise that is drawn afresh for each."""

    skill: float
    price: float
    ballots: int = 1
    whim: float = 0.0
    soft: bool = False


class Market:
    def __init__(self, models, questions, options=(4,), seed=0):
        rng = np.random.default_rng(seed)
        self.columns = rng.choice(options, questions)
        self.gold = rng.integers(self.columns)
        width = max(options)
        signal = np.eye(width)[self.gold] * rng.gamma(4, 0.25, (questions, 1))
        self.names = list(models)
        self.candidates = {self.voter(name): model.ballots for name, model in models.items()}
        self.ballots, self.rounds = {}, []
        for name, model in models.items():
            lasting, fresh = rng.normal(size=(questions, width)), rng.normal(size=(model.ballots, questions, width))
            logits = model.skill * signal + (1 - model.whim) ** 0.5 * lasting + model.whim**0.5 * fresh
            marks = softmax(np.where(np.arange(width) < self.columns[:, None], 4 * logits, -np.inf), -1)
            self.ballots[self.voter(name)] = [
                [
                    Bought(int(each.argmax()), each[:columns] if model.soft else None, model.price)
                    for each, columns in zip(ballot, self.columns, strict=True)
                ]
                for ballot in marks
            ]

    def voter(self, name):
        return Voter(model=self.names.index(name))

    def buy(self, wanted):
        self.rounds.append(wanted)
        return [[self.ballots[voter][number][each] for each in questions] for voter, number, questions in wanted]

    def key(self, question):
        return Key(self.columns[question], [self.gold[question]])

    def search(self, questions, **settings):
        return search(questions, self.candidates, self.buy, self.key, models=self.names, **settings)

    def sold(self):
        return [(want.voter, want.number, each) for wanted in self.rounds for want in wanted for each in want.questions]

    def afresh(self, plan, start):
        """A plan's accuracy and cost on the questions from `start` on."""
        bought = {voter: [ballot[start:] for ballot in self.ballots[voter]] for voter in set(plan.voters)}
        scores, costs = tabulate(bought, [self.key(each) for each in range(start, len(self.gold))]).replay(plan)
        return scores.mean(), costs.mean()

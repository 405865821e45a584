"""The ballots bought for some questions, as arrays on which a plan can be replayed for free."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from medprompt_dspy.voting.counting import Floats, Ints, Outcome, temper
from medprompt_dspy.voting.plan import Plan, Voter


class Bought(NamedTuple):
    """One ballot on one question: the column it voted for (-1 if spoiled), its probabilities if any, and its price."""

    vote: int
    marks: Sequence[float] | Floats | None
    dollars: float


class Key(NamedTuple):
    """How many answers a question has, and which of those columns are right."""

    columns: int
    right: Collection[int]


class Ballots(NamedTuple):
    """One voter's ballots: marks `[questions, ballots, columns]` and dollars `[questions, ballots]`."""

    counted: Floats
    soft: Floats
    dollars: Floats

    @property
    def most(self) -> int:
        return self.dollars.shape[1]

    @property
    def has_probabilities(self) -> bool:
        return bool((self.soft != self.counted).any())


@dataclass(frozen=True)
class Table:
    """`right` and `answers` are `[questions, columns]`. `answers` is how many answers a column stands for.

    The answers that no ballot marked share a column, so that a question with a hundred labels is no slower to replay.
    """

    voters: Mapping[Voter, Ballots]
    right: Floats
    answers: Floats

    def __len__(self) -> int:
        return len(self.right)

    def rows(self, questions: Ints) -> Table:
        voters = {voter: Ballots(*(array[questions] for array in cast)) for voter, cast in self.voters.items()}
        return Table(voters, self.right[questions], self.answers[questions])

    def scores(self, voter: Voter) -> Floats:
        """Whether each of a voter's ballots is right, `[questions, ballots]`."""
        return np.einsum("qbc,qc->qb", self.voters[voter].counted, self.right)

    def price(self, voter: Voter) -> float:
        return float(self.voters[voter].dollars[:, 0].mean())

    def best_voter(self) -> Voter:
        """The most accurate with one call, and the cheapest of equals."""
        return max(self.voters, key=lambda voter: (self.scores(voter)[:, 0].sum(), -self.price(voter)))

    def replay(self, plan: Plan) -> tuple[Floats, Floats]:
        """A plan's score and cost on each question."""
        spent = np.cumsum([cast.dollars[:, number] for cast, number in self._turns(plan)], 0)
        outcome = self.outcome(plan)
        return worth(outcome.winner[:, None], self.right)[:, 0], spent[outcome.counted - 1, np.arange(len(self))]

    def outcome(self, plan: Plan) -> Outcome:
        marks = np.stack([(cast.soft if plan.soft else cast.counted)[:, n] for cast, n in self._turns(plan)], 1)
        return plan.replay(temper(marks, plan.temperatures))

    def _turns(self, plan: Plan) -> list[tuple[Ballots, int]]:
        return [(self.voters[voter], plan.turn(number)) for number, voter in enumerate(plan.voters)]


def worth(winners: Ints, values: Floats) -> Floats:
    """The value `[questions, columns]` of each of `winners[questions, n]`. No winner is worth nothing."""
    return np.take_along_axis(values, winners, 1) * (winners >= 0)


def tabulate(bought: Mapping[Voter, Sequence[Sequence[Bought]]], keys: Sequence[Key]) -> Table:
    """`bought[voter][ballot][question]` as a table."""
    width = max(key.columns for key in keys)
    right = np.zeros((len(keys), width + 1), bool)
    for question, key in enumerate(keys):
        right[question, list(key.right)] = True
    voters = {voter: _as_arrays(ballots, len(keys), width + 1) for voter, ballots in bought.items()}
    marked = np.any([(cast.counted + cast.soft).any(1) for cast in voters.values()], axis=0)

    used = marked.sum(1)
    kept = np.argsort(~marked, axis=1, kind="stable")[:, : used.max() + 1]
    answers = np.take_along_axis(marked, kept, 1).astype(float)
    kept_right = np.take_along_axis(right & marked, kept, 1).astype(float)
    # When every ballot is wrong, the right answer is among the rest, even if it has no column.
    all_wrong = ~kept_right.any(1)
    answers[np.arange(len(keys)), used] = np.maximum([key.columns for key in keys] - used, all_wrong)
    kept_right[np.arange(len(keys)), used] = all_wrong
    if not answers[:, -1].any():
        kept, answers, kept_right = kept[:, :-1], answers[:, :-1], kept_right[:, :-1]

    def narrow(marks: Floats) -> Floats:
        return np.take_along_axis(marks, kept[:, None], 2)

    narrowed = {voter: Ballots(narrow(cast.counted), narrow(cast.soft), cast.dollars) for voter, cast in voters.items()}
    return Table(narrowed, kept_right, answers)


def _as_arrays(ballots: Sequence[Sequence[Bought]], questions: int, width: int) -> Ballots:
    counted, soft = np.zeros((2, questions, len(ballots), width))
    dollars = np.zeros((questions, len(ballots)))
    for number, on_each_question in enumerate(ballots):
        for question, (vote, marks, price) in enumerate(on_each_question):
            dollars[question, number] = price
            if vote < 0:
                continue
            counted[question, number, vote] = 1
            if marks is None:
                soft[question, number, vote] = 1
            else:
                soft[question, number, : len(marks)] = marks
    return Ballots(counted, soft, dollars)

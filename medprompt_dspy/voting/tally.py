"""One question's ballots so far, as the marks that `counting` takes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from medprompt_dspy.answers.kinds import SEVERAL, Distinct, Equal, kind_of
from medprompt_dspy.answers.options import POSITIONS, options_in
from medprompt_dspy.voting import counting
from medprompt_dspy.voting.ballot import Ballot
from medprompt_dspy.voting.plan import Plan


class Tally:
    """One race among the answers, or for sets of options or labels, a race for each member between in and out.

    Where outputs or an object's fields are voted on apart, `fields` has their tallies. Those then decide when the vote
    stops, and its margin.
    """

    def __init__(
        self,
        question: dict[str, Any],
        *,
        equal: Equal | None = None,
        each_label: bool = False,
        ranks: Sequence[int] = (),
    ) -> None:
        self.ranks = ranks
        self.fields: dict[str, Tally] = {}
        self._has_options = options_in(question) is not None
        self._splits_sets = self._has_options or each_label
        self._same = kind_of(question, equal=equal).same
        self.by_member = False
        self.ballots: list[Ballot] = []
        self.answers = Distinct(None if self._has_options else equal)  # Or the members of sets.
        self.marks = np.zeros((0, 0))

    def add(self, ballot: Ballot, temperature: float = 1.0) -> None:
        shares = {self.answers.place(answer): 1.0 for answer in self._named_by(ballot)}
        if ballot.probabilities:
            tempered, shares = counting.temper([*ballot.probabilities.values()], temperature), defaultdict(float)
            for answer, share in zip(ballot.probabilities, tempered, strict=True):
                shares[self.answers.place(answer)] += share  # The user's `equal` may join two labels.
        marks = np.zeros((len(self.ballots) + 1, len(self.answers)))
        marks[:-1, : self.marks.shape[1]] = self.marks
        marks[-1, list(shares)] = list(shares.values())
        self.marks = marks
        self.ballots.append(ballot)
        self.by_member |= self._is_a_set(ballot.vote)

    def needed(self, plan: Plan) -> int:
        """The fewest further ballots after which voting could stop."""
        if self.by_member and self._has_options and not self._elected(self._weights):
            # The best-backed option will stand in, and any ballot could change which that is.
            return min(1, len(plan) - len(self.ballots))
        return max(
            plan.sure_to_be_needed(race, [ballot.proven for ballot in tally.ballots])
            for tally in self.fields.values() or [self]
            for race in tally.races
        )

    @property
    def winner(self) -> Any:
        # If only voters of no weight could be read, theirs is the answer.
        weights = self._weights if self._readable_weight else None
        if not self.by_member:
            return self.answers[counting.winner(self.marks, weights, self.ranks)]
        members = self._elected(weights)
        if not self._has_options:
            as_voted = next(type(ballot.vote) for ballot in self.ballots if self._is_a_set(ballot.vote))
            return as_voted(members)
        members = members or [self.answers[counting.winner(self.marks, weights, self.ranks)]]
        return sorted(members, key=POSITIONS.__getitem__)

    @property
    def totals(self) -> list[float]:
        """The weight behind each of `answers`."""
        return _plain(self._weights @ self.marks)

    @property
    def margin(self) -> float:
        return min(counting.margin(race, self._weights) for race in self._deciding_races)

    @property
    def closest_race(self) -> list[float]:
        """Its totals, largest first."""
        race = min(self._deciding_races, key=lambda race: counting.margin(race, self._weights))
        return sorted(filter(None, _plain(self._weights @ race)), reverse=True)

    def backer(self, answer: Any) -> tuple[int, bool]:
        """The first ballot that voted for `answer`, or else the nearest to it; and whether it did."""
        agrees = self.agreeing(answer)
        if any(agrees):
            return agrees.index(True), True
        # A set is nearer for each member that it shares, and farther for each that it adds.
        nearness = self.marks @ np.where(self._columns_of(answer), 1, -1 if self.by_member else 0)
        readable = (number for number, ballot in enumerate(self.ballots) if not ballot.spoiled)
        return max(readable, key=lambda number: nearness[number]), False

    def agreement(self, answer: Any) -> float:
        """The answer's share of the readable weight."""
        shares = self.agreeing(answer) if self.by_member else self.marks @ self._columns_of(answer)
        return float(np.dot(self._weights, shares)) / self._readable_weight if self._readable_weight else 0.0

    def agreeing(self, answer: Any) -> list[bool]:
        """For each ballot, whether it voted for `answer`."""
        if self.by_member:
            same = (self.marks == self._columns_of(answer)).all(1).tolist()
            return [is_same and not ballot.spoiled for is_same, ballot in zip(same, self.ballots, strict=True)]
        return [not ballot.spoiled and self._same(answer, ballot.vote) for ballot in self.ballots]

    def _is_a_set(self, vote: Any) -> bool:
        return self._splits_sets and isinstance(vote, SEVERAL)

    def _named_by(self, ballot: Ballot) -> Sequence[Any]:
        if ballot.spoiled:
            return []
        if not self._is_a_set(ballot.vote):
            return [ballot.vote]
        # Python's sets iterate differently in each process.
        return sorted(ballot.vote, key=str) if isinstance(ballot.vote, set | frozenset) else ballot.vote

    def _columns_of(self, answer: Any) -> np.ndarray:
        """True in the column of `answer`, or of each of its members."""
        columns = [self.answers.place(member) for member in (answer if self.by_member else [answer])]
        return np.array([column in columns for column in range(len(self.answers))], bool)

    def _elected(self, weights: list[float] | None) -> list[Any]:
        """The members for which "in", the first column, wins."""
        races = zip(self.answers, self.races, strict=False)
        return [member for member, race in races if counting.winner(race, weights, self.ranks) == 0]

    @property
    def _deciding_races(self) -> list[counting.Floats]:
        return [race for tally in self.fields.values() or [self] for race in tally.races]

    @property
    def races(self) -> Sequence[counting.Floats]:
        if not self.by_member:
            return [self.marks]
        readable = np.array([not ballot.spoiled for ballot in self.ballots], float)
        not_yet_named = np.zeros(len(self.ballots))  # A later ballot may name a new member.
        return [np.stack([named, readable - named], -1) for named in (*self.marks.T, not_yet_named)]

    @property
    def _weights(self) -> list[float]:
        return [ballot.weight for ballot in self.ballots]

    @property
    def _readable_weight(self) -> float:
        return sum(ballot.weight for ballot in self.ballots if not ballot.spoiled)


def _plain(totals: np.ndarray) -> list[float]:
    return [int(total) if total.is_integer() else total for total in totals.round(9).tolist()]

"""Counting votes, and knowing when to stop. A vote is any hashable value, and None for a spoiled ballot."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

V = TypeVar("V", bound=Hashable)
Votes = Sequence[Hashable | None]


def count(votes: Sequence[V | None]) -> Counter[V]:
    return Counter(vote for vote in votes if vote is not None)


def winner(votes: Votes) -> Hashable | None:
    """The most frequent vote. A tie goes to the one cast first."""
    counts = count(votes)
    return max(counts, key=counts.__getitem__, default=None)


def margin(votes: Votes) -> float:
    """The winner's lead over the runner-up, as a share of the ballots cast."""
    first, second = [*sorted(count(votes).values(), reverse=True), 0, 0][:2]
    return (first - second) / len(votes)


@dataclass(frozen=True)
class StopRule:
    votes: int
    lead: int | None = None
    stop_early: bool = True

    def sure_to_be_needed(self, cast: Votes) -> int:
        """The fewest further ballots after which voting could stop; zero if it stops now.

        Voting stops soonest if they all go to the leader.
        """
        left = self.votes - len(cast)
        counts = count(cast)
        leader = winner(cast)
        ahead = counts[leader]
        needs = [left]
        if self.stop_early:
            # No rival may catch up on all the ballots left, and one that voted before the leader needs only a tie.
            strongest, earlier = 0, True
            for vote, tally in counts.items():
                earlier &= vote != leader
                strongest = max(strongest, 0 if vote == leader else tally + earlier)
            needs.append(-((ahead - strongest - left) // 2))
        if self.lead is not None:
            needs.append(self.lead - ahead + max((n for vote, n in counts.items() if vote != leader), default=0))
        return max(0, min(needs))

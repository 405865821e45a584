"""Which ballots are worth buying: three rounds, each on more questions and with fewer voters."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from medprompt_dspy.support.text import dollars
from medprompt_dspy.tuning.table import Bought, Key, Table, tabulate
from medprompt_dspy.voting.counting import Floats, Ints
from medprompt_dspy.voting.plan import Plan, Voter

# The most voters that go on to the second round and to the last, and how many of them cast more than one ballot.
_KEPT = (16, 7)
_REPEATED = (4, 2)
_PRICE_DOUBT = 1.5  # How far the first round's few questions might overstate a price.
_CLEARLY_WORSE = 2.0  # Standard errors.
_WORTH_REPEATING = 0.005  # What a voter's full vote must add to the accuracy of its ballots.


class Purchase(NamedTuple):
    """A voter's ballot, numbered from 0, on each of some questions."""

    voter: Voter
    number: int
    questions: list[int]


Buy = Callable[[list[Purchase]], Sequence[Sequence[Bought]]]


class Screened(NamedTuple):
    """The survivors' ballots, with a row for each question in `order`. The first `seen` rows decided who survived."""

    table: Table
    order: Ints
    seen: int


def screen(
    questions: int,
    ceiling: Mapping[Voter, int],
    buy: Buy,
    key: Callable[[int], Key],
    models: Sequence[str],
    seed: int,
    budget: float | None = None,
) -> Screened:
    """`ceiling` has the most ballots that each voter may cast, and `models` names their models."""
    first, second, last = _round_sizes(questions)
    order = np.random.default_rng(seed).permutation(questions)
    owned: dict[Voter, list[list[Bought]]] = {voter: [[] for _ in range(most)] for voter, most in ceiling.items()}

    def fill(ballots: Mapping[Voter, int], size: int) -> Table:
        wanted = [
            Purchase(voter, number, order[len(have) : size].tolist())
            for voter, most in ballots.items()
            for number, have in enumerate(owned[voter][:most])
            if len(have) < size
        ]
        for want, bought in zip(wanted, buy(wanted) if wanted else [], strict=True):
            owned[want.voter][want.number] += bought
        keys = [key(question) for question in order[:size].tolist()]
        return tabulate({voter: owned[voter][:most] for voter, most in ballots.items()}, keys)

    table = fill(dict.fromkeys(ceiling, 1), first)
    _check_budget(table, models, budget, _PRICE_DOUBT)
    kept = _survivors(table, _KEPT[0])
    repeated = [voter for voter in kept if ceiling[voter] > 1][: _REPEATED[0]]
    table = fill({voter: ceiling[voter] if voter in repeated else 1 for voter in kept}, second)
    kept = _survivors(table, _KEPT[1])
    repeated = [voter for voter in kept if _gain_from_voting(table, voter) > _WORTH_REPEATING][: _REPEATED[1]]
    table = fill({voter: ceiling[voter] if voter in repeated else 1 for voter in kept}, last)
    _check_budget(table, models, budget, 1 + 1e-9)
    return Screened(table, order, second)


def cost_of_screening(questions: int, ballots: Sequence[int], prices: Sequence[float], *, at_most: bool) -> float:
    """What tuning would spend on voters with these most ballots and prices. At most, the dearest always survive."""
    first, second, last = _round_sizes(questions)
    repeats = [(most - 1) * price for most, price in zip(ballots, prices, strict=True) if most > 1 and price]

    def of_some(costs: Sequence[float], kept: int) -> float:
        dearest = sum(sorted(costs, reverse=True)[:kept])
        # Survivors cost more than the average voter, since the most accurate are always among them.
        return dearest if at_most else (sum(costs) * min(1, kept / max(len(costs), 1)) + dearest) / 2

    return (
        first * sum(prices)
        + (second - first) * of_some(prices, _KEPT[0])
        + second * of_some(repeats, _REPEATED[0])
        + (last - second) * (of_some(prices, _KEPT[1]) + of_some(repeats, _REPEATED[1]))
    )


def _round_sizes(questions: int) -> tuple[int, int, int]:
    second = min(questions // 2, max(100, questions * 3 // 10), 300)
    return min(second, max(50, second // 3)), second, questions


def _check_budget(table: Table, models: Sequence[str], budget: float | None, slack: float) -> None:
    cheapest = min(table.voters, key=table.price)
    if budget is not None and table.price(cheapest) > budget * slack:
        raise ValueError(
            f"No plan fits cost_per_question={budget:g}. The cheapest, one call to {models[cheapest.model or 0]}, "
            f"costs {dollars(table.price(cheapest))} a question."
        )


def _survivors(table: Table, most: int) -> list[Voter]:
    """The two most accurate voters, then those least outdone by one that costs no more. The cheapest always stays."""
    scores = {voter: _best_scores(table, voter) for voter in table.voters}
    prices = {voter: table.price(voter) for voter in table.voters}

    def behind(voter: Voter, rival: Voter) -> float:
        gaps = scores[rival] - scores[voter]
        return gaps.sum() / np.sqrt((gaps**2).sum() + 1)

    by_accuracy = sorted(scores, key=lambda voter: (-scores[voter].sum(), prices[voter]))
    outdone = {
        voter: max(
            (behind(voter, rival) for rival in scores if rival != voter and prices[rival] <= prices[voter]),
            default=-np.inf,
        )
        for voter in by_accuracy
    }
    others = [voter for voter in sorted(outdone, key=outdone.__getitem__) if outdone[voter] < _CLEARLY_WORSE]
    certain = [table.best_voter(), *by_accuracy[:2], min(by_accuracy, key=prices.__getitem__)]
    kept = list(dict.fromkeys([*certain, *others]))[:most]
    return [voter for voter in by_accuracy if voter in kept]


def _best_scores(table: Table, voter: Voter) -> Floats:
    """A voter's score on each question, by its average ballot or by its full vote, whichever does better."""
    most = table.voters[voter].most
    vote = table.replay(Plan.of([voter] * most))[0]
    return max(table.scores(voter).mean(1), vote, key=np.sum)


def _gain_from_voting(table: Table, voter: Voter) -> float:
    return _best_scores(table, voter).mean() - table.scores(voter).mean()

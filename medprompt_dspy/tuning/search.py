"""The search for a plan, and an honest estimate of how well its choice does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from medprompt_dspy.tuning.screening import Buy, screen
from medprompt_dspy.tuning.table import Key, Table, worth
from medprompt_dspy.voting.counting import Floats, Ints, Standings, standings, temper
from medprompt_dspy.voting.plan import Plan, Voter

_MOST_VOTERS = 4
_LEAST_WEIGHT = 0.05  # Of the heaviest. A voter that adds nothing to the others can still settle the easy questions.
_KEY_SHARE = 0.25
_LEAD_STEPS = 40
# A thrift is the accuracy that the price of a line-up's every ballot must buy.
_THRIFTS = np.array([0, *np.geomspace(0.002, 2, 39)])
_CALL = 1e-12  # Dollars, so that among free models fewer calls are cheaper.
_FOLDS = 5

# Standard errors taken off a plan's gain. Losing accuracy unawares is worse than passing up a little more of it.
_CAUTION_TO_SAVE = 1.0
_CAUTION_TO_GAIN = 0.5
_UNSEEN_DISAGREEMENTS = 0.01  # With the reference, as a share of the questions.
# What each further voter must earn: a share of the cost, or accuracy. A voter's further ballots count for less.
_DEARER_BY = 0.15
_WORSE_BY = 0.001
_BALLOTS_A_VOTER = 8
_FRONTIER_POINTS = 12

# For fitting temperatures and weights.
_TEMPERATURES = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_RIDGE = 1.0
_MOST_STEPS = 20
_LONGEST_STEP = 2.0
_CLOSE_ENOUGH = 0.02


class Trial(NamedTuple):
    """A plan on the questions it was fitted to, with standard errors. `gain` is its expected lead on the reference."""

    plan: Plan
    cost: float
    cost_error: float
    accuracy: float
    gain: float
    gain_error: float


class Found(NamedTuple):
    """The trials were fitted to all of `table`, which flatters them. The scores are of the `held_out` questions, each
    under the plan and the reference that were chosen without it. `dearer` has the best plan within each of a few
    larger budgets, with its scores."""

    chosen: Trial
    reference: Trial
    trials: list[Trial]
    table: Table
    held_out: Ints
    scores: Floats
    reference_scores: Floats
    dearer: dict[Trial, Floats]


def search(
    questions: int,
    candidates: Mapping[Voter, int],
    buy: Buy,
    key: Callable[[int], Key],
    *,
    models: Sequence[str],
    tolerance: float = 0.01,
    cost_per_question: float | None = None,
    seed: int = 0,
) -> Found:
    """The cheapest plan within `tolerance` of the best single voter, or the most accurate within `cost_per_question`.

    `buy` is called at most three times, and returns a list of ballots for each thing wanted. `key(question)` is asked
    again after each, so a question may gain columns as new answers appear. `models` names the voters' models.
    """

    def choose(trials: Sequence[Trial]) -> Trial:
        if cost_per_question is None:
            return cheapest_as_good(trials, tolerance)
        return best_within(trials, cost_per_question)

    table, order, seen = screen(questions, candidates, buy, key, models, seed, cost_per_question)
    trials = try_plans(table)
    one_call = Plan.of([table.best_voter()])
    reference = next(trial for trial in trials if trial.plan == one_call)

    # The questions that decided who was dropped help to choose in every fold, and are scored in none.
    rows, chosen = np.arange(questions), choose(trials)
    budgets = [2 * chosen.cost, 5 * chosen.cost, np.inf]
    results = []
    for fold in np.array_split(rows[seen:], _FOLDS):
        fitted, scored = table.rows(np.delete(rows, fold)), table.rows(fold)
        tried = try_plans(fitted)
        plans = choose(tried).plan, Plan.of([fitted.best_voter()]), *(best_within(tried, cost).plan for cost in budgets)
        results.append([scored.replay(plan)[0] for plan in plans])
    scores, reference_scores, *within_budgets = np.hstack(results)
    dearer: dict[Trial, Floats] = {}
    for budget, held_out in zip(budgets, within_budgets, strict=True):
        if (best := best_within(trials, budget)).cost > chosen.cost:
            dearer.setdefault(best, held_out)
    return Found(chosen, reference, trials, table, order[seen:], scores, reference_scores, dearer)


def cheapest_as_good(trials: Sequence[Trial], tolerance: float) -> Trial:
    """The reference always qualifies, so the choice is never dearer than it."""
    return min(
        (trial for trial in trials if trial.gain - _CAUTION_TO_SAVE * trial.gain_error >= -tolerance),
        key=lambda trial: (
            _cautious_cost(trial) * (1 + _DEARER_BY * _complexity(trial.plan)),
            _complexity(trial.plan),
            -trial.gain,
        ),
    )


def best_within(trials: Sequence[Trial], cost: float) -> Trial:
    """The most accurate plan within `cost`, or failing that the cheapest."""

    def merit(trial: Trial) -> tuple[float, float]:
        return trial.gain - _CAUTION_TO_GAIN * trial.gain_error - _WORSE_BY * _complexity(trial.plan), -trial.cost

    within = [trial for trial in trials if _cautious_cost(trial) <= cost * (1 + 1e-9)]
    return max(within, key=merit) if within else min(trials, key=_cautious_cost)


def frontier(trials: Sequence[Trial]) -> list[Trial]:
    """A few plans, cheapest first, each more accurate than any that is cheaper."""
    best: list[Trial] = []
    for trial in sorted(trials, key=lambda trial: (trial.cost, -trial.accuracy, _complexity(trial.plan))):
        if not best or trial.accuracy > best[-1].accuracy:
            best.append(trial)
    steps = _FRONTIER_POINTS - 1
    return [best[at] for at in sorted({step * (len(best) - 1) // steps for step in range(steps + 1)})]


def _cautious_cost(trial: Trial) -> float:
    """One call has no stop that could have been fitted to luck."""
    return trial.cost + trial.cost_error if len(trial.plan) > 1 else trial.cost


def _complexity(plan: Plan) -> float:
    voters = len(set(plan.voters))
    return voters - 1 + (len(plan) - voters) / _BALLOTS_A_VOTER


def try_plans(table: Table) -> list[Trial]:
    """Plans are judged by a blend of the key and all voters' joint belief, which rewards lucky guesses less."""
    temperatures = {voter: fit_temperature(voter, table) for voter in table.voters}
    marks = {voter: temper(cast.soft, temperatures[voter]) for voter, cast in table.voters.items()}
    belief = joint_belief(marks, table)
    blend = _KEY_SHARE * table.right + (1 - _KEY_SHARE) * belief
    reference = table.best_voter()
    to_beat = (table.voters[reference].counted[:, 0] * blend).sum(1)
    reference_scores = table.scores(reference)[:, 0]
    questions = np.arange(len(table))
    # A plan that luckily seldom differs from the reference has both too high a gain and too small an error.
    unseen = np.sqrt(max(1, _UNSEEN_DISAGREEMENTS * len(table))) / len(table)

    trials = []
    for line_up in _line_ups(table):
        plan = _weighed(line_up, marks, temperatures, table)
        cast = [(marks[voter] if plan.soft else table.voters[voter].counted)[:, :n] for voter, n in line_up.items()]
        race = standings(np.concatenate(cast, 1), plan.weights)
        spent = np.hstack([table.voters[voter].dollars[:, :n] for voter, n in line_up.items()]).cumsum(1)
        effort = spent + _CALL * np.arange(1, len(plan) + 1)
        thrifts = _THRIFTS / effort[:, -1].mean()
        leads, last = _best_stops(race, worth(race.leader, belief), effort, thrifts)
        ends = last + questions * len(plan)
        costs, scores = spent.take(ends), worth(race.leader, table.right).take(ends)
        gains = worth(race.leader, blend).take(ends) - to_beat
        doubt = np.hypot(_error(scores - reference_scores), 0 if plan.voters == (reference,) else unseen)
        figures = np.transpose([costs.mean(1), _error(costs), scores.mean(1), gains.mean(1), doubt])
        for lead, figure, latest in zip(leads.tolist(), figures.tolist(), last.max(1).tolist(), strict=True):
            # A plan that never reaches its last voter is a shorter line-up's.
            if plan.voters[latest] == plan.voters[-1]:
                stops = tuple(enough if enough < np.inf else None for enough in lead)
                trials.append(Trial(replace(plan, leads=stops), *figure))
    return trials


def _line_ups(table: Table) -> Iterator[dict[Voter, int]]:
    """Voters, cheapest first, and how many ballots each casts. At most one casts several."""
    by_price = sorted(table.voters, key=table.price)
    for size in range(1, _MOST_VOTERS + 1):
        for voters in combinations(by_price, size):
            once = dict.fromkeys(voters, 1)
            yield once
            for voter in voters if size < _MOST_VOTERS else ():
                most = table.voters[voter].most
                fewest = 2 if size == 1 else max(2, most)
                yield from (once | {voter: ballots} for ballots in range(fewest, most + 1))


def _weighed(
    line_up: Mapping[Voter, int], marks: Mapping[Voter, Floats], temperatures: Mapping[Voter, float], table: Table
) -> Plan:
    ballots = tuple(voter for voter, count in line_up.items() for _ in range(count))
    if len(ballots) == 1:
        return Plan.of(ballots)
    counts = list(line_up.values())
    evidence = np.array([evidence_of(marks[voter][:, :count]) for voter, count in line_up.items()])
    weights = np.maximum(fit_weights(evidence, table, len(line_up)) / counts, 1e-9)
    weights = np.maximum(weights / weights.max(), _LEAST_WEIGHT).round(2).repeat(counts)
    soft = any(table.voters[voter].has_probabilities for voter in line_up)
    return Plan.of(ballots, weights.tolist(), temperatures=[temperatures[voter] for voter in ballots], soft=soft)


def _best_stops(race: Standings, value: Floats, spent: Floats, thrifts: Floats) -> tuple[Floats, Ints]:
    """Each distinct set of leads `[sets, ballots]` that some thrift prefers, and each question's last ballot under it.

    Working back from the last ballot, a lead is enough where going on would add less value than it costs.
    """
    questions, ballots = value.shape
    leads = np.full((len(thrifts), ballots), np.inf)
    last = np.full((len(thrifts), questions), ballots - 1)
    onward = value[:, -1] - thrifts[:, None] * spent[:, -1]
    for ballot in reversed(range(ballots - 1)):
        lead, decided = race.lead[:, ballot], race.decided[:, ballot]
        here = value[:, ballot] - thrifts[:, None] * spent[:, ballot]
        options = _lead_options(lead[~decided])
        reached = (lead >= options[:, None]) | decided
        # Rounding lets equal choices tie, and a tie goes to the stricter lead.
        best = ((here - onward) @ reached.T).round(9).argmax(1)
        leads[:, ballot] = options[best]
        onward, last = np.where(reached[best], here, onward), np.where(reached[best], ballot, last)
    distinct = list({row.tobytes(): at for at, row in enumerate(leads)}.values())
    return leads[distinct], last[distinct]


def _lead_options(leads: Floats) -> Floats:
    """Short numbers that split the leads seen into even steps, strictest first."""
    seen = np.sort(leads)[np.arange(_LEAD_STEPS) * len(leads) // _LEAD_STEPS] if len(leads) else leads
    options = np.unique(np.floor(seen * 1000 + 1e-6) / 1000)
    return np.array([np.inf, *options[options > 0][::-1]])


def _error(values: Floats) -> Floats:
    return values.std(1) / np.sqrt(values.shape[1])


def fit_weights(evidence: Floats, table: Table, voters: int) -> Floats:
    """The log-odds that a unit of each kind of `evidence[kinds, columns, questions]` is worth.

    The first kinds are the `voters`. Newton's method, with a ridge that pulls their weights together, since thin data
    seldom tells voters apart.
    """
    kinds = len(evidence)
    ridge = _RIDGE * np.eye(kinds)
    ridge[:voters, :voters] -= _RIDGE * 0.95 / voters
    flat = evidence.reshape(kinds, -1)
    weights = np.full(kinds, 2 / kinds)
    for _ in range(_MOST_STEPS):
        chances = _chances(weights, evidence, table)
        truth = chances * table.right.T
        truth /= truth.sum(0)
        weighted = evidence * chances
        expected = weighted.sum(1)
        curvature = weighted.reshape(kinds, -1) @ flat.T - expected @ expected.T + ridge
        step = np.linalg.solve(curvature, flat @ (truth - chances).ravel() - ridge @ weights)
        length = np.abs(step).max()
        weights += step / max(1, length / _LONGEST_STEP)
        if length < _CLOSE_ENOUGH:
            break
    return weights


def evidence_of(marks: Floats) -> Floats:
    """One voter's marks, averaged over its ballots, as `[columns, questions]`: NumPy sums a first axis fastest."""
    return np.ascontiguousarray(marks.mean(1).T)


def fit_temperature(voter: Voter, table: Table) -> float:
    """The temperature at which a voter's probabilities tell most about the right answer."""

    def likelihood(temperature: float) -> float:
        evidence = evidence_of(temper(table.voters[voter].soft, temperature))[None]
        return np.log((_chances(fit_weights(evidence, table, 1), evidence, table) * table.right.T).sum(0)).sum()

    return max(_TEMPERATURES, key=likelihood) if table.voters[voter].has_probabilities else 1.0


def joint_belief(marks: Mapping[Voter, Floats], table: Table) -> Floats:
    """The chance that each column is right, `[questions, columns]`, given every voter's ballots.

    Models make the same mistakes, so an answer's strongest vote tells more than the rest, and has a weight of its own.
    Without that, weak voters that agree would be believed over a strong one, and their plans would look too good.
    """
    by_voter = [evidence_of(marks[voter]) for voter in marks]
    evidence = np.array([*by_voter, np.max(by_voter, axis=0)])
    chances = _chances(fit_weights(evidence, table, len(by_voter)), evidence, table).T
    # Where several answers are accepted, picking any of them is worth all their chances.
    return np.where(table.right > 0, (chances * table.right).sum(1, keepdims=True), chances)


def _chances(weights: Floats, evidence: Floats, table: Table) -> Floats:
    logits = (weights @ evidence.reshape(len(weights), -1)).reshape(evidence.shape[1:])
    odds = np.exp(logits - logits.max(0)) * table.answers.T
    return odds / odds.sum(0)

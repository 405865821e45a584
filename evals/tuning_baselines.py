"""What else one might do with a few models and a validation set, replayed on recorded answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from evals.recorded import read, read_prices
from medprompt_dspy.voting.counting import Floats, Ints
from medprompt_dspy.voting.plan import Plan, Voter

_LETTERS = "ABCDEFGHIJ"


@dataclass(frozen=True)
class Recording:
    """`votes` (-1 if spoiled), `confidence` (a probability, or NaN) and `dollars` are `[questions, models]`."""

    models: tuple[str, ...]
    options: int
    gold: Ints
    votes: Ints
    confidence: Floats
    dollars: Floats

    @property
    def marks(self) -> Floats:
        return (self.votes[..., None] == np.arange(self.options)).astype(float)


class Result(NamedTuple):
    accuracy: float
    cost: float


class Answers(NamedTuple):
    """One way of answering: its answer and its cost on every question."""

    columns: Ints
    dollars: Floats


def load(folder: Path, name: str) -> Recording:
    """A `priced_*` or `logprobs_*` file."""
    rows = read(folder, name)
    gold = np.array([_column(row["gold"]) for row in rows])
    prices = read_prices(folder)
    models = tuple(rows[0]["models"])
    calls = [[row["models"][model] for model in models] for row in rows]
    tokens = np.array([[(call["in"], call["out"]) for call in row] for row in calls])
    return Recording(
        models,
        max(row["options"] for row in rows),
        gold,
        np.array([[_column(call["vote"]) for call in row] for row in calls]),
        np.exp(np.array([[call.get("logprob") for call in row] for row in calls], float)),
        (tokens * [(prices[model]["input"], prices[model]["output"]) for model in models]).sum(-1) / 1e6,
    )


def split(questions: int, seed: int, validation: int = 500) -> tuple[Ints, Ints]:
    order = np.random.default_rng(seed).permutation(questions)
    return order[:validation], order[validation:]


def best_model(data: Recording, validation: Ints) -> int:
    right = (data.votes == data.gold[:, None])[validation].sum(0)
    return int(np.lexsort((data.dollars[validation].mean(0), -right))[0])


def baselines(
    data: Recording, validation: Ints, test: Ints, *, tolerance: float = 0.01, cost_per_question: float | None = None
) -> dict[str, Result]:
    """Each baseline, chosen on `validation` toward the same goal as `tune`, and scored on `test`."""
    singles = [Answers(votes, dollars) for votes, dollars in zip(data.votes.T, data.dollars.T, strict=True)]
    reference = singles[best_model(data, validation)]
    key = np.eye(data.options)[data.gold]
    everyone = _evidence(data, range(len(data.models)))
    belief = softmax(everyone @ _fit(everyone[validation], data.gold[validation]), -1)

    def choose(ways: Sequence[Answers], values: Floats) -> Answers:
        def judged(way: Answers) -> Result:
            return _result(way, values, validation)

        if cost_per_question is None:
            enough = judged(reference).accuracy - tolerance
            return min((way for way in ways if judged(way).accuracy >= enough), key=lambda way: judged(way).cost)
        within = [way for way in ways if judged(way).cost <= cost_per_question * (1 + 1e-9)]
        return max(within, key=lambda way: (judged(way).accuracy, -judged(way).cost))

    majority = Plan.of([Voter()] * len(data.models), stop_early=False).replay(data.marks).winner
    chosen = {
        "best single model": reference,
        "majority of all models": Answers(majority, data.dollars.sum(1)),
        "confidence cascade": choose([*singles, *_confidence_cascades(data, validation)], key),
        "logistic cascade": choose([*singles, *_logistic_cascades(data, validation)], (key + belief) / 2),
    }
    return {name: _result(way, key, test) for name, way in chosen.items()}


def _confidence_cascades(data: Recording, validation: Ints) -> Iterator[Answers]:
    """A cheap model answers when its probability reaches a threshold, and a dearer one otherwise."""
    for cheap, dear in combinations(_cheapest_first(data, validation), 2):
        confidence = np.where(data.votes[:, cheap] < 0, 0, np.nan_to_num(data.confidence[:, cheap]))
        for threshold in np.unique(np.quantile(confidence[validation], np.linspace(0.025, 0.975, 39))):
            unsure = confidence < threshold
            answers = np.where(unsure, data.votes[:, dear], data.votes[:, cheap])
            yield Answers(answers, data.dollars[:, cheap] + unsure * data.dollars[:, dear])


def _logistic_cascades(data: Recording, validation: Ints) -> Iterator[Answers]:
    """Up to three models, cheapest first, with a logistic model after each, stopping on the lead in log-odds."""
    by_price = _cheapest_first(data, validation)
    logits = {}
    questions = np.arange(len(data.gold))
    for models in (some for size in (1, 2, 3) for some in combinations(by_price, size)):
        evidence = _evidence(data, models)
        logits[models] = evidence @ _fit(evidence[validation], data.gold[validation])
        stages = np.stack([logits[models[: size + 1]] for size in range(len(models))], 1)
        leads = np.diff(np.sort(stages, -1)[..., -2:])[..., 0]
        leads[:, -1] = np.inf
        spent = data.dollars[:, models].cumsum(1)
        for enough in np.arange(0.5, 6.1, 0.25) if models[1:] else ():
            last = (leads >= enough).argmax(1)
            yield Answers(stages[questions, last].argmax(-1), spent[questions, last])


def _evidence(data: Recording, models: Sequence[int]) -> Floats:
    """`[questions, options, features]`: each model's vote, and its vote times the log-odds of its confidence."""
    confidence = np.nan_to_num(data.confidence[:, models], nan=0.5).clip(1e-6, 1 - 1e-6)
    votes = data.marks[:, models]
    return np.hstack([votes, votes * np.log(confidence / (1 - confidence))[..., None] / 5]).swapaxes(1, 2)


def _fit(evidence: Floats, gold: Ints) -> Floats:
    key = np.eye(evidence.shape[1])[gold]

    def loss(weights: Floats) -> tuple[float, Floats]:
        logs = log_softmax(evidence @ weights, -1)
        slope = np.einsum("qo,qof->f", np.exp(logs) - key, evidence)
        return weights @ weights / 2 - (logs * key).sum(), slope + weights

    return minimize(loss, np.zeros(evidence.shape[-1]), jac=True, method="L-BFGS-B", tol=1e-6).x


def _result(way: Answers, values: Floats, questions: Ints) -> Result:
    columns = way.columns[questions]
    return Result(float((values[questions, columns] * (columns >= 0)).mean()), float(way.dollars[questions].mean()))


def _cheapest_first(data: Recording, validation: Ints) -> list[int]:
    return data.dollars[validation].mean(0).argsort(kind="stable").tolist()


def _column(letter: str | None) -> int:
    return _LETTERS.index(letter) if letter else -1

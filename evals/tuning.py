"""`mp.tune` on real models' recorded answers, beside the other things that one might do. Every figure is a replay."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import medprompt_dspy as mp
from evals import recorded, tuning_baselines
from evals.replayed_models import named_models, shuffled_model
from evals.tuning_baselines import Recording, Result, baselines, best_model, split
from medprompt_dspy.runs.samples import choose
from medprompt_dspy.runs.statistics import Estimate, mean_score
from medprompt_dspy.tuning.screening import Purchase
from medprompt_dspy.tuning.search import search
from medprompt_dspy.tuning.table import Bought, Key, tabulate
from medprompt_dspy.voting.counting import Ints, spread
from medprompt_dspy.voting.plan import Voter

GOALS = {  # The file, and whether the goal is the best accuracy at the reference's cost.
    "logprobs": ("logprobs_mmlu", False),
    "same-cost": ("logprobs_mmlu", True),
    "medqa": ("priced_medqa", False),
    "medmcqa": ("priced_medmcqa", False),
    "mmlu": ("priced_mmlu", False),
}
PARTS = [*GOALS, "lead", "cpu", "calibration"]
# The search was developed on seeds 0 to 19 and 1,000 to 1,199. Keep these for checking it.
_FIRST_SEED = 2_000
_SPLITS = 40
_LARGE_LOSS = 2.5  # Points.
_CALIBRATIONS = 1_000
QUIETLY: dict[str, Any] = {"progress": False, "num_threads": 1}


class Tuned(NamedTuple):
    """One tuning: how its plan did on the test questions, and what it said of itself."""

    on_test: Result
    models: tuple[str, ...]
    held_out: Estimate
    dollars: float
    saved_a_question: float
    is_reference: bool


def one_call(**settings: Any) -> mp.Medprompt:
    """The recorded models saw no demos and gave the letter alone, so that is the ceiling."""
    return mp.Medprompt(**{"k": 0, "reasoning": False, "votes": 1, **settings})


class Replay:
    """A recording to tune on, either through the whole product or, with the same result, by its search alone."""

    def __init__(self, folder: Path, name: str) -> None:
        self.data = tuning_baselines.load(folder, name)
        self.questions, self.models = named_models(folder, name)
        self._ids = [item.id for item in choose(self.questions).items]
        self._keys = [
            Key(len(question.options), [gold]) for question, gold in zip(self.questions, self.data.gold, strict=True)
        ]
        self._ballots = {
            Voter(model=model): [_ballot(self.data, row, model, key.columns) for row, key in enumerate(self._keys)]
            for model in range(len(self.models))
        }

    def by_search(self, validation: Ints, test: Ints, budget: float | None, seed: int) -> Tuned:
        rows = sorted(validation, key=self._ids.__getitem__)  # As `mp.tune` orders them.
        paid: list[float] = []

        def buy(wanted: list[Purchase]) -> list[list[Bought]]:
            bought = [[self._ballots[want.voter][rows[question]] for question in want.questions] for want in wanted]
            paid.extend(ballot.dollars for ballots in bought for ballot in ballots)
            return bought

        found = search(
            len(rows),
            dict.fromkeys(self._ballots, 1),
            buy,
            lambda question: self._keys[rows[question]],
            models=self.data.models,
            cost_per_question=budget,
            seed=seed,
        )
        plan, is_reference = found.chosen.plan, found.chosen.plan == found.reference.plan
        cast = {voter: [[self._ballots[voter][row] for row in test]] for voter in plan.voters}
        scores, costs = tabulate(cast, [self._keys[row] for row in test]).replay(plan)
        held_out = found.reference_scores if is_reference else found.scores
        return Tuned(
            Result(scores.mean(), costs.mean()),
            tuple(self.models[voter.model or 0].model for voter in plan.voters),
            mean_score(held_out.tolist(), found.held_out.tolist(), len(held_out)),
            sum(paid),
            found.reference.cost - found.chosen.cost,
            is_reference,
        )

    def by_product(self, validation: Ints, test: Ints, budget: float | None, seed: int) -> Tuned:
        valset = [self.questions[row] for row in validation]
        tuned = mp.tune(one_call(), valset, models=self.models, cost_per_question=budget, sample_seed=seed, **QUIETLY)
        result = mp.evaluate(tuned, [self.questions[row] for row in test], **QUIETLY)
        if error := next((record.error for record in result.records if record.error), None):
            raise click.ClickException(f"The replay failed: {error}")
        tuning = tuned.tuning
        assert tuning
        return Tuned(
            Result(result.accuracy, (result.cost.dollars or 0) / len(test)),
            tuple(lm.model for lm in tuned.models),
            tuning.accuracy,
            tuning.cost.dollars or 0,
            tuning.reference.cost - tuning.plan.cost,
            tuning.difference is None,
        )


def _ballot(data: Recording, row: int, model: int, options: int) -> Bought:
    vote, confidence = int(data.votes[row, model]), data.confidence[row, model]
    marks = None if vote < 0 or np.isnan(confidence) else spread(vote, {vote: confidence}, options)
    return Bought(vote, marks, data.dollars[row, model])


def against_baselines(folder: Path, goal: str, size: int, seeds: range, whole_product: bool) -> None:
    name, at_same_cost = GOALS[goal]
    replay = Replay(folder, name)
    data, tune = replay.data, replay.by_product if whole_product else replay.by_search
    results, tunings = [], []
    for seed in seeds:
        validation, test = split(len(data.gold), seed, size)
        budget = float(data.dollars[validation, best_model(data, validation)].mean()) if at_same_cost else None
        tunings.append(tuned := tune(validation, test, budget, seed))
        results.append(baselines(data, validation, test, cost_per_question=budget) | {"mp.tune": tuned.on_test})
    print(f"\n{name}, {'at the same cost' if at_same_cost else 'by default'}, seeds {seeds[0]} to {seeds[-1]}")
    _print_table({way: [ways[way] for ways in results] for way in results[0]})
    _what_was_reported(tunings)


def _print_table(results: dict[str, list[Result]]) -> None:
    reference = np.array(results["best single model"])
    print(f"way | accuracy | points gained ± standard error | worst split | lost over {_LARGE_LOSS} | times cheaper")
    for way, on_splits in results.items():
        accuracy, cost = np.array(on_splits).T
        gains, saving = 100 * (accuracy - reference[:, 0]), reference[:, 1].mean() / cost.mean()
        error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else np.nan
        print(
            f"{way} | {accuracy.mean():.1%} | {gains.mean():+.2f} ± {error:.2f} | {gains.min():+.2f} | "
            f"{(gains < -_LARGE_LOSS).sum()} | {saving:.2f}"
        )


def _what_was_reported(tunings: Sequence[Tuned]) -> None:
    pairs = [(tuned.held_out, tuned.on_test.accuracy) for tuned in tunings]
    repaid = [tuned.dollars / tuned.saved_a_question for tuned in tunings if tuned.saved_a_question > 0]
    print(
        f"Held-out accuracy less the test's: {100 * np.mean([said.value - real for said, real in pairs]):+.2f} points; "
        f"its interval held the test's on {sum(said.low <= real <= said.high for said, real in pairs)}. "
        f"It said that nothing beat the best model on {sum(tuned.is_reference for tuned in tunings)}. "
        f"Tuning cost ${np.mean([tuned.dollars for tuned in tunings]):.2f}"
        + (f", and where it saved, was repaid after a median {np.median(repaid):,.0f} questions." if repaid else ".")
    )


def soft_lead(folder: Path) -> None:
    """Nothing is fitted, so every question is scored."""
    questions, models = shuffled_model(folder)
    ways: dict[str, dict[str, Any]] = {
        "one ballot": {},
        "four counted votes": {"votes": 4, "stop_early": False},
        "four soft votes": {"votes": 4, "stop_early": False, "soft": True},
        "soft, lead=0.2": {"votes": 4, "soft": True, "lead": 0.2},
    }
    print(f"\nshuffled_probabilities_mmlu, {len(questions)} questions\nway | accuracy | ballots | against four counted")
    results = {way: mp.evaluate(one_call(models=models, **given), questions, **QUIETLY) for way, given in ways.items()}
    for way, result in results.items():
        ballots = np.mean([len(record.ballots) for record in result.records])
        print(f"{way} | {result.accuracy:.1%} | {ballots:.2f} | {result.compare(results['four counted votes'])}")


def search_time(folder: Path) -> None:
    """Calls run in other threads, so this thread's CPU time is all the rest: checks, tables and the search."""
    questions, models = named_models(folder, "priced_medmcqa")
    start, start_of_all = time.thread_time(), time.process_time()
    tuned = mp.tune(one_call(), questions[:2000], models=models, **QUIETLY)
    apart, whole = time.thread_time() - start, time.process_time() - start_of_all
    assert tuned.tuning
    print(
        f"\n{len(models)} models, {tuned.tuning.questions:,} questions: {apart:.1f} s of CPU, calls apart, and "
        f"{whole:.1f} s with the {tuned.tuning.cost.calls:,} replayed calls"
    )


def calibration(folder: Path, size: int) -> None:
    """What probabilities add to the share of questions that can be answered at 5% error.

    Each program votes once on every question. Validation sets are drawn from those votes with replacement, so that the
    whole set is the population and its error is known exactly, and are fitted as `mp.calibrate` fits them.
    """
    data, (questions, models) = tuning_baselines.load(folder, "logprobs_mmlu"), named_models(folder, "logprobs_mmlu")
    ranked = [models[place] for place in np.argsort(-(data.votes == data.gold[:, None]).sum(0), kind="stable")]
    print(f"\nlogprobs_mmlu, calibrated to 5% error, {_CALIBRATIONS:,} draws")
    print("vote | median promise | draws that could promise 5% | mean share answered at 5% | promises broken")
    for count, soft in ((1, False), (1, True), (3, False), (3, True)):
        program = one_call(models=ranked[:count], votes=count, soft=soft, stop_early=False)
        records = [record for record in mp.evaluate(program, questions, **QUIETLY).records if record.margin is not None]
        margins, right = np.array([(record.margin, record.score) for record in records]).T
        outcomes = []
        for seed in range(_CALIBRATIONS):
            seen = np.random.default_rng(seed).integers(len(records), size=size)
            fit = mp.Calibration.fit(
                margins[seen], right[seen], max_error=0.05, probability=0.95, conditions={}, graded=soft
            )
            answered, could = margins >= fit.threshold, fit.max_error <= 0.05
            share, error = could * answered.sum() / len(questions), 1 - right[answered].mean()
            outcomes.append((fit.max_error, could, share, error > fit.max_error))
        promises, *rest = zip(*outcomes, strict=True)
        figures = " | ".join(f"{figure:.1%}" for figure in (np.median(promises), *map(np.mean, rest)))
        print(f"best {count}, {'soft' if soft else 'counted'} | {figures}")


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@recorded.data_dir
@click.option("--splits", default=_SPLITS)
@click.option("--first-seed", default=_FIRST_SEED, help="Of the splits.")
@click.option("--size", default=500, help="Validation questions.")
@click.option("--whole-product", is_flag=True, help="Run mp.tune and mp.evaluate, not just the search. Far slower.")
def main(parts: tuple[str, ...], data_dir: Path, splits: int, first_seed: int, size: int, whole_product: bool) -> None:
    for part in parts or PARTS:
        if part == "lead":
            soft_lead(data_dir)
        elif part == "cpu":
            search_time(data_dir)
        elif part == "calibration":
            calibration(data_dir, size)
        else:
            against_baselines(data_dir, part, size, range(first_seed, first_seed + splits), whole_product)


if __name__ == "__main__":
    main()

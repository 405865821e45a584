"""`mp.tune` on real models' recorded answers, beside the other things that one might do. Every figure is a replay."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import dspy
import numpy as np

import medprompt_dspy as mp
from evals import recorded, tuning_baselines
from evals.replayed_models import named_models, shuffled_model
from evals.tuning_baselines import Result, baselines, best_model, split

GOALS = {  # The file, and whether the goal is the best accuracy at the reference's cost.
    "logprobs": ("logprobs_mmlu", False),
    "same-cost": ("logprobs_mmlu", True),
    "medqa": ("priced_medqa", False),
    "medmcqa": ("priced_medmcqa", False),
    "mmlu": ("priced_mmlu", False),
}
PARTS = [*GOALS, "lead", "cpu", "calibration"]
_SPLITS_A_TABLE = 10  # A long run shows its figures so far.
_CALIBRATIONS = 1_000
QUIETLY: dict[str, Any] = {"progress": False, "num_threads": 1}


def one_call(**settings: Any) -> mp.Medprompt:
    """The recorded models saw no demos and gave the letter alone, so that is the ceiling."""
    return mp.Medprompt(**{"k": 0, "reasoning": False, "votes": 1, **settings})


def scored(program: dspy.Module, questions: Sequence[dspy.Example]) -> Result:
    result = mp.evaluate(program, questions, **QUIETLY)
    if result.errors:
        raise click.ClickException(
            f"The replay failed: {next(record.error for record in result.records if record.error)}"
        )
    return Result(result.accuracy, (result.cost.dollars or 0) / len(questions))


def one_split(folder: Path, goal: str, size: int, seed: int) -> tuple[dict[str, Result], mp.Tuning]:
    name, at_same_cost = GOALS[goal]
    data, (questions, models) = tuning_baselines.load(folder, name), named_models(folder, name)
    validation, test = split(len(questions), seed, size)
    budget = float(data.dollars[validation, best_model(data, validation)].mean()) if at_same_cost else None
    valset = [questions[place] for place in validation]
    tuned = mp.tune(one_call(), valset, models=models, cost_per_question=budget, sample_seed=seed, **QUIETLY)
    assert tuned.tuning
    ours = scored(tuned, [questions[place] for place in test])
    return baselines(data, validation, test, cost_per_question=budget) | {"mp.tune": ours}, tuned.tuning


def against_baselines(goal: str, outcomes: Iterable[tuple[dict[str, Result], mp.Tuning]], splits: int) -> None:
    (name, at_same_cost), results, tunings = GOALS[goal], defaultdict(list), []
    for ways, tuning in outcomes:
        for way, result in ways.items():
            results[way].append(result)
        tunings.append(tuning)
        if len(tunings) % _SPLITS_A_TABLE == 0 or len(tunings) == splits:
            print(f"\n{name}, {'at the same cost' if at_same_cost else 'by default'}, {len(tunings)} splits")
            _print_table(results)
            _what_was_reported(tunings, [ours.accuracy for ours in results["mp.tune"]])


def _print_table(results: dict[str, list[Result]]) -> None:
    reference = np.array(results["best single model"])
    print("way | accuracy | points gained ± standard error | worst split | times cheaper | least on a split")
    for way, on_splits in results.items():
        accuracy, cost = np.array(on_splits).T
        gains, saving = 100 * (accuracy - reference[:, 0]), reference[:, 1].mean() / cost.mean()
        error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else np.nan
        print(
            f"{way} | {accuracy.mean():.1%} | {gains.mean():+.2f} ± {error:.2f} | {gains.min():+.2f} | "
            f"{saving:.2f} | {(reference[:, 1] / cost).min():.2f}"
        )


def _what_was_reported(tunings: Sequence[mp.Tuning], on_test: Sequence[float]) -> None:
    pairs = list(zip((tuning.accuracy for tuning in tunings), on_test, strict=True))
    repaid = [tuning.repaid_after for tuning in tunings if tuning.repaid_after]
    print(
        f"Held-out accuracy less the test's: {100 * np.mean([said.value - real for said, real in pairs]):+.2f} points; "
        f"its interval held the test's on {sum(said.low <= real <= said.high for said, real in pairs)}. "
        f"It said that nothing beat the best model on {sum(tuning.difference is None for tuning in tunings)}. "
        f"Tuning cost ${np.mean([tuning.cost.dollars or 0 for tuning in tunings]):.2f}"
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
@click.option("--splits", default=10)
@click.option("--size", default=500, help="Validation questions.")
@click.option("--workers", default=1, help="Processes among which the splits are shared.")
def main(parts: tuple[str, ...], data_dir: Path, splits: int, size: int, workers: int) -> None:
    with ProcessPoolExecutor(workers) as processes:
        for part in parts or PARTS:
            if part == "lead":
                soft_lead(data_dir)
            elif part == "cpu":
                search_time(data_dir)
            elif part == "calibration":
                calibration(data_dir, size)
            else:
                run: Any = processes.map if workers > 1 else map
                against_baselines(part, run(partial(one_split, data_dir, part, size), range(splits)), splits)


if __name__ == "__main__":
    main()

"""`tune`: the cheapest vote that is as good as the best single model, or the best for the money."""

import json
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import dspy

from medprompt_dspy.calls.context import ARCHIVE
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.prompts.description import describe
from medprompt_dspy.report.wording import counted
from medprompt_dspy.runs.folder import opened
from medprompt_dspy.runs.forecast import forecast
from medprompt_dspy.runs.jobs import Job
from medprompt_dspy.runs.runner import check
from medprompt_dspy.runs.samples import NO_QUESTIONS, sources_of
from medprompt_dspy.runs.statistics import Estimate, mean_score, paired
from medprompt_dspy.support.digests import name_of
from medprompt_dspy.support.text import dollars
from medprompt_dspy.tuning.ballots import Buyer
from medprompt_dspy.tuning.result import TriedPlan, Tuning, Upgrade, in_words
from medprompt_dspy.tuning.roster import Roster
from medprompt_dspy.tuning.screening import cost_of_screening
from medprompt_dspy.tuning.search import Found, frontier, search
from medprompt_dspy.voting.calibration import plan_digest
from medprompt_dspy.voting.counting import Floats
from medprompt_dspy.voting.plan import Plan
from medprompt_dspy.voting.shuffle_vote import ShuffleVote


def tune[M: ShuffleVote](
    program: M,
    valset: Any,
    *,
    models: Sequence[dspy.BaseLM] | None = None,
    trainset: Any = None,
    teacher: dspy.BaseLM | None = None,
    tolerance: float = 0.01,
    cost_per_question: float | None = None,
    metric: Metric | None = None,
    out: str | Path | None = None,
    limit: int | None = None,
    sample_seed: int = 0,
    skip_pooled: bool = False,
    num_threads: int = 8,
    max_cost: float | None = None,
    batch: bool = False,
    progress: bool = True,
) -> M:
    """Return a copy of `program` that votes by the cheapest plan that is as accurate as the best single model.

    It chooses the models and their order, the demos, reasoning or direct ballots, the votes, their weights and when to
    stop. The copy's `tuning` tells what was chosen and what it is worth. `estimate_tuning` is the dry run.
    Plans are priced at the ordinary rate even with `batch`, and without a hosted embedder's charge for each question.

    Args:
        program: A `Medprompt` or a `ShuffleVote`. Its k, reasoning and votes are the most that a model may use.
        valset: Labelled questions that aren't in the pool. About 500 is a good number.
        models: The models to choose among, each with a known price. By default the program's own.
        trainset: The examples to compile on, if the program has demos and isn't compiled. The search writes only the
            demos that it needs, and the rest are written only if the chosen plan uses demos.
        teacher: The model that writes them. By default the first of `models`.
        tolerance: The accuracy that may be given up, where 0.01 is one point.
        cost_per_question: Instead, find the most accurate plan that costs at most this many dollars a question.
        metric: `metric(example, prediction)`. It is asked once about each answer, and a score under 1 is wrong.
        out: A folder for the tuned `program.json`, the report and the replies. Running again resumes it.
        limit: Use a sample of this many validation questions.
        sample_seed: Decides that sample, and which questions are asked first.
        skip_pooled: Leave out the validation questions that are in the pool, instead of refusing them.
        num_threads, max_cost, batch, progress: As in `evaluate`.

    Example:
        >>> tuned = mp.tune(mp.Medprompt(), valset, models=[cheap, strong], trainset=train)
        >>> print(tuned.tuning)
    """
    _check_goal(tolerance, cost_per_question)
    roster, metric = Roster(program, models, trainset, teacher, metric), metric or correct
    sample = roster.validation(valset, limit, sample_seed, skip_pooled)
    with paid_run(num_threads, max_cost, batch, progress) as run, ExitStack() as stack:
        check(Job(roster.program, sample, metric), run)
        # The goal is no setting of the folder, so the same ballots can be tuned again for another.
        settings = {"tuning": name_of(metric), **describe(roster.program), **sample.settings}
        if folder := stack.enter_context(opened(out, "tuning", settings)):
            stack.enter_context(dspy.context(**ARCHIVE.to(stack.enter_context(folder.archive()))))
        buyer = Buyer(roster, sample, metric, run)
        goal: dict[str, Any] = {"tolerance": tolerance, "cost_per_question": cost_per_question}
        found = search(
            len(sample.items),
            roster.candidates,
            buyer.buy,
            buyer.key,
            models=roster.names,
            **goal,
            seed=sample_seed % 2**32,
        )
        tuned = buyer.ready_for_any_question(found.chosen.plan)
        tuning = Tuning(
            **_findings(found, roster),
            **goal,
            questions=len(sample.items),
            search_cost=buyer.cost,
            demo_cost=buyer.demo_cost,
            spent=run.spent,
            failed=len(buyer.failures),
            data=sources_of(item.example for item in sample.items),
            sample_seed=sample_seed if len(sample.items) == limit else None,
        )
        tuned.voting.tuning = tuning.dump() | {"measured_on": plan_digest(tuned)}
        if folder:
            found_as_json = json.dumps(tuning.dump(), indent=2, ensure_ascii=False).encode() + b"\n"
            folder.publish({"program.json": tuned.as_json(), "tuning.json": found_as_json, **tuning.outputs()})
    if buyer.failures:
        warnings.warn(f"{tuning.notes[-1]} The first: {next(iter(buyer.failures.values()))}", stacklevel=2)
    return cast(M, tuned)


def _findings(found: Found, roster: Roster) -> dict[str, Any]:
    def estimate(scores: Floats) -> Estimate:
        return mean_score(scores.tolist(), questions, len(questions))

    names, questions = in_words([*roster.candidates], roster.names), found.held_out.tolist()
    tried = partial(TriedPlan.of, table=found.table, names=names, models=roster.names)
    is_reference = found.chosen.plan == found.reference.plan
    scores = found.reference_scores if is_reference else found.scores
    return {
        "plan": tried(found.chosen),
        "reference": tried(found.reference),
        "accuracy": estimate(scores),
        "reference_accuracy": estimate(found.reference_scores),
        "difference": None if is_reference else paired(found.scores - found.reference_scores, questions),
        "frontier": tuple(map(tried, frontier(found.trials))),
        "singles": tuple(tried(trial) for trial in found.trials if len(trial.plan) == 1),
        "dropped": tuple(name for voter, name in names.items() if voter not in found.table.voters),
        "plans_tried": len(found.trials),
        "upgrades": tuple(
            Upgrade(tried(trial), estimate(theirs), paired(theirs - scores, questions))
            for trial, theirs in found.dearer.items()
        ),
    }


def _check_goal(tolerance: float, cost_per_question: float | None) -> None:
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be zero or more and under 1, where 0.01 is one point, not {tolerance}.")
    if cost_per_question is not None and not cost_per_question >= 0:
        raise ValueError(f"cost_per_question must be zero or more, not {cost_per_question}.")


@dataclass(frozen=True)
class TuningForecast:
    """What tuning would cost. No stored reply and no retry is counted.

    Attributes:
        calls, dollars: The search's ballots, typically.
        calls_high, dollars_high: The same if the dearest voters last to the end, and models think at length.
        demos: Writing the demos that the validation questions need.
        whole_pool: Writing all the demos, those included. That is done only if the chosen plan uses demos.
    """

    voters: int
    questions: int
    calls: int
    dollars: float
    calls_high: int
    dollars_high: float
    demos: Usage
    whole_pool: Usage

    def __str__(self) -> str:
        def line(name: str, calls: int, price: float, demos: Usage) -> str:
            return f"  {name:<10} {counted(calls + demos.calls, 'call')}, {dollars(price + (demos.dollars or 0))}"

        lines = [
            f"Estimate for {counted(self.voters, 'voter')} on {counted(self.questions, 'validation question')}, "
            "with no call made and no stored reply counted",
            line("ballots:", self.calls, self.dollars, Usage()),
            line("demos:", 0, 0, self.demos),
            line("expected:", self.calls, self.dollars, self.demos),
            line("high:", self.calls_high, self.dollars_high, self.whole_pool),
            "At the high end, the dearest voters last to the end of the search and think at length.",
        ]
        if self.whole_pool.calls:
            lines.append(
                f"It also counts writing the whole pool, for {dollars(self.whole_pool.dollars)}, "
                "which is done only if the chosen plan uses demos."
            )
        return "\n".join(lines)


def estimate_tuning(
    program: Medprompt,
    valset: Any,
    *,
    models: Sequence[dspy.BaseLM] | None = None,
    trainset: Any = None,
    teacher: dspy.BaseLM | None = None,
    limit: int | None = None,
    sample_seed: int = 0,
    skip_pooled: bool = False,
    batch: bool = False,
) -> TuningForecast:
    """Estimate the calls and dollars of `tune` with the same arguments, on the assumptions of `estimate`.

    Example:
        >>> print(mp.estimate_tuning(mp.Medprompt(), valset, models=[cheap, strong], trainset=train))
    """
    roster = Roster(program, models, trainset, teacher)
    sample, candidates = roster.validation(valset, limit, sample_seed, skip_pooled), roster.candidates
    questions = len(sample.items)
    once = [forecast([Job(roster.program_for(Plan.of([voter])), sample)], batch=batch) for voter in candidates]
    in_all, calls = partial(cost_of_screening, questions, [*candidates.values()]), [1] * len(once)
    return TuningForecast(
        voters=len(candidates),
        questions=questions,
        calls=round(in_all(calls, at_most=False)),
        dollars=in_all([(part.answer.dollars or 0) / questions for part in once], at_most=False),
        calls_high=round(in_all(calls, at_most=True)),
        dollars_high=in_all([(part.answer_high.dollars or 0) / questions for part in once], at_most=True),
        demos=forecast([Job(roster.program, sample)], batch=batch).compile,
        whole_pool=forecast([Job(roster.program, NO_QUESTIONS)], batch=batch).compile,
    )

"""`tune`: the cheapest vote that is as good as the best single model, or the best for the money."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar, cast

import dspy

from medprompt_dspy.answers.kinds import SEVERAL
from medprompt_dspy.answers.options import options_in
from medprompt_dspy.answers.signature import selects_all
from medprompt_dspy.bootstrap.candidates import gather, require_compiled_on
from medprompt_dspy.bootstrap.on_demand import write_all
from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.batch import check_batchable
from medprompt_dspy.calls.context import ARCHIVE
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.models import route_of
from medprompt_dspy.calls.prices import Usage, price_of, total
from medprompt_dspy.calls.run import Run
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.prompts.description import describe
from medprompt_dspy.report.wording import counted, dollars
from medprompt_dspy.retrieval.knn_demos import KNNDemos, pools_in
from medprompt_dspy.retrieval.pool import Pool
from medprompt_dspy.runs.folder import opened
from medprompt_dspy.runs.forecast import estimate
from medprompt_dspy.runs.jobs import Job
from medprompt_dspy.runs.runner import check
from medprompt_dspy.runs.samples import Sample, as_examples, choose, validation_sample
from medprompt_dspy.runs.statistics import Estimate, mean_score, paired
from medprompt_dspy.support.digests import name_of
from medprompt_dspy.support.files import write_whole
from medprompt_dspy.support.programs import copy_of, find, innermost
from medprompt_dspy.tuning.ballots import Buyer
from medprompt_dspy.tuning.result import TriedPlan, Tuning, in_words
from medprompt_dspy.tuning.roster import Roster
from medprompt_dspy.tuning.screening import forecast
from medprompt_dspy.tuning.search import Found, frontier, search
from medprompt_dspy.voting.calibration import plan_digest
from medprompt_dspy.voting.counting import Floats
from medprompt_dspy.voting.fields import judged
from medprompt_dspy.voting.plan import Plan
from medprompt_dspy.voting.shuffle_vote import ShuffleVote

M = TypeVar("M", bound=ShuffleVote)

_FEWEST_QUESTIONS = 10
_LONGEST_ANSWER = 12  # Words. Longer answers are seldom written the same way twice.
_INSTEAD = "Score each model with mp.evaluate, and put the runs side by side with mp.compare."


def tune(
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
    check_goal(tolerance, cost_per_question)
    roster, metric = Roster(program, models), metric or correct
    sample, to_compile = checked(roster, valset, trainset, teacher, limit, sample_seed, skip_pooled)
    if batch:
        check_batchable(roster.program, roster.models)
    with paid_run(num_threads, max_cost, batch, progress) as run, ExitStack() as stack:
        spent_before = run.spent
        if to_compile:
            teleprompter = BootstrapVerifiedCoT(metric, seed=program.seed, progress=progress)
            roster.program = teleprompter.compile(roster.program, trainset=to_compile, teacher=teacher, for_inputs=[])
        check(Job(roster.program, sample, metric), run)
        embedding, demos_before = run.spent - spent_before, _demo_cost(roster.program)
        # The goal is no setting of the folder, so the same ballots can be tuned again for another.
        settings = {"tuning": name_of(metric), **describe(roster.program), **sample.settings}
        if folder := stack.enter_context(opened(out, "tuning", settings)):
            stack.enter_context(dspy.context(**ARCHIVE.to(stack.enter_context(folder.recording()))))
        buyer = Buyer(roster, sample.items, metric, run)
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
        tuned = _ready_for_any_question(roster, found.chosen.plan, run)
        tuning = Tuning(
            **_findings(found, roster),
            **goal,
            questions=len(sample.items),
            search_cost=buyer.cost,
            demo_cost=embedding + (_demo_cost(roster.program) - demos_before),
            spent=run.spent - spent_before,
            failed=len(buyer.failures),
        )
        tuned.voting.tuning = tuning.dump() | {"measured_on": plan_digest(tuned)}
        if folder:
            tuned.save(folder.path / "program.json")
            folder.write_json("tuning.json", tuning.dump())
            write_whole(folder.path / "report.html", tuning.report().encode())
    if buyer.failures:
        warnings.warn(f"{tuning.notes[-1]} The first: {next(iter(buyer.failures.values()))}", stacklevel=2)
    return cast(M, tuned)


def _demo_cost(program: ShuffleVote) -> Usage:
    return total(knn.pool.report.usage for knn in find(program, KNNDemos).values())


def _ready_for_any_question(roster: Roster, plan: Plan, run: Run) -> ShuffleVote:
    """The plan's program. So far, its pools may hold only the demos that the validation questions needed."""
    used = [name for name, knn in find(roster.program_for(plan), KNNDemos).items() if knn.k]
    write_all(roster.program, used, run)
    tuned = roster.program_for(plan)
    for knn in find(tuned, KNNDemos).values():
        knn.pool = replace(knn.pool, on_demand=False)
    return tuned


def _findings(found: Found, roster: Roster) -> dict[str, Any]:
    def estimate(scores: Floats) -> Estimate:
        return mean_score(scores.tolist(), questions, len(questions))

    names, questions = in_words([*roster.candidates], roster.names), found.held_out.tolist()
    tried = partial(TriedPlan.of, table=found.table, names=names, models=roster.names)
    is_reference = found.chosen.plan == found.reference.plan
    return {
        "plan": tried(found.chosen),
        "reference": tried(found.reference),
        "accuracy": estimate(found.reference_scores if is_reference else found.scores),
        "reference_accuracy": estimate(found.reference_scores),
        "difference": None if is_reference else paired(found.scores - found.reference_scores, questions),
        "frontier": tuple(map(tried, frontier(found.trials))),
        "singles": tuple(tried(trial) for trial in found.trials if len(trial.plan) == 1),
        "dropped": tuple(name for voter, name in names.items() if voter not in found.table.voters),
        "plans_tried": len(found.trials),
    }


def check_goal(tolerance: float, cost_per_question: float | None) -> None:
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be zero or more and under 1, where 0.01 is one point, not {tolerance}.")
    if cost_per_question is not None and not cost_per_question >= 0:
        raise ValueError(f"cost_per_question must be zero or more, not {cost_per_question}.")


def _require_prices(models: Iterable[dspy.BaseLM | None]) -> None:
    if unknown := sorted({lm.model for lm in models if lm and price_of(route_of(lm)) is None}):
        raise ValueError(
            f"Tuning weighs accuracy against cost, and the price of {', '.join(unknown)} isn't known. Give it with "
            f"mp.set_price({unknown[0]!r}, input=..., output=...), or with --price in the command."
        )


def _examples_to_compile(program: ShuffleVote, trainset: Any) -> list[dspy.Example] | None:
    """None if the program needs no demos, or has its pool already."""
    pools = pools_in(program)
    if not pools:
        return None
    examples = None if trainset is None else as_examples(trainset, program)
    if not all(pool.entries for pool in pools):
        if examples is None:
            raise ValueError("The program has no demos to try: pass a trainset, compile it first, or set k=0.")
        return examples
    if examples:
        require_compiled_on(examples, program, pools)
    return None


def checked(
    roster: Roster,
    valset: Any,
    trainset: Any,
    teacher: dspy.BaseLM | None,
    limit: int | None,
    seed: int,
    skip_pooled: bool,
) -> tuple[Sample, list[dspy.Example] | None]:
    """The validation questions, in an order that doesn't depend on their file's, and any examples to compile on."""
    _require_prices([*roster.models, teacher])
    program, to_compile = roster.program, _examples_to_compile(roster.program, trainset)
    _require_one_winner(program)
    if to_compile:
        program, entries = copy_of(program), tuple(gather(to_compile, program).entries)
        for knn in find(program, KNNDemos).values():
            knn.pool = Pool(entries)
    fresh = [item.example for item in validation_sample(valset, program, skip_pooled=skip_pooled).items]
    sample = choose(fresh, limit=limit, sample_seed=seed, eyes_off=False)
    _require_countable(program, sample)
    if len(sample.items) < _FEWEST_QUESTIONS:
        raise ValueError(f"Tuning needs at least {_FEWEST_QUESTIONS} validation questions, not {len(sample.items)}.")
    return sample._replace(items=sorted(sample.items, key=lambda item: item.id)), to_compile


def _require_one_winner(program: ShuffleVote) -> None:
    if program.consensus != "majority":
        raise ValueError(f"tune counts whole answers, which consensus={program.consensus!r} doesn't. {_INSTEAD}")
    if any(selects_all(each.signature) for each in program.predictors()):
        raise ValueError(f"tune can't yet weigh select-all questions, where each option has its own vote. {_INSTEAD}")


def _require_countable(program: ShuffleVote, sample: Sample) -> None:
    examples = [item.example for item in sample.items]
    if options_in(sample.items[0].inputs):
        if any(isinstance(key := each.get("answer"), SEVERAL) and len(key) > 1 for each in examples):
            raise ValueError(
                f"tune can't yet weigh select-all questions, and some keys name several options. {_INSTEAD}"
            )
        return
    predictor = innermost(program.modules[0])
    outputs = (
        predictor.signature.output_fields if isinstance(predictor, dspy.Predict) else {program.field or "answer": 0}
    )
    field, others, *_ = judged(outputs, program.field)
    if any(name in examples[0] for name in others):
        raise ValueError(f"tune counts one output, and several have labels: name one, as in field={field!r}.")
    lengths = [len(each[field].split()) for each in examples if isinstance(each.get(field), str)]
    if not program.equal and median(lengths or [0]) > _LONGEST_ANSWER:
        raise ValueError(
            f"tune needs answers that can be counted, and the labels of {field!r} are free text. Pass the vote an "
            f"equal= that says when two are the same, or compare models another way. {_INSTEAD}"
        )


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
    roster = Roster(program, models)
    sample, to_compile = checked(roster, valset, trainset, teacher, limit, sample_seed, skip_pooled)
    examples, candidates = [item.example for item in sample.items], roster.candidates
    estimated: Any = partial(estimate, trainset=to_compile, teacher=teacher, batch=batch, eyes_off=False)
    once = [estimated(roster.program_for(Plan.of([voter])), examples) for voter in candidates]
    total, calls = partial(forecast, len(examples), [*candidates.values()]), [1] * len(once)
    return TuningForecast(
        voters=len(candidates),
        questions=len(examples),
        calls=round(total(calls, at_most=False)),
        dollars=total([(each.answer.dollars or 0) / len(examples) for each in once], at_most=False),
        calls_high=round(total(calls, at_most=True)),
        dollars_high=total([(each.answer_high.dollars or 0) / len(examples) for each in once], at_most=True),
        demos=estimated(roster.program, examples).compile,
        whole_pool=estimated(roster.program).compile,
    )

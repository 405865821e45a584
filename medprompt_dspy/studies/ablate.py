"""`ablate`: what each of Medprompt's techniques adds, and at what cost."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import dspy

from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.prices import Usage, total
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.prompts.description import describe
from medprompt_dspy.runs.folder import opened, was_final
from medprompt_dspy.runs.forecast import Forecast, forecast
from medprompt_dspy.runs.jobs import Answer, Job, Training
from medprompt_dspy.runs.samples import SampleOptions, as_examples, choose
from medprompt_dspy.studies.ablation import CONTROL, Ablation
from medprompt_dspy.studies.evaluate import evaluations
from medprompt_dspy.studies.variants import Design, NearestLabel, Variants
from medprompt_dspy.support.digests import name_of


def ablate(
    program: Medprompt,
    questions: Any,
    *,
    trainset: Any = None,
    teleprompter: BootstrapVerifiedCoT | None = None,
    teacher: dspy.BaseLM | None = None,
    rationales: str | None = None,
    ks: Sequence[int] | None = None,
    votes: Sequence[int] | None = None,
    metric: Metric | None = None,
    out: str | Path | None = None,
    leave_one_out: bool = False,
    num_threads: int = 8,
    max_cost: float | None = None,
    batch: bool = False,
    progress: bool = True,
    **sampling: Unpack[SampleOptions],
) -> Ablation:
    """Run the paper's ladder, a sweep, and every mix of the three techniques. No call is paid twice.

    Args:
        program: A `Medprompt`, whose settings are the ladder's top step. If it is compiled, its pool is used.
        questions: As in `evaluate`.
        trainset, teleprompter, teacher, rationales: As in `evaluate`.
        ks, votes: The sweep's values besides the program's own. By default 1 and 3, where those are smaller.
        metric, out, leave_one_out, num_threads, max_cost, batch, progress: As in `evaluate`.
        **sampling: limit, sample_seed, group, eyes_off and final, as in `evaluate`.

    Example:
        >>> print(mp.ablate(mp.Medprompt(), "medqa", trainset=train, limit=200, out="runs/ablation"))
    """
    design, examples = Design(program, ks, votes), as_examples(questions, program)
    variants = _variants(program, trainset, Training(teleprompter, teacher, rationales), metric)
    sampling["final"] = sampling.get("final", False) or was_final(out)
    metric, sample = metric or correct, choose(examples, variants.program, **sampling)
    programs: dict[str, dspy.Module] = {variant.name: variants.build(variant) for variant in design.variants}
    control = {CONTROL: NearestLabel(programs[design.whole.name])} if program.k else {}
    judged: dict[str, Usage] = {}

    def count_the_metric(answer: Answer) -> None:
        judged.update((reply.key, reply.usage) for reply in answer.judging.replies)

    jobs = [
        Job(
            own,
            sample,
            metric,
            None if out is None else Path(out, name),
            1,
            leave_one_out,
            name,
            watch=count_the_metric,
        )
        for name, own in (programs | control).items()
    ]
    settings = {"ablation": name_of(metric), **describe(variants.program), **sample.settings}
    with paid_run(num_threads, max_cost, batch, progress) as run, opened(out, "ablation", settings) as folder:
        try:
            results = dict(zip(programs | control, evaluations(jobs, run), strict=True))
        finally:
            variants.absorb(programs.values())
        ablation = Ablation(design, results, variants.program.pool.report.usage, total(judged.values()), run.spent)
        if folder:
            ablation.write(folder)
    return ablation


def estimate_ablation(
    program: Medprompt,
    questions: Any,
    *,
    trainset: Any = None,
    training: Training,
    ks: Sequence[int] | None = None,
    votes: Sequence[int] | None = None,
    batch: bool = False,
    **sampling: Unpack[SampleOptions],
) -> Forecast:
    """The forecast of `ablate`. Fewer votes reuse the ballots of more, so only the most are counted."""
    design, variants = Design(program, ks, votes), _variants(program, trainset, training, None)
    longest = {variant._replace(votes=0): variant for variant in sorted(design.variants)}
    sample = choose(as_examples(questions, program), variants.program, **sampling)
    return forecast([Job(variants.build(variant), sample) for variant in longest.values()], batch=batch)


def _variants(program: Medprompt, trainset: Any, training: Training, metric: Metric | None) -> Variants:
    if program.k and not program.pool.entries and trainset is None:
        raise ValueError("ablate needs a compiled program, or a trainset.")
    return Variants(training.stocked(program, trainset, metric))

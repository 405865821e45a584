"""`ablate`: what each of Medprompt's techniques adds, and at what cost."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from medprompt_dspy.bootstrap.candidates import require_compiled_on
from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.prices import total
from medprompt_dspy.calls.replies import Reply
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.prompts.description import describe
from medprompt_dspy.runs.folder import opened, was_final
from medprompt_dspy.runs.runner import answer_ahead
from medprompt_dspy.runs.samples import Sampling, Task, as_examples, choose
from medprompt_dspy.studies.ablation import CONTROL, Ablation
from medprompt_dspy.studies.evaluate import check_before_paying, score
from medprompt_dspy.studies.variants import NearestLabel, Plan, Variants
from medprompt_dspy.support.digests import name_of


def ablate(
    program: Medprompt,
    questions: Any,
    *,
    trainset: Any = None,
    ks: Sequence[int] | None = None,
    votes: Sequence[int] | None = None,
    metric: Metric | None = None,
    out: str | Path | None = None,
    leave_one_out: bool = False,
    num_threads: int = 8,
    max_cost: float | None = None,
    batch: bool = False,
    progress: bool = True,
    **sampling: Unpack[Sampling],
) -> Ablation:
    """Run the paper's ladder, a sweep, and every mix of the three techniques. No call is paid twice.

    Args:
        program: A `Medprompt`, whose settings are the ladder's top step. If it is compiled, its pool is used.
        questions: As in `evaluate`.
        trainset: The examples to compile on, if `program` isn't compiled. Only the demos needed are written.
        ks, votes: The sweep's values besides the program's own. By default 1 and 3, where those are smaller.
        metric, out, leave_one_out, num_threads, max_cost, batch, progress: As in `evaluate`.
        **sampling: limit, sample_seed, group, eyes_off and final, as in `evaluate`.

    Example:
        >>> print(mp.ablate(mp.Medprompt(), "medqa", trainset=train, limit=200, out="runs/ablation"))
    """
    plan, examples = Plan(program, ks, votes), as_examples(questions, program)
    sampling["final"] = sampling.get("final", False) or was_final(out)
    with paid_run(num_threads, max_cost, batch, progress) as run:
        variants = Variants(_compiled(program, trainset, metric, progress))
        metric, sample = metric or correct, choose(examples, variants.program, **sampling)
        check_before_paying(variants.program, sample, metric, leave_one_out)
        programs = {variant.name: variants.build(variant) for variant in plan.variants}
        control = {CONTROL: NearestLabel(variants.program)} if program.k else {}
        settings = {"ablation": name_of(metric), **describe(variants.program), **sample.settings}
        judged: list[Reply] = []
        with opened(out, settings) as folder:
            try:
                run.expect((len(programs) + len(control)) * len(sample.items))
                if batch:
                    answer_ahead(
                        [Task(each, item) for each in programs.values() for item in sample.items], run, "Batching"
                    )
                results = {
                    name: score(
                        each,
                        sample,
                        run,
                        metric,
                        folder.path / name if folder else None,
                        leave_one_out=leave_one_out,
                        label=name,
                    )
                    for name, each in {**programs, **control}.items()
                }
            finally:
                variants.absorb(programs.values())
            metric_cost = total({reply.key: reply.usage for reply in judged}.values())
            ablation = Ablation(plan, results, variants.program.pool.report.usage, metric_cost, run.spent)
            if folder:
                ablation.write(folder)
    return ablation


def _compiled(program: Medprompt, trainset: Any, metric: Metric | None, progress: bool) -> Medprompt:
    if not program.k:
        return program
    if not program.pool.entries:
        if trainset is None:
            raise ValueError("ablate needs a compiled program, or a trainset.")
        teleprompter = BootstrapVerifiedCoT(metric, seed=program.seed, progress=progress)
        return teleprompter.compile(program, trainset=as_examples(trainset, program), for_inputs=[])
    if trainset is not None:
        require_compiled_on(as_examples(trainset, program), program, [program.pool])
    return program

"""`evaluate`: score any DSPy program, resumably."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import dspy

from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.prices import priced, total
from medprompt_dspy.calls.run import Run
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.retrieval.knn_demos import pools_in
from medprompt_dspy.runs.folder import was_final
from medprompt_dspy.runs.jobs import Job, Training
from medprompt_dspy.runs.runner import complete
from medprompt_dspy.runs.samples import as_examples, choose, require_column, sources_of
from medprompt_dspy.studies.evaluation import Evaluation


def evaluate(
    program: dspy.Module,
    questions: Any,
    *,
    trainset: Any = None,
    teleprompter: BootstrapVerifiedCoT | None = None,
    teacher: dspy.BaseLM | None = None,
    rationales: str | None = None,
    metric: Metric | None = None,
    out: str | Path | None = None,
    limit: int | None = None,
    sample_seed: int = 0,
    repeats: int = 1,
    by: str | Sequence[str] = (),
    group: str | None = None,
    leave_one_out: bool = False,
    eyes_off: bool | None = None,
    final: bool = False,
    num_threads: int = 8,
    max_cost: float | None = None,
    batch: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Score `program`. A pool compiled with `for_inputs` is first extended, in place, to cover the questions.

    Args:
        program: Any DSPy program.
        questions: Examples, or anything that `load_questions` reads.
        trainset: The examples to compile on, if `program` isn't compiled. Only the demos needed are written.
        teleprompter: Compiles on them, if you want other settings than the usual ones.
        teacher, rationales: As in `BootstrapVerifiedCoT.compile`.
        metric: `metric(example, prediction)`, from 0 to 1. By default `correct`.
        out: A folder for the records, the summary and the report. Running again resumes it.
        limit: Score a sample of this size, drawn with `sample_seed`.
        repeats: Run under this many seeds, and report the spread.
        by: Columns by which to break accuracy down.
        group: A column that joins related questions. They are hidden from each other's demos, and intervals
            take each group as one unit. A question with a blank value belongs to no group.
        leave_one_out: Say that the pool was compiled from these very questions.
        eyes_off: Hold out a fixed 20%. By default, only for a named benchmark.
        final: Score the held-out questions too.
        num_threads: The most calls in flight, over all questions and ballots.
        max_cost: Raise `BudgetExceededError` before spending more dollars than this, on everything together.
        batch: Send the calls through OpenAI's Batch API, at half price.
        progress: Show a progress bar.

    Example:
        >>> result = mp.evaluate(program, "medqa", out="runs/medqa")
        >>> result.accuracy, result.interval
    """
    examples, by = as_examples(questions, program), columns_in(by)
    for column in by:
        require_column(examples, column)
    program = Training(teleprompter, teacher, rationales).stocked(program, trainset, metric)
    final = final or was_final(out)
    sample = choose(
        examples, program, limit=limit, sample_seed=sample_seed, group=group, eyes_off=eyes_off, final=final
    )
    job = Job(program, sample, metric or correct, None if out is None else Path(out), repeats, leave_one_out)
    with paid_run(num_threads, max_cost, batch, progress) as run:
        (result,) = evaluations([job], run, by)
    return result


def columns_in(by: str | Sequence[str]) -> list[str]:
    return [by] if isinstance(by, str) else list(by)


def evaluations(jobs: Sequence[Job], run: Run, by: Sequence[str] = ()) -> Iterator[Evaluation]:
    """Complete the jobs, and yield each one's result once its folder has it."""
    with closing(complete(jobs, run)) as finished:
        for job, records, folder, spent in finished:
            pools, shown = pools_in(job.program), {demo["id"] for record in records for demo in record.demos}
            result = Evaluation(
                records=records,
                settings=job.settings,
                compile_cost=total(priced(pool.recipe.get("model", ""), pool.report.usage) for pool in pools),
                spent=spent,
                held_out=job.sample.held_out,
                folder=job.out,
                left_out=[question for pool in pools for question in pool.left_out()],
                data=sources_of(item.example for item in job.sample.items),
                pool=sources_of(example for pool in pools for example in pool.examples.values()),
                demos={entry.id: entry.demos for pool in pools for entry in pool.entries if entry.id in shown},
            )
            result.by = {column: result.accuracy_by(column) for column in by}
            if folder:
                result.write(folder)
            yield result

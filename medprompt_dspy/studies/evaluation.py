"""`evaluate` scores any DSPy program. `Evaluation` has its records, and every figure that follows from them."""

import platform
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import dspy

from medprompt_dspy.answers.identity import as_text
from medprompt_dspy.answers.kinds import same_value
from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.prices import Usage, priced, total
from medprompt_dspy.calls.run import Run
from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.report import charts
from medprompt_dspy.report.listing import QuestionList, selects_several
from medprompt_dspy.report.page import Viewable, files_of
from medprompt_dspy.report.pictures import title_of
from medprompt_dspy.report.view import Section, View
from medprompt_dspy.report.wording import counted, sample_text
from medprompt_dspy.retrieval.knn_demos import pools_in
from medprompt_dspy.runs.folder import RunFolder, was_final
from medprompt_dspy.runs.jobs import Job, Training
from medprompt_dspy.runs.records import Record, records_frame
from medprompt_dspy.runs.runner import complete
from medprompt_dspy.runs.samples import as_examples, choose, require_column, sources_of
from medprompt_dspy.runs.statistics import Difference, Estimate, paired
from medprompt_dspy.studies import sections
from medprompt_dspy.studies.summary import (
    Calibrated,
    Costs,
    NearCopy,
    Repeats,
    Sampling,
    Summary,
    accuracy_by,
    accuracy_of,
    coverage,
    position_bias,
    vote_strengths,
)
from medprompt_dspy.studies.suspects import SuspectKeys
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.outputs import FOLDER_FORMAT
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.ballot import without_probabilities

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Demos = dict[str, dict[str, dict[str, Any]]]


def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("medprompt-dspy", "dspy", "numpy")} | {"python": platform.python_version()}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(repr=False, eq=False)
class Evaluation(Viewable):
    """What `evaluate` returns. It prints as a summary, and shows in a notebook as the report.

    Attributes:
        records: One for each question and repeat.
        compile_cost: What the pool's demos cost, whenever they were written.
        spent: What this call paid just now.
        held_out: The eyes-off questions that haven't been scored.
        left_out: The training questions that the provider refused or kept failing on.
        data, pool: The files or benchmarks that the questions and the demos came from, where that is known.
        demos: Each demo that was shown, by its id and then by predictor.
        date: When the run finished, in ISO 8601. None for a folder that did not record it.
        folder: Where the run is kept, if anywhere.
        written: Where `write` put each file, by its usual name.
    """

    records: list[Record]
    settings: dict[str, Any]
    compile_cost: Usage
    spent: Usage
    held_out: int = 0
    left_out: list[str] = field(default_factory=list)
    data: str = ""
    pool: str = ""
    demos: Demos = field(default_factory=dict)
    by: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    date: str | None = field(default_factory=_now)
    versions: dict[str, str] = field(default_factory=_versions)
    folder: Path | None = None
    written: dict[str, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A module may pick its own model for each call, which no description shows.
        used = dict.fromkeys(name for record in self.records for name in record.usage_by_model)
        described = {model["name"]: model for model in self.settings["models"]}
        if used.keys() - described.keys():
            models = [described.get(name, {"name": name, "options": {}, "server": None}) for name in used]
            self.settings = self.settings | {"models": models}

    @classmethod
    def load(cls, out: str | Path) -> Self:
        """Open a finished run's folder. An ablation's folder gives the run of the whole program."""
        folder = RunFolder(Path(out))
        unfinished = RunFolderError(f"The run in {out} is unfinished: run it again first.")
        settings = folder.settings()
        if (summary := folder.summary()) is None:
            raise unfinished
        if "ladder" in summary:
            return cls.load(folder.path / Path(summary["ladder"][-1]["name"]).name)
        # A final run that was interrupted has left records that the summary doesn't cover yet.
        records = [record for record in folder.records() if record.part is None or record.part in summary["parts"]]
        if len(records) != summary["questions"] * settings["repeats"]:
            raise unfinished
        shown = folder.shown()
        order = {key: place for place, key in enumerate(shown["questions"])}
        by = {
            column: {name: Estimate(**stored) for name, stored in rows.items()}
            for column, rows in summary["by"].items()
        }
        result = cls(
            records=sorted(records, key=lambda record: (record.repeat, order.get(record.id, 0))),
            settings=settings,
            compile_cost=Usage(**summary["cost"]["compile"]),
            spent=Usage(),
            held_out=summary["held_out"],
            left_out=summary["left_out"],
            data=summary["data"],
            pool=summary["pool"],
            demos=shown["demos"],
            date=summary["date"],
            versions=summary["versions"],
            folder=folder.path,
            written={name: folder.path / name for name in folder.published},
        )
        # The records may have been scored again since the summary.
        has_columns = all(record.columns for record in records)
        result.by = {column: result.accuracy_by(column) for column in by} if has_columns else by
        return result

    @cached_property
    def estimate(self) -> Estimate:
        return accuracy_of(self.records)

    @property
    def accuracy(self) -> float:
        return self.estimate.value

    @property
    def interval(self) -> tuple[float, float]:
        return self.estimate.low, self.estimate.high

    @property
    def questions(self) -> int:
        return self.estimate.questions

    @property
    def sample(self) -> str:
        """Which of the data's questions were scored, in words."""
        limit = self.settings["limit"]
        seed = self.settings["sample_seed"] if limit and self.questions >= limit else None
        return sample_text(self.questions, seed, self.held_out)

    @property
    def errors(self) -> int:
        return sum(record.error is not None for record in self.records)

    @property
    def cost(self) -> Usage:
        """What answering costs with nothing cached: each reply counts with the usage that it first had."""
        return total(record.usage for record in self.records)

    @property
    def metric_cost(self) -> Usage:
        """What the metric's own calls to a model cost."""
        return total(record.metric_usage for record in self.records)

    @property
    def cost_by_model(self) -> dict[str, Usage]:
        """`cost` for each model, by its name. It is empty if a record doesn't say which of several models it used."""
        named = {model["name"] for model in self.settings["models"] if model["name"]}
        costs: dict[str, Usage] = defaultdict(Usage)
        for record in self.records:
            shares = record.usage_by_model
            if record.usage.calls and not shares:
                if len(named) != 1:
                    return {}
                shares = dict.fromkeys(named, record.usage)
            for model, usage in shares.items():
                costs[model] += usage
        return dict(costs)

    def accuracy_by(self, column: str) -> dict[str, Estimate]:
        if column in self.by:
            return self.by[column]
        if not any(column in record.fields for record in self.records):
            raise ValueError(f"There is no column {column!r} here.")
        return accuracy_by(self.records, lambda record: as_text(record.fields.get(column)) or "(blank)")

    def compare(self, other: Evaluation) -> Difference:
        """This accuracy minus the other's, by a paired test on the same questions."""
        for run in (self, other):
            if run.errors:
                raise ValueError(run.unfinished())
        ids = self.keyed_alike(other)
        if differ := len(self.scores().keys() | other.scores().keys()) - len(ids):
            raise ValueError(
                f"A paired test needs the same questions and keys, and {differ:,} differ. mp.compare pairs the rest."
            )
        return self.difference_on(ids, other)

    def keyed_alike(self, other: Evaluation) -> list[str]:
        """The ids of the questions that both runs hold, with the same key."""
        mine, theirs = ({record.id: record.label for record in run.records} for run in (self, other))
        return [id for id, key in theirs.items() if id in mine and (key == mine[id] or same_value(key, mine[id]))]

    def difference_on(self, ids: Collection[str], other: Evaluation) -> Difference:
        """Questions that either run knows to be related count as related."""
        mine, theirs = self.scores(), other.scores()
        clusters = {record.id: record.cluster for record in other.records}
        clusters |= {record.id: record.cluster for record in self.records if record.group is not None}
        return paired([mine[key] - theirs[key] for key in ids], [clusters[key] for key in ids])

    def scores(self) -> dict[str, float]:
        """Each question's score, averaged over its repeats."""
        repeats: dict[str, list[float]] = {}
        for record in self.records:
            repeats.setdefault(record.id, []).append(record.score)
        return {key: statistics.fmean(scores) for key, scores in repeats.items()}

    def to_pandas(self) -> "pd.DataFrame":
        """One row a record, with the question's own columns. Where a name clashes, theirs starts with `data_`."""
        return records_frame(self.records)

    @cached_property
    def summary(self) -> Summary:
        """The contents of `summary.json`."""
        records, settings = self.records, self.settings
        ballots = [ballot for record in records for ballot in record.ballots]
        is_soft = any(voting.get("soft") for voting in settings["voting"])
        copies = {record.id: record for record in records if record.near_copy}
        clean = [record for record in records if record.id not in copies]
        without_copies = self.estimate if not copies else accuracy_of(clean) if clean else None
        return Summary(
            format=FOLDER_FORMAT,
            kind="evaluation",
            date=self.date,
            data=self.data or settings["benchmark"] or "",
            pool=self.pool,
            sample=Sampling.of(settings),
            questions=self.questions,
            accuracy=self.accuracy,
            interval=self.interval,
            errors=self.errors,
            unanswered=sum(record.unanswered for record in records),
            refused=[shorten(title_of(record.inputs), 240) for record in records if record.refused],
            left_out=self.left_out,
            held_out=self.held_out,
            ballots=len(ballots),
            spoiled_ballots=sum(ballot.spoiled for ballot in ballots),
            retried_ballots=sum(ballot.retried for ballot in ballots),
            asked_ballots=sum(ballot.asked for ballot in ballots),
            forced_ballots=sum(ballot.forced for ballot in ballots),
            truncated_ballots=sum(ballot.truncated for ballot in ballots),
            ballots_without_probabilities=without_probabilities(ballots) if is_soft else 0,
            short_of_demos=len({record.id for record in records if record.short_of_demos}),
            near_copies=[
                NearCopy(key, shorten(title_of(record.inputs), 240), record.near_copy or "")
                for key, record in copies.items()
            ],
            without_near_copies=without_copies,
            cost=Costs(
                self.cost + self.compile_cost + self.metric_cost,
                self.cost,
                self.compile_cost,
                self.metric_cost,
                self.spent,
                self.cost_by_model,
            ),
            parts=dict(reversed(accuracy_by(records, lambda record: record.part).items())),
            by=self.by,
            repeats=Repeats.of(records),
            by_tally={name: accuracy_of(alike) for name, alike in vote_strengths(records).items()},
            position_bias=position_bias(records),
            coverage=coverage(records),
            calibrated=Calibrated.of(records),
            data_hash=settings["data_hash"],
            settings=jsonable(settings),
            versions=self.versions,
        )

    @cached_property
    def suspect_keys(self) -> SuspectKeys:
        """The questions whose votes agree against the key, strongest first."""
        return SuspectKeys({"run": self})

    def plot(
        self,
        path: str | Path | None = None,
        *,
        chart: Literal["accuracy", "coverage"] = "accuracy",
        width: float = charts.PAPER_WIDTH,
    ) -> "Figure":
        """Draw a chart, which shows in a notebook.

        Args:
            path: A file to save it in, ending in .svg, .png or .pdf.
            chart: Accuracy with its intervals, overall and by subset, or the error among the strongest votes.
            width: In inches.
        """
        if self.errors:
            raise ValueError(self.unfinished())
        if chart == "coverage":
            return sections.coverage_chart(self.summary).plot(path, width=width)
        if chart != "accuracy":
            raise ValueError(f'chart must be "accuracy" or "coverage", not {chart!r}.')
        rows = {"all questions": self.estimate} | ({} if self.held_out else self.summary.parts)
        for column, estimates in self.by.items():
            rows |= {f"{column} = {value}": estimate for value, estimate in estimates.items()}
        if len(self.summary.by_tally) > 1:
            rows |= {f"vote {name}": estimate for name, estimate in self.summary.by_tally.items()}
        return charts.accuracies(rows).plot(path, width=width)

    def view(self, summary: Summary | None = None) -> View:
        """An ablation passes its own `summary`, whose costs cover every configuration."""
        summary = summary or self.summary
        several = any(map(selects_several, self.records))
        doubted = {suspect.record.id for suspect in self.suspect_keys}
        parts = [*sections.subset_sections(summary), sections.cost_section(summary)]
        if summary.ballots:
            parts.append(sections.vote_section(summary, selects_several=several))
        parts += self.suspect_keys.sections(linked=False)
        parts.append(
            Section("Questions", [QuestionList(self.records, self.demos, vote_strengths(self.records), doubted)])
        )
        closing = [f"Spent just now: {self.spent}"]
        if self.errors:
            headline = self.unfinished()
        else:
            headline = f"Accuracy {self.estimate} on {self.sample}."
            closing.insert(0, self.suspect_keys.remark(self.written))
        return View(
            kind="Evaluation",
            title=f"{self.settings['program']} on {summary.data or counted(self.questions, 'question')}",
            headline=[headline],
            facts=sections.facts_of(summary, self.sample),
            tiles=sections.tiles_of(summary),
            notes=list(sections.notes_of(summary, selects_several=several)),
            sections=[*parts, sections.settings_section(summary)],
            closing=closing,
        )

    def write(self, folder: RunFolder) -> None:
        """Add the summary, the page, its tables and any suspect keys to the folder that holds the records."""
        self._keep_date_of(folder)
        order = list(dict.fromkeys(record.id for record in self.records))
        folder.write_json("shown.json", {"questions": order, "demos": self.demos})
        folder.write_json("summary.json", asdict(self.summary))
        suspects = {} if self.errors else self.suspect_keys.outputs()
        self.written = folder.publish(files_of(self.view()) | suspects)

    def _keep_date_of(self, folder: RunFolder) -> None:
        """Running a finished run again asks the model nothing, so its answers are no newer than they were."""
        if self.spent.calls or (earlier := folder.summary()) is None:
            return
        if (earlier["questions"], earlier["errors"]) == (self.questions, 0):
            self.date, self.versions = earlier["date"], earlier["versions"]
            vars(self).pop("summary", None)

    def unfinished(self) -> str:
        """What stands in place of the accuracy while any question is in error."""
        return unfinished_text([record for record in self.records if record.error], len(self.records))


def unfinished_text(failed: Sequence[Record], questions: int) -> str:
    return (
        f"Unfinished: {counted(len(failed), 'error')} among {questions:,} questions. Run it again.\n"
        f"The first, on {shorten(title_of(failed[0].inputs), 60)!r}: {failed[0].error}"
    )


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

"""`Evaluation`: the records of a run, and every figure that follows from them."""

import platform
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from medprompt_dspy.answers.identity import as_text
from medprompt_dspy.answers.kinds import same_value
from medprompt_dspy.calls.prices import Usage, total
from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.report import charts
from medprompt_dspy.report.listing import QuestionList, selects_several
from medprompt_dspy.report.page import Viewable, files_of
from medprompt_dspy.report.pictures import title_of
from medprompt_dspy.report.view import Section, View
from medprompt_dspy.report.wording import counted, sample_text
from medprompt_dspy.runs.folder import RunFolder
from medprompt_dspy.runs.records import Record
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
        records = [each for each in folder.records() if each.part is None or each.part in summary["parts"]]
        if len(records) != summary["questions"] * settings["repeats"]:
            raise unfinished
        shown = folder.shown()
        order = {key: place for place, key in enumerate(shown["questions"])}
        by = {column: {name: Estimate(**each) for name, each in rows.items()} for column, rows in summary["by"].items()}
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
        has_columns = all(each.columns for each in records)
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
        if not any(column in each.fields for each in self.records):
            raise ValueError(f"There is no column {column!r} here.")
        return accuracy_by(self.records, lambda each: as_text(each.fields.get(column)) or "(blank)")

    def compare(self, other: "Evaluation") -> Difference:
        """This accuracy minus the other's, by a paired test on the same questions."""
        for each in (self, other):
            if each.errors:
                raise ValueError(each.unfinished())
        ids = self.keyed_alike(other)
        if differ := len(self.scores().keys() | other.scores().keys()) - len(ids):
            raise ValueError(
                f"A paired test needs the same questions and keys, and {differ:,} differ. mp.compare pairs the rest."
            )
        return self.difference_on(ids, other)

    def keyed_alike(self, other: "Evaluation") -> list[str]:
        """The ids of the questions that both runs hold, with the same key."""
        mine, theirs = ({each.id: each.label for each in run.records} for run in (self, other))
        return [id for id, key in theirs.items() if id in mine and (key == mine[id] or same_value(key, mine[id]))]

    def difference_on(self, ids: Collection[str], other: "Evaluation") -> Difference:
        """Questions that either run knows to be related count as related."""
        mine, theirs = self.scores(), other.scores()
        clusters = {each.id: each.cluster for each in other.records}
        clusters |= {each.id: each.cluster for each in self.records if each.group is not None}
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
        copies = {each.id: each for each in records if each.near_copy}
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
            refused=[shorten(title_of(each.inputs), 240) for each in records if each.refused],
            left_out=self.left_out,
            held_out=self.held_out,
            ballots=len(ballots),
            spoiled_ballots=sum(ballot.spoiled for ballot in ballots),
            retried_ballots=sum(ballot.retried for ballot in ballots),
            asked_ballots=sum(ballot.asked for ballot in ballots),
            forced_ballots=sum(ballot.forced for ballot in ballots),
            truncated_ballots=sum(ballot.truncated for ballot in ballots),
            short_of_demos=len({record.id for record in records if record.short_of_demos}),
            near_copies=[
                NearCopy(key, shorten(title_of(each.inputs), 240), each.near_copy or "") for key, each in copies.items()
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
            by_tally={name: accuracy_of(each) for name, each in vote_strengths(records).items()},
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


def records_frame(records: Sequence[Record]) -> "pd.DataFrame":
    import pandas as pd

    rows = [_row(record) for record in records]
    ballots = [ballot for row in rows for ballot in row["ballots"]]
    # Seen to first, so that a few odd votes don't turn the whole column of ballots into text.
    for ballot, vote in zip(ballots, _storable([ballot["vote"] for ballot in ballots]), strict=True):
        ballot["vote"] = vote
    names = dict.fromkeys(name for row in rows for name in row)
    return pd.DataFrame({name: _storable([row.get(name) for row in rows]) for name in names})


def _row(record: Record) -> dict[str, Any]:
    ours = jsonable(
        {
            each.name: getattr(record, each.name)
            for each in fields(record)
            if each.name not in ("inputs", "usage", "columns")
        }
    )
    ours |= asdict(record.usage)
    ours["usage_by_model"] = [{"model": model, **usage} for model, usage in ours["usage_by_model"].items()]
    theirs = {name: value for name, value in record.fields.items() if name != "answer"}
    return {f"data_{name}" if name in ours else name: value for name, value in theirs.items()} | ours


def _storable(values: list[Any]) -> list[Any]:
    """The values as they are if Parquet has a type for them all, and otherwise as text."""
    import pyarrow as pa
    from pyarrow import parquet

    kinds = {float if type(value) is int else type(value) for value in values if value is not None}
    try:
        if len(kinds) <= 1:
            parquet.write_table(pa.table({"values": values}), pa.MockOutputStream())
            return values
    except (pa.ArrowException, OverflowError):
        pass
    return [None if value is None else as_text(value) for value in values]

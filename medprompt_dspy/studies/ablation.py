"""`Ablation`: the runs of an ablation, and the figures that follow from them."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from medprompt_dspy.calls.prices import Usage, total
from medprompt_dspy.report import charts
from medprompt_dspy.report.page import inline
from medprompt_dspy.runs.folder import RunFolder
from medprompt_dspy.runs.statistics import Difference, paired, shapley
from medprompt_dspy.studies.evaluation import Evaluation
from medprompt_dspy.studies.run_page import ablation_page
from medprompt_dspy.studies.summary import AblationSummary, Configuration, LadderStep
from medprompt_dspy.studies.variants import Design
from medprompt_dspy.support.files import write_whole
from medprompt_dspy.support.text import printable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

CONTROL = "nearest-label"


@dataclass(repr=False, eq=False)
class Ablation:
    """What `ablate` returns. `results` has each configuration's `Evaluation` by name."""

    plan: Design
    results: dict[str, Evaluation]
    compile_cost: Usage
    metric_cost: Usage  # A call that several configurations share counts once.
    spent: Usage

    @property
    def whole(self) -> Evaluation:
        return self.results[self.plan.whole.name]

    @property
    def control(self) -> Evaluation | None:
        """None for a program with no demos."""
        return self.results.get(CONTROL)

    @property
    def errors(self) -> int:
        return sum(result.errors for result in self.results.values())

    @property
    def cost(self) -> Usage:
        """What answering under every configuration costs. Fewer votes reuse the ballots of more, which count once."""
        longest: dict[Any, Usage] = {}
        for variant in self.plan.variants:
            for record in self.results[variant.name].records:
                key = variant._replace(votes=0), record.id
                longest[key] = max(longest.get(key, Usage()), record.usage, key=lambda usage: usage.calls)
        return total(longest.values())

    @cached_property
    def configurations(self) -> dict[str, Configuration]:
        """Each configuration's figures by its name, the control last."""
        settings = {variant.name: variant._asdict() for variant in self.plan.variants}
        settings[CONTROL] = {"k": 0, "reasoning": False, "nearest": True, "votes": 0}
        return {
            name: Configuration(
                name=name,
                **settings[name],
                accuracy=result.estimate,
                cost=result.cost,
                errors=result.errors,
                unanswered=result.summary.unanswered,
                spoiled_ballots=result.summary.spoiled_ballots,
                forced_ballots=result.summary.forced_ballots,
            )
            for name, result in self.results.items()
        }

    @cached_property
    def ladder(self) -> list[LadderStep]:
        """Each step's accuracy, its paired gain over the step before, and its cost."""
        steps = []
        below: Evaluation | None = None
        for step, variant in self.plan.ladder.items():
            result = self.results[variant.name]
            gain = result.difference_on(result.scores(), below) if below else None
            steps.append(LadderStep(**vars(self.configurations[variant.name]), step=step, gain=gain))
            below = result
        return steps

    @cached_property
    def shapley(self) -> dict[str, Difference]:
        """Each technique's gain averaged over every order of adding them. They sum to the gain over using none."""
        clusters = {record.id: record.cluster for record in self.whole.records}
        scores = {subset: self.results[variant.name].scores() for subset, variant in self.plan.subsets.items()}
        aligned = {subset: np.array([each[key] for key in clusters]) for subset, each in scores.items()}
        values = shapley(aligned, self.plan.techniques)
        return {technique: paired(each, list(clusters.values())) for technique, each in values.items()}

    @cached_property
    def summary(self) -> AblationSummary:
        """The whole program's summary, with the ablation's figures."""
        whole = self.whole.summary
        cost = replace(
            whole.cost,
            total=self.cost + self.compile_cost + self.metric_cost,
            compile=self.compile_cost,
            metric=self.metric_cost,
            spent=self.spent,
        )
        date = max((result.date for result in self.results.values() if result.date), default=None)
        return AblationSummary(
            **vars(replace(whole, kind="ablation", date=date, errors=self.errors, cost=cost)),
            ladder=self.ladder,
            control=self.configurations.get(CONTROL),
            shapley=self.shapley,
            sweep=[self.configurations[variant.name] for variant in self.plan.sweep],
            configurations=list(self.configurations.values()),
        )

    def to_pandas(self) -> "pd.DataFrame":
        """One row a configuration."""
        import pandas as pd

        rows = [
            {"name": name, "accuracy": each.accuracy, "low": each.interval[0], "high": each.interval[1]}
            | {"errors": each.errors, **asdict(each.cost)}
            for name, each in self.results.items()
        ]
        return pd.DataFrame(rows).set_index("name")

    def plot(self, path: str | Path | None = None, *, width: float = charts.PAPER_WIDTH) -> "Figure":
        """Draw accuracy against cost, `width` inches wide, and save it if `path` names an .svg, .png or .pdf file."""
        if unfinished := self._unfinished():
            raise ValueError(unfinished)
        return self._chart().plot(path, width=width)

    def report(self) -> str:
        """The self-contained HTML page."""
        whole = self.whole
        return ablation_page(self.summary, whole.records, whole.demos, whole.suspect_keys, self._chart())

    def write(self, folder: RunFolder) -> None:
        """Add the summary, the report and the whole program's suspect keys to the ablation's folder."""
        folder.write_json("summary.json", asdict(self.summary))
        write_whole(folder.path / "report.html", self.report().encode())
        if not self.errors:
            self.whole.suspect_keys.write_in(folder.path)

    def _chart(self) -> charts.Chart:
        steps = {step.name: step.step for step in self.ladder}
        rows = [row for row in self.configurations.values() if row.name != CONTROL]
        costs, unit = charts.costs_of([(row.cost, row.accuracy.questions) for row in rows])
        points = [
            charts.Point(steps[row.name], cost, row.accuracy.value, (row.accuracy.low, row.accuracy.high))
            if row.name in steps
            else charts.Point(row.description, cost, row.accuracy.value, minor=True)
            for row, cost in zip(rows, costs, strict=True)
        ]
        control = ("Control", self.control.accuracy) if self.control else None
        return charts.accuracy_against_cost(points, unit=unit, line=list(steps.values()), reference=control)

    def _unfinished(self) -> str | None:
        return next((result.unfinished() for result in self.results.values() if result.errors), None)

    def _repr_html_(self) -> str:
        return inline(self.report())

    def __repr__(self) -> str:
        def line(label: str, row: Configuration, gain: Difference | None = None) -> str:
            below = f"\n{'':26}{gain}" if gain else ""
            return f"  {label:<24}{row.accuracy}; {row.cost.calls:,} calls, {row.cost.price}{below}"

        if unfinished := self._unfinished():
            return printable(f"{unfinished}\nSpent just now: {self.spent}")
        held_out = f", eyes-on only ({self.whole.held_out:,} held out)" * bool(self.whole.held_out)
        lines = [f"Ladder, on {self.whole.questions:,} questions{held_out}; each gain is over the step before"]
        lines += [line(step.step, step, step.gain) for step in self.ladder]
        lines += [line("control: nearest label", self.configurations[CONTROL])] if self.control else []
        lines += ["Shapley values"]
        lines += [f"  {technique:<24}{value}" for technique, value in self.shapley.items()]
        lines += ["Sweep", *(line(f"k={row.k}, votes={row.votes}", row) for row in self.summary.sweep)]
        lines += [f"Compiling cost: {self.compile_cost}", f"Spent just now: {self.spent}"]
        return "\n".join(lines)

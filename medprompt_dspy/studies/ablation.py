"""`ablate` measures what each of Medprompt's techniques adds, and at what cost. `Ablation` is its result."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import dspy
import numpy as np

from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.prices import Usage, total
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.prompts.description import describe
from medprompt_dspy.report import charts
from medprompt_dspy.report.page import Viewable, files_for_papers, files_of
from medprompt_dspy.report.view import (
    UNFINISHED,
    CostUnit,
    DataCell,
    DataTable,
    Section,
    Text,
    View,
    accuracy_cell,
    gain_cell,
    verdict_on,
)
from medprompt_dspy.report.wording import SIGNIFICANCE, capital, counted
from medprompt_dspy.runs.folder import RunFolder, opened, was_final
from medprompt_dspy.runs.forecast import Forecast, forecast
from medprompt_dspy.runs.jobs import Answer, Job, Training
from medprompt_dspy.runs.names import method_of
from medprompt_dspy.runs.records import Record
from medprompt_dspy.runs.samples import SampleOptions, as_examples, choose
from medprompt_dspy.runs.statistics import SIGNIFICANT_BELOW, Difference, paired, shapley
from medprompt_dspy.studies.evaluation import Evaluation, evaluations, unfinished_text
from medprompt_dspy.studies.summary import AblationSummary, Configuration, LadderStep
from medprompt_dspy.studies.variants import Design, NearestLabel, Variants
from medprompt_dspy.support.digests import name_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

CONTROL = "nearest-label"


@dataclass(repr=False, eq=False)
class Ablation(Viewable):
    """What `ablate` returns. `results` has each configuration's `Evaluation` by name."""

    plan: Design
    results: dict[str, Evaluation]
    compile_cost: Usage
    metric_cost: Usage  # A call that several configurations share counts once.
    spent: Usage
    written: dict[str, Path] = field(default_factory=dict)

    @property
    def whole(self) -> Evaluation:
        return self.results[self.plan.whole.name]

    @property
    def control(self) -> Evaluation | None:
        """None for a program with no demos."""
        return self.results.get(CONTROL)

    @property
    def errors(self) -> int:
        """The questions that ended in an error under any configuration."""
        return len(self._failed)

    @property
    def _failed(self) -> list[Record]:
        records = (record for result in self.results.values() for record in result.records)
        return list({record.key: record for record in records if record.error}.values())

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
        aligned = {subset: np.array([own[key] for key in clusters]) for subset, own in scores.items()}
        values = shapley(aligned, self.plan.techniques)
        return {technique: paired(gains, list(clusters.values())) for technique, gains in values.items()}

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
            {"name": name, "accuracy": run.accuracy, "low": run.interval[0], "high": run.interval[1]}
            | {"errors": run.errors, **asdict(run.cost)}
            for name, run in self.results.items()
        ]
        return pd.DataFrame(rows).set_index("name")

    def plot(self, path: str | Path | None = None, *, width: float = charts.PAPER_WIDTH) -> "Figure":
        """Draw accuracy against cost, `width` inches wide, and save it if `path` names an .svg, .png or .pdf file."""
        if self.errors:
            raise ValueError(unfinished_text(self._failed, self.whole.questions))
        return self._chart().plot(path, width=width)

    def write(self, folder: RunFolder) -> None:
        """Add the summary, the page, its tables and charts, and the whole program's suspect keys to the folder."""
        folder.write_json("summary.json", asdict(self.summary))
        view, suspects = self.view(), {} if self.errors else self.whole.suspect_keys.outputs()
        self.written = folder.publish(files_of(view, folder.path) | files_for_papers(view) | suspects)

    def view(self) -> View:
        """The whole program's view, after the ablation's own conclusion and sections."""
        whole, closing = self.whole.view(self.summary), [f"Spent just now: {self.spent}"]
        if self.errors:
            headline = [unfinished_text(self._failed, self.whole.questions)]
            own = [Section("Configurations", [self._configuration_table()])]
        else:
            headline, own = list(self._conclusions()), list(self._sections())
            closing.insert(0, self.whole.suspect_keys.remark(self.written))
        return replace(whole, kind="Ablation", headline=headline, sections=[*own, *whole.sections], closing=closing)

    def _conclusions(self) -> Iterator[str]:
        whole, plainest = self.whole, self.results[self.ladder[0].name]
        yield f"The whole program scores {whole.estimate} on {whole.sample}."
        if whole is not plainest:
            gain = whole.compare(plainest)
            yield f"Against zero-shot that is {gain}, which is {verdict_on(gain)}."
        clear = {name: gain for name, gain in self.shapley.items() if gain.p_value < SIGNIFICANT_BELOW}
        for technique, gain in sorted(clear.items(), key=lambda pair: -pair[1].difference):
            yield f"{capital(technique)} {'helped' if gain.difference > 0 else 'hurt'}: {gain}."
        if len(clear) < len(self.shapley):
            yield f"No {'other ' if clear else ''}technique made a significant difference by itself."
        best = max(self._costs, key=lambda name: (self.results[name].accuracy, -self._costs[name]))
        value = next(name for name in self._costs if self.results[best].compare(self.results[name]).low <= 0)
        yield (
            f"The best value is {method_of(self.results[value].settings)}: {self.results[value].accuracy:.1%} at "
            f"{self._unit.words(self._costs[value])}. It is the cheapest that the top score, "
            f"{self.results[best].accuracy:.1%}, does not significantly beat."
        )

    @cached_property
    def _unit(self) -> CostUnit:
        return CostUnit.for_all([result.cost for result in self.results.values()])

    @cached_property
    def _costs(self) -> dict[str, float]:
        """Of each configuration that calls a model, cheapest first."""
        costs = {name: self._unit.of(run.cost, run.questions) for name, run in self.results.items() if name != CONTROL}
        return dict(sorted(costs.items(), key=lambda pair: pair[1]))

    def _sections(self) -> Iterator[Section]:
        meaning = Text(
            "Each step adds one technique to the step before, and is compared with it on the same questions. Zero-shot "
            f"shows the model no demos, and random few-shot shows it some drawn at random. {SIGNIFICANCE} The control "
            "calls no model, and answers with the label of the nearest question in the pool.",
            ["Zero-shot", "random few-shot", "significant", "control"],
        )
        yield Section("The ladder", [meaning, self._ladder_table()], "Ladder")
        cheapest_first = Text("Every configuration, cheapest first", style="heading")
        yield Section("Accuracy against cost", [self._chart(), cheapest_first, self._configuration_table()])
        if self.shapley:
            meaning = Text(
                "A technique's gain can depend on what came before it. Its Shapley value is its gain averaged over "
                "every order of adding them. These add up to the whole program's gain over "
                f"{'random few-shot' if self.control else 'zero-shot'}.",
                ["Shapley value"],
            )
            rows = [
                (DataCell(name), gain_cell(gain, "the same program without it")) for name, gain in self.shapley.items()
            ]
            table = DataTable("table-shapley", ("Technique", "Gain in points (95% interval)"), rows, "Shapley values")
            yield Section("What each technique adds", [meaning, table], "Techniques")
        if len(self.plan.sweep) > 1:
            meaning = Text("This is the whole program's accuracy with other numbers of demos and votes.")
            yield Section("More demos or more votes", [meaning, self._sweep_table()], "Sweep")

    def _figures(self, name: str) -> tuple[DataCell, DataCell]:
        """A configuration's accuracy and cost."""
        result = self.results[name]
        return UNFINISHED if result.errors else accuracy_cell(result.estimate), self._unit.cell(
            self._costs.get(name, 0)
        )

    def _ladder_table(self) -> DataTable:
        def row(label: str, name: str, gain: DataCell) -> tuple[DataCell, ...]:
            accuracy, cost = self._figures(name)
            return DataCell(label, run=self.results[name].folder), accuracy, gain, cost

        rows, below = [], ""
        for step in self.ladder:
            rows.append(row(step.step, step.name, gain_cell(step.gain, below) if step.gain else DataCell("")))
            below = "the step before" if step.step.startswith("+") else step.step
        if self.control:
            rows.append(row("control: nearest label", CONTROL, DataCell("")))
        columns = ("Step", "Accuracy (95% interval)", "Gain in points", self._unit.name)
        return DataTable("table-ladder", columns, rows, "The ladder, with each step's gain over the one before")

    def _configuration_table(self) -> DataTable:
        steps = {variant.name: step for step, variant in self.plan.ladder.items()}
        rows = []
        for name in sorted(self.results, key=lambda name: self._costs.get(name, 0)):
            result, step = self.results[name], f"On the ladder: {steps[name]}" if name in steps else ""
            rows.append((DataCell(method_of(result.settings), aside=step, run=result.folder), *self._figures(name)))
        return DataTable("table", ("Configuration", "Accuracy (95% interval)", self._unit.name), rows)

    def _sweep_table(self) -> DataTable:
        rows: dict[int, list[DataCell]] = {}
        for variant in self.plan.sweep:
            row = rows.setdefault(variant.k, [DataCell(counted(variant.k, "demo"))])
            row.append(accuracy_cell(self.results[variant.name].estimate, bar=False))
        votes = dict.fromkeys(counted(variant.votes, "vote") for variant in self.plan.sweep)
        return DataTable("table-sweep", ("Demos", *votes), list(rows.values()), "Accuracy with other demos and votes")

    def _chart(self) -> charts.Chart:
        steps = {
            step.name: charts.Point(
                step.step, self._costs[step.name], step.accuracy.value, self.results[step.name].interval
            )
            for step in self.ladder
        }
        others = [
            charts.Point("other configurations", cost, self.results[name].accuracy, minor=True)
            for name, cost in self._costs.items()
            if name not in steps
        ]
        line = list(steps.values())
        control = ("control", self.control.accuracy) if self.control else None
        panel = charts.Panel([*line, *others], line=line, level=control)
        caption = (
            "The line joins the ladder's steps, and the upright bars are their 95% intervals. Costs are for answering, "
            "without the writing of demos."
        )
        return charts.accuracy_against_cost([panel], self._unit.name, self._unit.text, caption)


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

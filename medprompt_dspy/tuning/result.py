"""`Tuning`: what was tried and chosen, and what it is worth."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import TypeAdapter

from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.report import charts
from medprompt_dspy.report.page import Viewable, files_for_papers, files_of
from medprompt_dspy.report.view import (
    Block,
    CostUnit,
    DataCell,
    DataTable,
    Section,
    Text,
    Tile,
    View,
    accuracy_cell,
    gain_cell,
    money_cell,
    share_cell,
    verdict_on,
)
from medprompt_dspy.report.wording import SIGNIFICANCE, capital, counted, sample_text
from medprompt_dspy.runs.statistics import Difference, Estimate
from medprompt_dspy.support.state import reading_saved_program
from medprompt_dspy.support.text import dollars
from medprompt_dspy.tuning.search import Trial
from medprompt_dspy.tuning.table import Table
from medprompt_dspy.voting.plan import Voter

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Step:
    """One ballot of a plan.

    Attributes:
        voter: Who casts it, in words.
        model, k, reasoning: Its model, how many demos it is shown, and whether it reasons first.
        weight: What it adds to the count.
        lead: Voting stops after it if one answer is this far ahead. It always stops once the winner can't change.
        reach: The share of the validation questions on which it is cast.
    """

    voter: str
    model: str
    k: int
    reasoning: bool
    weight: float
    lead: float | None
    reach: float


@dataclass(frozen=True)
class TriedPlan:
    """A plan, with its dollars a question and its accuracy on the questions it was fitted to, which flatters it."""

    steps: tuple[Step, ...]
    cost: float
    fitted_accuracy: float

    @classmethod
    def of(cls, trial: Trial, table: Table, names: Mapping[Voter, str], models: Sequence[str]) -> Self:
        plan, cast = trial.plan, table.outcome(trial.plan).counted
        steps = (
            Step(
                voter=names[voter],
                model=models[voter.model or 0],
                k=voter.most_demos or 0,
                reasoning=voter.may_reason,
                weight=plan.weights[number],
                lead=plan.leads[number],
                reach=float((cast > number).mean()),
            )
            for number, voter in enumerate(plan.voters)
        )
        return cls(tuple(steps), trial.cost, trial.accuracy)

    def __str__(self) -> str:
        if len(self.steps) == 1:
            return f"one call to {self.steps[0].voter}"
        parts = []
        for voter, group in groupby(self.steps, lambda step: step.voter):
            first, *more = group
            words = f"up to {len(more) + 1} ballots of {voter}" if more else voter
            parts.append(f"{words} on {_share(first.reach)} of questions" if first.reach < 1 else words)
        return ", then ".join(parts)


def in_words(voters: Sequence[Voter], models: Sequence[str]) -> dict[Voter, str]:
    """Each voter's model, and whatever else the tuner had a choice of."""
    varied = {name for name in Voter._fields if len({getattr(voter, name) for voter in voters}) > 1}

    def text(voter: Voter) -> str:
        words = {
            "module": f"module {voter.module + 1}",
            "most_demos": counted(voter.most_demos, "demo") if voter.most_demos else "no demos",
            "may_reason": "reasoning" if voter.may_reason else "no reasoning",
        }
        model, how = models[voter.model or 0], ", ".join(words[name] for name in words if name in varied)
        return f"{model} ({how})" if how else model

    return {voter: text(voter) for voter in voters}


def _share(share: float) -> str:
    return "under 1%" if share < 0.01 else f"{min(share, 0.99):.0%}"


@dataclass(frozen=True)
class Upgrade:
    """The most accurate plan within a larger budget, with its held-out accuracy and its gain over the chosen plan."""

    plan: TriedPlan
    accuracy: Estimate
    gain: Difference


_FEW_QUESTIONS = 200
_UNIT = CostUnit(in_dollars=True)


@dataclass(frozen=True, repr=False)
class Tuning(Viewable):
    """What `tune` found. It prints as a few sentences, and shows in a notebook as a report.

    Attributes:
        plan: The chosen plan.
        reference: One call to the voter that was most accurate on the validation questions.
        accuracy, reference_accuracy: On held-out questions, each answered by what was chosen without it.
        difference: The first less the second. None if the plan is the reference.
        frontier: Some plans, cheapest first, each more accurate than any that is cheaper.
        singles: One call to each voter that wasn't dropped.
        dropped: The voters that were dropped early.
        questions, plans_tried: How many validation questions and plans there were.
        tolerance, cost_per_question: The goal.
        search_cost, demo_cost: What the ballots and the demos cost, stored replies included.
        spent: What was paid in the call that made this.
        failed: How many times a voter's call on a question failed or was refused. Those count as wrong.
        upgrades: What paying more would buy, cheapest first. None in a tuning that was saved without them.
        data, sample_seed: Where the validation questions came from, and their seed if they are a sample.
    """

    plan: TriedPlan
    reference: TriedPlan
    accuracy: Estimate
    reference_accuracy: Estimate
    difference: Difference | None
    frontier: tuple[TriedPlan, ...]
    singles: tuple[TriedPlan, ...]
    dropped: tuple[str, ...]
    questions: int
    plans_tried: int
    tolerance: float
    cost_per_question: float | None
    search_cost: Usage
    demo_cost: Usage
    spent: Usage = field(compare=False)
    failed: int
    upgrades: tuple[Upgrade, ...] | None = None
    data: str = ""
    sample_seed: int | None = None

    @staticmethod
    def load(saved: dict[str, Any]) -> Tuning:
        with reading_saved_program():
            return _AS_JSON.validate_python(saved)

    def dump(self) -> dict[str, Any]:
        return _AS_JSON.dump_python(self, mode="json")

    @property
    def cost(self) -> Usage:
        """What tuning cost in all."""
        return self.search_cost + self.demo_cost

    @property
    def saving(self) -> float:
        """How many times cheaper the plan is than the reference. Under 1 if it is dearer."""
        return self.reference.cost / self.plan.cost if self.plan.cost else math.inf if self.reference.cost else 1.0

    @property
    def repaid_after(self) -> int | None:
        """The number of questions whose saving pays for the tuning. None if there is no saving."""
        saved = self.reference.cost - self.plan.cost
        return (
            math.ceil(self.cost.dollars / saved) if self.saving > 1 + 1e-9 and self.cost.dollars is not None else None
        )

    @property
    def verdict(self) -> str:
        price = _UNIT.words(1000 * self.plan.cost)
        if self.difference is None:
            goal = "on cost: no cheaper plan was reliably as accurate"
            if self.cost_per_question is not None:
                goal = "within the budget: no plan there was reliably more accurate"
            return f"Nothing beat the best single model {goal}. Use {self.plan}, at {price}."
        return f"Use {self.plan}. That costs {price}, {self._against} the best single model, {self.reference}."

    @property
    def evidence(self) -> str:
        held_out = f"Accuracy on {counted(self.accuracy.questions, 'held-out question')}: {self.accuracy}"
        return f"{held_out}, {self.difference} against that model." if self.difference else f"{held_out}."

    @property
    def bill(self) -> str:
        demos = f", including {dollars(self.demo_cost.dollars)} for demos" if self.demo_cost.dollars else ""
        cost = f"Tuning cost {dollars(self.cost.dollars)}{demos}"
        if self.repaid_after is None:
            return f"{cost}, and there is no saving to repay it."
        return f"{cost}, and is repaid after {counted(self.repaid_after, 'question')}."

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.questions < _FEW_QUESTIONS:
            notes.append(
                f"With only {self.questions} validation questions, the choice is rough. About 500 is a good number."
            )
        if self.cost_per_question is None and self.difference and self.difference.difference < -self.tolerance:
            notes.append(
                "The held-out loss is more than the tolerance. Check the plan on more questions before relying on it."
            )
        if self.failed:
            notes.append(f"{counted(self.failed, 'call')} failed or met a refusal, and counted as no answer.")
        return notes

    @property
    def tried(self) -> list[TriedPlan]:
        """The frontier, the single calls, the chosen plan and its upgrades, cheapest first."""
        plans = [self.plan, *self.singles, *self.frontier, *(upgrade.plan for upgrade in self.upgrades or ())]
        return sorted(dict.fromkeys(plans), key=lambda plan: plan.cost)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each plan in `tried`. `cost` is in dollars a question."""
        import pandas as pd

        rows = [(str(plan), plan.cost, plan.fitted_accuracy, plan == self.plan) for plan in self.tried]
        return pd.DataFrame(rows, columns=["plan", "cost", "fitted_accuracy", "chosen"])

    def plot(self, path: str | Path | None = None, *, width: float = charts.PAPER_WIDTH) -> "Figure":
        """Accuracy against cost, saved if `path` is given."""
        return self._chart().plot(path, width=width)

    def outputs(self) -> dict[str, bytes]:
        """The page, the tables and the chart, by their names in a folder."""
        view = self.view()
        return files_of(view) | files_for_papers(view)

    def view(self) -> View:
        goal = f"The cheapest plan that loses at most {counted(100 * self.tolerance, 'percentage point')}"
        if self.cost_per_question is not None:
            goal = f"The most accurate plan within {_UNIT.words(1000 * self.cost_per_question)}"
        sample = (
            counted(self.questions, "question")
            if self.upgrades is None
            else sample_text(self.questions, self.sample_seed)
        )
        return View(
            kind="Tuning",
            title=f"A plan for {self.data or counted(self.questions, 'validation question')}",
            headline=[self.verdict, self.evidence, *self._paying_more(), self.bill],
            facts={
                "Goal": goal,
                "Data": self.data or "Not named",
                "Sample": capital(sample),
                "Plans tried": f"{self.plans_tried:,}",
            },
            tiles=[
                Tile("Held-out accuracy", share_cell(self.accuracy.value)),
                Tile(_UNIT.name, money_cell(1000 * self.plan.cost)),
                Tile("Cost of tuning", money_cell(self.cost.dollars)),
            ],
            notes=[Text(note, style="note") for note in self.notes],
            sections=[self._held_out_section(), self._plan_section(), self._tried_section()],
        )

    def _paying_more(self) -> Iterator[str]:
        if self.upgrades:
            best = max(self.upgrades, key=lambda upgrade: upgrade.gain.difference)
            price = _UNIT.words(1000 * best.plan.cost)
            yield f"Paying more, {price}, would buy {best.gain}, which is {verdict_on(best.gain)}."
        elif self.upgrades is not None:
            yield "Paying more would buy nothing: no dearer plan that was tried looked reliably more accurate."
        elif any(plan.fitted_accuracy > self.plan.fitted_accuracy for plan in self.frontier):
            yield "Some dearer plans fitted better. Tune again to see what they would buy on held-out questions."

    @property
    def _roles(self) -> dict[TriedPlan, str]:
        """What the plans that were scored on held-out questions are called."""
        dearer = {upgrade.plan: f"Dearer plan {number}" for number, upgrade in enumerate(self.upgrades or (), 1)}
        return dearer | {self.reference: "Best single model", self.plan: "Chosen plan"}

    def _held_out_section(self) -> Section:
        def row(name: str, plan: TriedPlan, accuracy: Estimate, gain: DataCell) -> tuple[DataCell, ...]:
            return DataCell(name, aside=str(plan)), accuracy_cell(accuracy), gain, money_cell(1000 * plan.cost)

        rows, gain = [], DataCell("")
        if self.difference:
            rows.append(row("Best single model", self.reference, self.reference_accuracy, gain))
            gain = gain_cell(self.difference, "the best single model")
        rows.append(row("Chosen plan", self.plan, self.accuracy, gain))
        for number, upgrade in enumerate(self.upgrades or (), 1):
            gain = gain_cell(upgrade.gain, "the chosen plan")
            rows.append(row(f"Dearer plan {number}", upgrade.plan, upgrade.accuracy, gain))
        meaning = Text(
            "The best of many plans is partly the luckiest. So each choice was made again five times, each time "
            f"without a fifth of {counted(self.accuracy.questions, 'question')}, and scored on that fifth. The other "
            f"{self.questions - self.accuracy.questions:,} decided which voters to drop, and are not scored. "
            f"A dearer plan is the most accurate within a larger budget. {SIGNIFICANCE}",
            ["dearer plan", "significant"],
        )
        columns = ("Plan", "Accuracy (95% interval)", "Gain in points", _UNIT.name)
        table = DataTable("table", columns, rows, "On held-out questions. A dearer plan's gain is over the chosen one.")
        return Section("Accuracy on held-out questions", [meaning, table], "Held out")

    def _plan_section(self) -> Section:
        meaning = Text(
            "A ballot is one answer from one model. It adds its weight to that answer, spread by the model's "
            "probabilities if it gives any. Voting stops when the winner can't change, or is ahead by the lead shown.",
            ["ballot", "lead"],
        )
        rows = [
            (
                DataCell(f"{number}. {step.voter}"),
                share_cell(step.reach),
                DataCell(f"{step.weight:g}"),
                DataCell(f"{step.lead:g}" if step.lead else "none"),
            )
            for number, step in enumerate(self.plan.steps, 1)
        ]
        table = DataTable("table-plan", ("Ballot", "Questions asked", "Weight", "Lead to stop"), rows)
        return Section("The plan", [meaning, table], "Plan")

    def _tried_section(self) -> Section:
        rows = [
            (
                DataCell(str(plan), aside=self._roles.get(plan, "")),
                share_cell(plan.fitted_accuracy),
                money_cell(1000 * plan.cost),
            )
            for plan in self.tried
        ]
        blocks: list[Block] = [self._chart(), DataTable("table-tried", ("Plan", "Fitted accuracy", _UNIT.name), rows)]
        if self.dropped:
            dropped = f"To keep tuning cheap, these voters were dropped early: {'; '.join(self.dropped)}."
            blocks.append(Text(dropped, style="aside"))
        return Section("Accuracy against cost", blocks)

    @property
    def _against(self) -> str:
        if 0.95 < self.saving < 1.05:
            return f"{self.plan.cost / self.reference.cost if self.reference.cost else 1:.0%} of the cost of"
        if self.saving in (0, math.inf):
            return f"against {dollars(1000 * self.reference.cost)} for"
        return f"{self.saving:.1f} times cheaper than" if self.saving > 1 else f"{1 / self.saving:.1f} times as much as"

    def _chart(self) -> charts.Chart:
        points, line = list[charts.Point](), list[charts.Point]()
        for plan in self.tried:
            role = self._roles.get(plan)
            points.append(charts.Point(role or "Other plans", 1000 * plan.cost, plan.fitted_accuracy, minor=not role))
            if not line or plan.fitted_accuracy > line[-1].accuracy:
                line.append(points[-1])
        caption = (
            "The line joins plans that no cheaper one beats. These accuracies are from the questions that the plans "
            "were fitted to, which flatters them. The choice allows for that, so it may lie off the line."
        )
        return charts.accuracy_against_cost([charts.Panel(points, line=line)], _UNIT.name, _UNIT.text, caption)


_AS_JSON = TypeAdapter(Tuning)

"""`Tuning`: what was tried and chosen, and what it is worth."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import TypeAdapter

from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.report import charts
from medprompt_dspy.report.page import inline, render
from medprompt_dspy.report.wording import counted, dollars
from medprompt_dspy.runs.statistics import Difference, Estimate
from medprompt_dspy.support.state import reading_saved_program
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
            ballots = f"up to {len(more) + 1} ballots of " * bool(more)
            parts.append(f"{ballots}{voter}" + f" on {_share(first.reach)} of questions" * (first.reach < 1))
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


_FEW_QUESTIONS = 200


@dataclass(frozen=True, repr=False)
class Tuning:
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

    @staticmethod
    def load(saved: dict[str, Any]) -> "Tuning":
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
        price = f"{dollars(1000 * self.plan.cost)} for 1,000 questions"
        if self.difference is None:
            goal = "cheaper and as accurate" if self.cost_per_question is None else "more accurate within the budget"
            return f"Nothing beat the best single model: no plan was reliably {goal}. Use {self.plan}, at {price}."
        return f"Use {self.plan}. That costs {price}, {self._against} the best single model, {self.reference}."

    @property
    def evidence(self) -> str:
        held_out = f"Accuracy on {counted(self.accuracy.questions, 'held-out question')}: {self.accuracy}"
        return f"{held_out}, {self.difference} against that model." if self.difference else f"{held_out}."

    @property
    def bill(self) -> str:
        demos = f", including {dollars(self.demo_cost.dollars)} for demos" * bool(self.demo_cost.dollars)
        cost = f"Tuning cost {dollars(self.cost.dollars)}{demos}"
        if self.repaid_after is None:
            return f"{cost}, and there is no saving to repay it."
        return f"{cost}, and is repaid after {counted(self.repaid_after, 'question')}."

    @property
    def notes(self) -> list[str]:
        few = f"With only {self.questions} validation questions, the choice is rough. About 500 is a good number."
        failed = f"{counted(self.failed, 'call')} failed or met a refusal, and counted as no answer."
        loss = "The held-out loss is more than the tolerance. Check the plan on more questions before relying on it."
        loses = self.cost_per_question is None and self.difference and self.difference.difference < -self.tolerance
        return [few] * (self.questions < _FEW_QUESTIONS) + [loss] * bool(loses) + [failed] * bool(self.failed)

    @property
    def tried(self) -> list[TriedPlan]:
        """The frontier, the single calls and the chosen plan, cheapest first."""
        return sorted(dict.fromkeys([self.plan, *self.singles, *self.frontier]), key=lambda each: each.cost)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each plan in `tried`. `cost` is in dollars a question."""
        import pandas as pd

        rows = [(str(each), each.cost, each.fitted_accuracy, each == self.plan) for each in self.tried]
        return pd.DataFrame(rows, columns=["plan", "cost", "fitted_accuracy", "chosen"])

    def plot(self, path: str | Path | None = None, *, width: float = charts.PAPER_WIDTH) -> "Figure":
        """Accuracy against cost, saved if `path` is given."""
        return self._chart().plot(path, width=width)

    def report(self) -> str:
        """One HTML page that loads nothing from elsewhere."""
        return render("tuning.html", t=self, chart=self._chart().html())

    def __repr__(self) -> str:
        return "\n".join([self.verdict, self.evidence, self.bill, *self.notes])

    def _repr_html_(self) -> str:
        return inline(self.report())

    @property
    def _against(self) -> str:
        if 0.95 < self.saving < 1.05:
            return f"{self.plan.cost / self.reference.cost if self.reference.cost else 1:.0%} of the cost of"
        if self.saving in (0, math.inf):
            return f"against {dollars(1000 * self.reference.cost)} for"
        return f"{self.saving:.1f} times cheaper than" if self.saving > 1 else f"{1 / self.saving:.1f} times as much as"

    def _chart(self) -> charts.Chart:
        labels = {self.reference: "Best single model", self.plan: "Chosen plan"}
        points, line = list[charts.Point](), list[charts.Point]()
        for each in self.tried:
            name, accuracy = labels.get(each, f"{len(points) + 1}. {each}"), each.fitted_accuracy
            points.append(charts.Point(name, 1000 * each.cost, accuracy, minor=each not in labels))
            line += points[-1:] * (not line or accuracy > line[-1].accuracy)
        level = ("Best single model", self.reference.fitted_accuracy)
        return charts.accuracy_against_cost(points, line=[point.name for point in line], reference=level)


_AS_JSON = TypeAdapter(Tuning)

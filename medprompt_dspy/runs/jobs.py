"""A job: a program, some items, and a place for the records. Making one pays for nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import dspy

from medprompt_dspy.bootstrap.candidates import require_compiled_on
from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.context import Transcript
from medprompt_dspy.metric import Metric
from medprompt_dspy.prompts.description import describe, models_of
from medprompt_dspy.retrieval.knn_demos import pools_in
from medprompt_dspy.runs.records import Record
from medprompt_dspy.runs.samples import Sample, as_examples
from medprompt_dspy.support.digests import name_of
from medprompt_dspy.support.limits import MAX_VOTES, require_count
from medprompt_dspy.support.programs import find
from medprompt_dspy.voting.shuffle_vote import ShuffleVote


class Answer(NamedTuple):
    """What came of one item. `judging` has the metric's own calls."""

    record: Record
    prediction: Any
    error: Exception | None
    transcript: Transcript
    judging: Transcript


@dataclass(frozen=True, eq=False)
class Job:
    """With no `metric`, the answers aren't scored.

    Attributes:
        out: The folder for its records, if any.
        label: What the progress bar says meanwhile.
        name: What an error calls it, among several jobs.
        watch: Is shown each answer, on the thread that got it. Only the record is otherwise kept.
    """

    program: dspy.Module
    sample: Sample
    metric: Metric | None = None
    out: Path | None = None
    repeats: int = 1
    leave_one_out: bool = False
    label: str = "Scoring"
    name: str = ""
    watch: Callable[[Answer], None] | None = None

    def __post_init__(self) -> None:
        require_count("repeats", self.repeats, 1, MAX_VOTES)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides its records, short of running it."""
        own = {
            "metric": self.metric and name_of(self.metric),
            "repeats": self.repeats,
            "leave_one_out": self.leave_one_out,
        }
        return describe(self.program) | self.sample.settings | own

    @property
    def models(self) -> list[dspy.BaseLM]:
        return [lm for lm in models_of(self.program) if lm] if self.program.predictors() else []


class Training(NamedTuple):
    """How a program that isn't compiled gets its demos."""

    teleprompter: BootstrapVerifiedCoT | None = None
    teacher: dspy.BaseLM | None = None
    rationales: str | None = None

    def stocked[M: dspy.Module](self, program: M, trainset: Any, metric: Metric | None = None) -> M:
        """The program with its pools filled from `trainset`. The runner embeds them, and writes the demos it needs."""
        if trainset is None and any(self):
            raise ValueError("teleprompter, teacher and rationales need a trainset.")
        if not isinstance(self.teleprompter, BootstrapVerifiedCoT | None):
            raise TypeError(f"teleprompter must be an mp.BootstrapVerifiedCoT, not {type(self.teleprompter).__name__}.")
        if trainset is None or not (pools := pools_in(program)):
            return program
        examples = as_examples(trainset, program, split="train")
        if all(pool.entries for pool in pools):
            if self.teacher or self.rationales:
                raise ValueError("The program is compiled already, so it takes no teacher or rationales.")
            require_compiled_on(examples, program, pools)
            return program
        seed = next((vote.seed for vote in find(program, ShuffleVote).values()), 0)
        teleprompter = self.teleprompter or BootstrapVerifiedCoT(metric, seed=seed)
        return teleprompter.stock(program, trainset=examples, teacher=self.teacher, rationales=self.rationales)

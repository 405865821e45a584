"""The answers of a bulk run so far, and how a stopped run takes them up again."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import batched
from typing import Any

import dspy

from medprompt_dspy.calls.budget import Account
from medprompt_dspy.calls.context import ARCHIVE
from medprompt_dspy.calls.models import explain
from medprompt_dspy.calls.replies import Archive
from medprompt_dspy.calls.run import Run
from medprompt_dspy.prompts.description import models_of
from medprompt_dspy.runs.folder import RunFolder
from medprompt_dspy.runs.items import Items
from medprompt_dspy.runs.jobs import Answer, Job
from medprompt_dspy.runs.runner import account_for_demos, complete, write_demos
from medprompt_dspy.studies.predictions import Predictions, Promise, Votes
from medprompt_dspy.support.programs import Wrapper, find
from medprompt_dspy.voting.fields import VOTE_FIELDS
from medprompt_dspy.voting.prediction import LEAST_SHOWN, VotePrediction

_DETAILS = {"ballots", "demos", "stopped_early", "trajectory", "logprobs"}
_AT_ONCE = 1_000  # Items, or as many for each eight threads. The runner keeps each one's record until all are done.
# What a folder notes of an item: all its replies are stored, it failed, or the pool has gone on without its answer.
_ANSWERED, _FAILED, _PASSED_OVER = "answered", "failed", "passed over"


class Sheet:
    """It has the runner answer a few items at a time, and keeps only their outputs."""

    def __init__(
        self,
        program: dspy.Module,
        items: Items,
        run: Run,
        folder: RunFolder | None,
        archive: Archive | None,
        details: bool,
    ) -> None:
        self._program, self._items, self._run, self._details = program, items, run, details
        self._folder, self._archive = folder, archive
        self._outputs: list[dict[str, Any] | None] = [None] * len(items.inputs)
        self._failures = {place: f"{type(error).__name__}: {error}" for place, error in items.problems.items()}
        self.promise: Promise | None = None
        self._for_demos = run.under(account_for_demos([program]))  # It lasts over all the jobs.
        self._noted = folder.progress() if folder else defaultdict[str, set[int]](set)
        self._earlier = frozenset(self._noted[_ANSWERED])
        self._added = _added_outputs(program)
        run.expect(len(items.inputs) - len(items.problems))

    def resume(self) -> None:
        """What was paid for comes first, so that it is delivered whatever stops the rest."""
        if self._folder and self._archive:
            self._folder.restore_demos(self._program)
            self._answer(sorted(self._earlier), "Resuming", self._archive._replace(is_closed=True))

    def ask(self, places: Iterable[int], label: str) -> None:
        """Those that have failed before go last. Together they would look like a server that is down."""
        new = [place for place in dict.fromkeys(places) if not (self._outputs[place] or place in self._failures)]
        retried = [place for place in new if place in self._noted[_FAILED]]
        self._answer([place for place in new if place not in self._noted[_FAILED]], label, self._archive)
        self._answer(retried, label, self._archive, expects_failures=True)

    def _answer(self, places: list[int], label: str, archive: Archive | None, expects_failures: bool = False) -> None:
        part = self._run.under(Account(None))
        part.expects_failures = expects_failures
        # Each job of a batch run may wait a day.
        size = len(places) + 1 if part.batch else _AT_ONCE * math.ceil(part.num_threads / 8)
        for some in batched(places, size, strict=False):
            job = Job(self._program, self._items.sample(some), label=label, watch=self._keep)
            with dspy.context(**ARCHIVE.to(self._archive or ARCHIVE.get())):
                write_demos([job], self._for_demos)
            if self._folder:
                self._folder.keep_demos(self._program)
            part.expect(-len(some))  # The runner adds them again.
            with dspy.context(**ARCHIVE.to(archive or ARCHIVE.get())):
                list(complete([job], part))
            part.forget()

    def _keep(self, answer: Answer) -> None:
        place = int(answer.record.id)
        if error := answer.error:
            self._failures[place] = f"{type(error).__name__}: {explain(error, *models_of(self._program))}"
            self._note(_FAILED, place)
            return
        left_out = set() if self._details else self._added & _DETAILS
        self._outputs[place] = _outputs_of(answer.prediction, left_out) | {"answered_by": "program"}
        # A call that outlives the run stores no reply.
        keys = (reply.key for reply in answer.transcript.replies)
        if self._archive and answer.record.had_every_reply and all(map(self._archive.replies.get, keys)):
            self._note(_ANSWERED, place)

    def _note(self, state: str, place: int) -> None:
        if self._folder and place not in self._noted[state]:
            self._noted[state].add(place)
            self._folder.note(state, place)

    def counted(self, place: int) -> dict[str, Any]:
        """The outputs that the pool learns. An item that has none now never has any, even if a later run answers it.

        Otherwise that run would draw another sample, and pay for it.
        """
        outputs = {} if self.is_passed_over(place) else self._outputs[place] or {}
        left_out = {*self._added, "reasoning", "answered_by"}
        if not (counted := {name: value for name, value in outputs.items() if name not in left_out}):
            self._note(_PASSED_OVER, place)
        return counted

    def is_passed_over(self, place: int) -> bool:
        return place in self._noted[_PASSED_OVER]

    def fill(self, place: int, outputs: dict[str, Any]) -> None:
        """Give an item an answer that isn't the program's, unless the program has been asked."""
        if not (self._outputs[place] or place in self._failures or self.is_passed_over(place)):
            self._outputs[place] = outputs
            self._run.expect(-1)

    def handed_in(self, *, is_finished: bool) -> Predictions:
        # After Ctrl-C, calls that were in flight still add to ours.
        outputs, failures = list(self._outputs), dict(self._failures)
        result = Predictions(self._items, outputs, failures, self._run.spent, self.promise, self._added & _DETAILS)
        # A stopped run that has got no further than the last one may hold fewer answers than the file.
        answered = {place for place, answer in enumerate(outputs) if answer and answer["answered_by"] == "program"}
        if self._folder and (is_finished or answered > self._earlier or (answered and not self._folder.published)):
            result.write(self._folder)
        return result


def _added_outputs(program: dspy.Module) -> set[str]:
    """The names under which our modules and DSPy's describe an answer, unless they are the program's own outputs."""
    ours = {*VOTE_FIELDS, "demos", "choice", "confidence"} if find(program, Wrapper) else set()
    declared = {name for predictor in program.predictors() for name in predictor.signature.output_fields}
    return (ours | {"trajectory", "logprobs"}) - declared


def _outputs_of(prediction: Any, left_out: set[str]) -> dict[str, Any]:
    if not isinstance(prediction, dspy.Example | Mapping):
        return {"answer": prediction}
    outputs = {name: value for name, value in prediction.items() if name not in left_out}
    if isinstance(prediction, VotePrediction):
        least = LEAST_SHOWN if left_out else 0
        outputs["votes"] = Votes({answer: total for answer, total in prediction.votes.items() if total >= least})
    return outputs

"""`predict`: any program over items that have no labels, with the pool answering where it safely can."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from fractions import Fraction
from itertools import batched
from pathlib import Path
from typing import Any

import dspy
import numpy as np

from medprompt_dspy.answers.identity import as_text, search_text
from medprompt_dspy.answers.kinds import kind_of
from medprompt_dspy.answers.labels import labels_of
from medprompt_dspy.answers.options import options_in
from medprompt_dspy.answers.signature import answer_fields, is_multiple_choice
from medprompt_dspy.calls.budget import Account
from medprompt_dspy.calls.context import ARCHIVE
from medprompt_dspy.calls.gateway import paid_run, spending_as
from medprompt_dspy.calls.models import explain
from medprompt_dspy.calls.replies import Archive
from medprompt_dspy.calls.run import Run
from medprompt_dspy.errors import EmbedderError
from medprompt_dspy.prompts.description import models_of, runs_own_code
from medprompt_dspy.retrieval.embedders import embedder_route
from medprompt_dspy.retrieval.embedding import EmbedderLike, Embedding
from medprompt_dspy.runs.folder import RunFolder, opened
from medprompt_dspy.runs.items import Items
from medprompt_dspy.runs.jobs import Answer, Job
from medprompt_dspy.runs.runner import account_for_demos, check, complete, write_demos
from medprompt_dspy.studies.agreement import NO_ANSWER, delegate
from medprompt_dspy.studies.predictions import LabelCheck, Predictions, Promise, Votes
from medprompt_dspy.support.limits import require_count
from medprompt_dspy.support.pictures import pictures_in
from medprompt_dspy.support.programs import Wrapper, find
from medprompt_dspy.voting.fields import VOTE_FIELDS
from medprompt_dspy.voting.prediction import LEAST_SHOWN, VotePrediction

_DETAILS = {"ballots", "demos", "stopped_early", "trajectory", "logprobs"}
_AT_ONCE = 1_000  # Items, or as many for each eight threads. The runner keeps each one's record until all are done.
# What a folder notes of an item: all its replies are stored, it failed, or the pool has gone on without its answer.
_ANSWERED, _FAILED, _PASSED_OVER = "answered", "failed", "passed over"


def predict(
    program: dspy.Module,
    items: Any,
    *,
    out: str | Path | None = None,
    agreement: float | None = None,
    probability: float = 0.95,
    embedder: EmbedderLike = None,
    seed: int = 0,
    details: bool = False,
    num_threads: int = 8,
    max_cost: float | None = None,
    batch: bool = False,
    progress: bool = True,
) -> Predictions:
    """Run `program` on items that have no labels. One that fails is marked, and the rest go on.

    If the run is stopped, as by `max_cost`, the error's `predictions` and the folder hold what was finished.

    Args:
        program: Any DSPy program.
        items: Examples, dicts, a DataFrame or a file, with columns named as the program's inputs.
        out: A folder for `answers.csv` and the replies. Running again resumes it.
        agreement: Let the pool of the program's answers answer where it can, so that with `probability`, at least
            this share of all the answers are those that the program would have given. The outputs must be labels.
        embedder: Gives the pool its vectors, as in `KNNDemos`. By default it is the program's, if that has one.
        seed: Decides which items the program is asked about.
        details: Keep each prediction's ballots and demos, which take much more memory than its answer.
        num_threads, max_cost, batch, progress: As in `evaluate`.

    Example:
        >>> answers = mp.predict(program, "notes.csv", agreement=0.95, out="runs/notes", max_cost=20)
        >>> answers[0].intent, answers.to_pandas()
    """
    table, wanted = Items.read(items, program), dict[str, Any]()
    embedding = Embedding(embedder or getattr(program, "embedder", None)) if agreement is not None else None
    if agreement is not None and embedding:
        if not (0 < agreement < 1 and 0.5 <= probability < 1):
            raise ValueError(
                f"agreement must be between 0 and 1, and probability from 0.5 to 1, not {agreement} and {probability}."
            )
        require_count("seed", seed, 0, 2**32)
        _require_countable(program, table)
        # Another draw in the same folder would be a second try at passing the test.
        wanted = {"agreement": agreement, "probability": probability, "seed": seed, "embedder": embedding.name}
    first = Job(program, table.sample([next(at for at in range(len(table.inputs)) if at not in table.problems)]))
    with paid_run(num_threads, max_cost, batch, progress) as run, ExitStack() as stack:
        check(first, run)
        folder = stack.enter_context(opened(out, "table of answers", first.settings | wanted))
        archive = stack.enter_context(folder.archive()) if folder else None
        sheet = _Sheet(program, table, run, folder, archive, details)
        try:
            sheet.resume()
            if agreement is not None and embedding:
                sheet.ask_the_pool(embedding, agreement, probability, seed)
            sheet.ask(range(len(table.inputs)), "Answering")
        except BaseException as error:
            error.predictions = sheet.handed_in(is_finished=False)  # type: ignore[attr-defined]
            raise
        return sheet.handed_in(is_finished=True)


class _Sheet:
    """The answers so far. It has the runner answer a few items at a time, and keeps only their outputs."""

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
        self._promise: Promise | None = None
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

    def ask_the_pool(self, embedding: Embedding, agreement: float, probability: float, seed: int) -> None:
        """Ask the program about as many items as it takes, and fill in the pool's answers to others."""
        usable, vectors = self._embedded(embedding)
        not_counted = {*self._added, "reasoning", "answered_by"}
        kinds, numbers = list[dict[str, Any]](), dict[Hashable, int]()

        def number_of(place: int) -> int:
            outputs = {} if place in self._noted[_PASSED_OVER] else self._outputs[place] or {}
            counted = {name: value for name, value in outputs.items() if name not in not_counted}
            if not counted:
                # Were its answer to come on a later run, another sample would be drawn and paid for.
                self._note(_PASSED_OVER, place)
                return NO_ANSWER
            if (key := _identity(counted)) not in numbers:
                numbers[key] = len(kinds)
                kinds.append(counted)
            return numbers[key]

        def ask(items: np.ndarray, label: str) -> np.ndarray:
            places = usable[items].tolist()
            self.ask((place for place in places if place not in self._noted[_PASSED_OVER]), label)
            return np.array([*map(number_of, places)], int)

        copies = self._items.copies
        rows = int(copies.sum() - copies[list(self._items.problems)].sum())
        allowed = math.floor(rows * (1 - Fraction(str(agreement))))
        guesses, sample = delegate(vectors, copies[usable], ask, allowed=allowed, probability=probability, seed=seed)
        theirs = ask(sample, "Testing")
        sampled, changed = (
            Counter(theirs),
            Counter(theirs[(guesses[sample] != NO_ANSWER) & (guesses[sample] != theirs)]),
        )
        labels = {_name_of(kind): LabelCheck(sampled[number], changed[number]) for number, kind in enumerate(kinds)}
        self._promise = Promise(agreement, probability, allowed, labels)
        sampled_places = set(usable[sample].tolist())
        by_pool = [kind | {"answered_by": "pool"} for kind in kinds]
        for place, guess in zip(usable.tolist(), guesses.tolist(), strict=True):
            if guess != NO_ANSWER and not (self._outputs[place] or place in self._failures or place in sampled_places):
                self._outputs[place] = _fitted(by_pool[guess], self._items.inputs[place])
                self._run.expect(-bool(self._outputs[place]))

    def _embedded(self, embedding: Embedding) -> tuple[np.ndarray, np.ndarray]:
        """The items that the embedder can read, and their vectors. The program answers any others."""
        if embedding.is_hosted:
            self._run.budget.require_price(embedder_route(embedding.embedder))
        texts, unreadable = {}, None
        for place, inputs in enumerate(self._items.inputs):
            try:
                if place not in self._items.problems:
                    embedding.require_readable([text := search_text(inputs)])
                    texts[place] = text
            except EmbedderError as error:
                unreadable = error
        if unreadable and len(texts) < len(self._items.inputs) / 2:
            raise unreadable
        with spending_as(self._run):
            return np.array(list(texts)), embedding(list(texts.values()), progress=self._run.progress)

    def handed_in(self, *, is_finished: bool) -> Predictions:
        # After Ctrl-C, calls that were in flight still add to ours.
        outputs, failures = list(self._outputs), dict(self._failures)
        result = Predictions(self._items, outputs, failures, self._run.spent, self._promise, self._added & _DETAILS)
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


def _identity(outputs: Mapping[str, Any]) -> Hashable:
    return frozenset((name, as_text(value)) for name, value in outputs.items())


def _name_of(outputs: Mapping[str, Any]) -> str:
    if len(outputs) == 1:
        return as_text(*outputs.values())
    return ", ".join(f"{name}: {as_text(value)}" for name, value in outputs.items())


def _fitted(outputs: dict[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any] | None:
    """A letter gets this item's own option as its `choice`, and is no answer if the item has too few."""
    if not (options_in(inputs) and "answer" in outputs):
        return outputs
    kind = kind_of(inputs, outputs["answer"])
    if kind.read(outputs["answer"]) != outputs["answer"]:
        return None
    return outputs | {"choice": kind.meaning(outputs["answer"])}


def _require_countable(program: dspy.Module, items: Items) -> None:
    """Of a program with code of its own, only a step that could give its answer can be looked for."""
    if any(pictures_in(list(inputs.values())) for inputs in items.inputs):
        raise ValueError("agreement compares items by their text, and these have pictures. Leave it out.")
    uncounted = [
        [
            name
            for name in answer_fields(signature)
            if not (labels_of(signature.output_fields[name]) or (name == "answer" and is_multiple_choice(signature)))
        ]
        for signature in (predictor.signature for predictor in program.predictors())
    ]
    if uncounted and (all if runs_own_code(program) else any)(uncounted):
        name = next(filter(None, reversed(uncounted)))[0]
        raise ValueError(
            f"agreement needs answers that can be counted, and the output {name!r} may be anything. Give it a type "
            "that lists its labels, such as a Literal, an Enum or bool, or leave agreement out."
        )

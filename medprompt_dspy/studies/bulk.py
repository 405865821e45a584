"""`predict`: any program over items that have no labels, with the pool answering where it safely can."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from fractions import Fraction
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import dspy
import numpy as np

from medprompt_dspy.answers.identity import as_text, search_text
from medprompt_dspy.answers.kinds import kind_of
from medprompt_dspy.answers.labels import labels_of
from medprompt_dspy.answers.options import options_in
from medprompt_dspy.answers.signature import answer_fields, is_multiple_choice
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.run import Run
from medprompt_dspy.errors import EmbedderError
from medprompt_dspy.prompts.description import runs_own_code
from medprompt_dspy.retrieval.embedders import embedder_route
from medprompt_dspy.retrieval.embedding import EmbedderLike, Embedding
from medprompt_dspy.runs.folder import opened
from medprompt_dspy.runs.items import Items
from medprompt_dspy.runs.jobs import Job
from medprompt_dspy.runs.runner import check
from medprompt_dspy.studies.agreement import NO_ANSWER, delegate
from medprompt_dspy.studies.predictions import LabelCheck, Predictions, Promise
from medprompt_dspy.studies.sheet import Sheet
from medprompt_dspy.support.limits import require_count
from medprompt_dspy.support.pictures import pictures_in


class _Vectors(NamedTuple):
    """The items that the embedder can read, and their vectors. The program answers any others."""

    places: np.ndarray
    vectors: np.ndarray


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
        sheet = Sheet(program, table, run, folder, archive, details)
        try:
            sheet.resume()
            if agreement is not None and embedding:
                vectors = _embedded(table, embedding, run)
                sheet.promise = _ask_the_pool(sheet, table, vectors, agreement, probability, seed)
            sheet.ask(range(len(table.inputs)), "Answering")
        except BaseException as error:
            error.predictions = sheet.handed_in(is_finished=False)  # type: ignore[attr-defined]
            raise
        return sheet.handed_in(is_finished=True)


def _ask_the_pool(
    sheet: Sheet, items: Items, vectors: _Vectors, agreement: float, probability: float, seed: int
) -> Promise:
    """Ask the program about as many items as it takes, and fill in the pool's answers to others."""
    answers, numbers = list[dict[str, Any]](), dict[Hashable, int]()

    def number_of(outputs: dict[str, Any]) -> int:
        if not outputs:
            return NO_ANSWER
        number = numbers.setdefault(frozenset((name, as_text(value)) for name, value in outputs.items()), len(answers))
        if number == len(answers):
            answers.append(outputs)
        return number

    def ask(some: np.ndarray, label: str) -> np.ndarray:
        places = vectors.places[some].tolist()
        sheet.ask(filterfalse(sheet.is_passed_over, places), label)
        return np.array([number_of(sheet.counted(place)) for place in places], int)

    copies = items.copies
    allowed = math.floor(int(copies.sum() - copies[list(items.problems)].sum()) * (1 - Fraction(str(agreement))))
    guesses, sample = delegate(
        vectors.vectors, copies[vectors.places], ask, allowed=allowed, probability=probability, seed=seed
    )
    theirs, ours = ask(sample, "Testing"), guesses[sample]
    sampled, changed = Counter(theirs), Counter(theirs[(ours != NO_ANSWER) & (ours != theirs)])
    by_pool = [outputs | {"answered_by": "pool"} for outputs in answers]
    for place, guess in zip(vectors.places.tolist(), guesses.tolist(), strict=True):
        if guess != NO_ANSWER and (fitted := _fitted(by_pool[guess], items.inputs[place])):
            sheet.fill(place, fitted)
    labels = {_name_of(outputs): LabelCheck(sampled[at], changed[at]) for at, outputs in enumerate(answers)}
    return Promise(agreement, probability, allowed, labels)


def _embedded(items: Items, embedding: Embedding, run: Run) -> _Vectors:
    if embedding.is_hosted:
        run.budget.require_price(embedder_route(embedding.embedder))
    texts, unreadable = {}, None
    for place, inputs in enumerate(items.inputs):
        try:
            if place not in items.problems:
                embedding.require_readable([text := search_text(inputs)])
                texts[place] = text
        except EmbedderError as error:
            unreadable = error
    if unreadable and len(texts) < len(items.inputs) / 2:
        raise unreadable
    return _Vectors(np.array(list(texts)), embedding(list(texts.values()), progress=run.progress))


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

"""The paid part of filling a pool: its vectors, and the demos that some inputs need or all of them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, zip_longest
from typing import Any, NamedTuple

import dspy
import numpy as np

from medprompt_dspy.answers.identity import headline, stem_key
from medprompt_dspy.bootstrap.candidates import example_of
from medprompt_dspy.bootstrap.writer import DemoWriter, PoolWriter
from medprompt_dspy.calls.context import ARCHIVE
from medprompt_dspy.calls.replies import Archive
from medprompt_dspy.calls.run import Run
from medprompt_dspy.errors import PoolError
from medprompt_dspy.metric import correct
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.retrieval.lookup import walk
from medprompt_dspy.retrieval.pool import Entry
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.programs import find
from medprompt_dspy.support.text import shorten

_SPARES_A_BATCH_ROUND = 2

Failures = dict[str, Exception]


class Query(NamedTuple):
    inputs: dict[str, Any]
    hidden: frozenset[str] = frozenset()


class Need(NamedTuple):
    """The inputs that a program is about to get, and the folder's archive for the replies that write their demos."""

    program: dspy.Module
    queries: Sequence[Query]
    archive: Archive | None = None


class Wanted(NamedTuple):
    """A pool's entries that are to be tried."""

    knn: KNNDemos
    entries: Sequence[Entry]
    writer: Any
    archive: Archive | None = None


def embed_pools(programs: Iterable[dspy.Module], *, progress: bool) -> None:
    """Give vectors to the pools that have none yet. Pools of the same questions share them."""
    embedded: dict[tuple[Embedding, str], np.ndarray] = {}
    for knn in (knn for program in programs for knn in find(program, KNNDemos).values()):
        if not knn.pool.is_embedded:
            identity, texts = knn.embedding.identity(), knn.pool_texts()
            if (key := (knn.embedding, digest(texts))) not in embedded:
                embedded[key] = knn.embedding(texts, progress=progress)
            knn.pool = replace(knn.pool, vectors=embedded[key], embedder=identity)


def try_entries(wanted: Sequence[Wanted], run: Run) -> Failures:
    """Put the outcomes in their pools, however the run ends. An entry whose call keeps failing is marked so."""
    jobs = [(want, entry) for want in wanted for entry in want.entries]
    tried: dict[KNNDemos, dict[str, Entry]] = {want.knn: {} for want in wanted}
    failed: dict[KNNDemos, dict[str, Entry]] = {want.knn: {} for want in wanted}
    failures: Failures = {}
    try:
        run.expect(len(jobs))
        for ((knn, *_), entry), outcome in run.map(_write, jobs, "Compiling"):
            if isinstance(outcome, dspy.LMError):
                outcome.add_note(f"Training question {entry.id}: {shorten(headline(entry.inputs))}")
                failures[entry.id], failed[knn][entry.id] = outcome, replace(entry, status="failed")
                continue
            if isinstance(outcome, Exception):
                raise outcome
            if knn.pool.on_demand and outcome.inputs != entry.inputs:
                raise ValueError(
                    "for_inputs needs each KNNDemos to get the student's own inputs, and this student changes them. "
                    "Compile without for_inputs, or compile that part alone."
                )
            tried[knn][entry.id] = outcome
    finally:
        for knn, outcomes in tried.items():
            knn.pool = knn.pool.updated(outcomes)
    for knn, outcomes in failed.items():
        knn.pool = knn.pool.updated(outcomes)
    return failures


def _write(job: tuple[Wanted, Entry]) -> Entry:
    want, entry = job
    with dspy.context(**ARCHIVE.to(want.archive or ARCHIVE.get())):
        return want.writer(entry)


def extend(needs: Sequence[Need], run: Run) -> Failures:
    """Walk each query's neighbours until k are verified. Several programs share the rounds of a batch run."""
    failures: Failures = {}
    for wanted in zip_longest(*(_rounds(need, run, failures) for need in needs)):
        failures.update(try_entries([want for want in wanted if want], run))
    return failures


def _rounds(need: Need, run: Run, failures: Failures) -> Iterator[Wanted]:
    """What to try next, which the caller tries before it asks again."""
    program, queries, archive = need
    for name, knn in find(program, KNNDemos).items():
        if not (knn.k and knn.pool.has_untried and queries):
            continue
        vectors = knn.embedding([knn.search_text(query.inputs) for query in queries], progress=run.progress)
        waiting = [
            (vector, {stem_key(query.inputs), *query.hidden}) for vector, query in zip(vectors, queries, strict=True)
        ]
        for round_number in count():
            needed: dict[str, Entry] = {}
            unsatisfied = []
            for vector, hidden in waiting:
                if untried := walk(knn.pool, vector, knn.k, hidden).untried:
                    if run.batch and round_number:
                        # A round can take a day, so later ones try a few spares.
                        untried = walk(knn.pool, vector, knn.k + _SPARES_A_BATCH_ROUND, hidden).untried
                    needed.update((neighbour.entry.id, neighbour.entry) for neighbour in untried)
                    unsatisfied.append((vector, hidden))
            if not needed:
                break
            yield Wanted(knn, list(needed.values()), _writer_of(program, name, knn), archive)
            waiting = unsatisfied
        require_demos(knn, failures)


def write_all(program: dspy.Module, names: Collection[str], run: Run) -> None:
    """Try every untried entry in the pools of these names, so that they have demos for any input."""
    for name, knn in find(program, KNNDemos).items():
        if name in names and knn.pool.has_untried:
            untried = [entry for entry in knn.pool.entries if entry.status == "untried"]
            require_demos(knn, try_entries([Wanted(knn, untried, _writer_of(program, name, knn))], run))


def keep_writers(program: dspy.Module) -> None:
    """Have loaded pools go on growing as this program would write them, whatever is changed in it later."""
    for name, knn in find(program, KNNDemos).items():
        if knn.k and knn.pool.has_untried and not knn.pool.writer:
            knn.pool = replace(knn.pool, writer=_writer_of(program, name, knn))


def require_demos(knn: KNNDemos, failures: Failures) -> None:
    if not knn.pool and not knn.pool.has_untried:
        for error in failures.values():
            raise error
        report, advice = knn.pool.report, "Check the labels, or try more attempts or a teacher."
        if report.unreadable > report.wrong:
            reply = next(entry.reply for entry in knn.pool.entries if entry.status == "unreadable")
            advice = f"If the replies are cut off, raise max_tokens. One ended with {reply[-100:]!r}."
        raise PoolError(f"No demo was kept ({report}). {advice}")


def _writer_of(program: dspy.Module, name: str, knn: KNNDemos) -> Any:
    """A saved pool names no route to a model, so it grows only with the caller's, if that would write the same."""
    if knn.pool.writer:
        return knn.pool.writer
    recipe = knn.pool.recipe
    examples = {entry.id: example_of(entry) for entry in knn.pool.entries if entry.status == "untried"}
    writer = DemoWriter(program, None, correct, recipe["attempts"], recipe["min_correct"], recipe["seed"], examples)
    if recipe not in (writer.recipe, writer.format1_recipe):
        raise PoolError(
            f"The pool needs more demos, but was compiled by {recipe['model']} with another model, metric, teacher or "
            "prompt than this program has. Compile this program again as before, with these inputs in for_inputs."
        )
    return PoolWriter(writer, name)

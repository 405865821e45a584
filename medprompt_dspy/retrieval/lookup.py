"""One input's nearest demos."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import dspy
import numpy as np

from medprompt_dspy.answers.identity import stem_key
from medprompt_dspy.calls.context import note
from medprompt_dspy.errors import EmbedderError
from medprompt_dspy.retrieval.pool import Entry, Pool
from medprompt_dspy.support.pictures import as_images, pictures_in

_THREADS_PAY_FROM = 4_000_000
_ROUNDING = 1e-5
_one_product_at_a_time = threading.Lock()


@dataclass
class Neighbour:
    entry: Entry
    similarity: float
    slot: str = ""  # The predictor whose demo it is.

    @cached_property
    def example(self) -> dspy.Example:
        entry, slot = self.entry, self.slot
        demo = entry.demos.get(slot) or {**entry.inputs, **entry.labels, "status": entry.status}
        # Printed as plain data, a picture would fill the screen.
        pictures = {name: as_images(value) for name, value in demo.items() if name != "options" and pictures_in(value)}
        return dspy.Example({"id": entry.id, "similarity": self.similarity, "predictor": slot, **demo, **pictures})


class Walk(NamedTuple):
    """What lies nearest an input, down to its k-th demo if every untried entry turns out well."""

    demos: dict[str, list[Neighbour]]  # By predictor, nearest first.
    untried: list[Neighbour]
    passed: list[Entry]  # Every entry met, hidden ones included.


def walk(pool: Pool, query: np.ndarray, k: int, hidden: Iterable[str]) -> Walk:
    if len(query) != pool.vectors.shape[1]:
        raise EmbedderError(f"The embedder returned {len(query)} dimensions, and the pool has {pool.vectors.shape[1]}.")
    found, hidden = Walk({slot: [] for slot in pool.slots}, [], []), set(hidden)
    for row, similarity in ranked(pool.vectors, query):
        entry = pool.entries[row]
        found.passed.append(entry)
        if entry.status not in ("kept", "untried") or stem_key(entry.inputs) in hidden:
            continue
        if entry.status == "untried":
            found.untried.append(Neighbour(entry, similarity))
        for slot in entry.demos:
            if len(found.demos[slot]) < k:
                found.demos[slot].append(Neighbour(entry, similarity, slot))
        if min(map(len, found.demos.values()), default=0) + len(found.untried) >= k:
            break
    return found


class Sent(NamedTuple):
    """The demos that one predictor call carried, nearest last."""

    lookup: Lookup
    slot: str
    neighbours: list[Neighbour]


class Lookup:
    """Supplies the predictors of every ballot of one question, and shrinks for all of them if a prompt overflows."""

    def __init__(self, owner: dspy.Module, inputs: dict[str, Any], k: int, found: Walk) -> None:
        self.owner, self.inputs, self.k, self.found = owner, inputs, k, found
        self._room = {slot: len(neighbours) for slot, neighbours in found.demos.items()}
        self._lock = threading.Lock()

    def _nearest_last(self, slot: str, count: int) -> list[Neighbour]:
        return self.found.demos.get(slot, [])[:count][::-1]

    def demos_for(self, slot: str) -> list[dict[str, Any]]:
        return [neighbour.entry.demos[slot] for neighbour in self._nearest_last(slot, self._room.get(slot, 0))]

    def drop_farthest(self, slot: str, tried: int) -> bool:
        if tried <= 1:
            return False
        with self._lock:
            self._room[slot] = min(self._room[slot], tried - 1)
        return True

    def note_sent(self, slot: str, count: int) -> None:
        note(Sent(self, slot, self._nearest_last(slot, count)))


def last_sent(events: Iterable[Sent]) -> list[Sent]:
    """What each predictor's last call carried."""
    return list({(id(sent.lookup.owner), sent.slot): sent for sent in events}.values())


def demos_sent(events: Iterable[Sent]) -> list[dspy.Example]:
    return [neighbour.example for sent in last_sent(events) for neighbour in sent.neighbours]


def ranked(vectors: np.ndarray, query: np.ndarray) -> Iterator[tuple[int, float]]:
    """Yield (row, cosine), nearest first. Ties go to the earlier row."""
    if vectors.size < _THREADS_PAY_FROM:
        # A matrix product would wake BLAS's threads, which then spin while the ballots are out.
        scores = np.vecdot(vectors, query)
    else:
        with _one_product_at_a_time:
            scores = vectors @ query
    window, done = 32, 0
    while done < len(scores):
        floor = np.partition(scores, -window)[-window] if window < len(scores) else -np.inf
        rows = np.flatnonzero(scores >= floor)
        # A product rounds each row differently; scoring the shortlist row by row makes equal vectors tie.
        exact = np.vecdot(vectors[rows], query)
        for place in np.argsort(-exact, kind="stable")[done:].tolist():
            if exact[place] <= floor + _ROUNDING:
                break
            done += 1
            yield int(rows[place]), float(exact[place])
        window *= 4

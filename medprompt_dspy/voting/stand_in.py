"""A voter that calls no model. It predicts a program's answers from those that it gave to items with near vectors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_SHARPNESS = 1.5  # How fast an answer's say fades with distance.
_RIDGE = 0.1
_SHRINKAGE = 2.0  # Keeps the spread of a few answers from being taken for the truth.
_NEIGHBOURS, _NEIGHBOURS_SAY = 7, 0.7  # An item is one of its own.
_MOST_ANSWERS = 256  # Rarer ones are never guessed.
_BLOCK = 1_024  # Items at a time, so that memory doesn't grow with their square.
_MOST_PAIRS, _SMALLEST_PART = 2**28, 4_096  # With more pairs of items, neighbours are sought only within parts.
_CLUSTERING_PASSES = 4


class Guesses(NamedTuple):
    """For each item, the likeliest answer and its lead over the next."""

    answers: np.ndarray
    margins: np.ndarray


class StandIn:
    """Kernel ridge regression, after playing down the directions in which items differ and their answers don't.

    Each item's scores then lean towards those of its nearest neighbours, answered or not.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        self._vectors, self._centre = vectors, vectors.mean(0)
        self._neighbours = np.empty((len(vectors), min(_NEIGHBOURS, len(vectors))), np.int32)
        self._find_neighbours(np.arange(len(vectors)), max(_MOST_PAIRS // len(vectors), _SMALLEST_PART))

    def guess(self, known: np.ndarray, answers: np.ndarray) -> Guesses:
        """For every item. A `known` one, whose answer is given, is guessed as if it had been left out."""
        from scipy import linalg

        kinds, counts = np.unique(answers, return_counts=True)
        kinds = kinds[np.argsort(-counts, kind="stable")[:_MOST_ANSWERS]]
        # The last column stands for any other answer.
        marks = np.column_stack([answers[:, None] == kinds, ~np.isin(answers, kinds)]).astype(np.float32)
        own = self._vectors[known]
        axes = _axes(own - marks @ ((marks.T @ own) / np.maximum(marks.sum(0), 1)[:, None]))
        placed = _unit((own - self._centre) @ axes)

        def likeness(vectors: np.ndarray) -> np.ndarray:
            return np.exp(_SHARPNESS * (_unit((vectors - self._centre) @ axes) @ placed.T - 1))

        inverse = linalg.inv(likeness(own) + _RIDGE * np.eye(len(own), dtype=np.float32), assume_a="pos")
        weights = inverse @ marks
        scores = np.concatenate([likeness(block) @ weights for block in _blocks(self._vectors)])
        scores[known] = marks
        scores += _NEIGHBOURS_SAY * np.concatenate([scores[block].mean(1) for block in _blocks(self._neighbours)])
        scores[known] = (1 + _NEIGHBOURS_SAY) * (marks - weights / inverse.diagonal()[:, None])

        rows, best = np.arange(len(scores)), scores[:, :-1].argmax(1)
        top, scores[rows, best] = scores[rows, best], -np.inf
        return Guesses(kinds[best], top - scores.max(1))

    def _find_neighbours(self, items: np.ndarray, most: int) -> None:
        if len(items) > most:
            some = self._vectors[items[:: len(items) // _BLOCK]]
            widest = np.linalg.eigh(np.atleast_2d(np.cov(some.T))).eigenvectors[:, -1].astype(np.float32)
            along = np.concatenate([self._vectors[block] @ widest for block in _blocks(items)])
            for half in np.array_split(items[along.argsort()], 2):
                self._find_neighbours(half, most)
            return
        placed, count = _unit(self._vectors[items] - self._centre), self._neighbours.shape[1]
        nearest = (np.argpartition(block @ placed.T, -count)[:, -count:] for block in _blocks(placed))
        self._neighbours[items] = np.concatenate([items[block] for block in nearest])


def spread_out(vectors: np.ndarray, items: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `count` of the items, each typical of a cluster. Near copies would teach the same thing twice."""
    own = vectors[items]
    centres = own[rng.choice(len(own), min(count, len(own)), replace=False)]
    for _ in range(_CLUSTERING_PASSES):
        np.add.at(centres, (own @ centres.T).argmax(1), own)
        centres = _unit(centres)
    return items[np.unique((centres @ own.T).argmax(1))]


def _axes(residuals: np.ndarray) -> np.ndarray:
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    return directions / np.sqrt(variances.clip(0) + _SHRINKAGE * variances.mean() + np.float32(1e-6))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _blocks(items: np.ndarray) -> Iterator[np.ndarray]:
    return (items[start : start + _BLOCK] for start in range(0, len(items), _BLOCK))

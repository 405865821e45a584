"""A voter that calls no model. It predicts a program's answers from those that it gave to items with near vectors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_SHARPNESS = 1.5  # How fast an answer's say fades with distance.
_RIDGE = 0.1
_SHRINKAGE = 2.0  # Keeps the spread of a few answers from being taken for the truth.
_BLOCK = 2_048  # Items at a time, so that memory doesn't grow with their number.
_CLUSTERING_PASSES = 4


class Guesses(NamedTuple):
    """For each item, the likeliest answer and its lead over the next."""

    answers: np.ndarray
    margins: np.ndarray


class StandIn:
    """Kernel ridge regression, after playing down the directions in which items differ and their answers don't.

    Attributes:
        held_out: Its guess for each known item if that one had been left out.
    """

    def __init__(self, vectors: np.ndarray, answers: np.ndarray) -> None:
        from scipy import linalg

        self._answers, columns = np.unique(answers, return_inverse=True)
        # A spare column stands for any other answer, so that there is always a runner-up.
        marks = np.eye(len(self._answers) + 1, dtype=np.float32)[columns]
        self._centre = vectors.mean(0)
        self._axes = _axes(vectors - ((marks.T @ vectors) / np.maximum(marks.sum(0), 1)[:, None])[columns])
        self._known = self._placed(vectors)
        likeness = self._likeness(self._known) + _RIDGE * np.eye(len(vectors), dtype=np.float32)
        inverse = linalg.inv(likeness, assume_a="pos", overwrite_a=True)
        self._weights = inverse @ marks
        self.held_out = self._ranked(marks - self._weights / inverse.diagonal()[:, None])

    def guess(self, vectors: np.ndarray, items: np.ndarray) -> Guesses:
        scores = (self._likeness(self._placed(vectors[block])) @ self._weights for block in _blocks(items))
        return Guesses(*map(np.concatenate, zip(*map(self._ranked, scores), strict=True)))

    def _placed(self, vectors: np.ndarray) -> np.ndarray:
        return _unit((vectors - self._centre) @ self._axes)

    def _likeness(self, placed: np.ndarray) -> np.ndarray:
        return np.exp(_SHARPNESS * (placed @ self._known.T - 1))

    def _ranked(self, scores: np.ndarray) -> Guesses:
        second, first = np.partition(scores, -2)[:, -2:].T
        return Guesses(self._answers[scores[:, :-1].argmax(1)], first - second)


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

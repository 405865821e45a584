"""Rows in order of similarity, found only as far as they are read."""

import threading
from collections.abc import Iterator

import numpy as np

_THREADS_PAY_FROM = 4_000_000
_ROUNDING = 1e-5
_one_product_at_a_time = threading.Lock()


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

"""Texts to unit vectors, through whichever embedder the user gave."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import diskcache
import dspy
import numpy as np
from tqdm import tqdm

from medprompt_dspy.calls.context import RUN
from medprompt_dspy.calls.replies import unwritable
from medprompt_dspy.concurrency import on_disk_thread
from medprompt_dspy.errors import EmbedderError
from medprompt_dspy.retrieval.embedders import PREFIX, MiniLM, SentenceModel, embed_hosted
from medprompt_dspy.support.digests import digest, name_of
from medprompt_dspy.support.files import cache_folder
from medprompt_dspy.support.text import shorten

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_PROBE = "Which drug reverses heparin? Sphinx of black quartz, judge my vow: 0123456789."
_MULTILINGUAL = "local/sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_CHUNK = 200
_loading = threading.Lock()

type EmbedderLike = dspy.Embedder | str | Callable[[list[str]], Any] | None


_load_minilm = cache(MiniLM)


def _default_model() -> MiniLM:
    with _loading:
        return _load_minilm(DEFAULT_MODEL)


@cache
def _disk(folder: Path) -> diskcache.Cache:
    return diskcache.Cache(folder / "embeddings", size_limit=2**34)


def _keep(disk: Callable[[], diskcache.Cache], vectors: dict[str, bytes]) -> None:
    try:
        with disk().transact(retry=True):
            for key, vector in vectors.items():
                disk()[key] = vector
    except (OSError, sqlite3.Error) as error:
        raise unwritable() from error


class Embedding:
    """Checks and normalizes an embedder's vectors. Those of a named model are cached on disk by text.

    Attributes:
        is_hosted: Whether texts go to a provider, and so may be priced.
    """

    def __init__(self, embedder: EmbedderLike) -> None:
        if isinstance(embedder, str):
            embedder = None if embedder == DEFAULT_MODEL else dspy.Embedder(embedder, max_retries=6)
        if embedder is not None and not callable(embedder):
            raise TypeError(f"embedder must be a dspy.Embedder, a model's name or a callable, not {embedder!r}.")
        model = embedder.model if isinstance(embedder, dspy.Embedder) else embedder or DEFAULT_MODEL
        options = getattr(embedder, "default_kwargs", {})
        self._is_named = isinstance(model, str)
        local = (
            SentenceModel(model.removeprefix(PREFIX)) if isinstance(model, str) and model.startswith(PREFIX) else None
        )
        self.embedder: Any = local or embedder
        self.is_hosted = self._is_named and isinstance(self.embedder, dspy.Embedder)
        self._revision = local.revision if local else None
        self.name = model.removeprefix("openai/") if isinstance(model, str) else f"the callable {name_of(model)}"
        self.name += f" ({options['dimensions']} dimensions)" if options.get("dimensions") else ""
        self._identity: dict[str, Any] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def identity(self) -> dict[str, Any]:
        """A named model is known by its name, and a callable or a folder by its vector for a fixed text."""
        if self._identity is None:
            by_name = self._is_named and not self._revision
            probe = None if by_name else self._compute([_PROBE], allow_zeros=True)[0].tolist()
            self._identity = {"name": self.name, "probe": probe}
        return self._identity

    def is_same_as(self, other: dict[str, Any]) -> bool:
        mine, theirs = self.identity()["probe"], other["probe"]
        if mine is None or theirs is None:
            return mine is theirs and self.name == other["name"]
        return len(mine) == len(theirs) and bool(np.linalg.norm(np.subtract(mine, theirs)) < 0.02)

    def require_same_as(self, other: dict[str, Any]) -> None:
        if not self.is_same_as(other):
            differ = " (whose vectors differ)" if self.name == other["name"] else ""
            raise EmbedderError(
                f"The pool was built with {other['name']}, but this program embeds with {self.name}{differ}. "
                "Pass the pool's embedder, or compile again."
            )

    def require_readable(self, texts: Iterable[str]) -> None:
        """Only a model in this process shows its vocabulary."""
        if self.embedder is not None and not isinstance(self.embedder, SentenceModel):
            return
        for text in texts:
            is_mostly_ascii = len(text.encode("ascii", "ignore")) >= 0.9 * len(text)
            if not (is_mostly_ascii or (self.embedder or _default_model()).can_read(text)):
                raise EmbedderError(
                    f"{self.name} can't read {shorten(text, 60)!r}, so its nearest demos would be arbitrary. Name a "
                    f"multilingual embedder, such as {_MULTILINGUAL}, or do without demos with k=0."
                )

    def __call__(self, texts: Sequence[str], *, progress: bool = False) -> np.ndarray:
        self.require_readable(texts)
        starts = range(0, len(texts), _CHUNK)
        if progress:
            starts = tqdm(starts, desc="Embedding", unit="q", unit_scale=_CHUNK, delay=1)
        chunks = [self._cached(list(texts[start : start + _CHUNK])) for start in starts]
        if len({chunk.shape[1] for chunk in chunks}) > 1:
            raise EmbedderError(f"{self.name} returned vectors of different lengths.")
        return np.concatenate(chunks) if chunks else np.zeros((0, 0), np.float32)

    def _cached(self, texts: list[str]) -> np.ndarray:
        folder, run = cache_folder(), RUN.get()
        if not self._is_named:
            return self._compute(texts)
        disk, source = folder and partial(_disk, folder), self._source()
        keys, memory = [digest(self.name, source, text) for text in texts], run.vectors if run else {}
        stored: list[Any] = (
            on_disk_thread(lambda: [disk().get(key, retry=True) for key in keys]) if disk else [*map(memory.get, keys)]
        )
        if missing := [place for place, vector in enumerate(stored) if vector is None]:
            for place, vector in zip(missing, self._compute([texts[place] for place in missing]), strict=True):
                stored[place] = vector.tobytes()
            new = {keys[place]: stored[place] for place in missing}
            if disk:
                on_disk_thread(_keep, disk, new)
            else:
                memory.update(new)
        return np.stack([np.frombuffer(vector, np.float32) for vector in stored])

    def _source(self) -> list[Any]:
        """What tells apart two models of one name: the server, or the state of the folder."""
        if not self.is_hosted:
            return [self._revision] if self._revision else []
        given = [self.embedder.default_kwargs.get(name) for name in ("api_base", "base_url", "azure_endpoint")]
        variables = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE")
        return given if any(given) else [os.environ.get(name) for name in variables]

    def _compute(self, texts: list[str], *, allow_zeros: bool = False) -> np.ndarray:
        if self.embedder is None:
            raw: Any = _default_model()(texts)
        elif self.is_hosted:
            raw = embed_hosted(self.embedder, texts)
        else:
            # DSPy's own cache knows a callable only by its source text, so two models could share vectors.
            raw = (
                self.embedder(texts, caching=False)
                if isinstance(self.embedder, dspy.Embedder)
                else self.embedder(texts)
            )
        try:
            vectors = np.asarray(raw, dtype=np.float32)
        except (TypeError, ValueError) as error:
            raise EmbedderError(
                f"{self.name} must return one vector of numbers a text, all one shape: {error}"
            ) from error
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size:
            raise EmbedderError(
                f"{self.name} returned the shape {vectors.shape} for {len(texts)} texts: expected one row each."
            )
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not np.isfinite(lengths).all():
            raise EmbedderError(f"{self.name} returned NaN or infinite values.")
        if not allow_zeros and not lengths.all():
            raise EmbedderError(f"{self.name} returned all zeros for {texts[int(lengths.argmin())][:60]!r}.")
        return vectors / np.where(lengths, lengths, 1)

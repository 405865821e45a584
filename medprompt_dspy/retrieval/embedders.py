"""The embedders that go by a name: the default, a local sentence model, and a hosted one."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import dspy
import numpy as np

from medprompt_dspy.calls.context import RUN
from medprompt_dspy.calls.faults import Fault, fault_of
from medprompt_dspy.calls.models import Route, explain
from medprompt_dspy.calls.prices import BYTES_PER_TOKEN, Usage, price_of
from medprompt_dspy.dspy_compat import hosted_embeddings
from medprompt_dspy.errors import EmbedderError
from medprompt_dspy.local.loading import LOADING, folder_revision, quiet_loading, require_extra
from medprompt_dspy.support.text import shorten

WINDOW = 254  # MiniLM was trained on 256 tokens, two of them its own markers.
PREFIX = "local/"
_busy = threading.Lock()  # The library changes its tokenizer's settings in every call.
_SHORTEST_SPLIT = 200


class MiniLM:
    """The default embedder, on ONNX."""

    def __init__(self, repository: str) -> None:
        import onnxruntime
        from huggingface_hub import snapshot_download
        from tokenizers import Tokenizer

        folder = Path(snapshot_download(repository, allow_patterns=["tokenizer.json", "onnx/model.onnx"]))
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._start, self._end = map(self._tokenizer.token_to_id, ("[CLS]", "[SEP]"))
        options = onnxruntime.SessionOptions()
        # One text a thread: nothing spins between calls, and a vector never depends on its batch.
        options.intra_op_num_threads = 1
        onnxruntime.disable_telemetry_events()
        self._session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options, ["CPUExecutionProvider"])

    def __call__(self, texts: list[str]) -> np.ndarray:
        if len(texts) == 1:
            return self._embed(texts[0])[None]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return np.stack(list(threads.map(self._embed, texts)))

    def can_read(self, text: str) -> bool:
        return _is_mostly_known(self._tokenizer, text)

    def _embed(self, text: str) -> np.ndarray:
        """The mean over every token. A long text is read in even windows, so its end counts like its start."""
        tokens = np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, dtype=np.int64)
        windows = np.array_split(tokens, max(1, -(-len(tokens) // WINDOW)))
        return np.concatenate([self._read(window) for window in windows]).mean(axis=0)

    def _read(self, window: np.ndarray) -> np.ndarray:
        ids = np.array([[self._start, *window.tolist(), self._end]], dtype=np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return self._session.run(None, feed)[0][0]


class SentenceModel:
    """Holds only the name, so that it pickles at no cost. The model loads on first use."""

    def __init__(self, name: str) -> None:
        require_extra("sentence_transformers")
        self.name, self.revision = name, folder_revision(name)

    def __call__(self, texts: list[str]) -> np.ndarray:
        """A long text's vector sums its windows' by their lengths, so its end counts like its start."""
        with LOADING:
            model = _load(self.name, self.revision)
        with _busy:
            by_text = [_windows(model, text) for text in texts]
            pieces = [piece for windows in by_text for piece, _ in windows]
            vectors = iter(model.encode(pieces, show_progress_bar=False))
        return np.stack([sum(next(vectors) * length for _, length in windows) for windows in by_text])

    def can_read(self, text: str) -> bool:
        with LOADING:
            tokenizer = _load(self.name, self.revision).tokenizer
        with _busy:
            return _is_mostly_known(getattr(tokenizer, "backend_tokenizer", tokenizer), text)


def _is_mostly_known(tokenizer: Any, text: str) -> bool:
    """Letters that a vocabulary lacks all become one token, so texts in such a script all get one vector."""
    if not (unknown := getattr(getattr(tokenizer, "model", None), "unk_token", None)):
        return True
    encoded = tokenizer.encode(text, add_special_tokens=False)
    spans = (span for token, span in zip(encoded.tokens, encoded.offsets, strict=True) if token == unknown)
    lost = "".join(text[start:end] for start, end in spans)
    return 2 * sum(map(str.isalpha, lost)) <= sum(map(str.isalpha, text))


@cache
def _load(name: str, revision: str | None) -> Any:
    from sentence_transformers import SentenceTransformer

    try:
        with quiet_loading():
            # In half precision a vector would move with its batch enough to change neighbours.
            return SentenceTransformer(name).float()
    except (OSError, ValueError) as error:
        raise EmbedderError(f"{PREFIX}{name} can't be loaded: {error}") from error


def _windows(model: Any, text: str) -> list[tuple[str, int]]:
    """The text, halved until the model would cut no piece short, with each piece's length in tokens."""
    if model.max_seq_length in (None, math.inf):
        return [(text, 1)]
    prompt = model.prompts.get(model.default_prompt_name, "")
    length = len(model.tokenizer.encode(prompt + text, verbose=False))
    if length <= model.max_seq_length or len(text) < 2:
        return [(text, length)]
    # Between words, in a script that has spaces.
    space = text.rfind(" ", len(text) // 3, len(text) // 2)
    cut = space if space > 0 else len(text) // 2
    return _windows(model, text[:cut]) + _windows(model, text[cut:])


def embedder_route(embedder: Any) -> Route:
    return Route(embedder.model, None, embedder.model, None)


def embedding_usage(embedder: Any, texts: list[str], tokens: int | None = None) -> Usage:
    """An embedder with no known price adds tokens but no dollars, and a run with a cap refuses it."""
    tokens = tokens or sum(len(text.encode()) for text in texts) // BYTES_PER_TOKEN
    price = price_of(embedder_route(embedder))
    return Usage(embedded_tokens=tokens, dollars=price.of(tokens) if price else 0.0)


def embed_hosted(embedder: dspy.Embedder, texts: list[str]) -> list[Any]:
    if len(texts) > embedder.batch_size:
        return embed_hosted(embedder, texts[: embedder.batch_size]) + embed_hosted(
            embedder, texts[embedder.batch_size :]
        )
    run = RUN.get()
    if run:
        run.budget.require_price(embedder_route(embedder))
        run.budget.require(embedding_usage(embedder, texts).dollars)
    try:
        vectors, tokens = hosted_embeddings(embedder, texts)
    except Exception as error:
        if fault_of(error) not in (Fault.OVERFLOW, Fault.FAILED, Fault.REFUSED):
            raise
        if len(texts) == 1 and len(texts[0]) < _SHORTEST_SPLIT:
            raise EmbedderError(f"{embedder.model} won't embed {shorten(texts[0])!r}: {explain(error)}") from error
        return _in_halves(embedder, texts)
    if run:
        run.budget.charge(embedding_usage(embedder, texts, tokens))
    return vectors


def _in_halves(embedder: dspy.Embedder, texts: list[str]) -> list[Any]:
    """A request has a limit on its tokens, and so has each text, whose halves are then averaged."""
    if len(texts) > 1:
        return embed_hosted(embedder, texts[: len(texts) // 2]) + embed_hosted(embedder, texts[len(texts) // 2 :])
    middle = len(texts[0]) // 2
    return [np.mean(embed_hosted(embedder, [texts[0][:middle], texts[0][middle:]]), axis=0)]

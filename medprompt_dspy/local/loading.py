"""Finding a model's files and loading them. Nothing here imports PyTorch until it has to."""

import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from medprompt_dspy.support.digests import digest

THOUGHT_MARKERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<unused94>": "<unused95>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
WEIGHTS = "model*.safetensors"
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.txt")
LOADING = threading.Lock()
"""Held while a model loads, as `transformers` changes PyTorch's global settings meanwhile."""


def require_extra(*modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise ImportError('Local models need the `local` extra: run pip install ".[local]" in the clone.')


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Hides the bars that `transformers` draws on this thread. Hold `LOADING` meanwhile."""
    import transformers

    loader = threading.current_thread()

    def bar(factory: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if threading.current_thread() is loader:
            return factory(*args, **options | {"disable": True})
        return hosts_hook(factory, args, options) if hosts_hook else factory(*args, **options)

    hosts_hook = transformers.logging.set_tqdm_hook(bar)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hosts_hook)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def folder_of(name: str, *more_files: str) -> str:
    """A chat model's folder, with its small files and `more_files` downloaded."""
    if Path(name).is_dir():
        return name
    from huggingface_hub import snapshot_download

    files, bar = [*_SMALL_FILES, *more_files], None if more_files else _NoBar
    return snapshot_download(name, allow_patterns=files, ignore_patterns="*/*", tqdm_class=bar)


def knows_of_thinking(name: str) -> bool:
    """Whether a chat model's template or special tokens have a marker of thinking."""
    files = (Path(folder_of(name), file) for file in ("chat_template.jinja", "tokenizer_config.json"))
    text = "".join(file.read_text(encoding="utf-8") for file in files if file.exists())
    return any(word in text for word in (*THOUGHT_MARKERS, "enable_thinking", "reasoning_effort"))


def folder_revision(name: str) -> str | None:
    """Changes when weights are trained again into the same folder. None for a name on the hub."""
    if not Path(name).is_dir():
        return None
    files = sorted(Path(name).iterdir())
    return digest([(file.name, file.stat().st_size, file.stat().st_mtime) for file in files])[:8]

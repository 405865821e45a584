"""What chat models and sentence models both need in order to load."""

import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from medprompt_dspy.support.digests import digest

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


def folder_revision(name: str) -> str | None:
    """Changes when weights are trained again into the same folder. None for a name on the hub."""
    if not Path(name).is_dir():
        return None
    files = sorted(Path(name).iterdir())
    return digest([(file.name, file.stat().st_size, file.stat().st_mtime) for file in files])[:8]

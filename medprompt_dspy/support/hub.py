"""Models from the Hugging Face hub."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def downloaded_once(load: Callable[..., T]) -> T:
    """Call a hub loader on the disk's copy, and use the network only if there is none."""
    try:
        return load(local_files_only=True)
    except OSError:
        return load(local_files_only=False)

"""Where things are kept, and writing them without risk to what is there."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dspy


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path that takes the place of `path` only once it is written whole."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.draft{path.suffix}")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def cache_folder() -> Path | None:
    """Our corner of DSPy's disk cache, so that `dspy.configure_cache` moves or disables both."""
    return Path(dspy.cache.disk_cache_dir) / "medprompt" if dspy.cache.enable_disk_cache else None

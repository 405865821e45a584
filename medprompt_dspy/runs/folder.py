"""A run's folder."""

import base64
import json
import os
import shutil
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import dspy
from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from pydantic_core import to_json

from medprompt_dspy.calls.replies import Archive
from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.retrieval.pool import Entry
from medprompt_dspy.runs.formats import migrated
from medprompt_dspy.runs.records import RECORD, Record
from medprompt_dspy.runs.samples import EYES_OFF
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.files import write_whole
from medprompt_dspy.support.outputs import FOLDER_FORMAT, MANIFEST, OutputFolder
from medprompt_dspy.support.pictures import DATA_URI, REFERENCE, packed, unpacked
from medprompt_dspy.support.programs import find


class PictureFiles(UserDict[str, str]):
    """Data URIs by name, for `packed` and `unpacked`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        for file in folder.glob("[!.]*"):
            kind = file.name.partition(".")[2]
            self.data[REFERENCE + file.name.partition(".")[0]] = (
                f"data:image/{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"
            )

    def __setitem__(self, name: str, address: str) -> None:
        head, _, data = address.partition(",")
        self._folder.mkdir(exist_ok=True)
        write_whole(
            self._folder / f"{name.removeprefix(REFERENCE)}.{head[len(DATA_URI) :].partition(';')[0]}",
            base64.b64decode(data),
        )
        self.data[name] = address


_DEMOS = TypeAdapter(dict[str, dict[str, Entry]])


class RunFolder(OutputFolder):
    def settings(self) -> dict[str, Any]:
        stored = self.read_json("settings.json")
        if stored.get("format") not in range(1, FOLDER_FORMAT + 1):
            raise RunFolderError(
                f"{self.path} has format {stored.get('format')}, and this release reads {FOLDER_FORMAT}. "
                "Upgrade medprompt_dspy."
            )
        return stored["settings"]

    def require_settings(self, wanted: dict[str, Any]) -> None:
        if not (self.path / "settings.json").exists():
            raise RunFolderError(f"{self.path} holds files that aren't from a run. Choose an empty folder.")
        is_old = self.read_json("settings.json").get("format") == 1
        if changed := _differences(migrated(self.settings(), wanted) if is_old else self.settings(), wanted):
            raise RunFolderError(
                f"{self.path} holds a run with different settings ({', '.join(changed[:6])}). Choose another folder."
            )

    def summary(self) -> dict[str, Any] | None:
        """None until the run has finished once."""
        if not (self.path / "summary.json").exists():
            return None
        return {"left_out": [], "data": "", "pool": "", "date": None} | self.read_json("summary.json")

    def shown(self) -> dict[str, Any]:
        """What the report needs besides the records: the order of the `questions`, and the `demos` in full."""
        if (self.path / "shown.json").exists():
            return self.read_json("shown.json")
        entries = (entry for pool in self._demos().values() for entry in pool.values())
        return {"questions": [], "demos": {entry.id: entry.demos for entry in entries if entry.demos}}

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self._unpacked((self.path / name).read_bytes()))
        except ValueError as error:
            raise RunFolderError(f"{self.path / name} is damaged: {error}") from error

    def write_json(self, name: str, value: Any) -> None:
        text = json.dumps(packed(jsonable(value), self._pictures), indent=2, ensure_ascii=False)
        write_whole(self.path / name, text.encode() + b"\n")

    def records(self) -> list[Record]:
        return self._lines("records.jsonl", lambda line: RECORD.validate_json(self._unpacked(line)))

    def rewrite(self, records: Iterable[Record]) -> None:
        write_whole(
            self.path / "records.jsonl", b"".join(self._packed(RECORD.dump_json(record)) + b"\n" for record in records)
        )

    def append(self, record: Record) -> None:
        with (self.path / "records.jsonl").open("ab") as file:
            file.write(self._packed(RECORD.dump_json(record)) + b"\n")

    @cached_property
    def _pictures(self) -> PictureFiles:
        return PictureFiles(self.path / "pictures")

    def _packed(self, raw: bytes) -> bytes:
        return to_json(packed(json.loads(raw), self._pictures)) if DATA_URI.encode() in raw else raw

    def _unpacked(self, raw: bytes) -> bytes:
        return to_json(unpacked(json.loads(raw), self._pictures)) if REFERENCE.encode() in raw else raw

    def _lines(self, name: str, parse: Callable[[bytes], Any]) -> list[Any]:
        """Every whole line. A last one that was cut short is passed over."""
        file, values = self.path / name, list[Any]()
        try:
            values.extend(map(parse, file.read_bytes().split(b"\n")[:-1] if file.exists() else ()))
        except ValueError as error:
            raise RunFolderError(f"Line {len(values) + 1} of {file} is damaged. Delete it, and run again.") from error
        return values

    @contextmanager
    def archive(self) -> Iterator[Archive]:
        """The run's replies. A call that outlives the run adds none, since the next run may have its own by then."""
        replies, path = dict(self._lines("replies.jsonl", json.loads)), self.path / "replies.jsonl"
        with path.open("ab") as file:
            file.truncate(path.read_bytes().rfind(b"\n") + 1)

            def write(key: str, reply: dict[str, Any]) -> None:
                file.write(json.dumps([key, reply]).encode() + b"\n")
                file.flush()

            yield Archive(replies, write)

    def restore_demos(self, program: dspy.Module) -> None:
        """Give on-demand pools the demos that the finished questions saw, even where they have sampled others since."""
        stored = self._demos()
        for name, knn in find(program, KNNDemos).items():
            if earlier := {key: each for key, each in stored.get(name, {}).items() if knn.pool.still_holds(each)}:
                knn.pool = replace(knn.pool, entries=tuple(earlier.get(each.id, each) for each in knn.pool.entries))

    def keep_demos(self, program: dspy.Module) -> None:
        stored, pools = self._demos(), {name: knn.pool for name, knn in find(program, KNNDemos).items()}
        tried = {name: stored.get(name, {}) | pool.tried() for name, pool in pools.items() if pool.on_demand}
        if any(tried.values()) and tried != stored:
            write_whole(self.path / "demos.json", self._packed(_DEMOS.dump_json(tried, exclude_defaults=True)))

    def _demos(self) -> dict[str, dict[str, Entry]]:
        return _DEMOS.validate_python(self.read_json("demos.json")) if (self.path / "demos.json").exists() else {}


def was_final(out: str | Path | None) -> bool:
    """Whether a final run was completed here. Its held-out part has been seen, so it stays in the results."""
    if out is None or not Path(out, "summary.json").exists():
        return False
    return EYES_OFF in RunFolder(Path(out)).read_json("summary.json").get("parts", ())


@contextmanager
def opened(out: str | Path | None, settings: dict[str, Any]) -> Iterator[RunFolder | None]:
    """Lock the folder for these settings, creating it if need be."""
    if out is None:
        yield None
        return
    folder, settings = RunFolder(Path(out)), jsonable(settings)
    with locked(folder.path):
        if holds_results(folder.path):
            folder.require_settings(settings)
            if folder.read_json("settings.json")["format"] == 1 and (folder.path / "records.jsonl").exists():
                shutil.copy(folder.path / "records.jsonl", folder.path / "records.format1.jsonl")
        # A run that never got a result, say for a misspelt model, doesn't hold the folder.
        folder.write_json("settings.json", {"format": FOLDER_FORMAT, "settings": settings})
        folder.claim("run")
        yield folder


@contextmanager
def locked(path: Path) -> Iterator[None]:
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise RunFolderError(f"Another run is using {path}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


def holds_results(folder: Path) -> bool:
    """Whether it holds more than a run leaves before its first result."""
    return any(map(_is_result, folder.iterdir()))


def _is_result(path: Path) -> bool:
    if path.name == "settings.json":
        return not path.read_bytes().startswith(b'{\n  "format"')
    if path.name.startswith(".") or path.name == MANIFEST:
        return False
    return holds_results(path) if path.is_dir() else path.stat().st_size > 0


def _differences(stored: Any, wanted: Any, path: str = "") -> list[str]:
    if isinstance(stored, list) and isinstance(wanted, list) and len(stored) == len(wanted):
        return [name for pair in zip(stored, wanted, strict=True) for name in _differences(*pair, path)]
    if isinstance(stored, dict) and isinstance(wanted, dict):
        names = {**stored, **wanted}
        return [each for name in names for each in _differences(stored.get(name), wanted.get(name), f"{path}.{name}")]
    # The tier changes the price and the wait, not the replies.
    return [] if stored == wanted or path == ".models.options.service_tier" else [path[1:]]


def publish_comparison(out: str | os.PathLike[str], outputs: Mapping[str, bytes]) -> dict[str, Path]:
    """Put a comparison's files in a folder, which may be a grid's or hold anything of the user's."""
    folder = RunFolder(Path(out))
    folder.claim("comparison")
    return folder.publish(outputs)

"""A run's folder: it takes each result as it comes, and only from one set of settings and one process."""

import base64
import json
import os
import threading
from collections import UserDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import dspy
from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from medprompt_dspy.calls.replies import Archive
from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.retrieval.pool import Entry
from medprompt_dspy.runs import formats
from medprompt_dspy.runs.jobs import Job
from medprompt_dspy.runs.records import RECORD, Record, read_lines
from medprompt_dspy.runs.samples import EYES_OFF
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.files import write_whole
from medprompt_dspy.support.outputs import FOLDER_FORMAT, MANIFEST, FolderKind, OutputFolder, require_known_format
from medprompt_dspy.support.pictures import DATA_URI, REFERENCE, packed, unpacked
from medprompt_dspy.support.programs import find

_DEMOS = TypeAdapter(dict[str, dict[str, Entry]])
_RECORDS, _REPLIES, _PROGRESS = "records.jsonl", "replies.jsonl", "progress.jsonl"


class RunFolder(OutputFolder):
    """The folder of a run, or of a study that holds runs."""

    @property
    def holds(self) -> FolderKind | None:
        """What the folder is, whichever release wrote it."""
        return self.kind or formats.kind_without_manifest(self.path)

    def require_room_for(self, kind: FolderKind, settings: dict[str, Any] | None = None) -> None:
        """Refuse a folder that holds anything else. A run that got no result, say for a misspelt model, holds none."""
        if self.path.exists() and not self.path.is_dir():
            raise RunFolderError(f"{self.path} is a file. Name a folder.")
        if not holds_results(self.path):
            return
        if (held := self.holds) is None:
            raise RunFolderError(f"{self.path} holds files that aren't from a run. Choose an empty folder.")
        if held != kind:
            raise RunFolderError(
                f"{self.path} holds {_a(held)}, and this is {_a(kind)}. Choose another folder: that costs nothing for "
                "the replies that are in the cache."
            )
        if settings is None:
            return
        wanted = jsonable(settings)
        if changed := _differences(formats.settings_as_today(self._stored_settings(), wanted), wanted):
            raise RunFolderError(
                f"{self.path} holds a run with different settings ({', '.join(changed[:6])}). Choose another folder."
            )

    def settings(self) -> dict[str, Any]:
        return self._stored_settings()["settings"]

    def summary(self) -> dict[str, Any] | None:
        """None until the run has finished once."""
        is_there = (self.path / "summary.json").exists()
        return formats.summary_as_today(self.read_json("summary.json")) if is_there else None

    def shown(self) -> dict[str, Any]:
        """What the report needs besides the records: the order of the `questions`, and the `demos` in full."""
        if (self.path / "shown.json").exists():
            return self.read_json("shown.json")
        return formats.shown_in(self._written_demos())

    def read_json(self, name: str) -> Any:
        try:
            return unpacked(from_json((self.path / name).read_bytes()), self._pictures)
        except ValueError as error:
            raise RunFolderError(f"{self.path / name} is damaged: {error}") from error

    def write_json(self, name: str, value: Any) -> None:
        text = json.dumps(packed(jsonable(value), self._pictures), indent=2, ensure_ascii=False)
        self.write(name, text.encode() + b"\n")

    def records(self, *, with_pictures: bool = True) -> list[Record]:
        """Without its picture, a record has the picture's name."""
        return read_lines(self.path / _RECORDS, self._record_in if with_pictures else RECORD.validate_json)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Meanwhile, records may be rewritten and appended."""
        self.take_over(_RECORDS)
        self._drop_half_a_line(_RECORDS)
        try:
            yield
        finally:
            self.seal(_RECORDS)

    @contextmanager
    def archive(self) -> Iterator[Archive]:
        """The run's replies. A call that outlives the run adds none, since the next run may have its own by then."""
        self._start_adding_to(_REPLIES)
        with (self.path / _REPLIES).open("a+b") as file:
            replies = _ReplyFile(file, read_lines(self.path / _REPLIES, lambda line: (_reply_in(line)[0], len(line))))
            try:
                yield Archive(replies)
            finally:
                replies.close()

    def progress(self) -> defaultdict[str, set[int]]:
        """Where there are no records, the items by what has been noted of them. Call it before `note`."""
        self._start_adding_to(_PROGRESS)
        noted = defaultdict(set)
        for state, item in read_lines(self.path / _PROGRESS, from_json):
            noted[state].add(item)
        return noted

    def note(self, state: str, item: int) -> None:
        with (self.path / _PROGRESS).open("ab") as file:
            file.write(to_json([state, item]) + b"\n")

    def rewrite(self, records: Iterable[Record]) -> None:
        write_whole(self.path / _RECORDS, b"".join(self._line_of(record) + b"\n" for record in records))

    def append(self, record: Record) -> None:
        with (self.path / _RECORDS).open("ab") as file:
            file.write(self._line_of(record) + b"\n")

    def restore_demos(self, program: dspy.Module) -> None:
        """Give on-demand pools the demos that the finished questions saw, even where they have sampled others since."""
        stored = _DEMOS.validate_python(self._written_demos())
        for name, knn in find(program, KNNDemos).items():
            if earlier := {key: entry for key, entry in stored.get(name, {}).items() if knn.pool.still_holds(entry)}:
                knn.pool = replace(knn.pool, entries=tuple(earlier.get(entry.id, entry) for entry in knn.pool.entries))

    def keep_demos(self, program: dspy.Module) -> None:
        stored = _DEMOS.validate_python(self._written_demos())
        pools = {name: knn.pool for name, knn in find(program, KNNDemos).items() if knn.pool.on_demand}
        tried = {name: stored.get(name, {}) | pool.tried() for name, pool in pools.items()}
        if any(tried.values()) and tried != stored:
            self.write("demos.json", to_json(packed(_DEMOS.dump_python(tried, exclude_defaults=True), self._pictures)))

    def _stored_settings(self) -> dict[str, Any]:
        if not (stored := formats.stored_settings(self.path)):
            problem = "is damaged" if (self.path / "settings.json").exists() else "is missing"
            raise RunFolderError(f"{self.path} is no run's folder: its settings.json {problem}.")
        require_known_format(self.path, stored["format"])
        return stored

    def _written_demos(self) -> dict[str, Any]:
        return self.read_json("demos.json") if (self.path / "demos.json").exists() else {}

    def _start_adding_to(self, name: str) -> None:
        self.files[name] = None  # It is only ever added to.
        self.save_manifest()
        self._drop_half_a_line(name)

    def _drop_half_a_line(self, name: str) -> None:
        with (self.path / name).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def _line_of(self, record: Record) -> bytes:
        line = RECORD.dump_json(record)
        return to_json(packed(RECORD.dump_python(record), self._pictures)) if DATA_URI.encode() in line else line

    def _record_in(self, line: bytes) -> Record:
        if REFERENCE.encode() not in line:
            return RECORD.validate_json(line)
        # Validated as Python values, the records that show a picture share one copy of it.
        return RECORD.validate_python(unpacked(from_json(line), self._pictures))

    @cached_property
    def _pictures(self) -> _PictureFiles:
        return _PictureFiles(self)


class _ReplyFile(Mapping[str, bytes]):
    """Replies by their keys, of which only the places in the file are in memory."""

    def __init__(self, file: BinaryIO, lines: list[tuple[str, int]]) -> None:
        self._file, self._lock = file, threading.Lock()
        starts = accumulate((length + 1 for _, length in lines), initial=0)
        self._starts = {key: start for (key, _), start in zip(lines, starts, strict=False)}

    def __getitem__(self, key: str) -> bytes:
        with self._lock:
            self._file.seek(self._starts[key])
            return _reply_in(self._file.readline())[1]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._starts))

    def __len__(self) -> int:
        return len(self._starts)

    def setdefault(self, key: str, reply: bytes) -> bytes:
        with self._lock:
            if key not in self._starts:
                if not self._file.closed:
                    start = self._file.seek(0, os.SEEK_END)
                    self._file.write(b"[%s,%s]\n" % (to_json(key), reply))
                    self._file.flush()
                    self._starts[key] = start
                return reply
        return self.get(key, reply)

    def close(self) -> None:
        with self._lock:
            self._starts = {}
            self._file.close()


class _PictureFiles(UserDict[str, str]):
    """Data URIs by name, for `packed` and `unpacked`. Each is a file, which is read only when it is asked for."""

    def __init__(self, folder: OutputFolder) -> None:
        super().__init__()
        self._folder = folder
        files = (folder.path / "pictures").glob("[!.]*")
        self._files = {REFERENCE + file.name.partition(".")[0]: file for file in files}

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __missing__(self, name: str) -> str:
        file = self._files[name]
        encoded = base64.b64encode(file.read_bytes()).decode()
        return self.data.setdefault(name, f"{DATA_URI}{file.name.partition('.')[2]};base64,{encoded}")

    def __setitem__(self, name: str, address: str) -> None:
        head, _, encoded = address.partition(",")
        place = f"pictures/{name.removeprefix(REFERENCE)}.{head.removeprefix(DATA_URI).partition(';')[0]}"
        self._files[name], self.data[name], self._folder.files[place] = self._folder.path / place, address, None
        self._files[name].parent.mkdir(exist_ok=True)
        write_whole(self._files[name], base64.b64decode(encoded))


@contextmanager
def opened(
    out: str | Path | None, kind: FolderKind, settings: dict[str, Any] | None = None, job: Job | None = None
) -> Iterator[RunFolder | None]:
    """Lock the folder for this kind of work and these settings, creating it if need be. With no `out`, yield None."""
    if out is None:
        yield None
        return
    RunFolder(Path(out)).require_room_for(kind, settings)
    with _locked(Path(out)):
        folder = RunFolder(Path(out))
        folder.require_room_for(kind, settings)
        _claim(folder, kind, job)
        if settings:
            folder.write_json("settings.json", {"format": FOLDER_FORMAT, "settings": settings})
        yield folder


def publish_comparison(out: str | os.PathLike[str], outputs: Mapping[str, bytes]) -> dict[str, Path]:
    """Put a comparison's files in a folder, which may be a grid's or hold anything of the user's."""
    folder = RunFolder(Path(out))
    if (held := folder.holds) not in (None, "comparison", "grid"):
        folder.require_room_for("comparison")
    _claim(folder, "grid" if held == "grid" else "comparison")
    return folder.publish(outputs)


def was_final(out: str | Path | None) -> bool:
    """Whether a final run was completed here. Its held-out part has been seen, so it stays in the results."""
    summary = RunFolder(Path(out)).summary() if out is not None and formats.stored_settings(Path(out)) else None
    return summary is not None and EYES_OFF in summary["parts"]


def holds_results(folder: Path) -> bool:
    """Whether it holds more than a run leaves before its first result."""
    # Demos that took no reply are no result.
    ignored = (MANIFEST, "demos.json", "pictures") if (folder / MANIFEST).exists() else ()
    for entry in (entry for entry in folder.glob("[!.]*") if entry.name not in ignored):
        if entry.is_dir():
            if holds_results(entry):
                return True
        elif entry.name == "settings.json":
            if not formats.stored_settings(folder):
                return True
        elif entry.stat().st_size:
            return True
    return False


def _reply_in(line: bytes) -> tuple[str, bytes]:
    key, reply = from_json(line)
    return key, to_json(reply)


def _claim(folder: RunFolder, kind: FolderKind, job: Job | None = None) -> None:
    if folder.kind is None and (held := folder.holds):
        formats.convert(folder, held, job)
    if folder.kind and not holds_results(folder.path):
        folder.discard()  # What a run with no result left.
    folder.claim(kind)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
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


def _a(kind: FolderKind) -> str:
    return {"run": "a single run", "ablation": "an ablation"}.get(kind, f"a {kind}")


def _differences(stored: Any, wanted: Any, path: str = "") -> list[str]:
    if isinstance(stored, list) and isinstance(wanted, list) and len(stored) == len(wanted):
        return [name for pair in zip(stored, wanted, strict=True) for name in _differences(*pair, path)]
    if isinstance(stored, dict) and isinstance(wanted, dict):
        pairs = {name: (stored.get(name), wanted.get(name)) for name in stored | wanted}
        return [changed for name, pair in pairs.items() for changed in _differences(*pair, f"{path}.{name}")]
    # The tier changes the price and the wait, not the replies.
    return [] if stored == wanted or path == ".models.options.service_tier" else [path[1:]]

"""A run's folder: it takes each result as it comes, and only from one set of settings and one process."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dspy
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from medprompt_dspy.evaluation.records import RECORD, Record
from medprompt_dspy.evaluation.sampling import EYES_OFF
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.retrieval.pool import Entry
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.files import write_whole
from medprompt_dspy.support.module import find

RUN_FORMAT = 1
_DEMOS = TypeAdapter(dict[str, dict[str, Entry]])


class RunFolderError(RuntimeError):
    """The folder belongs to other settings or another process, or is damaged."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def settings(self) -> dict[str, Any]:
        stored = self.read_json("settings.json")
        if stored.get("format") != RUN_FORMAT:
            raise RunFolderError(
                f"{self.path} has format {stored.get('format')}, and this release reads {RUN_FORMAT}. "
                "Upgrade medprompt_dspy."
            )
        return stored["settings"]

    def read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except ValueError as error:
            raise RunFolderError(f"{self.path / name} is damaged: {error}") from error

    def write_json(self, name: str, value: Any) -> None:
        write_whole(self.path / name, json.dumps(jsonable(value), indent=2, ensure_ascii=False).encode() + b"\n")

    def records(self) -> list[Record]:
        """Every whole line. A last one that was cut short is passed over."""
        file = self.path / "records.jsonl"
        records = []
        for number, line in enumerate(file.read_bytes().split(b"\n")[:-1] if file.exists() else (), 1):
            try:
                records.append(RECORD.validate_json(line))
            except ValidationError as error:
                raise RunFolderError(
                    f"Line {number} of {file} is damaged. Delete it to score that question again."
                ) from error
        return records

    def resume(self) -> list[Record]:
        """The finished records. The file is left with just those, ready for more."""
        finished = [record for record in self.records() if record.error is None]
        write_whole(self.path / "records.jsonl", b"".join(RECORD.dump_json(record) + b"\n" for record in finished))
        return finished

    def append(self, record: Record) -> None:
        with (self.path / "records.jsonl").open("ab") as file:
            file.write(RECORD.dump_json(record) + b"\n")

    def restore_demos(self, program: dspy.Module) -> None:
        """Give on-demand pools what this run has compiled before."""
        if (self.path / "demos.json").exists():
            stored = _DEMOS.validate_python(self.read_json("demos.json"))
            for name, knn in find(program, KNNDemos).items():
                knn.pool = knn.pool.updated(stored.get(name, {}))

    def keep_demos(self, program: dspy.Module) -> None:
        tried = {name: knn.pool.tried() for name, knn in find(program, KNNDemos).items() if knn.pool.on_demand}
        if any(tried.values()):
            write_whole(self.path / "demos.json", _DEMOS.dump_json(tried))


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
    folder.path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.path / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise RunFolderError(f"Another run is using {out}. Wait for it, or choose another folder.") from None
    try:
        if any(map(_holds_results, folder.path.iterdir())):
            if not (folder.path / "settings.json").exists():
                raise RunFolderError(f"{out} holds files that aren't from a run. Choose an empty folder.")
            if changed := _differences(folder.settings(), settings):
                raise RunFolderError(
                    f"{out} holds a run with different settings ({', '.join(changed[:6])}). Choose another folder."
                )
        elif not (folder.path / "settings.json").exists() or folder.settings() != settings:
            # A run that never got a result, say for a misspelt model, doesn't hold the folder.
            folder.write_json("settings.json", {"format": RUN_FORMAT, "settings": settings})
        yield folder
    finally:
        lock.release()


def _holds_results(path: Path) -> bool:
    if path.name == "settings.json":
        return not path.read_bytes().startswith(b'{\n  "format"')
    if path.name.startswith("."):
        return False
    return any(map(_holds_results, path.iterdir())) if path.is_dir() else path.stat().st_size > 0


def _differences(stored: Any, wanted: Any, path: str = "") -> list[str]:
    if isinstance(stored, list) and isinstance(wanted, list) and len(stored) == len(wanted):
        return [name for pair in zip(stored, wanted, strict=True) for name in _differences(*pair, path)]
    if isinstance(stored, dict) and isinstance(wanted, dict):
        names = {**stored, **wanted}
        return [each for name in names for each in _differences(stored.get(name), wanted.get(name), f"{path}.{name}")]
    return [] if stored == wanted else [path[1:]]

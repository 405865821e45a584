"""The one rule for what may be replaced or deleted.

A folder says what it is and lists what we wrote. Nothing else in it is touched, and neither is anything that the user
has edited since. A file that the user names may replace only an earlier output of the same kind.
"""

import csv
import hashlib
import io
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

from medprompt_dspy.errors import OutputError, RunFolderError
from medprompt_dspy.support.files import write_whole

FileKind = Literal["saved program", "table", "list of suspect keys", "file of answers", "chart", "page"]
FolderKind = Literal["run", "grid", "ablation", "tuning", "comparison", "table of answers"]

MANIFEST = "medprompt-folder.json"
FOLDER_FORMAT = 3
_END_OF_A_PROGRAM = re.compile(rb'"metadata":\s*\{\s*"dependency_versions":\s*\{[^{}]*"dspy"')
# A CSV file has no room for a mark, so it is known by its headings.
_HEADINGS = {
    "table": r"name,data,model,method,.*,notes|data,(?:.*: .*,)+notes",
    "list of suspect keys": r"data,row,question,options,key,key_text,.*,reasoning_model,id",
    "file of answers": r".*,answered_by,error|(?:.*,)?answer,(?:.*,)?votes,agreement,(?:.*,)?error",
}


def mark_of(kind: FileKind) -> str:
    """What a file of this kind holds, in a comment or in its metadata, so that it is known again."""
    return f"medprompt_dspy {kind}"


def signed(text: str, kind: FileKind) -> str:
    """With a digest after its mark, by which an edit shows, and so does a document that the text was pasted into."""
    return text.replace(mark_of(kind), f"{mark_of(kind)} {hashlib.sha256(text.encode()).hexdigest()[:16]}", 1)


def require_replaceable(path: Path, kind: FileKind) -> None:
    """Find out, before paying, that an output can be written here and that nothing is lost to it."""
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_earlier_output(path, kind))):
        raise OutputError(
            f"{path} isn't a {kind} as medprompt wrote it, so it won't be replaced. Choose another name, or delete it."
        )
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise OutputError(f"{path} can't be written, because {nearest} is read-only or isn't a folder.")


def write_output(path: Path, content: bytes, kind: FileKind) -> None:
    require_replaceable(path, kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)


def keep_copy(file: Path) -> Path:
    copies = map(file.with_name, _names_beside(file.name, "earlier"))
    return Path(shutil.copy(file, next(copy for copy in copies if not os.path.lexists(copy))))


def _is_earlier_output(path: Path, kind: FileKind) -> bool:
    content, suffix, mark = path.read_bytes(), path.suffix.lower(), mark_of(kind)
    if kind == "saved program":
        return bool(_END_OF_A_PROGRAM.search(content[-1_000:]))
    if suffix in (".png", ".pdf"):
        # A paper that includes our chart may hold the chart's metadata beside its own.
        return mark.encode() in content and content.count(b"/Producer") <= 1 and b"/PTEX." not in content
    text = content.decode(errors="replace")
    if suffix != ".csv":
        return mark in text and signed(re.sub(f"(?<={mark}) [0-9a-f]{{16}}", "", text, count=1), kind) == text
    # We quote every cell. A spreadsheet that saves the file, with someone's notes in it, does not.
    if kind not in _HEADINGS or not re.fullmatch(r'\ufeff(?:"[^"]*+"(?:,|\r\n)?)*+', text):
        return False
    headings = next(csv.reader(io.StringIO(text[1:], newline="")), [])
    return bool(re.fullmatch(_HEADINGS[kind], ",".join(headings), re.DOTALL))


class OutputFolder:
    """A folder with our manifest. `kind` is None until it has been claimed.

    Attributes:
        files: The digest of each file that we wrote, by its name. None for one that we are still adding to.
        published: Those of them that are for the user to read, and that we never read back.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.kind: FolderKind | None = None
        self.files: dict[str, str | None] = {}
        self.published: list[str] = []
        if (path / MANIFEST).is_file():
            self._read_manifest()

    def claim(self, kind: FolderKind) -> None:
        self.kind = kind
        self.path.mkdir(parents=True, exist_ok=True)
        self.save_manifest()

    def is_ours(self, name: str) -> bool:
        """Whether a file is absent, or just as we wrote it."""
        file = self.path / name
        if not os.path.lexists(file):
            return True
        return name in self.files and file.is_file() and self.files[name] in (None, _digest_of(file))

    def write(self, name: str, content: bytes) -> None:
        """Write a file that we read back, and that must therefore have this name."""
        self.take_over(name)
        write_whole(self.path / name, content)
        self.seal(name)

    def take_over(self, name: str) -> None:
        """List a file as one that we are about to change. If it isn't as we left it, a copy is kept first."""
        if not self.is_ours(name):
            copy = keep_copy(self.path / name)
            warnings.warn(f"{self.path / name} was edited, so that version is kept as {copy.name}.", stacklevel=2)
        self.files[name] = None
        self.save_manifest()

    def seal(self, name: str) -> None:
        """Note a file's present contents as ours."""
        self.files[name] = _digest_of(self.path / name)
        self.save_manifest()

    def publish(self, outputs: Mapping[str, bytes]) -> dict[str, Path]:
        """Make these the folder's outputs, and return where each one is. One whose name is taken goes beside it."""
        places = {}
        try:
            for name, content in outputs.items():
                places[name] = self._publish(name, content)
            for stale in set(self.published) - set(places.values()) - set(outputs):
                self._delete(stale)
        finally:
            self.save_manifest()
        return {name: self.path / place for name, place in places.items()}

    def place_of(self, name: str) -> Path:
        """Where the output of this name last went, which is beside it if that one was edited."""
        beside = [other for other in self.published if other.startswith(f"{os.path.splitext(name)[0]}.new")]
        return self.path / next((other for other in beside if other.endswith(os.path.splitext(name)[1])), name)

    def discard(self) -> None:
        """Delete what we wrote, and the folder too if nothing else is in it."""
        for name in list(self.files):
            self._delete(name)
        (self.path / MANIFEST).unlink(missing_ok=True)
        self.kind = None
        with suppress(OSError):
            self.path.rmdir()

    def save_manifest(self) -> None:
        manifest = {"format": FOLDER_FORMAT, "kind": self.kind, "files": self.files, "published": self.published}
        write_whole(self.path / MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")

    def _read_manifest(self) -> None:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            require_known_format(self.path, manifest["format"])
            self.kind, self.files, self.published = manifest["kind"], manifest["files"], manifest["published"]
        except (ValueError, LookupError, TypeError) as error:
            raise RunFolderError(f"{self.path / MANIFEST} is damaged. Delete it, and run again.") from error
        # A folder may come from someone else, and its list must not reach outside it.
        self.files = {name: known for name, known in self.files.items() if _stays_inside(name)}

    def _publish(self, name: str, content: bytes) -> str:
        digest, file = hashlib.sha256(content).hexdigest(), self.path / name
        is_ours = self.is_ours(name) or (file.is_file() and _digest_of(file) == digest)
        if not is_ours and self.files.get(name) == digest:
            return name  # The user has annotated just what we would write.
        place = name if is_ours else next(other for other in _names_beside(name, "new") if self.is_ours(other))
        if place != name:
            warnings.warn(f"{file} is yours or was edited, so it is kept, and the new one is {place}.", stacklevel=3)
        (self.path / place).parent.mkdir(exist_ok=True)
        write_whole(self.path / place, content)
        self.files[place] = digest
        if place not in self.published:
            self.published.append(place)
        return place

    def _delete(self, name: str) -> None:
        if self.is_ours(name):
            (self.path / name).unlink(missing_ok=True)
        self.files.pop(name, None)
        self.published = [other for other in self.published if other != name]


def require_known_format(folder: Path, number: object) -> None:
    if number not in range(1, FOLDER_FORMAT + 1):
        raise RunFolderError(
            f"{folder} has format {number}, and this release reads {FOLDER_FORMAT}. Upgrade medprompt_dspy."
        )


def _digest_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _names_beside(name: str, word: str) -> Iterator[str]:
    """Such as table.new.csv, and then table.new-2.csv."""
    stem, suffix = os.path.splitext(name)
    yield f"{stem}.{word}{suffix}"
    yield from (f"{stem}.{word}-{number}{suffix}" for number in count(2))


def _stays_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts

"""A row's pictures: files beside the bank, or data in the table. Nothing is ever fetched."""

import base64
import os
import re
from pathlib import Path
from typing import Any

import dspy

from medprompt_dspy.questions.columns import IMAGE_NAME, RowError, cell_text, is_blank, number_in, parsed_list, plain
from medprompt_dspy.support.pictures import picture_numbers
from medprompt_dspy.support.text import shorten

MAX_PICTURE_BYTES = 20_000_000

# The formats that hosted models accept, told by content since a file's name proves nothing.
_SIGNATURE = re.compile(
    rb"(?s)(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)"
)
_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_DATA_URI = re.compile(r"(?s)data:[^,]*;base64,(.*)")
_NAME_OR_DATA = re.compile(r"[/\\]|\.[A-Za-z]")
# The fields of a picture that is an object, the surest first.
_SOURCE_FIELDS = ("bytes", "(?:file)?path|file(?:name)?", IMAGE_NAME.pattern, "url|src")
_WAY_OUT = "to go without pictures, pass --column images= (columns={'images': []} in Python)"


class Pictures:
    """Reads the pictures of one bank. `folder` is the bank's own, or None for a table that has no file."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder.resolve()
        self._files: dict[Path, dspy.Image] = {}

    def of_row(self, cells: dict[str, Any], text: str) -> list[dspy.Image]:
        """The pictures in these columns. Those that `text` names by number must be shown under their own."""
        found = [(name, picture) for name, cell in cells.items() for picture in self.of(cell)]
        own = [number_in(name) for name, _ in found]
        shown = picture_numbers(text, len(found))
        if len(found) > 1 and shown and None not in own and len(set(own)) == len(own) and own != shown:
            names = ", ".join(repr(name) for name, _ in found)
            raise RowError(f"it names pictures by number, but those in {names} would be shown as {shown}")
        return [picture for _, picture in found]

    def of(self, cell: Any) -> list[dspy.Image]:
        if is_blank(cell):
            return []
        if isinstance(cell, list | tuple):
            return [picture for item in cell for picture in self.of(item)]
        if isinstance(cell, dict) and (sources := _sources_in(cell)):
            return self.of(next(filter(None, sources), None))
        if isinstance(cell, bytes):
            return [_picture(cell, "a picture in the table")]
        if isinstance(cell, dspy.Image):
            return self.of(cell.url)
        if type(cell).__module__.startswith("PIL."):
            return self.of(dspy.Image(cell))
        if not isinstance(cell, str | os.PathLike):
            raise RowError(f"{shorten(repr(cell))} is neither a picture nor a file's name; {_WAY_OUT}")
        return self._of_text(cell_text(cell))

    def _of_text(self, text: str) -> list[dspy.Image]:
        if data := _DATA_URI.fullmatch(text):
            try:
                content = base64.b64decode(data[1])
            except ValueError:
                raise RowError("a picture in the table isn't valid base64") from None
            return self.of(content)
        if (listed := parsed_list(text)) is not None:
            return self.of(listed)
        if _URL.match(text):
            raise RowError(
                f"the picture {shorten(text)!r} is a URL, and none is fetched: save it beside the bank, or {_WAY_OUT}"
            )
        if self._folder is None:
            raise RowError(
                f"the picture {shorten(text)!r} is a file's name, but a table in memory has no folder to read it "
                "from: put the picture's bytes in the table"
            )
        path = Path(os.path.realpath(self._folder / text.replace("\\", "/")))
        if not path.is_relative_to(self._folder):
            raise RowError(f"the picture {shorten(text)!r} is outside the bank's folder")
        if os.path.isfile(path):
            return [self._file(path, text)]
        if len(names := re.split(r"[;,|\r\n]", text)) > 1:
            return self.of(names)
        raise RowError(f"the picture {shorten(text)!r} is no file in the bank's folder; {_WAY_OUT}")

    def _file(self, path: Path, name: str) -> dspy.Image:
        if path not in self._files:
            try:
                with path.open("rb") as file:
                    content = file.read(MAX_PICTURE_BYTES + 1)
            except OSError as error:
                raise RowError(f"the picture {shorten(name)!r} can't be read ({error.strerror})") from error
            self._files[path] = _picture(content, f"the picture {shorten(name)!r}")
        return self._files[path]


def could_be_picture(cell: Any) -> bool:
    """False for what a column called "image" holds when it only says whether there is one: yes, 0, "Figure 2"."""
    if isinstance(cell, str):
        return bool(_NAME_OR_DATA.search(cell))
    return not (cell is None or isinstance(cell, int | float) or (isinstance(cell, list | tuple) and not cell))


def _sources_in(fields: dict[Any, Any]) -> list[Any]:
    return [fields[name] for known in _SOURCE_FIELDS for name in fields if re.fullmatch(known, plain(str(name)))]


def _picture(content: bytes, what: str) -> dspy.Image:
    if not (signature := _SIGNATURE.match(content)):
        raise RowError(f"{what} isn't a PNG, JPEG, GIF or WebP image")
    if len(content) > MAX_PICTURE_BYTES:
        raise RowError(f"{what} is over the limit of {MAX_PICTURE_BYTES:,} bytes")
    return dspy.Image(f"data:image/{signature.lastgroup};base64,{base64.b64encode(content).decode()}")

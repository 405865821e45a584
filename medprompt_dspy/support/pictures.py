"""Pictures among a question's inputs. As plain data, one is its data URI, or DSPy's own text for a link."""

import json
import re
from collections.abc import Mapping, MutableMapping
from functools import lru_cache
from hashlib import sha256
from typing import Any

import dspy

from medprompt_dspy.support.text import map_texts

DATA_URI = "data:image/"
REFERENCE = "picture:"
_EMBEDDED = re.compile(r"data:image/[\w.+-]{1,30};base64,[A-Za-z0-9+/]+={0,2}\Z")
_PICTURE_TYPES = (dspy.Image, dspy.Image | None, list[dspy.Image], list[dspy.Image] | None)
_FROM_DSPY = '<<CUSTOM-TYPE-START-IDENTIFIER>>[{"type": "image"'


def pictures_in(value: Any) -> list[str]:
    """The addresses of a picture, or of a list of them. Empty for anything else."""
    if isinstance(value, str):
        if not value.startswith(_FROM_DSPY):
            return [value] if value.startswith(DATA_URI) and _is_data_uri(value) else []
        part = json.loads(value[value.index("[") : value.rindex("]") + 1])[0]
        return [part.get("url") or f"data:{part['media_type']};base64,{part['data']}"]
    if isinstance(value, (list, tuple)):
        return [address for item in value for address in pictures_in(item)]
    return [value.url] if value is not None and isinstance(value, dspy.Image) else []


def _is_data_uri(text: str) -> bool:
    """As against text that opens like one. Only the ends are read, since it may be megabytes."""
    return bool(_EMBEDDED.match(text if len(text) < 400 else text[:200] + text[-200:]))


def require_pictures(name: str, value: Any, annotation: Any) -> None:
    """A link, a path or a PIL image in a picture's place would never reach the model as a picture."""
    if annotation in _PICTURE_TYPES or (annotation is None and (name == "images" or pictures_in(value))):
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is not None and not pictures_in(item):
                raise ValueError(
                    f"The input {name!r} holds a {type(item).__name__} in place of a picture: "
                    "use dspy.Image(a link or a PIL image), or dspy.Image.from_path(a file)."
                )


def is_picture_field(name: str, value: Any) -> bool:
    """A bank's `images` is one even in a row that has none."""
    return bool(pictures_in(value)) or (name == "images" and value == [])


def as_data_uri(text: str) -> str:
    is_embedded = text.startswith(_FROM_DSPY) and (address := pictures_in(text)[0]).startswith(DATA_URI)
    return address if is_embedded else text


def as_images(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [as_images(item) for item in value if pictures_in(item)]
    return value if isinstance(value, dspy.Image) else next(map(dspy.Image, pictures_in(value)), None)


@lru_cache(maxsize=256)
def picture_name(address: str) -> str:
    return REFERENCE + sha256(address.encode()).hexdigest()[:32]


def packed(value: Any, pictures: MutableMapping[str, str]) -> Any:
    """A JSON value with a name for each picture, which goes into `pictures` once."""

    def pack(text: str) -> str:
        if not _EMBEDDED.match(text) or len(text.partition(",")[2]) % 4:
            return text
        if (name := picture_name(text)) not in pictures:
            pictures[name] = text
        return name

    return map_texts(value, pack)


def unpacked(value: Any, pictures: Mapping[str, str]) -> Any:
    return map_texts(value, lambda text: pictures.get(text, text) if text.startswith(REFERENCE) else text)

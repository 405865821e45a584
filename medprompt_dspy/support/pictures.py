"""Pictures among a question's inputs. As plain data, one is its data URI, or DSPy's own text for a link."""

import io
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any

import dspy

from medprompt_dspy.support.text import map_texts

Size = tuple[int, int]  # Width and height.

DATA_URI = "data:image/"
REFERENCE = "picture:"
_EMBEDDED = re.compile(r"data:image/[\w.+-]{1,30};base64,[A-Za-z0-9+/]+={0,2}\Z")
_PICTURE_TYPES = (dspy.Image, dspy.Image | None, list[dspy.Image], list[dspy.Image] | None)
_NUMBERED = re.compile(r"(?i)(?:(?<![a-z])(?:image|img|picture|figure|fig\.?|photo)s?|[图圖図])[ _#]?(\d{1,3})(?!\d)")
_FROM_DSPY = '<<CUSTOM-TYPE-START-IDENTIFIER>>[{"type": "image"'
_USUAL_HEADER = 2**17  # Characters of base64.
_MOST_PIXELS = 180_000_000  # A small file can unpack to more than memory holds.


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


def picture_numbers(text: str, count: int) -> list[int]:
    """The number of each of a question's pictures. There are none unless its `text` names one, as in "<image 2>"."""
    named = sorted(set(map(int, _NUMBERED.findall(text)))) if count else []
    if not named or len(named) == count:
        return named
    first = min(named[0], 1)
    return list(range(first, first + count))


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


def picture_size(encoded: str) -> Size | None:
    """Of a data URI or plain base64, mostly from its start alone. None for a link, or what is no picture."""
    picture = _opened(encoded, _USUAL_HEADER) or _opened(encoded, len(encoded))
    return picture.size if picture else None


def scaled(size: Size, factor: float) -> Size:
    """Never up."""
    return size if factor >= 1 else (max(1, round(size[0] * factor)), max(1, round(size[1] * factor)))


def reduced(encoded: str, size: Size, room: float, *, for_page: bool = False) -> str:
    """A data URI of the picture, upright, at this size or as much smaller as it takes to fit `room` characters."""
    from PIL import Image, ImageOps

    picture = _opened(encoded, len(encoded))
    named = f"A picture of {picture.width:,} by {picture.height:,} pixels is more than the provider takes"
    picture.draft(None, size)
    if picture.width * picture.height > _MOST_PIXELS:
        raise ValueError(f"{named}, and too large to scale down here. Save a smaller copy of it.")
    try:
        if picture.mode.startswith("I"):  # A scan of 16 bits would otherwise turn white.
            picture = picture.point(lambda level: level / 256)
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{named}, and can't be scaled down, because its file is damaged: {error}") from error
    kind = "webp" if for_page else "png" if picture.mode == "RGBA" else "jpeg"
    quality = {"quality": 70, "method": 1} if for_page else {"quality": 90}
    while True:
        smaller = ImageOps.exif_transpose(picture.resize(size, Image.Resampling.LANCZOS, reducing_gap=2))
        smaller.save(file := io.BytesIO(), kind, **quality)
        address = f"{DATA_URI}{kind};base64,{b64encode(file.getvalue()).decode()}"
        if len(address) <= room:
            return address
        factor = 0.95 * (room / len(address)) ** 0.5
        size = max(1, int(size[0] * factor)), max(1, int(size[1] * factor))


def _opened(encoded: str, characters: int) -> Any:
    """With no pixel decoded yet. `Image.open` would warn of or refuse the very pictures that need scaling down."""
    from PIL import GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    kinds = (
        JpegImagePlugin.JpegImageFile,
        PngImagePlugin.PngImageFile,
        GifImagePlugin.GifImageFile,
        WebPImagePlugin.WebPImageFile,
    )
    start = encoded.find(",", 0, 100) + 1
    try:
        content = b64decode(encoded[start : start + characters])
    except ValueError:
        return None
    for kind in kinds:
        with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            return kind(io.BytesIO(content))
    return None

"""How the simulated server counts and refuses pictures, after OpenAI's and Anthropic's guides to vision."""

import base64
import io
import math
import re
import zlib
from typing import Any, NamedTuple

from PIL import Image

SERVED_TOKENS = 256  # Gemma 3's, whatever the size.


class Received(NamedTuple):
    width: int
    height: int
    data: str


def pictures_in(message: dict[str, Any]) -> list[Received]:
    """Those that came as readable data."""
    found = []
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        if not (source := part.get("source") or part.get("image_url")):
            continue
        address = source if isinstance(source, str) else source.get("data") or source.get("url", "")
        data = address.rpartition(",")[2]
        try:
            found.append(Received(*Image.open(io.BytesIO(base64.b64decode(data))).size, data))
        except OSError, ValueError:
            continue
    return found


def refusal(model: str, pictures: list[Received]) -> str | None:
    if model.startswith("claude"):
        side = 2_000 if len(pictures) > 20 else 8_000
        if any(max(picture.width, picture.height) > side for picture in pictures):
            return f"At least one of the image dimensions exceed max allowed size: {side} pixels"
        if any(len(picture.data) > 10 * 2**20 for picture in pictures):
            return "image exceeds 10 MB maximum"
        if sum(len(picture.data) for picture in pictures) > 32e6:
            return "Request exceeds the maximum allowed number of bytes"
    if _keeps_the_size(model) and any(_patches(picture.width, picture.height, 32) > 30_000 for picture in pictures):
        return "The image has more than 30000 patches"
    return None


def as_filler(model: str, pictures: list[Received], characters_a_token: int) -> str:
    """Text that takes as many tokens, and is the same for the same pictures, as a prefix cache needs."""
    return "".join(
        f"{zlib.crc32(picture.data.encode()):08x}".ljust(characters_a_token * _tokens(model, picture))
        for picture in pictures
    )


def _tokens(model: str, picture: Received) -> int:
    if _keeps_the_size(model):
        return math.ceil(_patches(picture.width, picture.height, 32) * 12 / 10)
    if model.startswith("gpt-4.1-mini"):
        return math.ceil(_patches_within(picture, 32, 2_048, 6_144) * 1.62)
    if re.match(r"claude-\w+-4-[56]", model):
        return _patches_within(picture, 28, 1_568, 1_568)
    if model.startswith("claude"):
        return _patches_within(picture, 28, 2_576, 4_784)
    return SERVED_TOKENS


def _keeps_the_size(model: str) -> bool:
    return bool(re.match(r"gpt-(5\.6|6)", model))


def _patches(width: int, height: int, patch: int) -> int:
    return math.ceil(width / patch) * math.ceil(height / patch)


def _patches_within(picture: Received, patch: int, longest_side: int, most: int) -> int:
    """At the largest size of the same shape that meets both limits."""
    short, long = sorted((picture.width, picture.height))
    sides = range(min(long, longest_side), 0, -1)
    counts = (_patches(side, max(1, round(side * short / long)), patch) for side in sides)
    return next(count for count in counts if count <= most)

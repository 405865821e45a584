"""What a picture costs a model, and a smaller copy of one that its provider would refuse.

DSPy's table of models says nothing of either, so the figures are from each provider's guide to vision.
"""

import math
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache
from dspy import lm15

from medprompt_dspy.support.pictures import Size, picture_size, reduced, scaled

_PHOTO = (4_000, 3_000)  # Stands for a link, which is never fetched.
_CROWD = 20
_copies: LRUCache = LRUCache(64_000_000, getsizeof=len)
_one_at_a_time = threading.Lock()  # A decoded picture can take hundreds of megabytes.


class Limits(NamedTuple):
    """What a provider refuses to go beyond. Sides are in pixels, and bytes are those of base64."""

    side: float = math.inf
    side_in_a_crowd: float = math.inf
    patches: float = math.inf
    bytes_each: float = math.inf
    bytes_in_all: float = math.inf  # Less than a request's own limit, to leave room for its text.


class Vision(NamedTuple):
    """A model scales a picture down to fit its sides and `most_patches`, and is paid for each square patch."""

    patch: int
    tokens_a_patch: float
    most_patches: float = math.inf
    long_side: float = math.inf
    short_side: float = math.inf
    base_tokens: int = 0
    limits: Limits = Limits()

    def patches(self, size: Size) -> int:
        return math.ceil(size[0] / self.patch) * math.ceil(size[1] / self.patch)

    def within_sides(self, size: Size) -> Size:
        return scaled(size, min(self.long_side / max(size), self.short_side / min(size)))


_OPENAI = Limits(bytes_each=20e6, bytes_in_all=500e6)
_ANTHROPIC = Limits(side=8_000, side_in_a_crowd=2_000, bytes_each=10e6, bytes_in_all=30e6)
_ANTHROPIC_ON_A_CLOUD = _ANTHROPIC._replace(bytes_each=5e6, bytes_in_all=19e6)
_GEMINI = Limits(bytes_in_all=19e6)
_TILES = Vision(512, 170, long_side=2_048, short_side=768, base_tokens=85, limits=_OPENAI)
_PATCHES = Vision(32, 1.2, 6_144, 2_048, limits=_OPENAI)
_BY_NAME = {  # The first match holds, and a family's last row is for its newest models.
    r"gpt-4o-mini": _TILES._replace(tokens_a_patch=5_667, base_tokens=2_833),
    r"gpt-4\.1-mini": _PATCHES._replace(tokens_a_patch=1.62),
    r"gpt-4\.1-nano": _PATCHES._replace(tokens_a_patch=2.46),
    r"gpt-5-nano": _PATCHES._replace(tokens_a_patch=1.5),
    r"o4-mini": _PATCHES._replace(tokens_a_patch=1.72),
    r"gpt-5(\.1-codex)?-mini|gpt-5\.[23]\b": _PATCHES,
    r"gpt-4": _TILES,
    r"o[13]\b": _TILES._replace(tokens_a_patch=150, base_tokens=75),
    r"gpt-5(\.1\b|-|$)": _TILES._replace(tokens_a_patch=140, base_tokens=70),
    r"gpt-5\.4\b": _PATCHES._replace(most_patches=2_500),
    r"gpt-5\.5\b": _PATCHES._replace(most_patches=10_000, long_side=6_000),
    r"gpt-\d": Vision(32, 1.2, 30_000, 65_535, limits=_OPENAI._replace(side=65_535, patches=30_000)),
    r"claude-(3|[a-z]+-4(?![-.][7-9]\b))": Vision(28, 1, 1_568, 1_568, limits=_ANTHROPIC),
    r"claude-": Vision(28, 1, 4_784, 2_576, limits=_ANTHROPIC),
    r"gemini-2": Vision(768, 258, limits=_GEMINI),
    r"gemini-": Vision(768, 0, base_tokens=1_120, limits=_GEMINI),
}
_ANY_OTHER = Vision(28, 1, 16_384)  # Qwen2.5-VL's rule, which is among the dearest for a large picture.


@cache
def _vision_of(model: str) -> Vision:
    """By its name, so that a model is known behind a proxy too."""
    vision = next((vision for name, vision in _BY_NAME.items() if re.search(rf"\b(?:{name})", model)), _ANY_OTHER)
    if vision.limits is _ANTHROPIC and model.startswith(("bedrock", "vertex")):
        return vision._replace(limits=_ANTHROPIC_ON_A_CLOUD)
    return vision


def picture_tokens(model: str, size: Size | None) -> int:
    """Exact, but for a picture over `most_patches`, which may come out a row of patches smaller."""
    vision = _vision_of(model)
    patches = min(vision.patches(vision.within_sides(size or _PHOTO)), vision.most_patches)
    return vision.base_tokens + math.ceil(round(patches * vision.tokens_a_patch, 6))


def pictures_of(request: lm15.Request) -> list[lm15.ImagePart]:
    return [part for message in request.messages for part in message.parts if part.type == "image"]


def map_pictures(request: lm15.Request, change: Callable[[lm15.ImagePart], lm15.ImagePart]) -> lm15.Request:
    if not pictures_of(request):
        return request
    messages = (
        replace(message, parts=tuple(change(part) if part.type == "image" else part for part in message.parts))
        for message in request.messages
    )
    return replace(request, messages=tuple(messages))


def with_pictures_that_fit(request: lm15.Request) -> lm15.Request:
    """Only a picture that the provider would refuse is changed."""
    vision, pictures = _vision_of(request.model), pictures_of(request)
    limits = vision.limits
    side = min(limits.side, limits.side_in_a_crowd) if len(pictures) > _CROWD else limits.side
    room = limits.bytes_each
    if sum(min(len(picture.data or ""), room) for picture in pictures) > limits.bytes_in_all:
        room = min(room, limits.bytes_in_all / len(pictures))

    def fitted(part: lm15.ImagePart) -> lm15.ImagePart:
        if not (size := picture_size(part.data or "")):
            return part
        if max(size) <= side and vision.patches(size) <= limits.patches and len(part.data) <= room:
            return part
        media_type, _, data = _copy(part.data, _size_to_send(vision, size, side), room).partition(";base64,")
        return replace(part, media_type=media_type.removeprefix("data:"), data=data)

    return map_pictures(request, fitted)


def _size_to_send(vision: Vision, size: Size, side: float) -> Size:
    """The model would see no more of a larger one."""
    size = vision.within_sides(scaled(size, side / max(size)))
    while vision.patches(size) > vision.limits.patches:
        size = scaled(size, min(0.99, math.sqrt(vision.limits.patches / vision.patches(size))))
    return size


def _copy(data: str, size: Size, room: float) -> str:
    key = sha256(data.encode()).digest(), size, room
    with _one_at_a_time:
        if key not in _copies:
            _copies[key] = reduced(data, size, room)
        return _copies[key]

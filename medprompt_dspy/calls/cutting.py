"""Noticing that a server cut a long prompt and answered anyway, as Ollama and LM Studio do.

The only sign is the token count that it reports. When that looks low, the server counts the prompt again in two
halves. They add up to more than the whole only if the whole was cut. No rule says what a served model
makes of a picture, so a server that is known to cut counts one of each size, and the rest is judged as text.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

import dspy
from dspy import lm15

from medprompt_dspy.calls.pictures import pictures_of
from medprompt_dspy.calls.prices import message_text, text_tokens
from medprompt_dspy.support.pictures import Size, picture_size

Count = Callable[[lm15.Request], Awaitable[int]]

_SHORTEST_CONTEXT = 128
_NOTICEABLE_SHORTFALL = 60
_MARGIN = 1.25  # How far a prompt's real size may run over what we expect.
_SEAM_TOKENS = 8  # Text can take a few more tokens where it is split or joined.
_ROOM_FOR_A_PICTURE = 768  # Ollama sets this many tokens aside, even for one that takes fewer.


class CutWatch:
    """What one served model's token counts have shown so far."""

    def __init__(self, *, known_to_cut: bool, is_hosted: bool = False) -> None:
        # A provider's own model behind a proxy reports an overflow, and probes would be billed.
        self._is_hosted = is_hosted
        self._known_to_cut = known_to_cut
        self._density = 1.0  # Its tokens to one of our rough ones.
        self._most_read = 0
        self._has_room_to_find = True
        self._last_whole = (0, 0)  # The rough size and the count of the last prompt that was checked and was whole.
        self._templates: dict[tuple[bool, int], int] = {}
        self._pictures: dict[Size | str | None, int] = {}  # Their tokens, by size or by link.

    async def was_cut(self, request: lm15.Request, response: lm15.Response, count: Count) -> bool:
        reported = response.usage.input_tokens or 0
        self._known_to_cut |= (response.provider_data or {}).get("system_fingerprint") == "fp_ollama"
        # Another server may give a picture fewer tokens among others than alone, which would look like a cut.
        pictures = pictures_of(request) if self._known_to_cut and reported else []
        if not pictures and (reported < _SHORTEST_CONTEXT or (self._is_hosted and not self._known_to_cut)):
            return False
        counts = [await self._picture(request, picture, count) for picture in pictures]
        in_text, set_aside = reported - sum(counts), sum(max(tokens, _ROOM_FOR_A_PICTURE) for tokens in counts)
        size = text_tokens(str(request.system or ""), *map(message_text, request.messages))
        if self._is_doubtful(in_text, size, set_aside):
            try:
                fewest = await self._fewest_tokens(request, count)
            except dspy.LMError:
                # A check that fails is no evidence against a reply, unless this server does cut.
                if self._known_to_cut:
                    raise
                return False
            if fewest > in_text:
                self._known_to_cut = True
                return True
            self._density, self._last_whole = in_text / size, (round(size), in_text)
            if self._known_to_cut and self._has_room_to_find and (in_text + set_aside) * _MARGIN > self._most_read:
                await self._find_room(request, in_text, set_aside, count)
        self._density += (in_text / size - self._density) / 8
        self._most_read = max(self._most_read, reported)
        return False

    def _is_doubtful(self, reported: int, size: float, set_aside: int) -> bool:
        # A question's ballots differ only in the order of their options.
        if round(size) == self._last_whole[0] and abs(reported - self._last_whole[1]) < 8:
            return False
        expected = size * self._density
        may_not_fit = self._known_to_cut and (max(expected, reported) + set_aside) * _MARGIN > self._most_read
        return may_not_fit or reported < min(0.9 * expected, expected - _NOTICEABLE_SHORTFALL)

    async def _find_room(self, request: lm15.Request, in_text: int, set_aside: int, count: Count) -> None:
        """Have the server read twice as much, so that later prompts of about this size need no check."""
        read, times = 0, 2 + math.ceil(2 * set_aside / max(in_text, _SEAM_TOKENS))
        with suppress(dspy.LMError):
            read = await count(_probe(request, _text(request) * times))
        self._most_read = max(self._most_read, read)
        self._has_room_to_find &= read > (in_text + set_aside) * _MARGIN

    async def _picture(self, request: lm15.Request, picture: lm15.ImagePart, count: Count) -> int:
        key = picture_size(picture.data or "") or picture.url
        if key not in self._pictures:
            blank = _probe(request, "-")
            shown = replace(blank, messages=(lm15.Message.user([picture, lm15.TextPart("-")]),))
            without = await self._template(blank, count) + bool(blank.system) + 1
            self._pictures[key] = await count(shown) - without
        return self._pictures[key]

    async def _fewest_tokens(self, request: lm15.Request, count: Count) -> int:
        """What the whole prompt takes at least: the text of its halves, and the chat template around its turns."""
        text = _text(request)
        halves = [_probe(request, half) for half in (text[: len(text) // 2], text[len(text) // 2 :])]
        around_a_half = await self._template(halves[0], count) + bool(request.system)
        in_text = sum([await count(half) - around_a_half for half in halves]) - len(request.messages)
        return in_text + await self._template(request, count) - _SEAM_TOKENS * (1 + len(pictures_of(request)))

    async def _template(self, request: lm15.Request, count: Count) -> int:
        """Ollama drops whole turns, so a short demo's loss would hide behind a guess at this."""
        has_system, turns = shape = bool(request.system), len(request.messages)
        if shape not in self._templates:
            blank = tuple(
                (lm15.Message.assistant if message.role == "assistant" else lm15.Message.user)("-")
                for message in request.messages
            )
            self._templates[shape] = await count(replace(_probe(request, "-"), messages=blank)) - has_system - turns
        return self._templates[shape]


def _text(request: lm15.Request) -> str:
    return "\n".join([str(request.system or ""), *map(message_text, request.messages)])


def _probe(request: lm15.Request, text: str) -> lm15.Request:
    config = replace(request.config, max_tokens=16, cache=None, response_format=None)
    # Without a system prompt, a server may add a long one of its own.
    system = "-" if request.system else None
    return lm15.Request(model=request.model, system=system, messages=(lm15.Message.user(text),), config=config)

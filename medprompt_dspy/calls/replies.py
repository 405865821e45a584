"""Replies, and the stores that keep them from being paid for twice.

DSPy's keys leave out the server and tell sync from async. Ours do neither, and a batch job can fill them.
"""

import copy
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self

import dspy
from dspy import lm15
from pydantic_core import from_json, to_json

from medprompt_dspy.answers.reading import split_thinking
from medprompt_dspy.calls.faults import error_in, has_thought
from medprompt_dspy.calls.models import Route
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.concurrency import Mode, on_disk_thread
from medprompt_dspy.dspy_compat import (
    request_to_dict,
    response_from_dict,
    response_text,
    response_to_dict,
)
from medprompt_dspy.errors import CacheError
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.text import shorten, well_formed

Role = Literal["answer", "extra", "follow-up"]  # An extra is a further completion that `n` asked for.

_TEMPLATED_ENDING = re.compile(r"^(?:<\w+>|\[\[ ## |\{|```)", re.MULTILINE)
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|\n")
_STATES_ANSWER = re.compile(r"(?i:answer(?: is\b|\**:))|\[[A-Z, ]+\]\W*$")


@dataclass(frozen=True, slots=True)
class Reply:
    """From the store, a reply keeps the usage that it first had."""

    lm: dspy.BaseLM
    client: dict[str, Any]  # The call's own server, key and the like.
    request: lm15.Request
    key: str  # Its name in the store.
    response: lm15.Response
    usage: Usage
    role: Role = "answer"

    @property
    def text(self) -> str:
        return response_text(self.response) or ""

    @property
    def thinking(self) -> str:
        return "\n".join(part.text for part in self.response.message.parts if part.type == "thinking").strip()

    @property
    def has_thought(self) -> bool:
        return bool(self.usage.hidden_tokens) or has_thought(self.response)

    @property
    def truncated(self) -> bool:
        return self.response.finish_reason == "length"

    @property
    def trouble(self) -> str:
        """Why it may hold no answer."""
        if not self.truncated:
            if self.has_thought and not self.text.strip():
                return "The last reply held only thinking: lower the model's reasoning effort."
            return f"The last reply was: {shorten(self.text, 200)!r}"
        return f"The last reply was cut off after {self.usage.output_tokens:,} tokens" + (
            " while the model was thinking: raise max_tokens, or lower its reasoning effort."
            if self.has_thought and not self.text.strip()
            else ": raise max_tokens, or the server's context length."
        )

    @property
    def forced(self) -> bool:
        return bool((self.response.provider_data or {}).get("forced"))


def last_answer(replies: list[Reply]) -> Reply | None:
    return next((reply for reply in reversed(replies) if reply.role == "answer"), None)


def with_thinking_apart(request: lm15.Request, response: lm15.Response) -> lm15.Response:
    """Thinking that a server left in the text becomes a part of its own, so that no adapter reads it as the answer."""
    text = response_text(response) or ""
    if not text.strip():
        return _with_answer_apart(response)
    thinking, rest = split_thinking(text)
    # A signature may have an output of that name.
    if rest == text or re.search("(?i)`(think|thinking|thought)`", str(request.system)):
        return response
    parts = [part for part in response.message.parts if part.type != "text"]
    thought = [lm15.ThinkingPart(thinking)] if thinking else []
    return replace(response, message=replace(response.message, parts=(*thought, *parts, lm15.TextPart(rest.strip()))))


def _with_answer_apart(response: lm15.Response) -> lm15.Response:
    """A server may file a whole reply as thinking. Only an answer that ends it counts, never a guess on the way."""
    parts = response.message.parts
    if response.finish_reason != "stop" or any(part.type not in ("text", "thinking") for part in parts):
        return response
    thinking = "\n".join(part.text for part in parts).strip()
    answer = _SENTENCE_BREAK.split(thinking)[-1]
    if thinking.endswith((">", "## ]]", "}", "```")) and (template := _TEMPLATED_ENDING.search(thinking)):
        answer = thinking[template.start() :]
    elif not _STATES_ANSWER.search(answer) or answer.endswith("?"):
        return response
    parts = (lm15.ThinkingPart(thinking.removesuffix(answer).strip()), lm15.TextPart(answer))
    return replace(response, message=replace(response.message, parts=parts))


def mended(response: lm15.Response) -> lm15.Response:
    """Without halves of emoji, which no file or later request can hold."""
    texts = [getattr(part, "text", "") for part in response.message.parts]
    if well_formed(texts) == texts:
        return response
    return replace(response_from_dict(well_formed(response_to_dict(response))), provider_data=response.provider_data)


@dataclass(frozen=True)
class Stored:
    response: lm15.Response
    usage: Usage
    tier: str | None = None  # A batch or flex reply stays at half of any price that is set later.

    def dump(self) -> dict[str, Any]:
        forced = bool((self.response.provider_data or {}).get("forced"))
        response = response_to_dict(self.response, include_provider_data=forced)
        usage = [getattr(self.usage, field.name) for field in fields(Usage)]
        return {"response": response, "usage": usage, "tier": self.tier}

    @cached_property
    def as_json(self) -> bytes:
        return to_json(self.dump())

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        return cls(response_from_dict(saved["response"]), Usage(*saved["usage"]), saved.get("tier"))


def reply_key(route: Route, request: lm15.Request, rollout: Any) -> str:
    if request.config.service_tier:
        # The tier changes the price and the wait, not the reply.
        request = replace(request, config=replace(request.config, service_tier=None))
    return digest(route.provider, (route.endpoint or "").rstrip("/"), request_to_dict(request), rollout)


class Store(Protocol):
    async def fetch(self, key: str, mode: Mode) -> Stored | None: ...

    async def keep(self, key: str, stored: Stored, mode: Mode) -> Stored:
        """Returns the reply that the store now holds."""


async def look_up(stores: Sequence[Store], key: str, ask: Callable[[], Awaitable[Stored]], mode: Mode) -> Stored:
    """The reply in the first store that has one, or else a new one. The stores before that keep it."""
    if not stores:
        return await ask()
    store, *others = stores
    return await store.fetch(key, mode) or await store.keep(key, await look_up(others, key, ask, mode), mode)


class NewRequest(BaseException):
    """A closed archive has no reply to a request. No Exception, so a program's own handler can't hide it."""


class Replies(Protocol):
    """As JSON, which is small and gives the garbage collector nothing to search. A dict will do."""

    def get(self, key: str, /) -> bytes | None: ...

    def setdefault(self, key: str, reply: bytes, /) -> bytes: ...

    def items(self) -> Iterable[tuple[str, bytes]]: ...


class Archive(NamedTuple):
    """The replies behind a result. Running a program on them shows whether it still sends those requests."""

    replies: Replies
    is_closed: bool = False

    async def fetch(self, key: str, mode: Mode) -> Stored | None:
        if reply := self.replies.get(key):
            return Stored.load(from_json(reply))
        if self.is_closed:
            raise NewRequest
        return None

    async def keep(self, key: str, stored: Stored, mode: Mode) -> Stored:
        """Copies of a question may send one request at once. All take the first reply, as they will on a resume."""
        if (first := self.replies.setdefault(key, stored.as_json)) is not stored.as_json:
            return Stored.load(from_json(first))
        return stored


class Cache(NamedTuple):
    """DSPy's cache, under keys of our own."""

    when_full: Callable[[CacheError], None] | None = None
    bars_thinking: bool = False

    async def fetch(self, key: str, mode: Mode) -> Stored | None:
        saved = await mode.run(_in_cache, _get, {"medprompt_reply": key})
        stored = saved and Stored.load(well_formed(saved))
        if not stored or error_in(stored.response) or (self.bars_thinking and has_thought(stored.response)):
            return None
        return stored

    async def keep(self, key: str, stored: Stored, mode: Mode) -> Stored:
        if not await mode.run(put_in_cache, key, stored) and self.when_full:
            self.when_full(unwritable())
        return stored


def cache_is_on() -> bool:
    return dspy.cache.enable_disk_cache or dspy.cache.enable_memory_cache


def put_in_cache(key: str, stored: Stored) -> bool:
    """Whether it was kept as lastingly as the cache is set to. DSPy passes over a failed write in silence."""
    return _in_cache(_put, {"medprompt_reply": key}, stored.dump())


def require_writable() -> None:
    """Find out before paying that replies can be kept. DSPy turns a disk cache off if it can't open it."""
    folder = dspy.cache.disk_cache_dir
    if dspy.cache.enable_disk_cache:
        writable = _in_cache(_put, {"medprompt_probe": os.urandom(8).hex()}, True)
    else:
        nearest = folder and next(place for place in (Path(folder), *Path(folder).absolute().parents) if place.exists())
        writable = not nearest or (nearest.is_dir() and os.access(nearest, os.W_OK))
    if not writable:
        raise unwritable()


def unwritable() -> CacheError:
    return CacheError(
        f"Replies can't be written to the cache in {dspy.cache.disk_cache_dir}, which is full or read-only. "
        "Make room, or move it with --cache-dir or dspy.configure_cache."
    )


def _get(request: dict[str, str]) -> Any:
    """DSPy would also hold a million replies in memory, so they go there only if there is no disk."""
    cache = copy.copy(dspy.cache)
    cache.enable_memory_cache &= not cache.enable_disk_cache
    return cache.get(request)


def _put(request: dict[str, str], value: Any) -> bool:
    dspy.cache.put(request, value, enable_memory_cache=not dspy.cache.enable_disk_cache)
    return not dspy.cache.enable_disk_cache or dspy.cache.cache_key(request) in dspy.cache.disk_cache


def _in_cache[T](function: Callable[..., T], *args: Any) -> T:
    return on_disk_thread(function, *args) if dspy.cache.enable_disk_cache else function(*args)

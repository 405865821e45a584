"""Everything that must cross a user's module: what we tell the parts inside it, and what they report back.

It travels in `dspy.context`, which follows threads, asyncio and `dspy.Parallel`, so no module is changed per call.
"""

from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol

import dspy

from medprompt_dspy.calls.prices import Usage, total
from medprompt_dspy.calls.replies import Archive, Reply
from medprompt_dspy.calls.run import Run
from medprompt_dspy.dspy_compat import overrides
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.limits import MAX_K


class Slot[T]:
    """A value for everything inside `with dspy.context(**slot.to(value))`."""

    def __init__(self, name: str, default: T) -> None:
        self._name, self._default = f"medprompt_{name}", default

    def get(self) -> T:
        # `dspy.settings.get` raises and catches an error for each name that isn't set.
        return overrides.get().get(self._name, self._default)

    def to(self, value: T) -> dict[str, Any]:
        return {self._name: value}


class Rollout(NamedTuple):
    """Which ballot a call belongs to."""

    key: tuple[Any, ...] = ()  # Keeps the stored replies of ballots with one prompt apart.
    repeats_prompt: bool = False  # At temperature zero this ballot would only echo another.
    reuses_prefix: bool = False  # Later calls will share this prompt up to its last turn.
    alternatives: int = 0  # How many of each token's likeliest rivals to ask the provider for.
    labels: str = ""  # Every label that the ballot may give, in lower case. Their tokens keep their rivals.
    follows_up: bool = False  # The call continues a ballot's conversation by two turns.
    asked: dict[str, count[int]] | None = None  # How often this ballot or question has sent each request.

    def then(self, *key: Any, repeats_prompt: bool) -> Rollout:
        return self._replace(key=(*self.key, *key), repeats_prompt=self.repeats_prompt or repeats_prompt, asked={})

    def numbered(self, reply_key: str) -> str:
        """With the cache off, a program that sends a request again wants another sample."""
        before = 0 if self.asked is None else next(self.asked.setdefault(reply_key, count()))
        return digest(reply_key, before) if before else reply_key


class Allowance(NamedTuple):
    """How much of its module a voter may use."""

    most_demos: int = MAX_K
    may_reason: bool = True


class Attempt(NamedTuple):
    """One try at writing a training question's demos. Every vote in the program casts a single shuffled ballot."""

    seed: int
    number: int
    turn: int  # Which module casts the ballot, in a vote that has several.


class DemoSupply(Protocol):
    """One input's demos, for each predictor by its slot."""

    def demos_for(self, slot: str) -> list[dict[str, Any]]: ...

    def drop_farthest(self, slot: str, tried: int) -> bool: ...

    def note_sent(self, slot: str, count: int) -> None: ...


@dataclass
class Transcript:
    """What one call of a program did: its replies and failures, its predictors' steps, its demos and its votes."""

    events: list[Any] = field(default_factory=list)
    trace: list[tuple[dspy.Predict, dict[str, Any], dspy.Prediction]] = field(default_factory=list)

    def listening(self) -> dict[str, Any]:
        """The settings under which this hears of every event, as do the transcripts around it."""
        return TRANSCRIPTS.to((*TRANSCRIPTS.get(), self))

    def recording(self, **settings: Any) -> AbstractContextManager[None]:
        """Listen, and keep DSPy's trace to itself too."""
        return dspy.context(trace=self.trace, **self.listening(), **settings)

    def of[T](self, kind: type[T]) -> list[T]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def replies(self) -> list[Reply]:
        return self.of(Reply)

    @property
    def usage(self) -> Usage:
        return total(reply.usage for reply in self.replies)

    def note_reading(self, *, readable: bool) -> None:
        if run := RUN.get():
            run.note_reading(self.replies, readable=readable)


RUN = Slot[Run | None]("run", None)
ARCHIVE = Slot[Archive | None]("archive", None)
ROLLOUT = Slot("rollout", Rollout())
ATTEMPT = Slot[Attempt | None]("attempt", None)
ALLOWANCE = Slot("allowance", Allowance())
HIDDEN = Slot[frozenset[str]]("hidden", frozenset())  # Stem keys that must not be shown as demos.
LOOKUPS = Slot[dict[Any, Future[Any]] | None]("lookups", None)  # Shared by the ballots of one question.
DEMOS = Slot[DemoSupply | None]("demos", None)
TRANSCRIPTS = Slot[tuple[Transcript, ...]]("transcripts", ())

UNOBSERVED = {**TRANSCRIPTS.to(()), **RUN.to(None), "callbacks": [], "disable_history": True, "send_stream": None}
"""The settings for a trial call that nothing outside it should count."""


def note(event: object) -> None:
    for transcript in TRANSCRIPTS.get():
        transcript.events.append(event)

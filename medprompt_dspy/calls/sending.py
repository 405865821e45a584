"""Getting one request answered: at its server's pace, within the run's budget, and through passing faults."""

import random
import time
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import dspy
from dspy import lm15

from medprompt_dspy.calls.cutting import CutWatch
from medprompt_dspy.calls.faults import Fault, error_in, fault_of, restated
from medprompt_dspy.calls.models import Route, facts_of
from medprompt_dspy.calls.pace import Pace, Turn
from medprompt_dspy.calls.prices import tier_of, usage_of
from medprompt_dspy.calls.replies import Stored, mended
from medprompt_dspy.calls.run import Run
from medprompt_dspy.concurrency import Mode
from medprompt_dspy.dspy_compat.hooks import OneTry
from medprompt_dspy.support.digests import digest

_NEVER_CUT = ("openai", "azure", "anthropic", "gemini")
PAUSES = (0.5, 1, 2, 4)  # Seconds before each new try, and the last from then on.
PATIENCE_SECONDS = 600  # For a server that pushes every call back.


@cache
def _pace(provider: str, endpoint: str | None, model: str, key_digest: str) -> Pace:
    """A rate limit belongs to one key and one model."""
    return Pace()


@cache
def _cut_watch(name: str, endpoint: str | None, maker: str | None) -> CutWatch:
    return CutWatch(known_to_cut=name.startswith(("ollama", "lm_studio", "lm-studio")), is_hosted=maker in _NEVER_CUT)


class Sender:
    def __init__(self, lm: dspy.BaseLM, client: dict[str, Any], route: Route, run: Run | None, mode: Mode) -> None:
        self._model, self._route, self._run, self._mode = OneTry(lm, client), route, run, mode
        provider, model = route.listed_as
        self._pace = _pace(provider.removesuffix("-chat"), route.endpoint, model, digest(str(route.api_key)))
        # A long run meets enough faults to outlast DSPy's usual retries.
        self._tries = 2 * (lm.num_retries + 1) if lm.num_retries else 1

    async def send(self, request: lm15.Request) -> Stored:
        stored, route = await self._with_retries(request), self._route

        async def count(probe: lm15.Request) -> int:
            with dspy.context(send_stream=None):
                return (await self._with_retries(probe, any_reply=True)).response.usage.input_tokens or 0

        watch = _cut_watch(route.name, route.endpoint, facts_of(route).maker)
        if route.is_served and await watch.was_cut(request, stored.response, count):
            message = f"The server cut the prompt to {stored.response.usage.input_tokens:,} tokens."
            raise dspy.ContextWindowExceededError(model=route.name, message=message)
        return stored

    async def _with_retries(self, request: lm15.Request, *, any_reply: bool = False) -> Stored:
        failures = 0
        while True:
            turn = await self._turn()
            fault: Fault | None = Fault.FAILED
            retry_after = None
            try:
                stored = await self._once(request)
                if not any_reply and (error := error_in(stored.response)):
                    raise error
            except dspy.LMError as raised:
                fault = fault_of(raised) or Fault.FAILED
                # With the server to itself, the call alone is too much for it.
                fault = Fault.OVERFLOW if fault is Fault.CROWDED and turn.alone else fault
                if self._route.is_served and _timed_out(raised):
                    self._pace.note_timeout(turn, time.monotonic())
                error = restated(raised, fault)
                retry_after, failures = error.retry_after, failures + (fault is Fault.TRY_AGAIN)
                if not self._goes_on(error, fault, failures):
                    raise error from error.__cause__
            else:
                fault = None
                return stored
            finally:
                self._pace.end(turn, time.monotonic(), fault, min(retry_after or 0, PATIENCE_SECONDS))
            if fault is Fault.TRY_AGAIN:
                usual = PAUSES[min(failures, len(PAUSES)) - 1] * random.SystemRandom().uniform(0.5, 1)
                await self._mode.sleep(usual if retry_after is None else min(retry_after, 60))

    def _goes_on(self, error: dspy.LMError, fault: Fault, failures: int) -> bool:
        if fault is Fault.WAIT:
            waited = self._pace.refusing_for(time.monotonic()) + (error.retry_after or 0)
            if waited > PATIENCE_SECONDS:
                error.add_note("The server's limit won't lift within ten minutes.")
                fault = Fault.HOPELESS
        if error.status == 404 and self._route.endpoint and not urlsplit(self._route.endpoint).path.strip("/"):
            error.add_note("Most servers' addresses end in /v1, and Ollama's does too.")
        if fault is Fault.HOPELESS and self._run:
            self._run.stop(error)
        if fault is Fault.TRY_AGAIN:
            return failures < self._tries
        return fault is Fault.CROWDED or (fault is Fault.WAIT and self._tries > 1)

    async def _turn(self) -> Turn:
        while not isinstance(turn := self._pace.start(time.monotonic()), Turn):
            if self._run:
                self._run.require_running()
            await self._mode.sleep(min(turn, 1))
        return turn

    async def _once(self, request: lm15.Request) -> Stored:
        run, usage, timed_out = self._run, None, False
        claim = await self._mode.run(run.admit, self._route, request) if run else None
        try:
            response = mended(await self._mode.call(self._model, request))
            usage = usage_of(self._route, response, request.config.service_tier)
            return Stored(response, usage, tier_of(response, request.config.service_tier))
        except dspy.LMError as error:
            if isinstance(partial := getattr(error, "partial", None), lm15.Response):
                usage = usage_of(self._route, partial, request.config.service_tier)
            elif claim and _was_abandoned(error):
                usage, timed_out = claim.expected, _timed_out(error)
            raise
        finally:
            if run and claim:
                run.release(claim, usage, timed_out=timed_out)


def _timed_out(error: dspy.LMError) -> bool:
    return isinstance(error, dspy.LMTimeoutError) or "timed out" in str(error)


def _was_abandoned(error: dspy.LMError) -> bool:
    """Whether the request reached the server and no answer came back. The provider bills it all the same."""
    cause: BaseException | None = error
    while cause and "connect" not in type(cause).__name__.lower().replace("connection", ""):
        cause = cause.__cause__
    return isinstance(error, dspy.LMTimeoutError | dspy.LMTransportError) and not cause

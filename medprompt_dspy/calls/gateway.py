"""The one door through which every model call inside our modules and runs goes."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import dspy
from dspy import lm15

from medprompt_dspy.calls.budget import Account
from medprompt_dspy.calls.context import ARCHIVE, ROLLOUT, RUN, Rollout, note
from medprompt_dspy.calls.faults import rejects_logprobs
from medprompt_dspy.calls.hints import note_refusal, trimmed, with_hints, within_limits
from medprompt_dspy.calls.models import Route, effort_in, facts_of, naming_the_extra, off_switch_for, route_of
from medprompt_dspy.calls.pictures import pictures_of, with_pictures_that_fit
from medprompt_dspy.calls.prices import repriced
from medprompt_dspy.calls.replies import (
    Archive,
    Cache,
    NewRequest,
    Reply,
    Role,
    Store,
    Stored,
    cache_is_on,
    look_up,
    reply_key,
    with_thinking_apart,
)
from medprompt_dspy.calls.run import Run
from medprompt_dspy.calls.sending import Sender
from medprompt_dspy.concurrency import ASYNC, SYNC, Mode, finish
from medprompt_dspy.dspy_compat import (
    CLIENT_KEYS,
    CallResult,
    PreparedCall,
    candidate_calls,
    combine,
    is_extra_completion,
)
from medprompt_dspy.dspy_compat.hooks import intercepted_by

ABOUT_ZERO = 0.05
RESAMPLING_TEMPERATURE = 0.7


class _Gateway:
    """Gives each call its ballot's key in the stores, the run's limits and a record."""

    def execute(self, lm: dspy.BaseLM, call: PreparedCall) -> CallResult:
        return finish(_answer(lm, call, SYNC))

    async def aexecute(self, lm: dspy.BaseLM, call: PreparedCall) -> CallResult:
        return await _answer(lm, call, ASYNC)


def through_gateway() -> dict[str, Any]:
    """The DSPy settings under which calls go through the gateway."""
    return intercepted_by(_Gateway())


@contextmanager
def paid_run(num_threads: int, max_cost: float | None, batch: bool, progress: bool) -> Iterator[Run]:
    """Start a run. Inside another, this is a part of that one, and both caps hold."""
    if outer := RUN.get():
        with spending_as(outer.under(Account(max_cost))) as part:
            yield part
        return
    # A run counts its cut-off replies. DSPy's warning for each would bury the progress bar.
    logger = logging.getLogger("dspy.clients.lm")
    logger.addFilter(is_news := lambda line: not (RUN.get() and "truncated" in str(line.msg)))
    try:
        with Run(num_threads, max_cost, batch, progress) as run, spending_as(run):
            yield run
    finally:
        logger.removeFilter(is_news)


@contextmanager
def spending_as(run: Run) -> Iterator[Run]:
    """Have every call inside belong to this run, or this part of one."""
    with dspy.context(**RUN.to(run), **through_gateway()):
        yield run


async def _answer(lm: dspy.BaseLM, call: PreparedCall, mode: Mode) -> CallResult:
    if call.n == 1:
        return await _complete(lm, call, mode)
    # Each completion is a call of its own, as it is under DSPy's adapters.
    candidates = candidate_calls(lm, {"n": call.n, "rollout_id": call.rollout_id}, call.request)
    results = [
        await _complete(lm, replace(call, request=request, rollout_id=own.get("rollout_id", call.rollout_id)), mode)
        for request, own in candidates
    ]
    return combine(results, model_type=lm.model_type)


async def _complete(lm: dspy.BaseLM, call: PreparedCall, mode: Mode) -> CallResult:
    client = {name: value for name, value in call.options.items() if name in CLIENT_KEYS}
    route, rollout = route_of(lm, client), ROLLOUT.get()
    facts_of(route).require_effort(effort_in(call.request.config))
    stores = _stores_for(call, route)
    request, is_cached = _for_this_ballot(route, call.request, rollout), call.cache and cache_is_on()
    key = reply_key(route, request, (rollout.key, call.rollout_id)) if stores else ""
    if key and not is_cached:
        key = rollout.numbered(key)
    is_paid = False

    async def ask() -> Stored:
        nonlocal is_paid
        is_paid = True
        if is_cached and (run := RUN.get()):
            run.require_cache()
        return await _send(lm, client, route, request, key if is_cached else None, mode)

    try:
        stored = await look_up(stores, key, ask, mode)
    except dspy.LMError as error:
        note(error)
        raise
    except NewRequest:
        raise NewRequest(lm.model) from None
    usage = stored.usage if is_paid else repriced(route.name, stored.usage, stored.tier)
    response = with_thinking_apart(request, stored.response)
    note(Reply(lm, client, request, key, response, usage, _role(call, rollout)))
    result = CallResult.native(response, model_type=lm.model_type, logprobs=call.request.config.logprobs is not None)
    # DSPy's history and usage then show a stored reply as they show one from its own cache.
    return replace(result, cost=usage.dollars) if is_paid else replace(result, usage={}, cache_hit=True)


def _stores_for(call: PreparedCall, route: Route) -> list[Store]:
    """A folder's own replies come first. With the cache off, a run still pays only once for each call."""
    archive, run = ARCHIVE.get(), RUN.get()
    stores: list[Store] = [archive] if archive else []
    if call.cache and cache_is_on():
        # A reply that was bought without the switch has the same key, and the thinking that isn't wanted.
        bars_thinking = bool(off_switch_for(call.request, route)) and not call.request.tools
        stores.append(Cache(when_full=run.stop if run else None, bars_thinking=bars_thinking))
    elif run:
        stores.append(Archive(run.replies))
    return stores


def _role(call: PreparedCall, rollout: Rollout) -> Role:
    if rollout.follows_up:
        return "follow-up"
    return "extra" if is_extra_completion(call.rollout_id) else "answer"


async def _send(
    lm: dspy.BaseLM, client: dict[str, Any], route: Route, request: lm15.Request, key: str | None, mode: Mode
) -> Stored:
    rollout, run = ROLLOUT.get(), RUN.get()
    shared_turns = len(request.messages) - 1 - 2 * rollout.follows_up
    hinted = with_hints(request, route, shared_turns if rollout.reuses_prefix else 0)
    if rollout.alternatives:
        hinted = within_limits(hinted, route)
    if pictures_of(hinted):
        hinted = await mode.run(with_pictures_that_fit, hinted)
    if run and run.batch and key and route.speaks_openai:
        run.batch.defer(key, route, hinted)
    try:
        with naming_the_extra(lm):
            stored = await Sender(lm, client, route, run, mode).send(hinted)
    except dspy.LMError as error:
        if not (rollout.alternatives and hinted.config.logprobs is not None and rejects_logprobs(error)):
            raise
        note_refusal(hinted, route)
        return await _send(lm, client, route, request, key, mode)
    if rollout.alternatives and "form" not in (request.config.extensions or {}):
        return replace(stored, response=trimmed(stored.response, rollout.labels))
    return stored


def _for_this_ballot(route: Route, request: lm15.Request, rollout: Rollout) -> lm15.Request:
    config = request.config
    # A local model that scores its answers always gives them, so one stored reply serves soft and counted votes.
    if rollout.alternatives and config.logprobs is None and not {"direct", "form"} & set(config.extensions or ()):
        config = replace(config, logprobs=rollout.alternatives)
    if rollout.repeats_prompt:
        if config.temperature is not None and config.temperature <= ABOUT_ZERO:
            takes = facts_of(route).takes_temperature(config)
            config = replace(config, temperature=RESAMPLING_TEMPERATURE) if takes else config
        if config.seed is not None:
            # A fixed seed would make the samples one.
            config = replace(config, seed=random.Random(repr((config.seed, rollout.key))).randrange(2**31))
    return request if config is request.config else replace(request, config=config)

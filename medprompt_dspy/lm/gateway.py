"""The one door through which our predictors reach a model."""

import asyncio
import random
import time
from dataclasses import replace
from functools import partial
from typing import Any

import dspy
from dspy import lm15

from medprompt_dspy.choices.identity import search_text
from medprompt_dspy.choices.letters import options_in
from medprompt_dspy.lm import store
from medprompt_dspy.lm.dspy_internals import CLIENT_KEYS, CallResult, build_request, candidate_calls
from medprompt_dspy.lm.faults import is_overflow
from medprompt_dspy.lm.hints import with_hints
from medprompt_dspy.lm.route import Route, is_local, route_of
from medprompt_dspy.lm.scope import Scope, current, note
from medprompt_dspy.lm.usage import Reply, usage_of
from medprompt_dspy.support.steps import Step, Steps, adrive, blocking, drive

ABOUT_ZERO = 0.05
RESAMPLING_TEMPERATURE = 0.7


class Gateway:
    """Stands in for a `dspy.LM`, and gives each call its ballot's cache key, the run's limits and a record."""

    wrapped: dspy.BaseLM

    def __init__(self, lm: dspy.BaseLM) -> None:
        vars(self)["wrapped"] = lm

    # DSPy checks `isinstance(lm, BaseLM)`, and reads and caches attributes on it.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Gateway, (self.wrapped,)

    def __call__(self, prompt: lm15.Request | str, **options: Any) -> Any:
        return drive(_answer(self.wrapped, prompt, options))

    async def acall(self, prompt: lm15.Request | str, **options: Any) -> Any:
        return await adrive(_answer(self.wrapped, prompt, options))


def gated(lm: Any) -> Any:
    """`lm` behind the gateway. Anything that isn't a model is left for DSPy to explain."""
    return Gateway(lm) if type(lm) is not Gateway and isinstance(lm, dspy.BaseLM) else lm


def _answer(lm: dspy.BaseLM, prompt: lm15.Request | str, options: dict[str, Any]) -> Steps[Any]:
    if not isinstance(prompt, str):
        return (yield from _complete(lm, prompt, options))
    outputs = []
    for request, own_options in candidate_calls(lm, options, build_request(lm, prompt, options)):
        response = yield from _complete(lm, request, own_options)
        outputs += CallResult.native(response, model_type=lm.model_type).outputs
    return outputs


def _complete(lm: dspy.BaseLM, request: lm15.Request, options: dict[str, Any]) -> Steps[lm15.Response]:
    scope, client = current(), {name: value for name, value in options.items() if name in CLIENT_KEYS}
    run, route = scope.run, route_of(lm, client)
    request = _for_this_ballot(lm, request, scope)
    stores = options.get("cache", True) and store.uses_store(lm)
    # With the cache off, a run still pays only once for each call.
    memory = run.replies if run and not stores else {}
    rollout = (scope.rollout, options.get("rollout_id", lm.kwargs.get("rollout_id")))
    key = store.reply_key(route, request, rollout) if stores or run else ""
    reply = store.fetch(key) if stores else memory.get(key)
    if reply:
        _replay(lm, request, reply.response)
    else:
        request = with_hints(request, route, reuses_prefix=scope.reuses_prefix)
        try:
            if run and run.batch:
                run.batch.defer(key, route, request)
            reply = yield from _send(lm, route, request, client, scope)
        except dspy.LMInvalidRequestError as error:
            if is_overflow(error) and not isinstance(error, dspy.ContextWindowExceededError):
                raise dspy.ContextWindowExceededError(model=lm.model, message=error.message) from error
            raise
        if stores:
            store.keep(key, reply)
        memory[key] = reply
    note(reply)
    return reply.response


def _for_this_ballot(lm: dspy.BaseLM, request: lm15.Request, scope: Scope) -> lm15.Request:
    config = request.config
    if scope.repeats_prompt:
        if config.temperature is not None and config.temperature <= ABOUT_ZERO:
            config = replace(config, temperature=RESAMPLING_TEMPERATURE)
        if config.seed is not None:
            # A fixed seed would make the samples one.
            config = replace(config, seed=random.Random(repr((config.seed, scope.rollout))).randrange(2**31))
    if scope.question and is_local(lm) and lm.engine.force_answer:
        stem = search_text({**scope.question, "options": []})
        config = replace(config, extensions={"force_answer": {"options": options_in(scope.question), "question": stem}})
    return request if config is request.config else replace(request, config=config)


def _send(lm: dspy.BaseLM, route: Route, request: lm15.Request, client: dict[str, Any], scope: Scope) -> Steps[Reply]:
    send = Step(partial(lm, request, cache=False, **client), partial(lm.acall, request, cache=False, **client))
    if scope.run is None:
        response = yield send
        return Reply(response, usage_of(route, request, response))
    reserved = yield blocking(scope.run.admit, route, request)
    usage, failure = None, None
    try:
        try:
            response = yield send
        except dspy.LMError as error:
            if not (lm.num_retries and dspy.is_retryable_lm_error(error)):
                raise
            # A long run meets enough faults to outlast DSPy's retries, which also strike in step: go round again.
            pause = random.SystemRandom().random()
            yield Step(partial(time.sleep, pause), partial(asyncio.sleep, pause))
            response = yield send
        usage = usage_of(route, request, response)
        return Reply(response, usage)
    except Exception as error:
        failure = error
        raise
    finally:
        scope.run.release(reserved, usage, failure)


class _Stored:
    def __init__(self, response: lm15.Response) -> None:
        self.response = response

    def complete(self, request: lm15.Request) -> lm15.Response:
        return self.response


def _replay(lm: dspy.BaseLM, request: lm15.Request, response: lm15.Response) -> None:
    """Show a stored reply to callbacks and history, as DSPy does with its own, and charge nothing for it."""
    stand_in = dspy.BaseLM(lm.model, engine=_Stored(response), cache=False, callbacks=lm.callbacks)
    stand_in.history = lm.history
    with dspy.context(usage_tracker=None, send_stream=None):
        stand_in(request)

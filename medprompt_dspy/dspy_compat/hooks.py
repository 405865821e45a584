"""Our hooks into DSPy. Outside our modules and runs, calls go on untouched.

A wrapper around the configured model would miss one in a list, a closure or a metric, and DSPy's callbacks can watch
a call but not answer it. Every call reaches `execution.execute` or `aexecute`, however its arguments were given.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakSet

import dspy
from dspy import lm15
from dspy._vendor.lm15.providers import anthropic, gemini, openai, openai_chat
from dspy.clients import execution
from dspy.clients.call_result import CallResult
from dspy.clients.execution import PreparedCall

from medprompt_dspy.dspy_compat import overrides

_INTERCEPTOR, _IS_SENDING = "medprompt_interceptor", "medprompt_is_sending"
_our_hooks = WeakSet[Callable[..., Any]]()


class Interceptor(Protocol):
    def execute(self, lm: dspy.BaseLM, call: PreparedCall) -> CallResult: ...

    async def aexecute(self, lm: dspy.BaseLM, call: PreparedCall) -> CallResult: ...


def intercepted_by(interceptor: Interceptor) -> dict[str, Any]:
    """The DSPy settings under which it takes every call. A host's own patch may have undone the hooks since."""
    for name, hook in _HOOKS.items():
        if (current := getattr(execution, name)) not in _our_hooks:
            _our_hooks.add(hooked := hook(current))
            setattr(execution, name, hooked)
    return {_INTERCEPTOR: interceptor, _IS_SENDING: False}


def _hook_execute(execute: Callable[..., Any]) -> Callable[..., Any]:
    def hooked(lm: dspy.BaseLM, call: PreparedCall) -> CallResult:
        interceptor = overrides.get().get(_INTERCEPTOR)
        return interceptor.execute(lm, call) if interceptor else execute(lm, call)

    return hooked


def _hook_aexecute(aexecute: Callable[..., Any]) -> Callable[..., Any]:
    async def hooked(lm: dspy.BaseLM, call: PreparedCall) -> CallResult:
        interceptor = overrides.get().get(_INTERCEPTOR)
        return await (interceptor.aexecute(lm, call) if interceptor else aexecute(lm, call))

    return hooked


def _hook_pricing(price_result: Callable[..., Any]) -> Callable[..., Any]:
    def hooked(*arguments: Any) -> None:
        # DSPy searches its table of models for every call's price. The interceptor has its own at hand.
        if not overrides.get().get(_IS_SENDING):
            price_result(*arguments)

    return hooked


_HOOKS = {"execute": _hook_execute, "aexecute": _hook_aexecute, "_price_result": _hook_pricing}


class OneTry:
    """A model's calls as DSPy sends them, but with no cache and no retries."""

    def __init__(self, lm: dspy.BaseLM, client: dict[str, Any]) -> None:
        self._lm, self._client = copy.copy(lm), client
        self._lm.num_retries = 0
        self._settings: dict[str, Any] = {_INTERCEPTOR: None, _IS_SENDING: True}
        if not (isinstance(lm.engine, str) or hasattr(lm.engine, "stream")):
            self._settings["send_stream"] = None

    def __call__(self, request: lm15.Request) -> lm15.Response:
        with dspy.context(**self._settings):
            return execution.execute(self._lm, self._call(request, asynchronous=False)).responses[0]

    async def acall(self, request: lm15.Request) -> lm15.Response:
        with dspy.context(**self._settings):
            return (await execution.aexecute(self._lm, self._call(request, asynchronous=True))).responses[0]

    def _call(self, request: lm15.Request, *, asynchronous: bool) -> PreparedCall:
        return PreparedCall(request, None, self._client, cache=False, rollout_id=None, n=1, asynchronous=asynchronous)


@dataclass(frozen=True)
class ExplicitCache(lm15.CacheConfig):
    """Cache only up to the mark, or nothing if there is none. DSPy asks for this only on names like `gpt-5.6`."""


@dataclass(frozen=True)
class AnthropicCache(lm15.CacheConfig):
    """Anthropic's `cache_control` mark in a chat request, which is how OpenRouter takes it."""

    turn: int = -2


def error_body(error: BaseException) -> str:
    """The provider's whole error, of which DSPy keeps only a message and a code."""
    return getattr(error.__cause__, "medprompt_body", "")


def _add_cache_fields(provider: Any) -> None:
    build = provider._payload

    @functools.wraps(build)
    def payload(self: Any, request: lm15.Request, stream: bool) -> dict[str, Any]:
        body, cache = build(self, request, stream), request.config.cache
        if isinstance(cache, ExplicitCache):
            body["prompt_cache_options"] = {"mode": "explicit"}
        elif isinstance(cache, AnthropicCache):
            turn = body["messages"][cache.turn]
            if isinstance(turn["content"], str):
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            turn["content"][-1]["cache_control"] = {"type": "ephemeral"}
        return body

    provider._payload = payload


def _keep_error_body(provider: Any) -> None:
    normalize = provider.normalize_error

    @functools.wraps(normalize)
    def normalize_error(self: Any, status: int, body: str) -> Any:
        error = normalize(self, status, body)
        error.medprompt_body = body
        return error

    provider.normalize_error = normalize_error


for _provider in (openai.OpenAILM, openai_chat.OpenAIChatLM):
    _add_cache_fields(_provider)
for _provider in (openai.OpenAILM, openai_chat.OpenAIChatLM, anthropic.AnthropicLM, gemini.GeminiLM):
    _keep_error_body(_provider)

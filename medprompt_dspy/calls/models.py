"""A model: where its requests go, what DSPy's table says of it, and how to speak of it without giving away a key."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import dspy
from dspy import lm15

from medprompt_dspy.dspy_compat import (
    build_request,
    error_boundary,
    generation_options,
    model_info,
    model_table,
    select_backend,
)
from medprompt_dspy.support.digests import digest, jsonable, name_of
from medprompt_dspy.support.text import shorten, well_formed

_SECRET_NAME = re.compile(r"key|token(?!s)|secret|password|credential|auth|cookie", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]{1,500}@|(?<=[?&]key=)[^&\s]+")
_SHORTEST_SECRET = 8
_USUAL_SHORTEST_CACHED = 1_024
_USUAL_LONGEST_REPLY = 128_000
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The table is silent on these. Asked not to think, they refuse or think anyway.
_NEVER_STOPS_THINKING = re.compile(r"gpt-oss|glm-5\.3|^o[134]\b", re.IGNORECASE)
_TAKES_NONE_AS_MINIMAL = re.compile(r"gemini-[3-9]")


class Route(NamedTuple):
    name: str  # The model string, as the user wrote it.
    provider: str | None  # None where DSPy's own HTTP engine isn't the one that sends.
    model: str
    endpoint: str | None  # None for the provider's own.
    api_key: Any = None
    is_custom: bool = False  # An engine in this process answers.
    is_local: bool = False  # That engine is `local_lm`'s.

    @property
    def speaks_openai(self) -> bool:
        return self.provider in ("openai", "openai-chat")

    @property
    def takes_thinking_field(self) -> bool:
        """Whether Anthropic's `thinking` can be sent, in its own API or through LiteLLM."""
        return self.provider.endswith(("anthropic", "claude-code")) if self.provider else not self.is_custom

    @property
    def is_served(self) -> bool:
        """Whether the server may be the user's own."""
        return not self.is_custom and (
            bool(self.endpoint) or self.name.startswith(("ollama", "lm_studio", "lm-studio"))
        )

    @property
    def listed_as(self) -> tuple[str, str]:
        """The provider and the model, as DSPy's table of models knows them."""
        if self.provider or self.is_custom:
            return self.provider or "", self.model
        provider, _, model = self.name.partition("/")
        return (provider, model) if model else ("openai", provider)


def route_of(lm: dspy.BaseLM, options: dict[str, Any] | None = None) -> Route:
    if not isinstance(lm.engine, str):
        engine = lm.engine or lm.async_engine
        identity = getattr(engine, "identity", None) or name_of(engine)
        return Route(lm.model, None, lm.model, identity, is_custom=True, is_local=is_local(lm))
    with error_boundary(lm.model):
        backend = select_backend(lm, options)
    endpoint = backend.clients.get("api_base") or backend.clients.get("base_url")
    if not backend.native:
        return Route(lm.model, None, lm.model, endpoint, backend.clients.get("api_key"))
    resolution = backend.resolution
    return Route(lm.model, resolution.provider, resolution.model, endpoint, backend.clients.get("api_key"))


@contextmanager
def naming_the_extra(lm: dspy.BaseLM | None) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if "litellm" not in str(error).lower():
            raise
        options = [name for name, value in getattr(lm, "kwargs", {}).items() if value is not None]
        raise ImportError(
            f"DSPy reaches {getattr(lm, 'model', 'this model')} with the options {options} only through LiteLLM. If "
            'none is misspelt, add the `litellm` extra: run pip install ".[litellm]" in the clone.'
        ) from error


def is_local(lm: dspy.BaseLM | None) -> bool:
    return getattr(getattr(lm, "engine", None), "runs_in_process", False)


def describe_model(lm: dspy.BaseLM | None, *, to_hash: bool = False) -> dict[str, Any]:
    """What decides a model's answers, fit to be written down. Stored hashes were taken with lists as they are."""
    if lm is None:
        return {"name": None, "options": {}}
    options = (_without_secret_names if to_hash else without_secrets)(jsonable(generation_options(lm)))
    options.pop("prompt_cache", None)
    if lm.kwargs.get("rollout_id") is not None:
        options["rollout_id"] = jsonable(lm.kwargs["rollout_id"])
    return {"name": lm.model, "options": options | (lm.engine.settings if is_local(lm) else {})}


def describe_switch(lm: dspy.BaseLM | None) -> dict[str, str]:
    """What was measured under the same options but without this switch was measured on a model that thought."""
    if lm is None or "claude" not in lm.model or not isinstance(lm.engine, str):
        return {}
    switch = off_switch_for(build_request(lm, "-"), route_of(lm))
    return {"thinking": switch} if switch else {}


def describe_server(lm: dspy.BaseLM | None) -> str | None:
    """The host, and a hash of the rest, since an address can hold a key anywhere."""
    if lm is None or not isinstance(lm.engine, str) or not (endpoint := route_of(lm).endpoint):
        return None
    return f"{urlsplit(endpoint).netloc.rpartition('@')[2]}#{digest(endpoint.rstrip('/'))[:8]}"


def _without_secret_names(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_secret_names(item) for name, item in value.items() if not _SECRET_NAME.search(name)}


def without_secrets(value: Any, *, in_list: bool = False) -> Any:
    """In a list, a key may have no name of its own, as in a header's pair, so any text long enough is hashed."""
    if isinstance(value, dict):
        named = ((name, item) for name, item in value.items() if not _SECRET_NAME.search(name))
        return {name: without_secrets(item, in_list=in_list) for name, item in named}
    if isinstance(value, list):
        return [without_secrets(item, in_list=True) for item in value]
    if in_list and isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        return f"#{digest(value)[:6]}"
    return _URL_CREDENTIALS.sub("", value) if isinstance(value, str) else value


def _secrets_in(value: Any, *, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _secrets_in(item, is_secret=is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, is_secret=True)
    elif isinstance(value, str):
        if is_secret and len(value) >= _SHORTEST_SECRET:
            yield value.removeprefix("Bearer ")
        yield from (secret for secret in _URL_CREDENTIALS.findall(value) if len(secret) > 3)


def explain(error: BaseException, *lms: dspy.BaseLM | None) -> str:
    """An error in one line, less any key, which providers sometimes echo."""
    text = " ".join([str(error), *getattr(error, "__notes__", ())])
    for holder in (dict(os.environ), *(lm.kwargs for lm in lms if lm)):
        for secret in _secrets_in(holder):
            text = text.replace(secret, "[key]")
    return well_formed(shorten(_URL_CREDENTIALS.sub("", text), 1_000))


def effort_in(config: lm15.Config) -> str | None:
    """The reasoning effort that a request names, if any."""
    if config.reasoning is None:
        return None
    return "none" if config.reasoning.is_off else config.reasoning.effort


class Facts(NamedTuple):
    model: str
    maker: str | None  # None for a model that the table lacks.
    shortest_cached: int  # Tokens.
    longest_reply: int
    charges_for_cache_writes: bool
    can_think: bool
    thinks_by_default: bool
    always_thinks: bool
    can_stop_thinking: bool  # Known to. Where the table is silent, this and `always_thinks` are both false.
    off_switch: str | None  # The type of `thinking` that stops a Claude model which would think unasked.
    efforts: tuple[str, ...]  # All but those that it is known to lack.
    takes_sampling: bool

    def thinks(self, config: lm15.Config) -> bool:
        """Whether it thinks on the request as that is sent. One with an effort that it lacks has no answer here."""
        self.require_effort(effort := effort_in(config))
        if self.always_thinks:
            return True
        if isinstance(by_hand := (config.extensions or {}).get("thinking"), dict):
            return by_hand.get("type") not in ("disabled", "between_tools")
        return self.can_think and (self.thinks_by_default if effort is None else effort != "none")

    def require_effort(self, effort: str | None) -> None:
        if effort is not None and effort not in self.efforts:
            raise lacks_effort(self.model, effort, self.efforts)

    def takes_temperature(self, config: lm15.Config) -> bool:
        return self.takes_sampling and not (self.maker in ("openai", "azure", "anthropic") and self.thinks(config))


def lacks_effort(model: str, effort: str, efforts: Sequence[str]) -> dspy.LMError:
    cause = "can't stop thinking, so it has no" if effort == "none" else "has no"
    advice = f"Leave the effort out, or try one of these: {', '.join(efforts)}." if efforts else "Leave the effort out."
    return dspy.LMUnsupportedFeatureError(f"{model} {cause} reasoning effort {effort!r}. {advice}")


def require_effort(lm: dspy.BaseLM) -> None:
    """Refuse a model that is set to a reasoning effort that it lacks."""
    if effort := effort_in(build_request(lm, "-").config):
        (lm.engine.template if is_local(lm) else facts_of(route_of(lm))).require_effort(effort)


def off_switch_for(request: lm15.Request, route: Route) -> str | None:
    """For the effort "none" DSPy tells Anthropic nothing, which leaves its newer models thinking."""
    is_wanted = effort_in(request.config) == "none" and "thinking" not in (request.config.extensions or {})
    return facts_of(route).off_switch if is_wanted else None


def facts_of(route: Route) -> Facts:
    return _facts(*route.listed_as, route.takes_thinking_field)


@cache
def _facts(provider: str, model: str, takes_thinking_field: bool) -> Facts:
    entry = model_info(provider, model)
    if provider == "openrouter":
        # The table lists few of OpenRouter's models, which are their makers' own under another spelling.
        maker, _, name = model.partition("/")
        entry = model_info(maker, name.replace(".", "-") if maker == "anthropic" else name) or entry
    entry = entry if "litellm_provider" in entry else {}
    if "claude" in model:
        entry = _thinking_of_family(model) | entry
        # That flag is about the word, which no Claude model takes. Other flags say whether it can stop.
        entry.pop("supports_none_reasoning_effort", None)
    return _from_entry(model, entry, takes_thinking_field)


def _thinking_of_family(model: str) -> dict[str, Any]:
    """What the table's rules say of thinking, which DSPy doesn't apply. They hold for names that it lacks, too."""
    found: dict[str, Any] = {}
    for rule in model_table().get("fallback_generalizations", {}).get("rules", []):
        flags = {name: value for name, value in rule.get("model_info", {}).items() if "thinking" in name}
        if flags and re.search(rule["pattern"], model):
            found |= flags | {"supports_reasoning": True}
    return found


def _from_entry(model: str, entry: dict[str, Any], takes_thinking_field: bool) -> Facts:
    maker, is_claude = entry.get("litellm_provider"), "claude" in model
    off_switch = _off_switch(entry) if is_claude and takes_thinking_field else None
    can_think = bool(entry.get("supports_reasoning") or _NEVER_STOPS_THINKING.search(model))
    efforts = _efforts(model, entry, off_switch)
    always_thinks = can_think and ("none" not in efforts or bool(_TAKES_NONE_AS_MINIMAL.search(model)))
    usually_thinks = not is_claude and entry.get("default_reasoning_effort") != "none"
    return Facts(
        model=model,
        maker=maker,
        shortest_cached=entry.get("prompt_cache_min_tokens") or _USUAL_SHORTEST_CACHED,
        longest_reply=entry.get("max_output_tokens") or _USUAL_LONGEST_REPLY,
        charges_for_cache_writes=entry.get("cache_creation_input_token_cost", 0) > entry.get("input_cost_per_token", 0),
        can_think=can_think,
        thinks_by_default=entry.get("thinking_always_on") or entry.get("thinking_on_by_default", usually_thinks),
        always_thinks=always_thinks,
        can_stop_thinking=not always_thinks and bool(off_switch or entry.get("supports_none_reasoning_effort")),
        off_switch=off_switch,
        efforts=efforts,
        takes_sampling=entry.get("supports_sampling_params", True),
    )


def _off_switch(entry: dict[str, Any]) -> str | None:
    if entry.get("supports_between_tools_thinking"):
        return "between_tools"  # It then thinks only between calls of tools.
    return "disabled" if entry.get("thinking_on_by_default") and not entry.get("thinking_always_on") else None


def _efforts(model: str, entry: dict[str, Any], off_switch: str | None) -> tuple[str, ...]:
    maker, can_think = entry.get("litellm_provider"), entry.get("supports_reasoning")
    if maker in ("openai", "anthropic") and not can_think:
        return ("none",)
    listed = entry.get("reasoning_effort_levels") or EFFORTS
    efforts = [effort for effort in listed if entry.get(f"supports_{effort}_reasoning_effort") is not False]
    lacks_none = (
        _NEVER_STOPS_THINKING.search(model)
        or (entry.get("thinking_always_on") and not off_switch)
        or (maker == "xai" and can_think)  # DSPy sends "low" in its place.
        or (_TAKES_NONE_AS_MINIMAL.search(model) and "minimal" not in efforts)
    )
    return tuple(effort for effort in efforts if not (lacks_none and effort == "none"))


def is_open_weights(name: str) -> bool:
    """Whether "openai/NAME" is a model that others serve under that whole name, and OpenAI doesn't."""
    sold_by_openai = "litellm_provider" in model_info("openai", name.removeprefix("openai/"))
    return not sold_by_openai and any(listed.endswith(f"/{name}") for listed in model_table())

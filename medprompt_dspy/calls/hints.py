"""What a request tells its provider besides the prompt: caching, thinking, and which probabilities to give."""

from dataclasses import replace
from hashlib import sha256
from typing import Any

from dspy import lm15

from medprompt_dspy.answers.labels import may_be_part_of
from medprompt_dspy.answers.probabilities import letter_in
from medprompt_dspy.calls.models import Route, facts_of, off_switch_for
from medprompt_dspy.calls.prices import message_text
from medprompt_dspy.dspy_compat.hooks import AnthropicCache, ExplicitCache

_FEW_RIVALS = 5  # Some providers, such as Azure, list no more.
_most_rivals: dict[tuple[str, str | None], int] = {}  # Learnt from refusals. Zero for a model that gives none.


def with_hints(request: lm15.Request, route: Route, shared_turns: int) -> lm15.Request:
    """Add the provider's own hints, where the user has set none. Other calls will repeat the first `shared_turns`."""
    facts, hints = facts_of(route), dict[str, Any]()
    # Servers that only imitate OpenAI's chat API may refuse its fields.
    is_openai = route.provider in ("azure", "azure-chat") or (
        route.speaks_openai and (route.endpoint is None or facts.maker == "openai")
    )
    if request.config.store is None and (is_openai or route.provider == "openai"):
        hints["store"] = False
    extensions = request.config.extensions or {}
    if switch := off_switch_for(request, route):
        hints |= {"reasoning": None, "extensions": {**extensions, "thinking": {"type": switch}}}
    # Options that DSPy can send only through LiteLLM don't go with cache settings.
    if request.config.cache is None and extensions.keys() <= ({"thinking"} if route.provider == "anthropic" else set()):
        if is_openai or (route.provider == "openrouter" and facts.maker == "openai"):
            hints["cache"] = _for_openai(request.messages[:shared_turns], facts.charges_for_cache_writes)
        elif shared_turns and route.provider == "anthropic":
            hints["cache"] = lm15.CacheConfig(prefix_until_index=shared_turns - 1)
        elif shared_turns and route.provider == "openrouter" and route.model.startswith("anthropic/"):
            hints["cache"] = AnthropicCache(turn=shared_turns - 1 - len(request.messages))
    return replace(request, config=replace(request.config, **hints)) if hints else request


def _for_openai(shared: tuple[lm15.Message, ...], charges_for_writes: bool) -> lm15.CacheConfig | None:
    key = sha256("".join(map(message_text, shared)).encode()).hexdigest()[:32] if shared else None
    if not charges_for_writes:
        return lm15.CacheConfig(key=key) if shared else None
    # Unless told, these models write every prompt to the cache at a premium. A mark can sit only on a user's turn.
    return ExplicitCache(key=key, prefix_until_index=max(len(shared) - 2, 0) if shared else None)


def within_limits(request: lm15.Request, route: Route) -> lm15.Request:
    """The request, asking for no more probabilities than this model is known to give."""
    facts, asked = facts_of(route), request.config.logprobs or 0
    never = route.provider in ("anthropic", "gemini") or (
        facts.maker in ("openai", "azure") and facts.thinks(request.config)
    )
    allowed = 0 if never else min(asked, _most_rivals.get((route.name, route.endpoint), asked))
    return request if allowed == asked else replace(request, config=replace(request.config, logprobs=allowed or None))


def note_refusal(request: lm15.Request, route: Route) -> None:
    """Next time ask for a few rivals, and if that was refused, for no probabilities."""
    model, fewer = (route.name, route.endpoint), _FEW_RIVALS if (request.config.logprobs or 0) > _FEW_RIVALS else 0
    _most_rivals[model] = min(fewer, _most_rivals.get(model, fewer))


def trimmed(response: lm15.Response, labels: str = "") -> lm15.Response:
    """With rivals only for the tokens that could be an answer, open one or end one. The rest would fill the store."""
    first_with_rivals = next((token for token in response.logprobs or () if token.top), None)  # Shows that it has any.
    tokens, follows_a_label = [], False
    for token in response.logprobs or ():
        in_a_label = bool(labels) and may_be_part_of(token.token, labels)
        is_a_letter = "[" in token.token or letter_in(token.token) is not None
        matters = token is first_with_rivals or is_a_letter or in_a_label or follows_a_label
        tokens.append(token if matters else lm15.TokenLogprob(token.token, token.logprob))
        follows_a_label = in_a_label
    return replace(response, logprobs=tuple(tokens)) if tokens else response

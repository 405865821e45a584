"""Calls, tokens and dollars: by the user's own price, or else by DSPy's table of list prices."""

import json
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from dspy import lm15

from medprompt_dspy.calls.models import Route
from medprompt_dspy.calls.pictures import picture_tokens, pictures_of
from medprompt_dspy.dspy_compat import estimate_cost, model_info
from medprompt_dspy.support.pictures import picture_size
from medprompt_dspy.support.text import dollars

BYTES_PER_TOKEN = 4
DENSE_TEXT = 1.25  # How far a real token count may run over our rough one.
BATCH = "batch"
_HALF_PRICE_TIERS = (BATCH, "flex")
PRICE_STEP = 1_000  # Some models charge more for a long prompt. The table says from where in thousands of tokens.


@dataclass(frozen=True, slots=True)
class Usage:
    """What some calls used.

    Attributes:
        dollars: None if the price of any call is unknown.
        hidden_tokens: The part of `output_tokens` that a reasoning model spent on thinking.
        embedded_tokens: What a hosted embedder read. Its requests aren't among `calls`.
    """

    calls: int = 0
    fresh_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    dollars: float | None = 0.0
    hidden_tokens: int = 0
    embedded_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return self._combined(other, operator.add)

    def __sub__(self, other: Usage) -> Usage:
        return Usage() if self == other else self._combined(other, operator.sub)

    def _combined(self, other: Usage, by: Callable) -> Usage:
        return Usage(
            by(self.calls, other.calls),
            by(self.fresh_tokens, other.fresh_tokens),
            by(self.cached_tokens, other.cached_tokens),
            by(self.output_tokens, other.output_tokens),
            None if self.dollars is None or other.dollars is None else by(self.dollars, other.dollars),
            by(self.hidden_tokens, other.hidden_tokens),
            by(self.embedded_tokens, other.embedded_tokens),
        )

    @property
    def price(self) -> str:
        return dollars(self.dollars)

    def __str__(self) -> str:
        parts = [f"{self.calls:,} calls" if self.calls else "no calls"]
        if self.calls:
            hidden = f" ({self.hidden_tokens:,} of them hidden thinking)" if self.hidden_tokens else ""
            parts.append(f"{self.fresh_tokens:,} fresh + {self.cached_tokens:,} cached input tokens")
            parts.append(f"{self.output_tokens:,} output tokens{hidden}")
        if self.embedded_tokens:
            parts.append(f"{self.embedded_tokens:,} tokens embedded")
        return ", ".join([*parts, self.price] if parts[1:] else parts)


def total(usages: Iterable[Usage]) -> Usage:
    return sum(usages, Usage())


def message_text(message: lm15.Message) -> str:
    return "".join(getattr(part, "text", "") for part in message.parts)


def text_tokens(*texts: str) -> float:
    """A rough count for these turns, made before the provider gives its own."""
    return sum(len(text.encode()) / BYTES_PER_TOKEN + 4 for text in texts)


def tokens_in_text(request: lm15.Request) -> float:
    """A provider also bills the schema that a reply must follow."""
    schema = json.dumps(request.config.response_format) if request.config.response_format else ""
    return text_tokens(str(request.system or "") + schema, *map(message_text, request.messages))


def tokens_in_pictures(request: lm15.Request) -> int:
    return sum(picture_tokens(request.model, picture_size(picture.data or "")) for picture in pictures_of(request))


def prompt_tokens(request: lm15.Request, density: float = 1) -> float:
    """`density` is the text's real tokens to one of our rough ones."""
    return tokens_in_text(request) * density + tokens_in_pictures(request)


class Price(NamedTuple):
    """Dollars a token."""

    fresh: float
    cached: float
    written: float  # Read fresh, and written to the provider's cache.
    output: float

    def of(self, fresh: float, cached: float = 0, written: float = 0, output: float = 0) -> float:
        return fresh * self.fresh + cached * self.cached + written * self.written + output * self.output


_set_by_user: dict[str, Price] = {}


def set_price(model: str, *, input: float, output: float, cached: float | None = None) -> None:
    """Give a model's or a hosted embedder's price, in place of the list price. Batch jobs and flex pay half of it.

    Args:
        model: The model string of the `dspy.LM` or `dspy.Embedder`.
        input, output: Dollars a million tokens.
        cached: The same for cached input. By default it costs as much as fresh input.

    Example:
        >>> mp.set_price("hosted_vllm/my-model", input=0.2, output=0.6)
    """
    if not isinstance(model, str):
        raise TypeError(f"model must be a model string, such as lm.model, not {model!r}.")
    rates = (input, input if cached is None else cached, input, output)
    if not all(isinstance(rate, int | float) and 0 <= rate < math.inf for rate in rates):
        raise ValueError(f"The prices of {model} must be zero or more dollars a million tokens.")
    _set_by_user[model] = Price(*(rate / 1e6 for rate in rates))


def price_of(route: Route, tier: str | None = None, prompt_tokens: float = 0) -> Price | None:
    size = PRICE_STEP * max(1, math.ceil(prompt_tokens / PRICE_STEP))
    return _users_price(route.name, tier) or _list_price(*route.listed_as, tier, size)


def _users_price(model: str, tier: str | None) -> Price | None:
    own = _set_by_user.get(model)
    return Price(*(rate / 2 for rate in own)) if own and tier in _HALF_PRICE_TIERS else own


@cache
def _list_price(provider: str, model: str, tier: str | None, size: int) -> Price | None:
    if tier == BATCH:
        usual, entry = _list_price(provider, model, None, size), model_info(provider, model)
        # Where the table has no batch rate for cached input, the two discounts don't add up.
        stacks = "cache_read_input_token_cost_batches" in entry
        return usual and Price(*(rate / 2 for rate in (usual if stacks else usual._replace(cached=usual.fresh))))

    def bill(**tokens: int) -> float | None:
        """DSPy's own pricing knows the table's tiers, long-prompt rates and dated changes, so we ask it."""
        usage = lm15.Usage(**{"input_tokens": size, "output_tokens": 0, **tokens})
        response = lm15.Response(None, model, lm15.Message.assistant("-"), "stop", usage)
        tiered = replace(response, provider_data={"service_tier": tier})
        return estimate_cost(tiered, provider=provider, requested_model=model)[0]

    fresh, cached, written = bill(), bill(cache_read_tokens=size), bill(cache_write_tokens=size)
    with_output = bill(output_tokens=size)
    if fresh is None or cached is None or written is None or with_output is None:
        return None
    return Price(fresh / size, cached / size, written / size, (with_output - fresh) / size)


def tier_of(response: lm15.Response, asked: str | None) -> str | None:
    return asked if asked == BATCH else (response.provider_data or {}).get("service_tier") or asked


def usage_of(route: Route, response: lm15.Response, tier: str | None) -> Usage:
    """`tier` is the one asked for. The provider's word on the tier and the cost comes first."""
    tokens, data = response.usage, response.provider_data or {}
    prompt, output = tokens.input_tokens or 0, tokens.output_tokens or 0
    cached, written = tokens.cache_read_tokens or 0, tokens.cache_write_tokens or 0
    price = price_of(route, tier_of(response, tier), prompt) if tokens.input_tokens is not None else None
    dollars = price and price.of(prompt - cached - written, cached, written, output)
    if route.provider == "openrouter" and route.name not in _set_by_user:
        dollars = (data.get("usage") or {}).get("cost", dollars)
    elif dollars is None:
        dollars = data.get("_hidden_params", {}).get("response_cost")
    return Usage(1, prompt - cached, cached, output, dollars, hidden_tokens=tokens.reasoning_tokens or 0)


def repriced(model: str, usage: Usage, tier: str | None) -> Usage:
    """A stored reply keeps the cost that it first had, unless the user has since given a price."""
    price = _users_price(model, tier)
    if not price:
        return usage
    return replace(usage, dollars=price.of(usage.fresh_tokens, usage.cached_tokens, output=usage.output_tokens))


def priced(model: str, usage: Usage) -> Usage:
    """A sum of calls whose tiers weren't kept takes the user's price only if it had none."""
    return repriced(model, usage, None) if usage.dollars is None else usage

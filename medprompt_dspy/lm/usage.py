"""Calls, tokens and dollars."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import cache
from typing import NamedTuple

from dspy import lm15

from medprompt_dspy.lm.dspy_internals import estimate_cost
from medprompt_dspy.lm.route import Route

BYTES_PER_TOKEN = 4
BATCH_DISCOUNT = 0.5
_LONG_PROMPT_TOKENS = 32_000  # Past this, some models charge more.


@dataclass(frozen=True, slots=True)
class Usage:
    """What some calls used. `dollars` is None if the price of any is unknown."""

    calls: int = 0
    fresh_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    dollars: float | None = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            self.fresh_tokens + other.fresh_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
            None if self.dollars is None or other.dollars is None else self.dollars + other.dollars,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return self + Usage(*(part and -part for part in astuple(other))) if self.calls != other.calls else Usage()

    @property
    def price(self) -> str:
        return "price unknown" if self.dollars is None else f"${self.dollars:,.4f}"

    def __str__(self) -> str:
        if not self.calls:
            return "no calls"
        return (
            f"{self.calls:,} calls, {self.fresh_tokens:,} fresh + {self.cached_tokens:,} cached input tokens, "
            f"{self.output_tokens:,} output tokens, {self.price}"
        )


def total(usages: Iterable[Usage]) -> Usage:
    return sum(usages, Usage())


class Reply(NamedTuple):
    """One answered call. From the store it keeps the usage that it first had."""

    response: lm15.Response
    usage: Usage

    @property
    def truncated(self) -> bool:
        return self.response.finish_reason == "length"

    @property
    def forced(self) -> bool:
        return bool((self.response.provider_data or {}).get("forced"))


@cache
def list_price(provider: str | None, model: str) -> tuple[float, ...] | None:
    """Dollars a fresh, a cached and an output token, as DSPy would price one of each."""

    def price_of(tokens: lm15.Usage) -> float | None:
        response = lm15.Response(None, model, lm15.Message.assistant("-"), "stop", tokens)
        return estimate_cost(response, provider=provider, requested_model=model)[0]

    kinds = ((1, 0, 0), (1, 1, 0), (0, 0, 1))
    rates = [price_of(lm15.Usage(input_tokens=a, cache_read_tokens=b, output_tokens=c)) for a, b, c in kinds]
    known = tuple(rate for rate in rates if rate is not None)
    return known if len(known) == len(kinds) else None


def priced(route: Route, fresh: float, cached: float, output: float, *, batch: bool = False) -> float | None:
    rates = list_price(route.provider, route.model)
    if rates is None:
        return None
    return (fresh * rates[0] + cached * rates[1] + output * rates[2]) * (BATCH_DISCOUNT if batch else 1)


def usage_of(route: Route, request: lm15.Request, response: lm15.Response, *, batch: bool = False) -> Usage:
    tokens = response.usage
    cached, output = tokens.cache_read_tokens or 0, tokens.output_tokens or 0
    fresh = (tokens.input_tokens or 0) - cached
    tier = (response.provider_data or {}).get("service_tier") or request.config.service_tier or "default"
    # DSPy's full pricing takes a fifth of a call's CPU time, and it has run once already.
    has_one_rate = tier == "default" and not (tokens.cache_write_tokens or tokens.reasoning_tokens)
    if route.provider and has_one_rate and output and 0 < fresh + cached < _LONG_PROMPT_TOKENS:
        dollars = priced(route._replace(model=response.model), fresh, cached, output)
        dollars = priced(route, fresh, cached, output) if dollars is None else dollars
    else:
        dollars, _ = estimate_cost(response, provider=route.provider, requested_model=route.model, request=request)
    return Usage(1, fresh, cached, output, dollars and dollars * (BATCH_DISCOUNT if batch else 1))


def message_text(message: lm15.Message) -> str:
    return "".join(getattr(part, "text", "") for part in message.parts)


def prompt_tokens(system: object, messages: Iterable[lm15.Message]) -> float:
    """A rough count, for estimates alone."""
    texts = (str(system or ""), *map(message_text, messages))
    return sum(len(text.encode()) / BYTES_PER_TOKEN + 4 for text in texts)

"""Calls, tokens and dollars."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import cache
from typing import NamedTuple

from dspy import lm15

from medprompt_dspy.lm.dspy_internals import estimate_cost, model_info
from medprompt_dspy.lm.route import Route

BYTES_PER_TOKEN = 4
BATCH_DISCOUNT = 0.5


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
def list_price(provider: str | None, model: str) -> tuple[float, float, float] | None:
    """Dollars a fresh, a cached and an output token, from DSPy's price table."""
    info = model_info(provider, model) if provider else {}
    fresh, output = info.get("input_cost_per_token"), info.get("output_cost_per_token")
    return None if fresh is None or output is None else (fresh, info.get("cache_read_input_token_cost", fresh), output)


def priced(route: Route, fresh: float, cached: float, output: float, *, batch: bool = False) -> float | None:
    rates = list_price(route.provider, route.model)
    if rates is None:
        return None
    return (fresh * rates[0] + cached * rates[1] + output * rates[2]) * (BATCH_DISCOUNT if batch else 1)


def usage_of(route: Route, request: lm15.Request, response: lm15.Response, *, batch: bool = False) -> Usage:
    dollars = None
    if route.provider is None or list_price(route.provider, route.model):
        dollars, _ = estimate_cost(response, provider=route.provider, requested_model=route.model, request=request)
    if batch and dollars is not None:
        dollars *= BATCH_DISCOUNT
    tokens = response.usage
    cached = tokens.cache_read_tokens or 0
    return Usage(1, (tokens.input_tokens or 0) - cached, cached, tokens.output_tokens or 0, dollars)


def message_text(message: lm15.Message) -> str:
    return "".join(getattr(part, "text", "") for part in message.parts)


def prompt_tokens(system: object, messages: Iterable[lm15.Message]) -> float:
    """A rough count, for estimates alone."""
    texts = (str(system or ""), *map(message_text, messages))
    return sum(len(text.encode()) / BYTES_PER_TOKEN + 4 for text in texts)

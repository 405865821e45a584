"""What a run has spent, and whether it can afford another call."""

import copy
import math
import threading
from dataclasses import replace
from typing import NamedTuple, Self

from dspy import lm15

from medprompt_dspy.calls.models import Route, facts_of
from medprompt_dspy.calls.prices import (
    BATCH,
    BYTES_PER_TOKEN,
    DENSE_TEXT,
    Price,
    Usage,
    price_of,
    prompt_tokens,
    tokens_in_pictures,
    tokens_in_text,
)
from medprompt_dspy.errors import BudgetExceededError
from medprompt_dspy.support.text import dollars

_FIRST_GUESS_TOKENS, _FIRST_GUESS_THINKING = 400, 2_000


class Claim(NamedTuple):
    """What one call may cost."""

    route: Route
    expected: Usage
    most: float


class Account:
    """What some work has spent, and the most that it may."""

    def __init__(self, max_cost: float | None, name: str = "a budget") -> None:
        if max_cost is not None and not max_cost >= 0:
            raise ValueError(f"max_cost must be zero or more dollars, not {max_cost!r}.")
        self.max_cost, self.name = max_cost, name
        self.spent = Usage()
        self.held_for_timeouts = 0.0

    @property
    def left(self) -> float:
        return math.inf if self.max_cost is None else self.max_cost - (self.spent.dollars or 0) - self.held_for_timeouts


class Budget:
    """Each call in flight holds the most that it could cost, so only the last one admitted can pass `max_cost`."""

    def __init__(self, max_cost: float | None) -> None:
        self.accounts = [Account(max_cost)]  # The whole run's, and then those of the parts that this is in.
        self._held: list[float] = []
        self._replies: dict[str, tuple[Usage, int]] = {}  # By model: their sum, and the longest.
        self._settled = threading.Condition()

    def under(self, account: Account) -> Self:
        """The same budget, for a part of the work that also has an account of its own."""
        part = copy.copy(self)
        part.accounts = [*self.accounts, account]
        return part

    @property
    def is_capped(self) -> bool:
        return any(account.max_cost is not None for account in self.accounts)

    def _claim(self, route: Route, request: lm15.Request, prompt: float, longest: float) -> Claim:
        limit = request.config.max_tokens or facts_of(route).longest_reply
        reply = min(limit, self._usual_reply(route, request))
        price = self._price(route, request.config.service_tier, prompt)
        expected = Usage(1, round(prompt), 0, round(reply), price and price.of(prompt, output=reply))
        dearest = self._price(route, request.config.service_tier, longest)
        return Claim(route, expected, dearest.of(0, written=longest, output=limit) if dearest else 0.0)

    def hold(self, route: Route, request: lm15.Request) -> Claim:
        """Wait until the call fits beside those in flight, whose replies tell what to expect of it."""
        text, pictures = tokens_in_text(request), tokens_in_pictures(request)
        prompt, longest = text + pictures, BYTES_PER_TOKEN * text + pictures  # A token is at least a byte.
        with self._settled:
            claim = self._claim(route, request, prompt, longest)
            while self._held and not self._fits(claim.expected.dollars):
                self._settled.wait()
                claim = self._claim(route, request, prompt, longest)
            self.require(claim.expected.dollars)
            self._held.append(claim.most)
        return claim

    def release(self, claim: Claim, usage: Usage | None, *, timed_out: bool = False) -> None:
        """A call that timed out may have run to its token limit, so that much stays held."""
        with self._settled:
            self._held.remove(claim.most)
            if usage:
                self.charge(usage, None if usage is claim.expected else claim.route)
            for account in self.accounts if timed_out else ():
                account.held_for_timeouts += max(0.0, claim.most - (claim.expected.dollars or 0))
            self._settled.notify_all()

    def charge(self, usage: Usage, answered_by: Route | None = None) -> None:
        with self._settled:
            for account in self.accounts:
                account.spent += usage
            if answered_by:
                so_far, longest = self._replies.get(answered_by.name, (Usage(), 0))
                self._replies[answered_by.name] = so_far + usage, max(longest, usage.output_tokens)

    def require(self, dollars: float | None) -> None:
        if any(account.max_cost is not None and account.spent.dollars is None for account in self.accounts):
            raise ValueError("max_cost can't be kept, because the server doesn't report how many tokens it used.")
        if not self._fits((dollars or 0) - sum(self._held)):
            raise self.exceeded()

    def require_price(self, route: Route) -> None:
        self._price(route, None, 0)

    def batch_round(self, route: Route, requests: dict[str, lm15.Request]) -> dict[str, lm15.Request]:
        """The part of a batch round that fits. Each reply is limited to its share of what is left."""
        if not self.is_capped:
            return requests
        chosen, prompts, outputs = dict[str, lm15.Request](), 0.0, 0.0
        longest = self._replies.get(route.name, (None, 0))[1]
        for key, request in requests.items():
            price = self._price(route, BATCH, prompt := prompt_tokens(request, DENSE_TEXT)) or Price(0, 0, 0, 0)
            room = min(1.5 * longest or self._usual_reply(route, request), request.config.max_tokens or 2**31)
            if not self._fits(prompts + price.of(prompt) + (outputs + price.output) * max(room, 16)):
                break
            chosen[key], prompts, outputs = request, prompts + price.of(prompt), outputs + price.output
        if not chosen:
            raise self.exceeded()
        share = int((self._left() - prompts) / outputs) if outputs else 2**31
        return {
            key: replace(request, config=replace(request.config, max_tokens=share))
            if share < (request.config.max_tokens or facts_of(route).longest_reply)
            else request
            for key, request in chosen.items()
        }

    def covers_batch(self, route: Route, requests: dict[str, lm15.Request]) -> bool:
        """Whether what is left is likely to pay for all of these."""
        cost = 0.0
        for request in requests.values():
            if price := self._price(route, BATCH, prompt := prompt_tokens(request)):
                cost += price.of(prompt, output=self._usual_reply(route, request))
        return self._fits(cost)

    def exceeded(self) -> BudgetExceededError:
        account = min(self.accounts, key=lambda account: account.left)
        held = account.held_for_timeouts
        timeouts = f", with {dollars(held)} more set aside for calls that timed out" if held else ""
        advice = (
            "Run it again to go on from here." if account.spent.dollars else "The first call needs a higher max_cost."
        )
        return BudgetExceededError(
            f"Stopped at {account.spent.price} of {account.name} of ${account.max_cost:g}{timeouts}. {advice}"
        )

    def _usual_reply(self, route: Route, request: lm15.Request) -> float:
        if route.name in self._replies:
            so_far, _ = self._replies[route.name]
            return so_far.output_tokens / so_far.calls
        return _FIRST_GUESS_THINKING if facts_of(route).thinks(request.config) else _FIRST_GUESS_TOKENS

    def _price(self, route: Route, tier: str | None, prompt: float) -> Price | None:
        price = price_of(route, tier, prompt)
        if price is None and self.is_capped:
            raise ValueError(
                f"max_cost can't be kept: what a call to {route.name} costs isn't known. "
                "Give its price with mp.set_price, or with --price in the command."
            )
        return price

    def _left(self) -> float:
        return min(account.left for account in self.accounts) - sum(self._held)

    def _fits(self, dollars: float | None) -> bool:
        return (dollars or 0) <= self._left()

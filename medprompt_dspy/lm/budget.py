"""What a run has spent, and whether it can afford another call."""

import threading

from dspy import lm15

from medprompt_dspy.lm.route import Route
from medprompt_dspy.lm.usage import Usage, priced, prompt_tokens

_FIRST_GUESS_TOKENS = 400
_TRIAL_JOB_CALLS = 8


class BudgetExceededError(RuntimeError):
    """The next call could have taken the run past `max_cost`."""


class Budget:
    """Each call sets aside its prompt and the longest reply so far, and is charged once its own is known."""

    def __init__(self, max_cost: float | None) -> None:
        if max_cost is not None and not max_cost >= 0:
            raise ValueError(f"max_cost must be zero or more dollars, not {max_cost!r}.")
        self.max_cost = max_cost
        self.spent = Usage()
        self._reserved: list[float] = []
        self._longest_reply = 0
        self._settled = threading.Condition()

    def reserve(self, route: Route, request: lm15.Request) -> float | None:
        """Wait until the call fits beside those in flight. The first goes alone, to show how long replies are."""
        if self.max_cost is None:
            return None
        with self._settled:
            while self._reserved and not (self._longest_reply and self._fits(self._cost(route, request))):
                self._settled.wait()
            cost = self._cost(route, request)
            if not self._fits(cost):
                raise self._exceeded()
            self._reserved.append(cost)
            return cost

    def settle(self, reserved: float | None, usage: Usage | None) -> None:
        with self._settled:
            if reserved is not None:
                self._reserved.remove(reserved)
            if usage:
                self._longest_reply = max(self._longest_reply, usage.output_tokens, 1)
                self.spent += usage
            self._settled.notify_all()

    def affordable(self, route: Route, requests: dict[str, lm15.Request]) -> dict[str, lm15.Request]:
        """The part of a batch round that fits. With nothing to bound the replies, that is a small trial."""
        if self.max_cost is None:
            return requests
        chosen: dict[str, lm15.Request] = {}
        cost = 0.0
        for key, request in requests.items():
            bound = self._longest_reply or request.config.max_tokens
            cost += self._cost(route, request, bound, batch=True)
            if not self._fits(cost) or (not bound and len(chosen) == _TRIAL_JOB_CALLS):
                break
            chosen[key] = request
        if not chosen:
            raise self._exceeded()
        return chosen

    def _cost(self, route: Route, request: lm15.Request, reply: int | None = None, *, batch: bool = False) -> float:
        reply = reply or self._longest_reply or min(_FIRST_GUESS_TOKENS, request.config.max_tokens or 2**31)
        cost = priced(route, prompt_tokens(request.system, request.messages), 0, reply, batch=batch)
        if cost is None or self.spent.dollars is None:
            raise ValueError(f"max_cost can't be kept: what a call to {request.model} costs isn't known.")
        return cost

    def _fits(self, cost: float) -> bool:
        return (self.spent.dollars or 0) + sum(self._reserved) + cost <= (self.max_cost or 0)

    def _exceeded(self) -> BudgetExceededError:
        return BudgetExceededError(
            f"Stopped at {self.spent.price} of a budget of ${self.max_cost:g}. Run it again to go on from here."
        )

"""Rounds of calls through OpenAI's Batch API.

A call whose reply isn't in the store is queued and its question put aside. Each round fills the store, and the
ordinary code then runs again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NoReturn

import dspy
from dspy import lm15

from medprompt_dspy.lm import store
from medprompt_dspy.lm.batch_service import BatchService
from medprompt_dspy.lm.budget import Budget
from medprompt_dspy.lm.route import Route, route_of
from medprompt_dspy.lm.usage import Reply
from medprompt_dspy.support.files import cache_folder

SUBMISSIONS = 3


class Deferred(BaseException):
    """The reply will come with the next round. No Exception, so a program's own handler can't make it an answer."""

    is_retry = False


def check_batchable(program: dspy.Module, default_lm: dspy.BaseLM | None) -> None:
    predictors = program.predictors()
    if len(predictors) != 1:
        raise ValueError(f"Batch jobs need a program with one predictor, and this one has {len(predictors)}.")
    lm = predictors[0].lm or default_lm
    if lm is None or not route_of(lm).speaks_openai:
        raise ValueError(f"Batch jobs need an openai/ model, and {getattr(lm, 'model', None)} isn't one.")
    if not store.uses_store(lm) or cache_folder() is None:
        raise ValueError("Batch jobs keep their replies in the disk cache, which is turned off.")


class BatchQueue:
    def __init__(self) -> None:
        self._queued: defaultdict[Route, dict[str, lm15.Request]] = defaultdict(dict)
        self._errors: dict[str, Exception] = {}
        self._submissions: Counter[str] = Counter()

    def defer(self, key: str, route: Route, request: lm15.Request) -> NoReturn:
        if key in self._errors:
            raise self._errors[key]
        if not route.speaks_openai:
            raise ValueError(f"Batch jobs need an openai/ model, and {request.model} isn't one.")
        self._queued[route][key] = request
        raise Deferred

    def flush(self, budget: Budget, say: Callable[[str], None]) -> None:
        """Run one round, and store what comes back. Jobs that already hold queued calls are rejoined first."""
        queued, self._queued = self._queued, defaultdict(dict)
        for route, requests in queued.items():
            with BatchService(route) as service:
                for job in service.jobs_holding(requests) or service.submit(budget.affordable(route, requests)):
                    with service.finished(job, requests, say) as results:
                        for key, result in results.items():
                            self._settle(key, result, budget)

    def _settle(self, key: str, result: Reply | Exception, budget: Budget) -> None:
        if isinstance(result, Exception):
            self._submissions[key] += 1
            if not dspy.is_retryable_lm_error(result) or self._submissions[key] >= SUBMISSIONS:
                self._errors[key] = result
            return
        store.keep(key, result)
        if not store.is_on_disk(key):
            raise OSError("A batch reply couldn't be written to the cache: is the disk full? The job is kept.")
        budget.settle(None, result.usage)

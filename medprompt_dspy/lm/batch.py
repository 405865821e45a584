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
from medprompt_dspy.lm.route import Route, route_of
from medprompt_dspy.lm.usage import Reply, Usage, usage_of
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

    def flush(
        self,
        reserve: Callable[[Route, lm15.Request], float],
        charge: Callable[[Usage], None],
        say: Callable[[str], None],
    ) -> None:
        """Run one round: rejoin the jobs that hold queued calls, submit the rest, and store what comes back."""
        queued, self._queued = self._queued, defaultdict(dict)
        for route, requests in queued.items():
            with BatchService(route) as service:
                jobs = service.jobs_holding(requests)
                affordable = {}
                try:
                    # Jobs already submitted are owed whatever the budget, so they are collected first.
                    for key in () if jobs else requests:
                        reserve(route, requests[key])
                        affordable[key] = requests[key]
                except RuntimeError:
                    if not affordable:
                        raise
                for job in jobs or service.submit(affordable):
                    with service.finished(job, say) as results:
                        for key, result in results:
                            self._settle(route, key, requests.get(key), result, service, charge)

    def _settle(
        self,
        route: Route,
        key: str,
        request: lm15.Request | None,
        result: bytes | Exception,
        service: BatchService,
        charge: Callable[[Usage], None],
    ) -> None:
        if isinstance(result, Exception):
            self._submissions[key] += 1
            if not dspy.is_retryable_lm_error(result) or self._submissions[key] >= SUBMISSIONS:
                self._errors[key] = result
            return
        # A rejoined job may hold calls that this run hasn't asked for. They are paid for, so keep them too.
        request = request or lm15.Request(model=route.model, messages=(lm15.Message.user("-"),))
        response = service.parse(request, result)
        reply = Reply(response, usage_of(route, request, response, batch=True))
        store.keep(key, reply)
        if not store.is_on_disk(key):
            raise OSError("A batch reply couldn't be written to the cache: is the disk full? The job is kept.")
        charge(reply.usage)

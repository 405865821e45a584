"""Rounds of calls through OpenAI's Batch API.

A call whose reply isn't in the store is queued and its question put aside. Each round fills the store, and the
ordinary code then runs again.
"""

import json
import math
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import dspy
from dspy import lm15
from filelock import FileLock

from medprompt_dspy.calls.budget import Budget
from medprompt_dspy.calls.faults import Fault, error_in, fault_of, rejects_logprobs, restated
from medprompt_dspy.calls.hints import note_refusal
from medprompt_dspy.calls.models import Route, route_of
from medprompt_dspy.calls.pictures import map_pictures
from medprompt_dspy.calls.prices import BATCH, prompt_tokens, usage_of
from medprompt_dspy.calls.replies import Stored, mended, put_in_cache, unwritable
from medprompt_dspy.dspy_compat import HttpResponse, caches_replies, wrap_error
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.files import cache_folder, write_whole

MAX_REQUESTS = 50_000
MAX_BYTES = 200_000_000
_LONGEST_PAUSE = 60
_OPENAI = "https://api.openai.com/v1"
SUBMISSIONS = 3
_MOST_SHORT_ROUNDS = 2
_QUEUE_SHARE = 0.8  # Our token counts are rough.


class Deferred(BaseException):
    """The reply will come with the next round. No Exception, so a program's own handler can't make it an answer."""

    is_retry = False


def check_batchable(program: dspy.Module, models: list[dspy.BaseLM | None]) -> None:
    """Each predictor that waits for another would add a round."""
    modules = program.module if isinstance(getattr(program, "module", None), list) else [program]
    if (most := max(len(module.predictors()) for module in modules)) != 1:
        raise ValueError(f"Batch jobs need a program with one predictor, and this one has {most}.")
    for lm in models:
        if lm is None or not route_of(lm).speaks_openai:
            raise ValueError(f"Batch jobs need an openai/ model, and {getattr(lm, 'model', None)} isn't one.")
        if not caches_replies(lm) or cache_folder() is None:
            raise ValueError("Batch jobs keep their replies in the disk cache, which is turned off.")


class BatchJob(NamedTuple):
    """Noted before the job is created, and found again by its upload, so that no crash can lose or double it."""

    note: Path
    upload: str
    keys: list[str]
    limited: Sequence[str] = ()  # Those whose replies the budget limits.


class QueueFullError(RuntimeError):
    """The account may not queue this many tokens."""

    def __init__(self, message: str) -> None:
        super().__init__(f"The batch queue has no room. Wait for the account's other jobs, and run again. {message}")
        stated = re.search(r"Limit: ([\d,]+)", message)
        self.limit = stated and int(stated[1].replace(",", ""))


class BatchService:
    def __init__(self, route: Route) -> None:
        import openai

        key, url = route.api_key or os.environ.get("OPENAI_API_KEY"), route.endpoint or _OPENAI
        if not key:
            raise dspy.LMNotConfiguredError("Batch jobs need a key: set OPENAI_API_KEY.", model=route.model)
        self._route, self._openai = route, openai
        self._client = openai.OpenAI(api_key=key, base_url=url, max_retries=6)
        is_chat = route.provider == "openai-chat"
        self._path: Any = "/v1/chat/completions" if is_chat else "/v1/responses"
        self._wire = (lm15.OpenAIChatLM if is_chat else lm15.OpenAILM)(api_key=key, base_url=url)
        self._folder = Path(cache_folder() or "", "batches", digest(url, route.model))
        self._folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._client.close()
        if isinstance(error, self._openai.APIStatusError):
            raise self._error(error.status_code, error.response.text) from error
        if isinstance(error, self._openai.APIError):
            raise dspy.LMTransportError(str(error), model=self._route.model) from error

    def jobs_holding(self, keys: Iterable[str]) -> list[BatchJob]:
        jobs = (BatchJob(note, **json.loads(note.read_bytes())) for note in sorted(self._folder.glob("[!.]*.json")))
        wanted = set(keys)
        return [job for job in jobs if not wanted.isdisjoint(job.keys)]

    def submit(self, requests: dict[str, lm15.Request], limited: set[str]) -> list[BatchJob]:
        jobs = []
        for lines in self._files(requests):
            upload = self._client.files.create(file=("medprompt.jsonl", b"".join(lines.values())), purpose="batch")
            job = BatchJob(
                self._folder / f"{digest(upload.id)}.json", upload.id, list(lines), [*limited & lines.keys()]
            )
            write_whole(job.note, json.dumps({"upload": job.upload, "keys": job.keys, "limited": job.limited}).encode())
            self._create(job)
            jobs.append(job)
        return jobs

    def _files(self, requests: dict[str, lm15.Request]) -> Iterator[dict[str, bytes]]:
        lines: dict[str, bytes] = {}
        size = 0
        for key, request in requests.items():
            body = json.loads(self._wire.build_request(replace(request, model=self._route.model), False).body)
            body.pop("stream", None)
            body.pop("service_tier", None)
            line = json.dumps({"custom_id": key, "method": "POST", "url": self._path, "body": body}).encode() + b"\n"
            if lines and (len(lines) == MAX_REQUESTS or size + len(line) > MAX_BYTES):
                yield lines
                lines, size = {}, 0
            lines[key] = line
            size += len(line)
        if lines:
            yield lines

    def _create(self, job: BatchJob) -> Any:
        # A blind retry could create the job twice.
        batches = self._client.with_options(max_retries=0).batches
        try:
            return batches.create(input_file_id=job.upload, endpoint=self._path, completion_window="24h")
        except self._openai.APIStatusError as error:
            if error.status_code < 500:
                self._forget(job)
            raise

    @contextmanager
    def finished(
        self, job: BatchJob, requests: dict[str, lm15.Request], say: Callable[[str], None]
    ) -> Iterator[dict[str, Stored | Exception]]:
        """Wait for a job and yield each call's result. Its files are deleted once the caller has stored them."""
        with FileLock(job.note.with_suffix(".lock")):
            if not job.note.exists():
                yield {}
                return
            batch = self._wait(job, say)
            outputs = [file for file in (batch.output_file_id, batch.error_file_id) if file]
            errors = (batch.errors and batch.errors.data) or ()
            problems = "; ".join(error.message or "" for error in errors)
            if any(error.code == "token_limit_exceeded" for error in errors):
                self._forget(job, *outputs)
                raise QueueFullError(problems)
            unanswered = dspy.LMServerError(f"Batch job {batch.id} ended as {batch.status}. {problems}".strip())
            results: dict[str, Stored | Exception] = dict.fromkeys(job.keys, unanswered)
            for file in outputs:
                # The service drops results after 30 days; those calls are then submitted again.
                with suppress(self._openai.NotFoundError):
                    results.update(self._results(self._client.files.content(file).content, requests))
            yield results
            self._forget(job, *outputs)
        if batch.status == "cancelled":
            raise RuntimeError(f"Batch job {batch.id} was cancelled. Its replies so far are kept.")

    def _wait(self, job: BatchJob, say: Callable[[str], None]) -> Any:
        mine = (batch for batch in self._client.batches.list(limit=100) if batch.input_file_id == job.upload)
        batch = next(mine, None) or self._create(job)
        pause = 0.05
        while batch.status not in ("completed", "failed", "expired", "cancelled"):
            say(f"batch job {batch.id} of {len(job.keys):,} calls: {batch.status}")
            time.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            batch = self._client.batches.retrieve(batch.id)
        return batch

    def _results(self, content: bytes, requests: dict[str, lm15.Request]) -> Iterator[tuple[str, Stored | Exception]]:
        # A rejoined job may hold calls that this run hasn't asked for. They are paid for, so they are read too.
        unasked = lm15.Request(model=self._route.model, messages=(lm15.Message.user("-"),))
        for line in map(json.loads, filter(bytes.strip, content.splitlines())):
            if response := line.get("response"):
                request = replace(requests.get(line["custom_id"], unasked), model=self._route.model)
                yield line["custom_id"], self._reply(request, response["status_code"], json.dumps(response["body"]))

    def _reply(self, request: lm15.Request, status: int, body: str) -> Stored | Exception:
        if status != 200:
            return self._error(status, body)
        try:
            response = self._wire.parse_response(request, HttpResponse(status, "OK", [], body.encode()))
        except lm15.LM15Error as error:
            return wrap_error(error, model=self._route.model)
        return Stored(mended(response), usage_of(self._route, response, BATCH), BATCH)

    def _error(self, status: int, body: str) -> Exception:
        cause = self._wire.normalize_error(status, body)
        error = wrap_error(cause, model=self._route.model)
        error.__cause__ = cause
        return error

    def _forget(self, job: BatchJob, *outputs: str) -> None:
        for file in (job.upload, *outputs):
            with suppress(self._openai.NotFoundError):
                self._client.files.delete(file)
        job.note.unlink()


class BatchQueue:
    def __init__(self) -> None:
        self._queued: defaultdict[Route, dict[str, lm15.Request]] = defaultdict(dict)
        self._errors: dict[str, Exception] = {}
        self._submissions: Counter[str] = Counter()
        self._queue_limit: defaultdict[Route, float] = defaultdict(lambda: math.inf)
        self._short_rounds = 0
        self._pictures: dict[str, str] = {}

    def defer(self, key: str, route: Route, request: lm15.Request) -> NoReturn:
        if key in self._errors:
            raise self._errors[key]
        # Many requests show the same demos, each with its own copy of their pictures.
        self._queued[route][key] = map_pictures(request, self._shared)
        raise Deferred

    def _shared(self, picture: lm15.ImagePart) -> lm15.ImagePart:
        return replace(picture, data=self._pictures.setdefault(picture.data, picture.data)) if picture.data else picture

    def flush(self, budget: Budget, say: Callable[[str], None]) -> None:
        """Run one round, and store what comes back. Jobs that already hold queued calls are rejoined first."""
        queued, self._queued, self._pictures = self._queued, defaultdict(dict), {}
        for route, requests in queued.items():
            with BatchService(route) as service:
                if jobs := service.jobs_holding(requests):
                    self._collect(service, jobs, route, requests, budget, say)
                    continue
                # Once the budget is too small, each round would spend a share of what is left and finish nothing.
                self._short_rounds += not budget.covers_batch(route, requests)
                if self._short_rounds > _MOST_SHORT_ROUNDS:
                    raise budget.exceeded()
                waiting = budget.batch_round(route, requests)
                limited = {key for key, request in waiting.items() if request is not requests[key]}
                while part := _within(waiting, self._queue_limit[route]):
                    done = self._collect(service, service.submit(part, limited), route, requests, budget, say)
                    waiting = {key: request for key, request in waiting.items() if key not in done}

    def _collect(
        self,
        service: BatchService,
        jobs: list[BatchJob],
        route: Route,
        asked: dict[str, lm15.Request],
        budget: Budget,
        say: Callable[[str], None],
    ) -> set[str]:
        """Wait for the jobs. Returns the calls that the service took, whatever came of them."""
        taken: set[str] = set()
        for job in jobs:
            try:
                with service.finished(job, asked, say) as results:
                    for key, result in results.items():
                        if key in asked and rejects_logprobs(result):
                            note_refusal(asked[key], route)
                        self._settle(key, result, key in job.limited, route, budget)
            except QueueFullError as full:
                size = sum(prompt_tokens(asked[key]) for key in job.keys if key in asked)
                if len(job.keys) == 1:
                    raise
                stated = (full.limit or math.inf) * _QUEUE_SHARE
                self._queue_limit[route] = min(self._queue_limit[route], stated if stated < size else size / 2)
            else:
                taken.update(job.keys)
        return taken

    def _settle(self, key: str, result: Stored | Exception, limited: bool, route: Route, budget: Budget) -> None:
        if isinstance(result, Stored):
            budget.charge(result.usage, route)
            if limited and result.response.finish_reason == "length":
                # The budget's limit cut it, not the user's, so it is asked again with more room.
                return
            error: Exception | None = error_in(result.response)
            if not error and not put_in_cache(key, result):
                raise unwritable()
        else:
            error = result
        if error:
            self._submissions[key] += 1
            may_pass = fault_of(error) in (Fault.TRY_AGAIN, Fault.WAIT) or rejects_logprobs(error)
            if not may_pass or self._submissions[key] >= SUBMISSIONS:
                self._errors[key] = restated(error) if isinstance(error, dspy.LMError) else error


def _within(requests: dict[str, lm15.Request], tokens: float) -> dict[str, lm15.Request]:
    """The first requests whose prompts come to no more than `tokens`, and at least one."""
    part: dict[str, lm15.Request] = {}
    for key, request in requests.items():
        tokens -= prompt_tokens(request)
        if part and tokens < 0:
            break
        part[key] = request
    return part

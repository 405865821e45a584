"""`estimate`: what a run would cost, worked out without calling a model or an embedder."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Unpack

import dspy

from medprompt_dspy.answers.identity import search_text
from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.bootstrap.writer import PoolWriter
from medprompt_dspy.calls.models import facts_of, route_of
from medprompt_dspy.calls.prices import BATCH, BYTES_PER_TOKEN, IMAGE_TOKENS, Usage, price_of, total
from medprompt_dspy.dspy_compat import build_request
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.prompts.description import models_of
from medprompt_dspy.retrieval.embedders import embedding_usage
from medprompt_dspy.runs.jobs import Job
from medprompt_dspy.runs.samples import NO_QUESTIONS, SampleOptions, as_examples, choose
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.pictures import pictures_in

REASONED_TOKENS = 190  # GPT-4's replies on MedQA average 750 characters.
DIRECT_TOKENS = 4
HIDDEN_TOKENS, HIDDEN_TOKENS_HIGH = 500, 4_000
KEPT_SHARE = 0.8
CONTESTED_SHARE = 0.2  # Of the ballots beyond those sure to be needed, the share that get cast.
_TURN_TOKENS = 12
_INSTRUCTION_TOKENS = 30


@dataclass(frozen=True)
class Forecast:
    """`high` has every ballot and attempt made, and nothing read from a cache. Neither counts retries."""

    compile: Usage
    answer: Usage
    compile_high: Usage
    answer_high: Usage

    @property
    def high(self) -> Usage:
        return self.compile_high + self.answer_high

    @property
    def expected(self) -> Usage:
        return self.compile + self.answer

    def __add__(self, other: "Forecast") -> "Forecast":
        return Forecast(**{name: usage + getattr(other, name) for name, usage in vars(self).items()})

    def __str__(self) -> str:
        return (
            f"Estimate, with no call made and no stored reply counted\n  compiling: {self.compile}\n"
            f"  answering: {self.answer}\n  expected:  {self.expected}\n  high:      {self.high}\n"
            f"It assumes {BYTES_PER_TOKEN} bytes a token and {REASONED_TOKENS} tokens of reasoning a reply. A model "
            f"that thinks first is allowed {HIDDEN_TOKENS} hidden tokens a reply, "
            f"or {HIDDEN_TOKENS_HIGH:,} at the high end."
        )


def estimate(
    program: Medprompt,
    questions: Any = None,
    *,
    trainset: Any = None,
    teacher: dspy.BaseLM | None = None,
    rationales: str | None = None,
    attempts: int = 1,
    repeats: int = 1,
    batch: bool = False,
    **sampling: Unpack[SampleOptions],
) -> Forecast:
    """Estimate the calls, tokens and dollars of compiling on `trainset` and answering `questions`.

    With both, only the demos that the questions need are counted. `teacher` and `rationales` are as in
    `BootstrapVerifiedCoT.compile`, and `sampling` is as in `evaluate`.

    Example:
        >>> print(mp.estimate(mp.Medprompt(), test, trainset=train))
    """
    _require_medprompt(program)
    if trainset is not None and program.k:
        teleprompter = BootstrapVerifiedCoT(attempts=attempts, seed=program.seed)
        examples = as_examples(trainset, program, split="train")
        program = teleprompter.stock(program, trainset=examples, teacher=teacher, rationales=rationales)
    sample = NO_QUESTIONS if questions is None else choose(as_examples(questions, program), **sampling)
    return forecast([Job(program, sample, repeats=repeats)], batch=batch)


def forecast(jobs: Sequence[Job], *, batch: bool = False) -> Forecast:
    """What the runner would pay. A job with no questions stands for writing its whole pool.

    Jobs that draw on the same training questions, written the same way, share their demos and vectors.
    """
    sharing: dict[str, list[Job]] = defaultdict(list)
    embedded_pools, embedded_questions = {}, {}
    for job in jobs:
        program = _require_medprompt(job.program)
        if not program.k:
            continue
        questions = digest([entry.id for entry in program.pool.entries])
        sharing[digest(questions, program.pool.recipe)].append(job)
        if (embedding := program.module.embedding).is_hosted:
            texts = [program.module.search_text(item.inputs) for item in job.sample.items]
            embedded_questions[embedding.name, digest(texts)] = embedding_usage(program.embedder, texts)
            if not program.pool.is_embedded:
                embedded_pools[embedding.name, questions] = embedding_usage(
                    program.embedder, program.module.pool_texts()
                )
    pools, asked = total(embedded_pools.values()), total(embedded_questions.values())
    parts = [_answering(job, batch) for job in jobs] + [_writing(sharers, batch) for sharers in sharing.values()]
    return sum(parts, Forecast(pools, asked, pools, asked))


def _require_medprompt(program: dspy.Module) -> Medprompt:
    if not isinstance(program, Medprompt):
        raise TypeError("estimate needs an mp.Medprompt: what another program sends isn't known until it runs.")
    if None in models_of(program):
        raise ValueError("No model is set: call dspy.configure(lm=dspy.LM(...)) first.")
    return program


def _answering(job: Job, batch: bool) -> Forecast:
    program, models, asked = job.program, job.models, [item.inputs for item in job.sample.items]
    k, example = min(program.k, len(program.pool.entries)), _example_tokens(program)
    plan, runs, question = program.plan, len(asked) * job.repeats, _mean_tokens(asked)
    sure = len(plan) if program.prefer == "speed" else plan.sure_to_be_needed([])
    answer = answer_high = Usage()
    for number, voter in enumerate(plan.voters):
        lm = models[voter.model or 0]
        facts = facts_of(route_of(lm))
        reply = REASONED_TOKENS if program.reasoning and voter.may_reason else DIRECT_TOKENS
        demos = k if voter.most_demos is None else min(k, voter.most_demos)
        shared = prefix = _instruction_tokens(program) + demos * (example + reply)
        if facts.charges_for_cache_writes and facts.maker != "anthropic":
            shared -= reply  # OpenAI's mark can't follow the last demo's reply.
        if shared < facts.shortest_cached or program.prefer != "cost" or not plan.repeats(voter) or batch:
            shared = 0
        call = partial(call_usage, lm, prefix + question, reply, batch=batch)
        cached, written = (shared, 0) if plan.turn(number) else (0, shared)
        answer += call(runs * (1 if number < sure else CONTESTED_SHARE), cached=cached, written=written)
        answer_high += call(runs, written=shared, high=True)
    return Forecast(Usage(), answer, Usage(), answer_high)


def _writing(jobs: Sequence[Job], batch: bool) -> Forecast:
    """The demos of a pool that these jobs share. Each embedder and each sample draws from it afresh."""
    program, pool = jobs[0].program, jobs[0].program.pool
    needed = most = untried = pool.report.untried
    if all(job.sample.items for job in jobs):
        draws: dict[tuple[str, str], int] = {}
        for job in jobs:
            drawer = job.program.module.embedding.name, digest([item.id for item in job.sample.items])
            draws[drawer] = max(draws.get(drawer, 0), job.program.k * len(job.sample.items))
        needed = untried * -math.expm1(-sum(draws.values()) / KEPT_SHARE / max(len(pool.entries), 1))
        most = min(untried, 2 * sum(draws.values()))
    lm, *_ = pool.writer.author.models if isinstance(pool.writer, PoolWriter) else jobs[0].models
    prompt, attempts = _instruction_tokens(program) + _example_tokens(program), pool.recipe.get("attempts", 1)
    write = partial(call_usage, lm, prompt, REASONED_TOKENS, batch=batch)
    tries = 1 + (attempts - 1) * (1 - KEPT_SHARE)
    return Forecast(write(needed * tries), Usage(), write(most * attempts, high=True), Usage())


def _instruction_tokens(program: Medprompt) -> float:
    return _INSTRUCTION_TOKENS + len(program.predictor.signature.instructions) / BYTES_PER_TOKEN


def _example_tokens(program: Medprompt) -> float:
    return _mean_tokens([entry.inputs for entry in program.pool.entries])


def call_usage(
    lm: dspy.BaseLM,
    prompt: float,
    reply: float,
    calls: float,
    *,
    cached: float = 0,
    written: float = 0,
    batch: bool = False,
    high: bool = False,
) -> Usage:
    """What some calls would use. Every other number is the tokens of one call."""
    route, config = route_of(lm), build_request(lm, "-").config
    hidden = 0
    if facts_of(route).thinks(config):
        hidden = HIDDEN_TOKENS_HIGH if high else HIDDEN_TOKENS
    output = min(reply + hidden, config.max_tokens or math.inf)
    price = price_of(route, BATCH if batch else config.service_tier, prompt)
    dollars = price and calls * price.of(prompt - cached - written, cached, written, output) if calls else 0.0
    count, fresh, cached, output, hidden = (
        round(calls * amount) for amount in (1, prompt - cached, cached, output, min(hidden, output))
    )
    return Usage(count, fresh, cached, output, dollars, hidden)


def _mean_tokens(inputs: list[dict[str, Any]]) -> float:
    sizes = [
        len(search_text(question).encode()) / BYTES_PER_TOKEN + IMAGE_TOKENS * len(pictures_in([*question.values()]))
        for question in inputs
    ]
    return fmean(sizes or [0]) + _TURN_TOKENS

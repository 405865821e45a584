"""`estimate`: what a run would cost, worked out without calling a model or an embedder."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import dspy
import numpy as np

from medprompt_dspy.answers.signature import inputs_of
from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.bootstrap.writer import PoolWriter
from medprompt_dspy.calls.models import facts_of, route_of
from medprompt_dspy.calls.prices import BATCH, BYTES_PER_TOKEN, DENSE_TEXT, PRICE_STEP, Usage, price_of, total
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.prompts.description import models_of
from medprompt_dspy.retrieval.embedders import embedding_usage
from medprompt_dspy.runs.jobs import Job
from medprompt_dspy.runs.samples import NO_QUESTIONS, SampleOptions, as_examples, choose
from medprompt_dspy.runs.sizing import REASONED_TOKENS, REASONED_TOKENS_HIGH, CallSizes, Sizing
from medprompt_dspy.support.digests import digest
from medprompt_dspy.voting.plan import Voter

HIDDEN_TOKENS, HIDDEN_TOKENS_HIGH = 500, 4_000
KEPT_SHARE = 0.8
CONTESTED_SHARE = 0.2  # Of the ballots beyond those sure to be needed, the share that get cast.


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

    def __add__(self, other: Forecast) -> Forecast:
        return Forecast(**{name: usage + getattr(other, name) for name, usage in vars(self).items()})

    def __str__(self) -> str:
        return (
            f"Estimate, with no call made and no stored reply counted\n  compiling: {self.compile}\n"
            f"  answering: {self.answer}\n  expected:  {self.expected}\n  high:      {self.high}\n"
            f"It assumes {BYTES_PER_TOKEN} bytes a token and {REASONED_TOKENS} tokens of reasoning a reply, and "
            f"{HIDDEN_TOKENS} hidden tokens for a model that thinks first. The high figure allows {DENSE_TEXT - 1:.0%} "
            f"more for text, {REASONED_TOKENS_HIGH} tokens even for a direct reply, and {HIDDEN_TOKENS_HIGH:,} hidden."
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
    program, plan, items = job.program, job.program.plan, job.sample.items
    answer = answer_high = Usage()
    if not items:
        return Forecast(Usage(), answer, Usage(), answer_high)
    sizing = Sizing(program, [item.inputs for item in items], [item.example for item in items])
    sizes = {voter: sizing.of(job.models[voter.model or 0], voter) for voter in set(plan.voters)}
    sure = len(plan) if program.prefer == "speed" else plan.sure_to_be_needed([])
    for number, voter in enumerate(plan.voters):
        usual, high = sizes[voter]
        is_shared = program.prefer == "cost" and plan.repeats(voter) and not batch
        shared = _cacheable(usual) if is_shared else 0
        cached, written = (shared, 0) if plan.turn(number) else (0, shared)
        times = job.repeats * (1 if number < sure else CONTESTED_SHARE)
        answer += _usage(usual, times, cached=cached, written=written, batch=batch)
        answer_high += _usage(high, job.repeats, written=_cacheable(high) if is_shared else 0, batch=batch, high=True)
    return Forecast(Usage(), answer, Usage(), answer_high)


def _cacheable(sizes: CallSizes) -> float:
    facts, shared = facts_of(route_of(sizes.lm)), sizes.prefix
    if facts.charges_for_cache_writes and facts.maker != "anthropic":
        shared -= sizes.last_demo_reply  # OpenAI's mark can't follow it.
    return shared if shared >= facts.shortest_cached else 0


def _writing(jobs: Sequence[Job], batch: bool) -> Forecast:
    """The demos of a pool that these jobs share. Each embedder and each sample draws from it afresh."""
    program, pool = jobs[0].program, jobs[0].program.pool
    untried = [entry for entry in pool.entries if entry.status == "untried"]
    if not untried:
        return Forecast(Usage(), Usage(), Usage(), Usage())
    share, most = 1.0, len(untried)
    if all(job.sample.items for job in jobs):
        draws: dict[tuple[str, str], int] = {}
        for job in jobs:
            drawer = job.program.module.embedding.name, digest([item.id for item in job.sample.items])
            draws[drawer] = max(draws.get(drawer, 0), job.program.k * len(job.sample.items))
        share = -math.expm1(-sum(draws.values()) / KEPT_SHARE / len(pool.entries))
        most = min(most, 2 * sum(draws.values()))
    lm = jobs[0].models[0]
    if isinstance(pool.writer, PoolWriter):
        author = pool.writer.author
        lm, program = author.models[0], author.program if isinstance(author.program, Medprompt) else program
    # An entry holds plain data, and an adapter may need an input's own type.
    inputs = [inputs_of(pool.examples[entry.id]) if entry.id in pool.examples else entry.inputs for entry in untried]
    sizing = Sizing(program, inputs, [entry.labels for entry in untried])
    usual, high = sizing.of(lm, Voter(most_demos=0))
    longest, attempts = high._replace(questions=np.sort(high.questions)[-most:]), pool.recipe.get("attempts", 1)
    tries = 1 + (attempts - 1) * (1 - KEPT_SHARE)
    return Forecast(
        _usage(usual, share * tries, batch=batch), Usage(), _usage(longest, attempts, batch=batch, high=True), Usage()
    )


def _usage(
    sizes: CallSizes, times: float, *, cached: float = 0, written: float = 0, batch: bool, high: bool = False
) -> Usage:
    """What asking every question so many times would use. Each prompt pays the price for its own length."""
    route, config = route_of(sizes.lm), sizes.config
    hidden = 0
    if facts_of(route).thinks(config):
        hidden = HIDDEN_TOKENS_HIGH if high else HIDDEN_TOKENS
    output = min(sizes.reply + hidden, config.max_tokens or math.inf)
    prompts, times = sizes.prefix + sizes.questions, times * sizes.completions
    steps = np.ceil(prompts / PRICE_STEP)
    cost = Usage()
    for step in np.unique(steps):
        alike = prompts[steps == step]
        prompt = float(alike.mean())
        price = price_of(route, BATCH if batch else config.service_tier, prompt)
        cost += Usage(
            dollars=price and times * len(alike) * price.of(prompt - cached - written, cached, written, output)
        )
    a_call = (1, float(prompts.mean()) - cached, cached, output, min(hidden, output))
    calls, fresh, cached, output, hidden = (round(times * len(prompts) * amount) for amount in a_call)
    return Usage(calls, fresh, cached, output, cost.dollars, hidden)

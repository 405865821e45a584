"""`estimate`: what a run would cost, worked out without calling a model or an embedder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Unpack

import dspy

from medprompt_dspy.answers.identity import search_text
from medprompt_dspy.bootstrap.candidates import gather
from medprompt_dspy.calls.models import facts_of, route_of
from medprompt_dspy.calls.prices import BATCH, BYTES_PER_TOKEN, IMAGE_TOKENS, Usage, price_of
from medprompt_dspy.dspy_compat import build_request
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.prompts.description import models_of
from medprompt_dspy.questions.columns import is_blank
from medprompt_dspy.retrieval.embedders import embedding_usage
from medprompt_dspy.retrieval.pool import Entry
from medprompt_dspy.runs.samples import Sampling, as_examples, choose, require_column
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
    **sampling: Unpack[Sampling],
) -> Forecast:
    """Estimate the calls, tokens and dollars of compiling on `trainset` and answering `questions`.

    With both, only the demos that the questions need are counted. `teacher` and `rationales` are as in
    `BootstrapVerifiedCoT.compile`, and `sampling` is as in `evaluate`.

    Example:
        >>> print(mp.estimate(mp.Medprompt(), test, trainset=train))
    """
    if not isinstance(program, Medprompt):
        raise TypeError("estimate needs an mp.Medprompt: what another program sends isn't known until it runs.")
    if None in (models := models_of(program)):
        raise ValueError("No model is set: call dspy.configure(lm=dspy.LM(...)) first.")
    asked = (
        [] if questions is None else [item.inputs for item in choose(as_examples(questions, program), **sampling).items]
    )
    entries: Sequence[Entry] = program.pool.entries
    explained: set[str] = set()
    if trainset is not None:
        entries, examples, *_ = gather(as_examples(trainset, program), program)
        if rationales:
            require_column([*examples.values()], rationales)
        explained = {key for key, each in examples.items() if rationales and not is_blank(each.get(rationales))}
    reasons, k = program.reasoning, min(program.k, len(entries))
    instructions = _INSTRUCTION_TOKENS + len(program.predictor.signature.instructions) / BYTES_PER_TOKEN
    example = _mean_tokens([entry.inputs for entry in entries])

    def embedded(inputs: list[dict[str, Any]]) -> Usage:
        is_paid = program.k and program.module.embedding.is_hosted
        return embedding_usage(program.embedder, list(map(search_text, inputs))) if is_paid else Usage()

    untried = (
        sum(entry.status == "untried" and entry.id not in explained for entry in entries)
        if reasons and program.k
        else 0
    )
    needed = untried * (1 if questions is None else -math.expm1(-len(asked) * k / KEPT_SHARE / max(len(entries), 1)))
    most = untried if questions is None else min(untried, 2 * len(asked) * k)
    tries = 1 + (attempts - 1) * (1 - KEPT_SHARE)
    plan, runs = program.plan, len(asked) * repeats
    sure = len(plan) if program.prefer == "speed" else plan.sure_to_be_needed([])
    answer = answer_high = embedded(asked)
    for number, voter in enumerate(plan.voters):
        lm = models[voter.model or 0]
        reply, facts = REASONED_TOKENS if reasons and voter.may_reason else DIRECT_TOKENS, facts_of(route_of(lm))
        prefix = instructions + min(k, k if voter.most_demos is None else voter.most_demos) * (example + reply)
        # OpenAI's mark can't follow the last demo's reply.
        shared = prefix - reply * (facts.charges_for_cache_writes and facts.maker != "anthropic")
        shared *= shared >= facts.shortest_cached and program.prefer == "cost" and plan.repeats(voter) and not batch
        call = partial(call_usage, lm, prefix + _mean_tokens(asked), reply, batch=batch)
        cached, written = (shared, 0) if plan.turn(number) else (0, shared)
        answer += call(runs * (1 if number < sure else CONTESTED_SHARE), cached=cached, written=written)
        answer_high += call(runs, written=shared, high=True)
    pool = embedded([] if trainset is None else [each.inputs for each in entries])
    write = partial(call_usage, teacher or models[0], instructions + example, REASONED_TOKENS, batch=batch)
    return Forecast(write(needed * tries) + pool, answer, write(most * attempts, high=True) + pool, answer_high)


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
    hidden = (HIDDEN_TOKENS_HIGH if high else HIDDEN_TOKENS) * facts_of(route).thinks(config)
    output = min(reply + hidden, config.max_tokens or math.inf)
    price = price_of(route, BATCH if batch else config.service_tier, prompt)
    dollars = price and calls * price.of(prompt - cached - written, cached, written, output) if calls else 0.0
    count, fresh, cached, output, hidden = (
        round(calls * each) for each in (1, prompt - cached, cached, output, min(hidden, output))
    )
    return Usage(count, fresh, cached, output, dollars, hidden)


def _mean_tokens(inputs: list[dict[str, Any]]) -> float:
    sizes = [
        len(search_text(each).encode()) / BYTES_PER_TOKEN + IMAGE_TOKENS * len(pictures_in([*each.values()]))
        for each in inputs
    ]
    return fmean(sizes or [0]) + _TURN_TOKENS

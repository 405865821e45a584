"""`estimate`: what a run would cost, worked out without calling a model or an embedder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import dspy

from medprompt_dspy.bootstrap.candidates import gather
from medprompt_dspy.choices.identity import search_text
from medprompt_dspy.evaluation.sampling import as_examples, choose
from medprompt_dspy.lm.hints import SHORTEST_CACHED_TOKENS
from medprompt_dspy.lm.route import route_of
from medprompt_dspy.lm.usage import BYTES_PER_TOKEN, Usage, priced
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.retrieval.pool import Entry

REASONED_TOKENS = 190  # GPT-4's replies on MedQA average 750 characters.
DIRECT_TOKENS = 4
KEPT_SHARE = 0.8
CONTESTED_SHARE = 0.2  # Of the ballots beyond those sure to be needed, the share that get cast.
_TURN_TOKENS = 12
_INSTRUCTION_TOKENS = 30


@dataclass(frozen=True)
class Forecast:
    """`high` has every ballot and attempt made, and nothing cached. Neither counts retries or hidden reasoning."""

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

    def __str__(self) -> str:
        return (
            f"Estimate, with no call made and no stored reply counted\n  compiling: {self.compile}\n"
            f"  answering: {self.answer}\n  expected:  {self.expected}\n  high:      {self.high}\n"
            f"It assumes {BYTES_PER_TOKEN} bytes a token and {REASONED_TOKENS} tokens of reasoning a reply. "
            "A reasoning model's hidden tokens come on top."
        )


def estimate(
    program: Medprompt,
    questions: Any = None,
    *,
    trainset: Any = None,
    teacher: dspy.BaseLM | None = None,
    attempts: int = 1,
    repeats: int = 1,
    batch: bool = False,
    **sampling: Any,
) -> Forecast:
    """Estimate the calls, tokens and dollars of compiling on `trainset` and answering `questions`.

    With both, only the demos that the questions need are counted. `sampling` is as in `evaluate`.

    Example:
        >>> print(mp.estimate(mp.Medprompt(), test, trainset=train))
    """
    if not isinstance(program, Medprompt):
        raise TypeError("estimate needs an mp.Medprompt: what another program sends isn't known until it runs.")
    lm = program.predictor.lm or dspy.settings.lm
    if lm is None:
        raise ValueError("No model is set: call dspy.configure(lm=dspy.LM(...)) first.")
    asked = (
        [] if questions is None else [item.inputs for item in choose(as_examples(questions, program), **sampling).items]
    )
    entries: Sequence[Entry] = (
        program.pool.entries if trainset is None else gather(as_examples(trainset, program), program).entries
    )
    reasons, k = program.predictor.reasoning, min(program.k, len(entries))
    reply = min(REASONED_TOKENS if reasons else DIRECT_TOKENS, lm.kwargs.get("max_tokens") or math.inf)
    instructions = _INSTRUCTION_TOKENS + len(program.predictor.signature.instructions) / BYTES_PER_TOKEN
    example = _mean_tokens([entry.inputs for entry in entries])

    def usage(model: dspy.BaseLM, calls: float, prompt: float, cached: float = 0) -> Usage:
        tokens = (calls * prompt - cached, cached, calls * reply)
        dollars = priced(route_of(model), *tokens, batch=batch) if calls else 0.0
        return Usage(round(calls), round(tokens[0]), round(tokens[1]), round(tokens[2]), dollars)

    untried = sum(entry.status == "untried" for entry in entries) if reasons and program.k else 0
    needed = untried * (1 if questions is None else -math.expm1(-len(asked) * k / KEPT_SHARE / max(len(entries), 1)))
    most = untried if questions is None else min(untried, 2 * len(asked) * k)
    tries = 1 + (attempts - 1) * (1 - KEPT_SHARE)
    sure, runs = program.voting.rule.sure_to_be_needed([]), len(asked) * repeats
    ballots = program.votes if program.prefer == "speed" else sure + (program.votes - sure) * CONTESTED_SHARE
    prefix = instructions + k * (example + reply)
    prompt = prefix + _mean_tokens(asked)
    reused = prefix >= SHORTEST_CACHED_TOKENS and program.prefer == "cost" and not batch
    return Forecast(
        compile=usage(teacher or lm, needed * tries, instructions + example),
        answer=usage(lm, runs * ballots, prompt, runs * (ballots - 1) * prefix * reused),
        compile_high=usage(teacher or lm, most * attempts, instructions + example),
        answer_high=usage(lm, runs * program.votes, prompt),
    )


def _mean_tokens(inputs: list[dict[str, Any]]) -> float:
    return fmean([len(search_text(each).encode()) / BYTES_PER_TOKEN for each in inputs] or [0]) + _TURN_TOKENS

"""Writing a local model's replies, by decoding or by scoring the letters.

Text that we write for the model, such as a bracket, has the log-probability zero.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
import transformers
from dspy import lm15

from medprompt_dspy.answers.options import LETTERS
from medprompt_dspy.answers.reading import CUE
from medprompt_dspy.local.loading import THOUGHT_MARKERS
from medprompt_dspy.local.model import LocalModel
from medprompt_dspy.local.scheduler import Steps, Tokens
from medprompt_dspy.local.template import missing_closer

_NEGLIGIBLE = math.log(1e-4)  # Of the likeliest ending's probability.


@dataclass(frozen=True)
class Written:
    text: str
    logprobs: tuple[lm15.TokenLogprob, ...]  # Empty unless they are wanted.
    tokens: int
    truncated: bool = False
    forced: bool = False

    def before(self, stop: str) -> Self:
        """The reply up to `stop`. A token that is cut in two loses its score."""
        if stop not in self.text:
            return self
        text = self.text.partition(stop)[0]
        whole = sum(end <= len(text) for end in accumulate(len(scored.token) for scored in self.logprobs))
        return replace(self, text=text, logprobs=self.logprobs[:whole], truncated=False)

    def after(self, given: str) -> Self:
        return replace(self, text=given + self.text, logprobs=(_given(given), *self.logprobs)) if given else self

    def with_thought_closed(self, opening: str) -> Self:
        """`opening` is the marker that the prompt ended with, if any."""
        if not (closer := missing_closer(opening + self.text)):
            return self
        given = f"\n{closer}\n\n"
        return replace(self, text=self.text + given, logprobs=(*self.logprobs, _given(given)), forced=True)


class Sampler:
    """Has a generator of its own, so that a reply doesn't depend on the rest of its batch."""

    def __init__(self, config: lm15.Config, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._warpers = transformers.LogitsProcessorList()
        if config.temperature:
            self._warpers.append(transformers.TemperatureLogitsWarper(float(config.temperature)))
            if config.top_k:
                self._warpers.append(transformers.TopKLogitsWarper(config.top_k))
            if config.top_p:
                self._warpers.append(transformers.TopPLogitsWarper(config.top_p))

    def pick(self, scores: torch.Tensor | list[float]) -> int:
        row = torch.as_tensor(scores)
        if not self._warpers:
            return int(row.argmax())
        chances = self._warpers(None, row[None])[0].softmax(-1).cpu()
        return int(torch.multinomial(chances, 1, generator=self._generator))


def write(model: LocalModel, prompt: Tokens, limit: int, sampler: Sampler, rivals: int | None) -> Steps[Written]:
    """A reply of up to `limit` tokens. It has log-probabilities unless `rivals` is None."""
    tokens: Tokens = []
    scores = []
    while len(tokens) < limit:
        (logprobs,) = yield [prompt + tokens]
        if (token := sampler.pick(logprobs)) in model.stops:
            break
        tokens.append(token)
        if rivals is not None:
            values, best = logprobs.topk(min(rivals, len(logprobs)))
            top = map(lm15.TopLogprob, model.spell(best.tolist()), values.tolist(), strict=True)
            scores.append((float(logprobs[token]), list(top)))

    text, scored, start = model.decode(tokens), [], 0
    for count, (logprob, listed) in enumerate(scores, 1):
        # A character can take several tokens, and goes to the last of them.
        end = len(model.decode(tokens[:count]).rstrip("\ufffd")) if count < len(tokens) else len(text)
        scored.append(lm15.TokenLogprob(text[start:end], logprob, top=listed))
        start = end
    return Written(text, tuple(scored), len(tokens), truncated=len(tokens) == limit)


def direct_reply(model: LocalModel, prompt: Tokens, count: int, sampler: Sampler, thought: str = "") -> Steps[Written]:
    """A reply such as "[B]". It is forced if the model would more likely have put no valid letter there."""
    letters = LETTERS[:count]
    scores = yield from _weigh(model, prompt, f"{thought}[", [f"{letter}]" for letter in letters])
    letter = _chosen(letters, scores, sampler.pick(scores))
    logprobs = (_given("["), letter, _given("]"))
    is_forced = sum(map(math.exp, scores)) < 0.5
    return Written(f"[{letter.token}]", logprobs, len(logprobs), forced=is_forced).after(thought)


def direct_after_thought(
    model: LocalModel, prompt: Tokens, reply: Written, count: int, sampler: Sampler
) -> Steps[Written]:
    """The reply's thinking, which has been closed, and then a direct reply in place of the rest."""
    closer = next((closer for closer in THOUGHT_MARKERS.values() if closer in reply.text), None)
    thought = f"{reply.text.partition(closer)[0]}{closer}\n\n" if closer else ""
    direct = yield from direct_reply(model, prompt, count, sampler, thought)
    return replace(direct, tokens=reply.tokens, forced=reply.forced or direct.forced)


def with_forced_answer(
    model: LocalModel, prompt: Tokens, reply: Written, count: int, *, several: bool
) -> Steps[Written]:
    """The reply, closed with the answer cue and the likeliest letter, or with `several` the likeliest in order."""
    closing = [_given(f"\n{CUE} [" if reply.text and not reply.text.endswith("\n") else f"{CUE} [")]

    def text() -> str:
        return reply.text + "".join(scored.token for scored in closing)

    def add_likeliest(pieces: Sequence[str], then: str) -> Steps[int]:
        scores = yield from _weigh(model, prompt, text(), [piece + then for piece in pieces])
        best = scores.index(max(scores))
        closing.append(_chosen(pieces, scores, best))
        return best

    left = LETTERS[(yield from add_likeliest(LETTERS[:count], "].")) + 1 : count]
    while several and left:
        ends, goes_on = yield from _weigh(model, prompt, text(), ["].", ","])
        if ends >= goes_on:
            break
        closing.append(_given(","))
        left = left[(yield from add_likeliest([f" {letter}" for letter in left], "].")) + 1 :]
    closing.append(_given("]."))
    return replace(reply, text=text(), logprobs=(*reply.logprobs, *closing), truncated=False, forced=True)


def _weigh(model: LocalModel, prompt: Tokens, opening: str, endings: list[str]) -> Steps[list[float]]:
    """Each ending's log-probability after `opening`.

    An ending is followed only until it differs from all others, which for single letters takes one forward pass.
    Endings whose common start is very unlikely aren't followed, and share its probability.
    """
    # Spelt together, because a tokenizer may have "[A" as one token.
    spellings = [model.encode_reply(opening + ending) for ending in endings]
    scores = [0.0] * len(endings)
    shared = next((place for place, tokens in enumerate(zip(*spellings, strict=False)) if len(set(tokens)) > 1), None)
    if shared is None:
        return scores
    depth, forks = shared, [list(range(len(endings)))]
    while forks:
        rows = yield [prompt + spellings[fork[0]][:depth] for fork in forks]
        if depth == shared and opening.endswith("[") and not model.decode(spellings[0][:shared]).endswith("["):
            # The bracket is then a part of the next token, yet it was given.
            rows = [rows[0] - rows[0][model.opening_brackets].logsumexp(0)]
        alike = defaultdict(list)
        for fork, logprobs in zip(forks, rows, strict=True):
            for ending in fork:
                scores[ending] += float(logprobs[spellings[ending][depth]])
                alike[fork[0], spellings[ending][depth]].append(ending)
        depth, forks, floor = depth + 1, [], max(scores) + _NEGLIGIBLE
        for fork in alike.values():
            if len(fork) > 1 and scores[fork[0]] > floor and all(len(spellings[ending]) > depth for ending in fork):
                forks.append(fork)
                continue
            for ending in fork:
                scores[ending] -= math.log(len(fork))
    return scores


def _given(text: str) -> lm15.TokenLogprob:
    return lm15.TokenLogprob(text, 0.0)


def _chosen(pieces: Sequence[str], scores: list[float], position: int) -> lm15.TokenLogprob:
    top = sorted(map(lm15.TopLogprob, pieces, scores, strict=True), key=lambda rival: -rival.logprob)
    return lm15.TokenLogprob(pieces[position], scores[position], top=top)

"""Writing a local model's replies, by decoding or by scoring the letters.

Text that we write for the model, such as a bracket, has the log-probability zero.
"""

import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

import torch
import transformers
from dspy import lm15
from transformers.cache_utils import DynamicCache

from medprompt_dspy.answers.options import LETTERS
from medprompt_dspy.answers.reading import CUE
from medprompt_dspy.local.model import LocalModel, Read
from medprompt_dspy.local.template import THOUGHT_MARKERS, missing_closer

_MAX_BATCH = 8


@dataclass(frozen=True)
class Written:
    text: str
    logprobs: tuple[lm15.TokenLogprob, ...]  # Empty unless they are wanted.
    tokens: int
    reused: int  # Tokens of the prompt that had been read before.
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


@dataclass
class _QueuedPrompt:
    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    alternatives: int | None
    scores: list[tuple[float, list[tuple[int, float]]]] = field(default_factory=list)  # The pick's, and the best.
    result: Future[Written] = field(default_factory=Future)

    def pick(self, logits: torch.Tensor) -> int:
        token = self.sampler.pick(logits)
        if self.alternatives is not None:
            logprobs = logits.log_softmax(-1)
            values, tokens = logprobs.topk(min(self.alternatives, len(logprobs)))
            self.scores.append((float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True))))
        return token


class Decoder:
    def __init__(self, model: LocalModel) -> None:
        self.model = model
        self._waiting: deque[_QueuedPrompt] = deque()

    def write(self, prompt: list[int], max_tokens: int, sampler: Sampler, alternatives: int | None = None) -> Written:
        """Queue a request. Whichever caller finds the model free decodes all that are waiting."""
        job = _QueuedPrompt(prompt, max_tokens, sampler, alternatives)
        self._waiting.append(job)
        while not job.result.done():
            with self.model.busy:
                if not job.result.done():
                    self._serve()
        return job.result.result()

    def _serve(self) -> None:
        jobs: list[_QueuedPrompt] = []
        reads: list[Read] = []
        try:
            # While one prompt is read the question's other ballots arrive, so nothing has to wait for them.
            while self._waiting and len(jobs) < _MAX_BATCH:
                jobs.append(self._waiting.popleft())
                if self.model.prefixes:
                    reads.append(self.model.read(jobs[-1].prompt[:-1]))
            rows = self._generate(jobs, reads)
            reused = [read.reused for read in reads] or [0] * len(jobs)
            results = list(map(self._written, jobs, rows, reused, strict=True))
        except BaseException as error:
            for job in jobs:
                job.result.set_exception(error)
            raise
        for job, written in zip(jobs, results, strict=True):
            job.result.set_result(written)

    @torch.inference_mode()
    def _generate(self, jobs: list[_QueuedPrompt], reads: list[Read]) -> list[list[int]]:
        width, filler = max(len(job.prompt) for job in jobs), min(self.model.stops)
        tokens = [[filler] * (width - len(job.prompt)) + job.prompt for job in jobs]
        mask = [[0] * (width - len(job.prompt)) + [1] * len(job.prompt) for job in jobs]

        def favour_picks(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            for job, row in zip(jobs, logits, strict=True):
                row[job.pick(row)] = torch.inf
            return logits

        output = self.model.network.generate(
            torch.tensor(tokens, device=self.model.device),
            attention_mask=torch.tensor(mask, device=self.model.device),
            cache=_as_one_batch(reads, width - 1) if reads else None,
            max_new_tokens=max(job.max_tokens for job in jobs),
            logits_processor=transformers.LogitsProcessorList([favour_picks]),
            do_sample=False,
            repetition_penalty=1.0,  # It would count the padding.
            eos_token_id=sorted(self.model.stops),
            pad_token_id=filler,
        )
        return output[:, width:].tolist()

    def _written(self, job: _QueuedPrompt, row: list[int], reused: int) -> Written:
        row = row[: job.max_tokens]
        tokens = row[: next((place for place, token in enumerate(row) if token in self.model.stops), len(row))]
        text, logprobs, start = self.model.decode(tokens), [], 0
        for count, (logprob, best) in enumerate(job.scores[: len(tokens)], 1):
            # A character can take several tokens, and goes to the last of them.
            end = len(self.model.decode(tokens[:count]).rstrip("\ufffd")) if count < len(tokens) else len(text)
            top = [lm15.TopLogprob(self.model.tokenizer.decode([token]), score) for token, score in best]
            logprobs.append(lm15.TokenLogprob(text[start:end], logprob, top=top))
            start = end
        return Written(text, tuple(logprobs), len(tokens), reused, truncated=len(tokens) == len(row))


def direct_reply(model: LocalModel, prompt: list[int], count: int, sampler: Sampler, thought: str = "") -> Written:
    """A reply such as "[B]". It is forced if the model would more likely have put no valid letter there."""
    letters = LETTERS[:count]
    scores, reused = _weigh(model, prompt, f"{thought}[", [f"{letter}]" for letter in letters])
    letter = _chosen(letters, scores, sampler.pick(scores))
    logprobs = (_given("["), letter, _given("]"))
    is_forced = sum(map(math.exp, scores)) < 0.5
    return Written(f"[{letter.token}]", logprobs, len(logprobs), reused, forced=is_forced).after(thought)


def direct_after_thought(model: LocalModel, prompt: list[int], reply: Written, count: int, sampler: Sampler) -> Written:
    """The reply's thinking, which has been closed, and then a direct reply in place of the rest."""
    closer = next((closer for closer in THOUGHT_MARKERS.values() if closer in reply.text), None)
    thought = f"{reply.text.partition(closer)[0]}{closer}\n\n" if closer else ""
    direct = direct_reply(model, prompt, count, sampler, thought)
    return replace(direct, tokens=reply.tokens, reused=reply.reused, forced=reply.forced or direct.forced)


def with_forced_answer(model: LocalModel, prompt: list[int], reply: Written, count: int, *, several: bool) -> Written:
    """The reply, closed with the answer cue and the likeliest letter, or with `several` the likeliest in order."""
    closing = [_given(f"\n{CUE} [" if reply.text and not reply.text.endswith("\n") else f"{CUE} [")]

    def text() -> str:
        return reply.text + "".join(scored.token for scored in closing)

    def add_likeliest(pieces: Sequence[str], then: str) -> int:
        scores, _ = _weigh(model, prompt, text(), [piece + then for piece in pieces])
        best = scores.index(max(scores))
        closing.append(_chosen(pieces, scores, best))
        return best

    left = LETTERS[add_likeliest(LETTERS[:count], "].") + 1 : count]
    while several and left:
        scores, _ = _weigh(model, prompt, text(), ["].", ","])
        if scores[0] >= scores[1]:
            break
        closing.append(_given(","))
        left = left[add_likeliest([f" {letter}" for letter in left], "].") + 1 :]
    closing.append(_given("]."))
    return replace(reply, text=text(), logprobs=(*reply.logprobs, *closing), truncated=False, forced=True)


def _weigh(model: LocalModel, prompt: list[int], opening: str, endings: list[str]) -> tuple[list[float], int]:
    """Each ending's log-probability after `opening`, and how many tokens of the prompt had been read before.

    An ending is followed only until it differs from all others, which for single letters takes one forward pass.
    """
    # Spelt together, because a tokenizer may have "[A" as one token.
    spellings = [model.encode_reply(opening + ending) for ending in endings]
    shared = next((place for place, tokens in enumerate(zip(*spellings, strict=False)) if len(set(tokens)) > 1), None)
    if shared is None:
        return [0.0] * len(endings), 0
    logprobs, _, reused = model.read(prompt + spellings[0][:shared])
    if opening.endswith("[") and not model.decode(spellings[0][:shared]).endswith("["):
        # The bracket is then a part of the next token, yet it was given.
        logprobs = logprobs - logprobs[model.opening_brackets].logsumexp(0)
    after = {tuple(spellings[0][:shared]): logprobs}
    scores = []
    for spelling in spellings:
        score, rivals = 0.0, spellings
        for place in range(shared, len(spelling)):
            if (before := tuple(spelling[:place])) not in after:
                after[before] = model.read([*prompt, *before]).logprobs
            score += float(after[before][spelling[place]])
            rivals = [rival for rival in rivals if rival[place : place + 1] == [spelling[place]]]
            if len(rivals) == 1:
                break
        scores.append(score)
    return scores, min(reused, len(prompt))


def _as_one_batch(reads: list[Read], width: int) -> DynamicCache:
    """Several prompts' keys and values, padded on the left."""

    def stack(tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return torch.cat([torch.nn.functional.pad(tensor, (0, 0, width - tensor.shape[2], 0)) for tensor in tensors])

    by_layer = (zip(*layer, strict=True) for layer in zip(*(read.layers for read in reads), strict=True))
    return DynamicCache((stack(keys), stack(values)) for keys, values in by_layer)


def _given(text: str) -> lm15.TokenLogprob:
    return lm15.TokenLogprob(text, 0.0)


def _chosen(pieces: Sequence[str], scores: list[float], position: int) -> lm15.TokenLogprob:
    top = sorted(map(lm15.TopLogprob, pieces, scores, strict=True), key=lambda rival: -rival.logprob)
    return lm15.TokenLogprob(pieces[position], scores[position], top=top)

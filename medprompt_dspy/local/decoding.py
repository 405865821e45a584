"""Writing a local model's replies, by decoding or by scoring the valid answers.

Text that we write for the model, such as a bracket, has the log-probability zero.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import torch
import transformers
from dspy import lm15

from medprompt_dspy.answers.options import LETTERS
from medprompt_dspy.answers.reading import CUE, read_answer, read_answers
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

    def then(self, *scored: lm15.TokenLogprob) -> Self:
        text = self.text + "".join(piece.token for piece in scored)
        return replace(self, text=text, logprobs=(*self.logprobs, *(piece for piece in scored if piece.token)))

    def with_thought_closed(self, opening: str) -> Self:
        """`opening` is the marker that the prompt ended with, if any."""
        if not (closer := missing_closer(opening + self.text)):
            return self
        return replace(self.then(_given(f"\n{closer}\n\n")), forced=True)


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


class Request:
    """One request's work, as steps for the scheduler. `opening` is the marker of thinking that ends its prompt."""

    def __init__(
        self, model: LocalModel, prompt: Tokens, opening: str, config: lm15.Config, limit: int, seed: int
    ) -> None:
        self._model, self._prompt, self._opening, self._config, self._limit = model, prompt, opening, config, limit
        self._asked: dict[str, Any] = config.extensions or {}
        self._sampler = Sampler(config, seed)

    def free(self) -> Steps[Written]:
        """A reply in the model's own words."""
        reply = yield from self._write(self._prompt, self._limit, self._config.logprobs, self._config.stop)
        for stop in self._config.stop:
            reply = reply.before(stop)
        if force := self._asked.get("force_answer"):
            options, several, said = force["options"], force.get("several", False), self._opening + reply.text
            read = read_answers if several else read_answer
            if read(said, options, truncated=reply.truncated, question=force.get("question", "")) is None:
                closed = reply.with_thought_closed(self._opening)
                reply = yield from self._with_forced_answer(closed, len(options), several=several)
        # Without the template's marker, a thought that was cut off would be read as the reply.
        return reply.after(self._opening)

    def scored(self, *, thinks: bool) -> Steps[Written]:
        """A letter or a filled form, after any thinking."""
        reply = (yield from self._thought()) if thinks else Written("", (), 0)
        if "direct" in self._asked:
            reply = yield from self._with_letter(reply, self._asked["direct"]["letters"])
        else:
            reply = yield from self._with_form(reply, self._asked["form"])
        return reply.after(self._opening)

    def _write(
        self, prompt: Tokens, limit: int, rivals: int | None = None, stops: Sequence[str] = ()
    ) -> Steps[Written]:
        """Up to `limit` tokens, or until one of `stops`. They have log-probabilities unless `rivals` is None."""
        tokens: Tokens = []
        scores = []
        while len(tokens) < limit:
            (logprobs,) = yield [prompt + tokens]
            if (token := self._sampler.pick(logprobs)) in self._model.stops:
                break
            tokens.append(token)
            if rivals is not None:
                values, best = logprobs.topk(min(rivals, len(logprobs)))
                top = map(lm15.TopLogprob, self._model.spell(best.tolist()), values.tolist(), strict=True)
                scores.append((float(logprobs[token]), list(top)))
            if any(stop in self._model.decode(tokens[-len(stop.encode()) - 1 :]) for stop in stops):
                break

        text, scored, start = self._model.decode(tokens), [], 0
        for count, (logprob, listed) in enumerate(scores, 1):
            # A character can take several tokens, and goes to the last of them.
            end = len(self._model.decode(tokens[:count]).rstrip("\ufffd")) if count < len(tokens) else len(text)
            scored.append(lm15.TokenLogprob(text[start:end], logprob, top=listed))
            start = end
        return Written(text, tuple(scored), len(tokens), truncated=len(tokens) == limit)

    def _thought(self) -> Steps[Written]:
        """The model's thinking alone, closed."""
        closers = list(THOUGHT_MARKERS.values())
        reply = (yield from self._write(self._prompt, self._limit, stops=closers)).with_thought_closed(self._opening)
        closer = next((closer for closer in closers if closer in reply.text), None)
        thought = f"{reply.text.partition(closer)[0]}{closer}\n\n" if closer else ""
        return Written("", (), reply.tokens, forced=reply.forced).after(thought)

    def _with_letter(self, reply: Written, count: int) -> Steps[Written]:
        """Continued with such as "[B]". It is forced if the model would more likely have put no letter there."""
        letters = LETTERS[:count]
        scores = yield from self._weigh(f"{reply.text}[", [f"{letter}]" for letter in letters])
        reply = reply.then(_given("["), _chosen(letters, scores, self._sampler.pick(scores)), _given("]"))
        return replace(reply, tokens=reply.tokens or 3, forced=reply.forced or _are_unlikely(scores))

    def _with_form(self, reply: Written, form: Mapping[str, Any]) -> Steps[Written]:
        """The reply, continued with the form's texts. Between them go the model's own words, or one of the labels."""
        reply = reply.then(_given(form["texts"][0]))
        for number, (labels, closing) in enumerate(zip(form["labels"], form["texts"][1:], strict=True), 1):
            if not labels:
                stop, so_far = closing.strip().partition("\n")[0], self._prompt + self._model.encode_reply(reply.text)
                stops = [stop] if stop else []
                words = yield from self._write(so_far, max(self._limit - reply.tokens, 1), stops=stops)
                words = words.before(stop) if stop else words
                reply = reply.then(_given((words.text.rstrip() or "-") + closing))
                reply = replace(reply, tokens=reply.tokens + words.tokens, truncated=reply.truncated or words.truncated)
                continue
            # What follows a label tells it from a longer one that starts alike.
            endings, is_last = [label + closing for label in labels], number == len(form["labels"])
            scores = yield from self._weigh(reply.text, endings)
            chosen = self._sampler.pick(scores)
            shares = torch.tensor(scores).log_softmax(0).tolist()
            reply = reply.then(_chosen([f"{ending}\n" if is_last else ending for ending in endings], shares, chosen))
            tokens = reply.tokens + len(self._model.encode_reply(endings[chosen]))
            reply = replace(reply, tokens=tokens, forced=reply.forced or _are_unlikely(scores))
        return reply

    def _with_forced_answer(self, reply: Written, count: int, *, several: bool) -> Steps[Written]:
        """The reply, closed with the answer cue and the likeliest letter, or with `several` the likeliest in order."""
        reply = reply.then(_given(f"\n{CUE} [" if reply.text and not reply.text.endswith("\n") else f"{CUE} ["))

        def add_likeliest(pieces: Sequence[str], then: str) -> Steps[int]:
            nonlocal reply
            scores = yield from self._weigh(reply.text, [piece + then for piece in pieces])
            best = scores.index(max(scores))
            reply = reply.then(_chosen(pieces, scores, best))
            return best

        left = LETTERS[(yield from add_likeliest(LETTERS[:count], "].")) + 1 : count]
        while several and left:
            ends, goes_on = yield from self._weigh(reply.text, ["].", ","])
            if ends >= goes_on:
                break
            reply = reply.then(_given(","))
            left = left[(yield from add_likeliest([f" {letter}" for letter in left], "].")) + 1 :]
        return replace(reply.then(_given("].")), truncated=False, forced=True)

    def _weigh(self, opening: str, endings: list[str]) -> Steps[list[float]]:
        """Each ending's log-probability after `opening`.

        An ending is followed only until it differs from all others, which for single letters takes one forward pass.
        Endings whose common start is very unlikely aren't followed, and share its probability.
        """
        # Spelt together, because a tokenizer may have "[A" as one token.
        spellings = [[*self._model.encode_reply(opening + ending), self._model.end_of_turn] for ending in endings]
        scores = [0.0] * len(endings)
        differ = (place for place, tokens in enumerate(zip(*spellings, strict=False)) if len(set(tokens)) > 1)
        if (depth := next(differ, None)) is None:
            return scores
        # The bracket was given, even if it is a part of the next token.
        joins_bracket = opening.endswith("[") and not self._model.decode(spellings[0][:depth]).endswith("[")
        forks = [list(range(len(endings)))]
        while forks:
            rows = yield [self._prompt + spellings[fork[0]][:depth] for fork in forks]
            if joins_bracket:
                rows, joins_bracket = [rows[0] - rows[0][self._model.opening_brackets].logsumexp(0)], False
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


def _are_unlikely(scores: list[float]) -> bool:
    return sum(map(math.exp, scores)) < 0.5


def _given(text: str) -> lm15.TokenLogprob:
    return lm15.TokenLogprob(text, 0.0)


def _chosen(pieces: Sequence[str], scores: list[float], position: int) -> lm15.TokenLogprob:
    top = sorted(map(lm15.TopLogprob, pieces, scores, strict=True), key=lambda rival: -rival.logprob)
    return lm15.TokenLogprob(pieces[position], scores[position], top=top)

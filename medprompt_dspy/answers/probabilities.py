"""The probabilities that a model gave each letter, at the place where it stated its answer."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from dspy import lm15

from medprompt_dspy.answers.options import POSITIONS
from medprompt_dspy.answers.reading import end_of_thinking, run_on

# Some servers spell a token as its vocabulary does.
_SPACES = str.maketrans("Ġ▁Ċ", "  \n")
_AROUND = " \n\r\t[](){}*\"'`.:,<>/$\\Ġ▁Ċ"
_BEFORE_AN_ANSWER = re.compile(r"(?i)(?:\[|boxed|answer(?: is)?(?:\W+option)?)\W*\Z")
_LOOKS_BACK = 40  # Characters.
_PLACEHOLDER = -1000  # A log-probability under this, such as -9999, is a server's way to say that it has none.
_MOST_CHANCE = 1.5  # Rounding can take one place's chances a little past 1.


def letter_probabilities(
    tokens: Sequence[lm15.TokenLogprob], reply: str, answer: str, options: int
) -> dict[int, float]:
    """By position shown. Only the chosen letter's if no rivals are listed, and empty if there are no usable ones."""
    place = _place_of(answer, [token.token for token in tokens], reply)
    if place is None or not is_usable(tokens[place], tokens):
        return {}
    found = _by_letter(tokens[place], options)
    if place and _is_bare_bracket(tokens[place - 1].token):
        # A vocabulary may spell "[A" as one token and "[B" as two, which puts A's chance one place earlier.
        joined = _by_letter(tokens[place - 1], options, holding="[")
        if any(joined.values()):
            bracket = chance(tokens[place - 1])
            total = bracket + sum(joined.values())
            return {at: (bracket * found[at] + joined[at]) / total for at in {*found, *joined}}
    return found


def behind_bracket(tokens: Sequence[lm15.TokenLogprob], reply: str, answer: str) -> float:
    """Where the answer is one token such as "[A", the chance of a bare "[". No server says which letter came next."""
    place = _place_of(answer, [token.token for token in tokens], reply)
    if place is None or "[" not in tokens[place].token:
        return 0.0
    return sum(chance(rival) for rival in tokens[place].top if _is_bare_bracket(rival.token))


def letter_in(token: str) -> int | None:
    """The position that a token such as "B", " B" or "[B" names."""
    return POSITIONS.get(token.strip(_AROUND))


def spelt_out(token: str) -> str:
    return token.translate(_SPACES)


def located_reply(tokens: list[str], reply: str) -> tuple[str, int, int]:
    """The tokens' text, and the part of it that is outside any thinking and any question of the model's own making."""
    text = spelt_out("".join(tokens))
    # Servers that return thinking apart may still list its tokens.
    start = text.rfind(reply.strip())
    start = end_of_thinking(text) if start < 0 else start
    return text, start, start + (run_on(text[start:]) or len(text))


def _place_of(answer: str, tokens: list[str], reply: str) -> int | None:
    """The last token that states the answer."""
    text, start, stop = located_reply(tokens, reply)
    ends = list(accumulate(map(len, tokens)))
    for place in reversed(range(len(tokens))):
        token = tokens[place]
        if token.strip(_AROUND) != answer:
            continue
        at = ends[place] - len(token) + token.index(answer)
        if not start <= at < stop or text[at + len(answer) : at + len(answer) + 1].isalnum():
            continue
        if _BEFORE_AN_ANSWER.search(text, max(start, at - _LOOKS_BACK), at) or not text[start:at].strip(_AROUND):
            return place
    return None


def is_usable(chosen: lm15.TokenLogprob, tokens: Sequence[lm15.TokenLogprob]) -> bool:
    """A sure model gives a log-probability of 0, and so does a server that worked none out."""
    if not 0 < sum(map(chance, candidates(chosen))) < _MOST_CHANCE:
        return False
    if _is_measured(chosen):
        return True
    # Under speculative decoding, llama.cpp lists rivals for the tokens that it scored, and gives the others 0.
    was_skipped = not chosen.top and any(token.top for token in tokens)
    return not was_skipped and any(map(_is_measured, tokens))


def _is_measured(token: lm15.TokenLogprob) -> bool:
    return any(_PLACEHOLDER < candidate.logprob < 0 for candidate in candidates(token))


def _is_bare_bracket(token: str) -> bool:
    return token.endswith("[") and not token.strip(_AROUND)


def candidates(chosen: lm15.TokenLogprob) -> Sequence[lm15.TokenLogprob | lm15.TopLogprob]:
    """The chosen token and its rivals."""
    is_listed = any(rival.token == chosen.token for rival in chosen.top)
    return chosen.top if is_listed else (*chosen.top, chosen)


def _by_letter(chosen: lm15.TokenLogprob, options: int, holding: str = "") -> dict[int, float]:
    """A letter's spellings add up, even those that a server decodes to the same text."""
    found: dict[int, float] = defaultdict(float)
    for rival in candidates(chosen):
        position = letter_in(rival.token)
        if position is not None and position < options and holding in rival.token:
            found[position] += chance(rival)
    return found


def chance(token: lm15.TokenLogprob | lm15.TopLogprob) -> float:
    return math.exp(min(token.logprob, 0))

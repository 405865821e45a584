"""How many tokens a program's calls take, found from requests that are built and never sent.

A few requests show what the signature and the adapter add to the values. The values of every question and demo are
then measured, which is far quicker than building all their requests.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import dspy
import numpy as np
from dspy import lm15
from dspy.utils import BaseCallback

from medprompt_dspy.calls.context import ARCHIVE, DEMOS, UNOBSERVED
from medprompt_dspy.calls.pictures import picture_tokens
from medprompt_dspy.calls.prices import BYTES_PER_TOKEN, DENSE_TEXT, message_text, text_tokens, tokens_in_text
from medprompt_dspy.calls.replies import Archive, NewRequest
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.pictures import Size, picture_size, pictures_in
from medprompt_dspy.voting.plan import Voter

REASONED_TOKENS = 190  # GPT-4's replies on MedQA average 750 characters.
REASONED_TOKENS_HIGH = 400  # For a direct ballot too, since only the prompt asks it not to explain itself.
_TOKENS_AN_OUTPUT = 4  # A short value, or the marks around a longer one.
_REQUESTS_BUILT = 6
_UNWRITTEN_REASONING = "x" * REASONED_TOKENS * BYTES_PER_TOKEN

_Values = Mapping[str, Any]


class CallSizes(NamedTuple):
    """In tokens. Each prompt is the `prefix`, of instructions and demos, and one of the `questions`."""

    lm: dspy.BaseLM
    config: lm15.Config
    completions: int
    prefix: float
    last_demo_reply: float
    questions: np.ndarray
    reply: float


class Sizing:
    """The calls that a program makes for these inputs. Their labels, if they have any, show how long answers are."""

    def __init__(self, program: Medprompt, inputs: Sequence[_Values], labels: Sequence[_Values]) -> None:
        self._program, self._inputs = program, inputs
        self._questions = [_extent(question) for question in inputs]
        outputs = [name for name in program.predictor.signature.output_fields if name != "reasoning"]
        answers = (_extent([known[name] for name in outputs if name in known]) for known in labels)
        self._answer = _TOKENS_AN_OUTPUT * len(outputs) + fmean(answer.text for answer in answers)

    def of(self, lm: dspy.BaseLM, voter: Voter) -> tuple[CallSizes, CallSizes]:
        """A voter's calls as expected, and at the high end."""
        program = self._program
        reasons = program.reasoning and voter.may_reason
        k = program.k if voter.most_demos is None else min(program.k, voter.most_demos)
        demos = list(_demos(program, reasons)) if k else []
        k = min(k, len(demos))
        config, around_demos, around_question = self._around(lm, voter, demos, k)
        text, pictures = _tokens(lm, self._questions)
        demo_text, demo_pictures = _tokens(lm, [_extent(demo) for demo in demos or [{}]])
        reply = self._answer + (REASONED_TOKENS if reasons else 0)
        options = lm.kwargs | program.predictor.config
        usual = CallSizes(
            lm,
            config,
            completions=options.get("n") or 1,
            prefix=around_demos + k * float(np.mean(demo_text + demo_pictures)),
            last_demo_reply=reply if k else 0,
            questions=around_question + text + pictures,
            reply=reply,
        )
        # Which demos are nearest isn't known without the embedder. Long questions tend to find long ones.
        long_demo = float(max(demo_text.mean(), text.mean() + reply))
        dearest_pictures = float(np.sort(demo_pictures)[::-1][:k].sum())
        high = usual._replace(
            prefix=DENSE_TEXT * (around_demos + k * long_demo) + dearest_pictures,
            questions=DENSE_TEXT * (around_question + text) + pictures,
            reply=DENSE_TEXT * self._answer + REASONED_TOKENS_HIGH,
        )
        return usual, high

    def _around(self, lm: dspy.BaseLM, voter: Voter, demos: list[Any], k: int) -> tuple[lm15.Config, float, float]:
        """A request's settings, and the text that it adds to its demos' values and to its question's."""
        count = min(_REQUESTS_BUILT, len(self._inputs))
        around_demos, around_question = [], []
        for number in range(count):
            place, first = number * len(self._inputs) // count, number * (len(demos) - k) // count
            shown = demos[first : first + k]
            with dspy.context(**voter.settings(self._program.models)):
                request = _request(self._program.predictor, lm, shown, self._inputs[place])
            last_turn = text_tokens(message_text(request.messages[-1]))
            around_demos.append(tokens_in_text(request) - last_turn - _extent(shown).text)
            around_question.append(last_turn - self._questions[place].text)
        return request.config, fmean(around_demos), fmean(around_question)


class _Extent(NamedTuple):
    text: float  # Tokens.
    pictures: list[Size | None]


def _extent(value: Any) -> _Extent:
    text, pictures = 0, list[Size | None]()
    for leaf in _leaves(value):
        if addresses := pictures_in(leaf):
            pictures += map(picture_size, addresses)
        else:
            text += len(leaf.encode(errors="replace"))
    return _Extent(text / BYTES_PER_TOKEN, pictures)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, int | float):
        yield str(value)
    elif value is not None:
        yield from _leaves(jsonable(value))


def _tokens(lm: dspy.BaseLM, extents: Sequence[_Extent]) -> tuple[np.ndarray, np.ndarray]:
    """Those of each one's text, and of its pictures."""
    pictures = [sum(picture_tokens(lm.model, size) for size in extent.pictures) for extent in extents]
    return np.array([extent.text for extent in extents]), np.array(pictures)


def _demos(program: Medprompt, reasons: bool) -> Iterator[dict[str, Any]]:
    """The pool's demos, with stand-ins for those that aren't written yet."""
    predictor = program.predictor
    unwritten = dict.fromkeys(predictor.signature.output_fields, "-") | {"reasoning": _UNWRITTEN_REASONING}
    for entry in program.pool.entries:
        if entry.status in ("kept", "untried"):
            demo = entry.demos.get(predictor.slot) or unwritten | entry.inputs | entry.labels
            yield {name: value for name, value in demo.items() if reasons or name != "reasoning"}


class _Rehearsal(BaseCallback):
    """Supplies a predictor's demos, and keeps the request that it makes of them."""

    request: lm15.Request

    def __init__(self, demos: list[dict[str, Any]]) -> None:
        self._demos = demos

    def demos_for(self, slot: str) -> list[dict[str, Any]]:
        return self._demos

    def drop_farthest(self, slot: str, tried: int) -> bool:
        return False

    def note_sent(self, slot: str, count: int) -> None:
        """Nothing is sent."""

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self.request = inputs["prompt"]


def _request(predictor: dspy.Predict, lm: dspy.BaseLM, demos: list[dict[str, Any]], inputs: _Values) -> lm15.Request:
    rehearsal = _Rehearsal(demos)
    # An empty archive stops the call before it is sent.
    settings = UNOBSERVED | ARCHIVE.to(Archive({}, is_closed=True)) | DEMOS.to(rehearsal) | {"callbacks": [rehearsal]}
    with suppress(NewRequest), dspy.context(**settings):
        predictor(**inputs, lm=lm)
    return rehearsal.request

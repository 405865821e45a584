"""A ballot: the module is run under one order of the options, and read for its vote."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import dspy

from medprompt_dspy.answers.identity import as_text
from medprompt_dspy.answers.kinds import kind_of, same_value
from medprompt_dspy.answers.labels import label_probabilities, labels_of, spelling
from medprompt_dspy.answers.options import LETTERS, POSITIONS, Lettered, options_in
from medprompt_dspy.answers.orders import Order
from medprompt_dspy.answers.probabilities import behind_bracket, letter_probabilities
from medprompt_dspy.calls.batch import Deferred
from medprompt_dspy.calls.context import ROLLOUT, Rollout, Transcript
from medprompt_dspy.calls.gateway import through_gateway
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.calls.replies import Reply, last_answer
from medprompt_dspy.concurrency import Mode
from medprompt_dspy.prompts.predictor import PredictorCall, shows_options
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.voting.counting import spread
from medprompt_dspy.voting.fields import judged


@dataclass(frozen=True)
class Ballot:
    """One run of the module.

    Attributes:
        order: For each position shown, the option's index in the caller's list. None without options.
        reply: The model's reply. In a program of several steps, that of the one that gave the vote.
        vote: A letter in the caller's order, a sorted list of them, or the voted field's value. None if spoiled.
        spoiled: It holds no answer, and adds nothing to the count.
        retried: The module was run again, because its first reply held no answer and it couldn't be asked for one.
        forced: A local model was made to state its answer.
        truncated: The reply hit the token limit.
        asked: The reply stated no clear answer, so one more turn asked the model for its letter.
        model, usage, weight: Who cast it, what all its calls cost, and what it adds to the count.
        probabilities: In a soft vote, how its weight is spread over the caller's letters or the output's labels, if
            the model said. A run's records have each label as text.
        unnamed_rival: How likely the model was to write some other letter, where its probabilities don't say which.
        thinking: What a reasoning model thought apart from its reply, if the provider shows it.
    """

    order: Order | None
    reply: str
    vote: Any
    spoiled: bool = False
    retried: bool = False
    forced: bool = False
    truncated: bool = False
    asked: bool = False
    model: str | None = None
    usage: Usage = field(default=Usage(), compare=False)
    weight: float = 1.0
    probabilities: dict[Any, float] | None = None
    thinking: str = ""
    unnamed_rival: float = 0.0

    @property
    def shown(self) -> str:
        """The order, in the caller's letters."""
        return " ".join(LETTERS[position] for position in self.order or ())

    @property
    def proven(self) -> float:
        """How much of its vote is evidence of certainty: none without probabilities, and less for an unnamed rival."""
        if not self.probabilities:
            return 0.0
        first, second, *_ = [*sorted(self.probabilities.values(), reverse=True), 0.0]
        return 1 - min(1.0, max(0.0, self.unnamed_rival - second) / first)

    def toDict(self) -> dict[str, Any]:
        """What DSPy calls when it writes a prediction as JSON."""
        return asdict(self.as_stored())

    def as_stored(self) -> Ballot:
        """With values that JSON has, in which only a text can be a key."""
        shares = self.probabilities and {as_text(answer): share for answer, share in self.probabilities.items()}
        return replace(self, vote=jsonable(self.vote), probabilities=shares)


def without_probabilities(ballots: Iterable[Ballot]) -> int:
    """How many of a soft vote's ballots cast their whole weight, for want of usable probabilities."""
    return sum(not (ballot.spoiled or ballot.probabilities) for ballot in ballots)


class NoAnswerError(RuntimeError):
    """No ballot held a readable answer. `ballots` has the replies."""

    def __init__(self, message: str, ballots: list[Ballot] | None = None) -> None:
        super().__init__(message)
        self.ballots = ballots or []


class Cast(NamedTuple):
    """A ballot, with what the winning one hands on."""

    ballot: Ballot
    outputs: Any
    transcript: Transcript


async def cast(
    module: dspy.Module, inputs: dict[str, Any], order: Order | None, field: str | None, rollout: Rollout, mode: Mode
) -> Cast:
    """Run `module`, and once more if there is no answer and the model couldn't be asked for it."""
    first = await cast_once(module, inputs, order, field, rollout.then(False, repeats_prompt=False), mode)
    if not first.ballot.spoiled or first.ballot.asked:
        return first
    try:
        with dspy.context(send_stream=None):
            second = await cast_once(module, inputs, order, field, rollout.then(True, repeats_prompt=True), mode)
    except Deferred as deferred:
        deferred.is_retry = True
        raise
    return second._replace(ballot=replace(second.ballot, retried=True, usage=first.ballot.usage + second.ballot.usage))


async def cast_once(
    module: dspy.Module, inputs: dict[str, Any], order: Order | None, field: str | None, rollout: Rollout, mode: Mode
) -> Cast:
    shown = inputs if order is None else {**inputs, "options": Lettered(inputs["options"][i] for i in order)}
    transcript, outputs, step = Transcript(), None, None
    with (
        suppress(dspy.AdapterParseError, NoAnswerError),
        transcript.recording(**ROLLOUT.to(rollout), **through_gateway()),
    ):
        outputs = await mode.call(module, **shown)
        field = judged(outputs, field).field
        value = outputs[field]
        step = _answering_step(transcript, field, value, options_in(shown))
    replies = step.replies if step else transcript.replies
    ballot = _spoiled_ballot(order, replies, transcript.usage)
    if outputs is not None and (ballot.asked or not _may_be_cut(value, last_answer(replies), shown)):
        kind = kind_of(shown, value)
        # Without options, None is an answer like any other.
        if (answer := kind.read(value)) is not None or (order is None and value is None):
            ballot = replace(ballot, vote=kind.mapped(answer, order or ()), spoiled=False)
            # What an inner vote gives is no one reply's answer.
            if rollout.alternatives and step and not transcript.of(Ballot):
                if order:
                    ballot = _with_letter_probabilities(ballot, order, step, answer, shown)
                else:
                    ballot = _with_label_probabilities(ballot, step, str(field))
    transcript.note_reading(readable=not ballot.spoiled)
    return Cast(ballot, outputs, transcript)


def _answering_step(transcript: Transcript, field: str, value: Any, options: list[str] | None) -> PredictorCall | None:
    """The predictor call that gave the vote. A program may go on to explain or check it."""
    if len(steps := transcript.of(PredictorCall)) < 2:
        return next(iter(steps), None)
    # Of an inner vote's ballots, only the winning one is in the trace.
    traced = {id(outputs) for _, _, outputs in transcript.trace}

    def likelihood(step: PredictorCall) -> tuple[bool, ...]:
        gave_it = any(type(output) is type(value) and output == value for output in step.outputs.values())
        saw_options = options is not None and shows_options(step.inputs, options)
        has_field = field in step.outputs
        return id(step.outputs) in traced, gave_it and has_field and saw_options, has_field, gave_it, saw_options

    return max(reversed(steps), key=likelihood)


def _spoiled_ballot(order: Order | None, replies: list[Reply], usage: Usage) -> Ballot:
    """All of a ballot but its vote."""
    if not (reply := last_answer(replies)):
        return Ballot(order, "", None, spoiled=True, usage=usage)
    return Ballot(
        order,
        reply.text,
        None,
        spoiled=True,
        forced=reply.forced,
        truncated=reply.truncated,
        asked=replies[-1].role == "follow-up",
        model=reply.lm.model,
        usage=usage,
        thinking=reply.thinking,
    )


def _with_label_probabilities(ballot: Ballot, step: PredictorCall, name: str) -> Ballot:
    """It gets none if the program changed the answer."""
    output, reply = step.signature.output_fields.get(name), _last_reply(step)
    if not (output and reply and name in step.outputs and same_value(step.outputs[name], ballot.vote)):
        return ballot
    labels = labels_of(output)
    is_chosen = operator.eq if ballot.vote in labels else same_value
    if (chosen := next((at for at, label in enumerate(labels) if is_chosen(label, ballot.vote)), None)) is None:
        return ballot
    shares = label_probabilities(reply.response.logprobs or (), reply.text, name, [*map(spelling, labels)], chosen)
    labels[chosen] = ballot.vote
    return replace(ballot, probabilities=dict(zip(labels, shares, strict=True))) if shares else ballot


def _last_reply(step: PredictorCall) -> Reply | None:
    return next((reply for reply in reversed(step.replies) if reply.role != "extra"), None)


def _with_letter_probabilities(
    ballot: Ballot, order: Order, step: PredictorCall, answer: Any, shown: dict[str, Any]
) -> Ballot:
    """It gets none if the program changed the options or the answer: the letters aren't its own."""
    if not (isinstance(answer, str) and shows_options(step.inputs, shown["options"])):
        return ballot
    reply = _last_reply(step)
    said = [step.outputs.answer] if "answer" in step.outputs else step.outputs.values()
    if not reply or answer not in map(kind_of(shown).read, said):
        return ballot
    tokens = reply.response.logprobs or ()
    if not (found := letter_probabilities(tokens, reply.text, answer, len(order))):
        return ballot
    shares = spread(POSITIONS[answer], found, len(order))
    return replace(
        ballot,
        probabilities={LETTERS[position]: float(shares[order.index(position)]) for position in range(len(order))},
        unnamed_rival=behind_bracket(tokens, reply.text, answer) if len(found) < len(order) else 0.0,
    )


def _may_be_cut(value: Any, reply: Reply | None, shown: dict[str, Any]) -> bool:
    """DSPy's adapters mend a reply that stops mid-answer, so 125 would count as 12."""
    if not (reply and reply.truncated):
        return False
    if options_in(shown) and isinstance(value, list):
        kind = kind_of(shown, value)
        return bool(kind.read(reply.text, truncated=True) != kind.read(value))
    value = jsonable(value)
    return isinstance(value, list | dict) or reply.text.rstrip().endswith(str(value).removesuffix(".0").rstrip()[-20:])

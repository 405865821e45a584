"""What a vote returns: choosing the winner, announcing it, and its card in a notebook."""

from collections.abc import Hashable, Mapping
from html import escape
from typing import Any

import dspy
import numpy as np

from medprompt_dspy.answers.identity import as_text, headline, search_text
from medprompt_dspy.answers.kinds import kind_of
from medprompt_dspy.answers.options import POSITIONS, options_in
from medprompt_dspy.answers.signature import MultipleChoice
from medprompt_dspy.calls.context import ROLLOUT, Transcript
from medprompt_dspy.calls.replies import last_answer
from medprompt_dspy.concurrency import Mode
from medprompt_dspy.prompts.predictor import PredictorCall, Reasoner
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.retrieval.lookup import Sent, demos_sent
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.ballot import Ballot, Cast, NoAnswerError, cast, without_probabilities
from medprompt_dspy.voting.fields import JudgedPrediction, judged, require_free_names
from medprompt_dspy.voting.outputs import in_callers_letters
from medprompt_dspy.voting.plan import Voting
from medprompt_dspy.voting.split import Elected, nearest
from medprompt_dspy.voting.tally import Tally

_JUDGE = MultipleChoice.with_instructions(
    "The options are separate attempts at the task in the question. Choose the one that is most likely to be right."
)
LEAST_SHOWN = 0.005  # A soft vote gives every answer some weight.


class VotePrediction(JudgedPrediction):
    """A `dspy.Prediction` with the vote's count. It shows in a notebook as a card.

    Where outputs or an object's fields are voted on apart, `votes_by_field` has the count of each, and `agreement` is
    the lowest of theirs. `votes` always counts the last output, whole.
    """

    votes: dict[Any, float]
    votes_by_field: dict[str, dict[Any, float]]
    agreement: float
    stopped_early: bool
    ballots: list[Ballot]
    demos: list[dspy.Example]
    ballots_without_probabilities: int = 0  # In a soft vote.

    def _repr_html_(self) -> str:
        return card(self)


def require_an_answer(casts: list[Cast]) -> None:
    ballots = [ballot for ballot, _, _ in casts]
    if all(ballot.spoiled for ballot in ballots):
        reply = last_answer(casts[-1].transcript.replies)
        message = f"None of {len(casts)} ballots held a readable answer. {reply.trouble if reply else ''}"
        raise NoAnswerError(message.strip(), ballots)


async def winner_of(tally: Tally, casts: list[Cast], question: dict[str, Any], voting: Voting, mode: Mode) -> Any:
    """The heaviest answer, unless the vote has another way to pick among free texts, which seldom match."""
    if options_in(question) or len(tally.answers) == 1 or voting.consensus in ("majority", "each"):
        return tally.winner
    if voting.consensus == "embedding":
        return await mode.run(_nearest_the_others, tally, voting.embedding)
    backer, _ = tally.backer(tally.winner)
    return await _chosen_by_model(tally, casts[backer].transcript, question, voting.seed, mode)


def _nearest_the_others(tally: Tally, embedding: Embedding) -> Any:
    """The answer whose embedding is nearest the sum of all the ballots'."""
    vectors = embedding([as_text(answer) or "-" for answer in tally.answers])
    closeness = vectors @ (np.array(tally.totals) @ vectors)
    return tally.answers[closeness.round(5).argmax()]


async def _chosen_by_model(tally: Tally, ballot: Transcript, inputs: dict[str, Any], seed: int, mode: Mode) -> Any:
    """The answer that the model of `ballot` picks. If it names none, the most frequent."""
    judge, totals = Reasoner(_JUDGE), tally.totals
    # The text goes where the ballots went, however their model was chosen.
    for reply in ballot.replies:
        judge.lm, judge.config = reply.lm, reply.client
    question = {
        "context": ballot.trace[-1][0].signature.instructions if ballot.trace else "",
        "question": search_text(inputs),
        "options": [
            f"{as_text(answer)} (given by {weight:g} of {sum(totals):g})"
            for answer, weight in zip(tally.answers, totals, strict=True)
        ],
    }
    rollout = ROLLOUT.get().then("judge", seed, repeats_prompt=False)
    with dspy.context(send_stream=None):
        verdict = (await cast(judge, question, tuple(range(len(totals))), "answer", rollout, mode)).ballot
    return tally.winner if verdict.spoiled else tally.answers[POSITIONS[verdict.vote]]


def announce(
    winner: Any, split: dict[str, Elected], tally: Tally, casts: list[Cast], question: dict[str, Any], voting: Voting
) -> VotePrediction:
    """The winners, the other outputs of the first ballot that voted for them, and the count."""
    winners = [(part, winner if part is tally else part.winner) for part in tally.fields.values() or [tally]]
    number, agrees = nearest(tally.ballots, winners) if split else tally.backer(winner)
    ballot, theirs, transcript = casts[number]
    if not isinstance(theirs, VotePrediction):
        require_free_names(theirs)
    how_judged, options = judged(theirs, voting.field, voting.equal), options_in(question)
    outputs = dict(theirs.items())
    if options and ballot.order:
        outputs = in_callers_letters({"reasoning": ""} | outputs, ballot.order, options, transcript.of(PredictorCall))
        outputs["choice"] = kind_of(question, winner).meaning(winner)
    if outputs.get("reasoning") and not agrees:
        outputs["reasoning"] = (
            f"No single ballot gave the vote's answer. The nearest reasoned:\n\n{outputs['reasoning']}"
        )
    outputs |= {name: elected.value for name, elected in split.items()}
    if any(part is tally for part, _ in winners):
        outputs[how_judged.field] = winner
    if agrees and dspy.settings.trace is not None and dspy.settings.max_trace_size > 0:
        # Optimizers learn from the trace, so it gets only a ballot that agrees with the result.
        dspy.settings.trace.extend(transcript.trace)
        del dspy.settings.trace[: -dspy.settings.max_trace_size]
    prediction = VotePrediction(
        outputs,
        votes=_votes(tally),
        agreement=min(part.agreement(answer) for part, answer in winners),
        stopped_early=len(casts) < voting.votes,
        ballots=tally.ballots,
        demos=demos_sent(transcript.of(Sent)),
    )
    if split:
        prediction.votes_by_field = {name: _votes(part) for name, part in tally.fields.items()}
    if voting.soft:
        prediction.ballots_without_probabilities = without_probabilities(tally.ballots)
    prediction.how_judged = how_judged._replace(in_any_order=not options and any(part.by_member for part, _ in winners))
    return prediction


def _votes(tally: Tally) -> dict[Any, float]:
    return dict(zip(map(_as_key, tally.answers), tally.totals, strict=True))


def _as_key(vote: Any) -> Hashable:
    plain = jsonable(vote)
    return as_text(plain) if isinstance(plain, list | dict) else plain


def card(prediction: dspy.Prediction) -> str:
    title = _safe(prediction[judged(prediction).field])
    if "choice" in prediction:
        title += f". {_safe(prediction.choice)}"
    is_panel = len({ballot.model for ballot in prediction.ballots}) > 1
    ballots = "".join(f"<li>{_ballot(ballot, is_panel)}</li>" for ballot in prediction.ballots)
    demos = "".join(f"<li>{demo['similarity']:.2f} {_safe(demo_headline(demo))}</li>" for demo in prediction.demos)
    return (
        "<div class='tex2jax_ignore mathjax_ignore' style='border:1px solid #8886;border-radius:8px;"
        f"padding:10px 14px;max-width:46em'><b>{title}</b><div style='opacity:.7'>{_count(prediction)}</div>"
        + (_section("Reasoning", _safe(prediction.reasoning)) if prediction.get("reasoning") else "")
        + _section(f"{len(prediction.ballots)} ballots", f"<ol>{ballots}</ol>")
        + _section(f"{len(prediction.demos)} demos, nearest last", f"<ol>{demos}</ol>")
        + "</div>"
    )


def demo_headline(demo: dspy.Example) -> str:
    shown = {name: value for name, value in demo.items() if name not in ("id", "similarity", "predictor", "reasoning")}
    return shorten(headline(shown), 200)


def totals_text(votes: Mapping[Any, float]) -> str:
    """Such as "B: 3, A: 1", the heaviest first."""
    totals = sorted(votes.items(), key=lambda pair: -pair[1])
    shown = [(value_text(answer, 40), total) for answer, total in totals if total >= LEAST_SHOWN]
    return ", ".join(f"{answer}: {round(total, 2):g}" for answer, total in shown)


def value_text(value: Any, width: int) -> str:
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return shorten(", ".join(map(str, value)) if isinstance(value, list) else value, width)


def _count(prediction: dspy.Prediction) -> str:
    by_field = prediction.get("votes_by_field", {})
    counts = [f"{name} ({totals_text(votes)})" for name, votes in by_field.items()] or [totals_text(prediction.votes)]
    notes = list(map(_safe, counts))
    if prediction.ballots_without_probabilities:
        notes.append(f"{prediction.ballots_without_probabilities} without probabilities")
    if prediction.stopped_early:
        notes.append("stopped early")
    if prediction.get("abstained"):
        notes.append("abstained")
    if "abstained" in prediction:
        notes.append(f"confidence {prediction.confidence:.0%}")
    return " · ".join(filter(None, notes))


def _ballot(ballot: Ballot, is_panel: bool) -> str:
    marks = "".join(f" ({mark})" for mark in ("forced", "asked") if getattr(ballot, mark))
    parts = [f"<b>{'spoiled' if ballot.spoiled else _safe(ballot.vote)}</b>{marks}"]
    if ballot.probabilities:
        parts.append(f"{ballot.probabilities[ballot.vote]:.0%} sure")
    if is_panel:
        parts.append(f"by {_safe(ballot.model)}")
    if ballot.weight != 1:
        parts.append(f"weight {ballot.weight:.3g}")
    if ballot.order:
        parts.append(f"shown {ballot.shown}")
    return f"{', '.join(parts)}<br>{_safe(ballot.reply)}"


def _section(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary><div style='white-space:pre-wrap'>{body}</div></details>"


def _safe(value: Any) -> str:
    return escape(as_text(value))

"""A prediction, for people and for scripts."""

import textwrap
from collections.abc import Sequence
from typing import Any

from medprompt_dspy.answers.options import POSITIONS
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.pictures import packed
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.ballot import Ballot, without_probabilities
from medprompt_dspy.voting.prediction import totals_text, value_text

_MOST_PROBABILITIES = 5
_MARKS = ("forced", "asked", "truncated")


def as_json(prediction: Any) -> dict[str, Any]:
    """A demo's picture is given by a short name."""
    return packed(jsonable(dict(prediction.items())), {})


def readable(prediction: Any, options: Sequence[str] | None = None, *, details: bool, soft: bool = False) -> str:
    if prediction.get("answered_by") == "pool":
        return f"Answer: {_answer(prediction)}\nVotes:  none, as the pool answered"
    lines = []
    if details:
        if prediction.demos:
            lines.append("Demos, nearest last:")
        lines += [f"  {demo.similarity:.2f}  {shorten(demo.question, 90)}" for demo in prediction.demos]
        order = "the order shown, in your letters; " if "choice" in prediction else ""
        lines.append(f"Ballots ({order}the vote; who cast it; the reply):")
        for number, ballot in enumerate(prediction.ballots, 1):
            lines += _ballot(number, ballot, options or ())
    elif prediction.get("reasoning"):
        # Indented, so that no line of the model's can pass for ours.
        lines += [textwrap.indent(prediction.reasoning, "  "), ""]
    by_field = prediction.get("votes_by_field", {})
    notes = [f"{shorten(name, 40)} ({totals_text(votes)})" for name, votes in by_field.items()] or [
        totals_text(prediction.votes)
    ]
    for mark in ("spoiled", *_MARKS):
        if count := sum(getattr(ballot, mark) for ballot in prediction.ballots):
            notes.append(f"{count} {mark}")
    if soft and (count := without_probabilities(prediction.ballots)):
        notes.append(f"{count} without probabilities")
    if prediction.stopped_early:
        notes.append("stopped early")
    if "abstained" in prediction:
        notes.append(f"confidence {prediction.confidence:.0%}{', abstains' if prediction.abstained else ''}")
    return "\n".join([*lines, f"Answer: {_answer(prediction)}", f"Votes:  {'; '.join(notes)}"])


def _ballot(number: int, ballot: Ballot, options: Sequence[str]) -> list[str]:
    def named(vote: Any) -> str:
        """The reply has letters of its own, so a vote's letter would seem to contradict it."""
        if not (options and ballot.order):
            return value_text(vote, 40)
        letters = vote if isinstance(vote, list) else [vote]
        return ", ".join(f'"{shorten(options[POSITIONS[letter]], 40)}"' for letter in letters)

    vote = "spoiled" if ballot.spoiled else f"votes {named(ballot.vote)}"
    vote += "".join(f" ({mark})" for mark in _MARKS if getattr(ballot, mark))
    voter = ballot.model or ""
    if ballot.weight != 1:
        voter += f", weight {ballot.weight:g}"
    lines = [f"  {number}. " + "  ".join(filter(None, [ballot.shown, vote, voter, shorten(ballot.reply, 70)]))]
    if ballot.probabilities:
        likeliest = sorted(ballot.probabilities.items(), key=lambda pair: -pair[1])[:_MOST_PROBABILITIES]
        lines.append("     " + ", ".join(f"{named(answer)} {share:.0%}" for answer, share in likeliest))
    return lines


def _answer(prediction: Any) -> str:
    answer = prediction.answer
    if "choice" not in prediction:
        return value_text(answer, 300)
    pairs = zip(answer, prediction.choice, strict=True) if isinstance(answer, list) else [(answer, prediction.choice)]
    return "; ".join(f"{letter}. {shorten(text, 300)}" for letter, text in pairs)

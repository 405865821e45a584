"""A prediction, for people and for scripts."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import dspy

from medprompt_dspy.answers.options import POSITIONS, Lettered
from medprompt_dspy.report.text import csv_bytes
from medprompt_dspy.report.wording import counted
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.pictures import packed, pictures_in
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.ballot import Ballot

_RESULTS = ("answer", "choice", "votes", "agreement", "confidence", "abstained", "reasoning", "error")
_ALWAYS_WRITTEN = ("answer", "votes", "agreement", "error")
_MOST_PROBABILITIES = 5
_MARKS = ("forced", "asked", "truncated")


def as_json(prediction: Any) -> dict[str, Any]:
    """A demo's picture is given by a short name."""
    return packed(jsonable(dict(prediction.items())), {})


def as_csv(examples: Sequence[dspy.Example], results: Sequence[dict[str, Any]]) -> bytes:
    """The user's own columns, and then ours. Where a name clashes, theirs starts with `data_`."""
    rows = []
    for example, result in zip(examples, results, strict=True):
        theirs = {f"data_{name}" if name in _RESULTS else name: value for name, value in example.items()}
        if "options" in example:
            theirs["options"] = str(Lettered(example.options))
        rows.append(theirs | result | {"votes": totals(result.get("votes", {}))})
    names = list(dict.fromkeys(name for example in examples for name, _ in example.items()))
    names = [f"data_{name}" if name in _RESULTS else name for name in names]
    names += [name for name in _RESULTS if name in _ALWAYS_WRITTEN or any(name in result for result in results)]
    return csv_bytes([names, *([_cell(row.get(name)) for name in names] for row in rows)])


def _cell(value: Any) -> Any:
    """For a spreadsheet, which has no room for a picture's data."""
    if count := len(pictures_in(value)):
        return counted(count, "picture")
    if isinstance(value, list) and all(isinstance(member, str) for member in value):
        return "; ".join(value)
    return value


def totals(votes: Mapping[Any, float]) -> str:
    return ", ".join(f"{_value(answer, 40)}: {round(total, 2):g}" for answer, total in votes.items())


def readable(prediction: Any, options: Sequence[str] | None = None, *, details: bool) -> str:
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
    notes = [f"{shorten(name, 40)} ({totals(votes)})" for name, votes in by_field.items()] or [totals(prediction.votes)]
    for mark in ("spoiled", *_MARKS):
        if count := sum(getattr(ballot, mark) for ballot in prediction.ballots):
            notes.append(f"{count} {mark}")
    if prediction.ballots_without_probabilities:
        notes.append(f"{prediction.ballots_without_probabilities} without probabilities")
    if prediction.stopped_early:
        notes.append("stopped early")
    if "abstained" in prediction:
        notes.append(f"confidence {prediction.confidence:.0%}{', abstains' if prediction.abstained else ''}")
    return "\n".join([*lines, f"Answer: {_answer(prediction)}", f"Votes:  {'; '.join(notes)}"])


def _ballot(number: int, ballot: Ballot, options: Sequence[str]) -> list[str]:
    def named(vote: Any) -> str:
        """The reply has letters of its own, so a vote's letter would seem to contradict it."""
        if not (options and ballot.order):
            return _value(vote, 40)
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
        return _value(answer, 300)
    pairs = zip(answer, prediction.choice, strict=True) if isinstance(answer, list) else [(answer, prediction.choice)]
    return "; ".join(f"{letter}. {shorten(text, 300)}" for letter, text in pairs)


def _value(value: Any, width: int) -> str:
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return shorten(", ".join(map(str, value)) if isinstance(value, list) else value, width)

"""A prediction, for people and for scripts."""

import textwrap
from typing import Any

from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.text import shorten


def as_json(prediction: Any) -> dict[str, Any]:
    return jsonable(dict(prediction.items()))


def readable(prediction: Any, *, details: bool) -> str:
    lines = []
    if details:
        lines += ["Demos, nearest last:"] * bool(prediction.demos)
        lines += [f"  {demo.similarity:.2f}  {shorten(demo.question, 90)}" for demo in prediction.demos]
        lines.append("Ballots (the order shown, in your letters; the vote; the reply):")
        for number, ballot in enumerate(prediction.ballots, 1):
            vote = "spoiled" if ballot.spoiled else f"votes {ballot.vote}{' (forced)' * ballot.forced}"
            lines.append(f"  {number}. {ballot.shown}  {vote:<17} {shorten(ballot.reply, 70)}")
    elif prediction.reasoning:
        # Indented, so that no line of the model's can pass for ours.
        lines += [textwrap.indent(prediction.reasoning, "  "), ""]
    notes = [", ".join(f"{letter}: {count}" for letter, count in prediction.votes.items())]
    for mark in ("spoiled", "forced", "truncated"):
        if count := sum(getattr(ballot, mark) for ballot in prediction.ballots):
            notes.append(f"{count} {mark}")
    notes += ["stopped early"] * prediction.stopped_early
    if "abstained" in prediction:
        notes.append(f"confidence {prediction.confidence:.0%}{', abstains' * prediction.abstained}")
    return "\n".join(
        [*lines, f"Answer: {prediction.answer}. {shorten(prediction.choice, 300)}", f"Votes:  {'; '.join(notes)}"]
    )

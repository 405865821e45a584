"""The list of questions, as the data from which the page's script draws it."""

from collections.abc import Mapping, Sequence
from typing import Any

from medprompt_dspy.answers.options import LETTERS, POSITIONS, options_in
from medprompt_dspy.report.pictures import Gallery, text_of, title_of, without_pictures
from medprompt_dspy.runs.records import Record
from medprompt_dspy.studies.summary import tally_text, vote_strengths
from medprompt_dspy.studies.suspects import Suspect, SuspectKeys
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.ballot import Ballot

_SUSPECTS_SHOWN = 20
_REPLY_CHARS = 8_000
_BALLOT_MARKS = ("spoiled", "retried", "asked", "forced", "truncated")


def listing(records: Sequence[Record], demos: Mapping[str, Any], suspects: SuspectKeys) -> dict[str, Any]:
    """Each demo and each picture appears once, however many questions use it. Empty values are left out."""
    gallery = Gallery()
    columns = list(dict.fromkeys(name for record in records for name in record.columns))
    strengths = vote_strengths(records)
    strength_of = {id(record): name for name, members in strengths.items() for record in members}
    questions: list[dict[str, Any]] = [
        _question(each, columns, gallery) | {"strength": strength_of.get(id(each), "")} for each in records
    ]
    doubted = {suspect.record.id for suspect in suspects}
    for record, question in zip(records, questions, strict=True):
        question["marks"] += ["suspect key"] * (record.id in doubted)
    shown = dict.fromkeys(demo["id"] for record in records for demo in record.demos)
    whole = {
        key: [{"predictor": name, **_content(jsonable(dict(demo)), gallery)} for name, demo in demos[key].items()]
        for key in shown
        if demos.get(key)
    }
    for demo in (demo for question in questions for demo in question.get("demos", ())):
        if demo["id"] in whole:
            del demo["text"]
    return {
        "questions": questions,
        "columns": columns,
        "strengths": list(strengths),
        "demos": whole,
        "repeats": any(record.repeat for record in records),
        "panel": len({ballot.model for record in records for ballot in record.ballots} - {None}) > 1,
        **suspect_listing(suspects, gallery),
    }


def suspect_listing(suspects: SuspectKeys, gallery: Gallery) -> dict[str, Any]:
    """The strongest suspects, with the letters and pictures that the whole page needs."""
    strongest = [_suspect(each, suspects.where(each), gallery) for each in suspects[:_SUSPECTS_SHOWN]]
    return {"suspects": strongest, "letters": LETTERS, "pictures": list(gallery.numbers)}


def _content(values: Mapping[str, Any], gallery: Gallery) -> dict[str, Any]:
    """A question's or a demo's fields in reading order, with its options apart."""
    options = options_in(values)
    names = [name for name in values if name != "options" or options is None]
    after = [name for name in ("reasoning", "answer") if name in names]
    before = sorted((name for name in names if name not in after), key=lambda name: name != "context")

    def fields(chosen: Sequence[str]) -> list[dict[str, Any]]:
        parts = ((name, _filled(text=text_of(values[name]), pictures=gallery.add(values[name]))) for name in chosen)
        return [{"name": name, **part} for name, part in parts if part]

    return _filled(
        before=fields(before),
        options=[_filled(text=text_of(option), pictures=gallery.add(option)) for option in options or ()],
        after=fields(after),
    )


def selects_several(record: Record) -> bool:
    return isinstance(record.label, list) and options_in(record.inputs) is not None


def _letters_of(value: Any, options: int) -> list[str]:
    """The letters that a key, an answer or a vote names, or none if it is some other value."""
    values = value if isinstance(value, list) else [value]
    return values if all(isinstance(each, str) and POSITIONS.get(each, options) < options for each in values) else []


def _question(record: Record, columns: list[str], gallery: Gallery) -> dict[str, Any]:
    options = len(options_in(record.inputs) or ())
    marks = {
        "split vote": sum(count >= 0.005 for count in record.tally) > 1 and (record.margin or 0) < 0.95,
        "spoiled ballot": any(ballot.spoiled for ballot in record.ballots),
        "asked for its letter": any(ballot.asked for ballot in record.ballots),
        "forced ballot": any(ballot.forced for ballot in record.ballots),
        "cut off": any(ballot.truncated for ballot in record.ballots),
        "near-copy": record.near_copy,
        "short of demos": record.short_of_demos,
        "abstained": record.abstained,
        "refused": record.refused,
    }
    return {
        "id": f"{record.id}.{record.repeat}" if record.repeat else record.id,
        "repeat": record.repeat,
        "outcome": _outcome(record),
        "score": record.score,
        "marks": [mark for mark, holds in marks.items() if holds],
        "columns": [text_of(record.columns.get(name)) for name in columns],
        "confidence": record.confidence,
        **_asked(record, record.answer, gallery),
        **_filled(
            part=record.part,
            several=selects_several(record),
            tally=record.tally and tally_text(record.tally, " to "),  # A spreadsheet would read 3-1 as a date.
            error=record.error,
            copy=without_pictures(record.near_copy),
            ballots=[_ballot(ballot, options) for ballot in record.ballots],
            demos=[
                {"id": demo["id"], "similarity": demo["similarity"], "text": without_pictures(demo["question"])}
                for demo in record.demos
            ],
        ),
    }


def _suspect(suspect: Suspect, where: str, gallery: Gallery) -> dict[str, Any]:
    return {
        "id": suspect.record.id,
        "where": where,
        "evidence": suspect.evidence,
        "model": suspect.model,
        "ballot": _ballot(suspect.ballot, len(options_in(suspect.record.inputs) or ())),
        **_asked(suspect.record, suspect.answer, gallery),
    }


def _asked(record: Record, answer: Any, gallery: Gallery) -> dict[str, Any]:
    """The question itself, with its key and an answer."""
    options, title = len(options_in(record.inputs) or ()), title_of(record.inputs)
    return {
        "row": record.row,
        "key": _value_text(record.label),
        "answer": _value_text(answer),
        **_content(record.inputs, gallery),
        **_filled(
            title="" if title == record.inputs.get("question") else shorten(title, 240),
            keyLetters=_letters_of(record.label, options),
            answerLetters=_letters_of(answer, options),
        ),
    }


def _outcome(record: Record) -> str:
    if record.error or record.unanswered:
        return "error" if record.error else "unanswered"
    return "right" if record.score >= 1 else "partly right" if record.score > 0 else "wrong"


def _ballot(ballot: Ballot, options: int) -> dict[str, Any]:
    likeliest = sorted((ballot.probabilities or {}).items(), key=lambda each: -each[1])
    return {"weight": ballot.weight} | _filled(
        vote=_value_text(ballot.vote),
        letters=_letters_of(ballot.vote, options),
        order=ballot.order if len(ballot.order or ()) == options else None,
        marks=[mark for mark in _BALLOT_MARKS if getattr(ballot, mark)],
        model=ballot.model,
        probabilities=[(letter, round(share, 6)) for letter, share in likeliest[:8]],
        tokens=ballot.usage.output_tokens,
        dollars=ballot.usage.dollars,
        reply=_abridged(ballot.reply),
        thinking=_abridged(ballot.thinking),
    )


def _abridged(reply: str) -> str:
    """A reply short enough that thousands of them make a page that still opens."""
    reply, half = without_pictures(reply), _REPLY_CHARS // 2
    if len(reply) <= _REPLY_CHARS + 200:
        return reply
    gap = f"[{len(reply) - _REPLY_CHARS:,} characters are left out here. records.jsonl has them all.]"
    return f"{reply[:half]}\n\n{gap}\n\n{reply[-half:]}"


def _value_text(value: Any) -> str:
    return "none of them" if value == [] else text_of(value)


def _filled(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}

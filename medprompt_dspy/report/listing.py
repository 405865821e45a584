"""The list of questions, as the data from which the page's script draws it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from medprompt_dspy.answers.options import LETTERS, POSITIONS, options_in
from medprompt_dspy.report.pictures import Gallery, text_of, title_of, without_pictures
from medprompt_dspy.report.wording import tally_text
from medprompt_dspy.runs.records import Record
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.text import dollars, shorten
from medprompt_dspy.voting.ballot import Ballot

_REPLY_CHARS = 8_000
_BALLOT_MARKS = ("spoiled", "retried", "asked", "forced", "truncated")


class QuestionList(NamedTuple):
    """A run's records, with its `demos` in full, the records by the strength of their votes, and the suspects' ids."""

    records: Sequence[Record] = ()
    demos: Mapping[str, Any] = {}
    strengths: Mapping[str, Sequence[Record]] = {}
    doubted: Collection[str] = ()


class Doubt(NamedTuple):
    """A suspect key, with a `ballot` against it. `run` is the folder of another page that has the question."""

    record: Record
    ballot: Ballot
    model: str
    where: str
    described: Mapping[str, str]
    run: Path | None


def listing(
    questions: QuestionList | None, doubts: Sequence[Doubt], link: Callable[[Path | None], str]
) -> dict[str, Any]:
    """Each demo and each picture appears once, however many questions use it. Empty values are left out."""
    records, demos, strengths, doubted = questions or QuestionList()
    used = dict.fromkeys(demo["id"] for record in records for demo in record.demos if demos.get(demo["id"]))
    inputs = (record.inputs for record in chain(records, (doubt.record for doubt in doubts)))
    gallery = Gallery(chain(inputs, (jsonable(dict(demo)) for key in used for demo in demos[key].values())))
    whole_demos = {
        key: [{"predictor": name, **_content(jsonable(dict(demo)), gallery)} for name, demo in demos[key].items()]
        for key in used
    }
    columns = list(dict.fromkeys(name for record in records for name in record.columns))
    strength_of = {record.key: name for name, members in strengths.items() for record in members}
    rows = []
    row: dict[str, Any]
    for record in records:
        row = _question(record, columns, gallery, record.id in doubted) | {"strength": strength_of.get(record.key, "")}
        for demo in row.get("demos", ()):
            if demo["id"] in whole_demos:
                del demo["text"]
        rows.append(row)
    return {
        "questions": rows,
        "columns": columns,
        "strengths": list(strengths),
        "demos": whole_demos,
        "repeats": any(record.repeat for record in records),
        "panel": len({ballot.model for record in records for ballot in record.ballots} - {None}) > 1,
        "suspects": [_suspect(doubt, gallery) | {"page": link(doubt.run)} for doubt in doubts],
        "letters": LETTERS,
        "pictures": gallery.pictures,
    }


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
    return values if all(isinstance(item, str) and POSITIONS.get(item, options) < options for item in values) else []


def _question(record: Record, columns: list[str], gallery: Gallery, is_doubted: bool) -> dict[str, Any]:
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
        "suspect key": is_doubted,
    }
    return {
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


def _suspect(doubt: Doubt, gallery: Gallery) -> dict[str, Any]:
    return {
        "where": doubt.where,
        "evidence": doubt.described["Strength"],
        "model": doubt.model,
        "ballot": _ballot(doubt.ballot, len(options_in(doubt.record.inputs) or ())),
        **_asked(doubt.record, doubt.ballot.vote, gallery),
    }


def _asked(record: Record, answer: Any, gallery: Gallery) -> dict[str, Any]:
    """The question itself, with its key and an answer."""
    options, title = len(options_in(record.inputs) or ()), title_of(record.inputs)
    return {
        "id": f"{record.id}.{record.repeat}" if record.repeat else record.id,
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
    likeliest = sorted((ballot.probabilities or {}).items(), key=lambda pair: -pair[1])
    return {"weight": ballot.weight} | _filled(
        vote=_value_text(ballot.vote),
        letters=_letters_of(ballot.vote, options),
        order=ballot.order if len(ballot.order or ()) == options else None,
        marks=[mark for mark in _BALLOT_MARKS if getattr(ballot, mark)],
        model=ballot.model,
        probabilities=[(letter, round(share, 6)) for letter, share in likeliest[:8]],
        tokens=ballot.usage.output_tokens,
        price=ballot.usage.dollars and dollars(ballot.usage.dollars),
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

"""What is kept of one question's run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dspy
from pydantic import TypeAdapter

from medprompt_dspy.answers.identity import as_text, copy_key, headline, near_copies, stem_key
from medprompt_dspy.answers.kinds import kind_in, kind_of
from medprompt_dspy.answers.options import options_in
from medprompt_dspy.calls.context import Transcript
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.questions.load import ROW_FIELD
from medprompt_dspy.retrieval.lookup import Lookup, Sent, last_sent
from medprompt_dspy.runs.samples import Item
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.ballot import Ballot
from medprompt_dspy.voting.fields import judged
from medprompt_dspy.voting.tally import Tally

if TYPE_CHECKING:
    import pandas as pd

_NEIGHBOURS_COMPARED = 8


@dataclass
class Record:
    """One line of `records.jsonl`. An error or an unanswered question scores zero."""

    id: str
    repeat: int
    inputs: dict[str, Any]
    label: Any = None
    answer: Any = None
    score: float = 0.0
    error: str | None = None
    unanswered: bool = False
    refused: bool = False
    part: str | None = None
    group: str | None = None
    tally: list[int | float] = field(default_factory=list)
    margin: float | None = None
    confidence: float | None = None
    abstained: bool | None = None
    ballots: list[Ballot] = field(default_factory=list)
    demos: list[dict[str, Any]] = field(default_factory=list)
    short_of_demos: bool = False
    near_copy: str | None = None
    usage: Usage = field(default_factory=Usage)
    columns: dict[str, Any] = field(default_factory=dict)  # The question's other columns in the user's file.
    row: int | None = None  # Its row there.
    usage_by_model: dict[str, Usage] = field(default_factory=dict)
    metric_usage: Usage = field(default_factory=Usage)
    had_every_reply: bool | None = None  # One that overflowed or was refused has none. None if none were kept.

    @property
    def key(self) -> tuple[str, int]:
        return self.id, self.repeat

    @property
    def fields(self) -> dict[str, Any]:
        return {**self.inputs, **self.columns, "answer": self.label}

    @property
    def cluster(self) -> str:
        """Copies of a question move together, as a group's members do."""
        return self._copy_key if self.group is None else f"group {self.group}"

    @cached_property
    def _copy_key(self) -> str:
        return copy_key(self.inputs)


RECORD = TypeAdapter(Record)


def read_lines[T](file: Path, parse: Callable[[bytes], T]) -> list[T]:
    """Every whole line of a JSON Lines file, if it is there. A last one that was cut short is passed over."""
    values: list[T] = []
    try:
        with suppress(FileNotFoundError), file.open("rb") as lines:
            values.extend(parse(line[:-1]) for line in lines if line.endswith(b"\n"))
    except ValueError as error:
        raise RunFolderError(f"Line {len(values) + 1} of {file} is damaged. Delete it, and run again.") from error
    return values


def record_of(
    program: dspy.Module, item: Item, repeat: int, prediction: Any, transcript: Transcript, *, leave_one_out: bool
) -> Record:
    """The record of a run, but for its score or error."""
    tallies, sent = transcript.of(Tally), transcript.of(Sent)
    record = Record(item.id, repeat, jsonable(item.inputs), part=item.part, group=item.group, **source_columns(item))
    record.usage, record.had_every_reply = transcript.usage, not transcript.of(dspy.LMError)
    for reply in transcript.replies:
        record.usage_by_model[reply.lm.model] = record.usage_by_model.get(reply.lm.model, Usage()) + reply.usage
    name, label = "answer", item.example.get("answer")
    kind = kind_in(program, item.inputs, label)
    if isinstance(prediction, dspy.Example) and set(prediction) - {"reasoning", "demos"}:
        name = judged(prediction).field
        kind = kind_of(item.inputs, label, prediction[name])
        answer = kind.read(prediction[name])
        record.answer = jsonable(prediction[name] if answer is None else answer)
        if isinstance(prediction.get("abstained"), bool) and isinstance(prediction.get("confidence"), float):
            record.confidence, record.abstained = prediction.confidence, prediction.abstained
    elif prediction is not None:
        record.answer = jsonable(prediction)
    record.label = jsonable(item.example.get(name))
    if options_in(item.inputs) and "answer" in item.example:
        record.label = kind.key(label)
    record.ballots = [ballot.as_stored() for tally in tallies for ballot in tally.ballots]
    if len(tallies) == 1 and tallies[0].answers:
        record.tally, record.margin = tallies[0].closest_race, tallies[0].margin
    record.short_of_demos = any(len(call.neighbours) < call.lookup.k for call in sent)
    record.demos = [
        {
            "id": demo.entry.id,
            "similarity": round(demo.similarity, 4),
            "question": shorten(headline(demo.entry.inputs), 240),
        }
        for call in last_sent(sent)
        for demo in call.neighbours
    ]
    copies = (_near_copy(lookup, item, leave_one_out) for lookup in dict.fromkeys(call.lookup for call in sent))
    record.near_copy = next(filter(None, copies), None)
    return record


def source_columns(item: Item) -> dict[str, Any]:
    others = {name: value for name, value in item.example.items() if name not in (*item.inputs, "answer")}
    return {"columns": jsonable(others), "row": item.example.get(ROW_FIELD)}


def _near_copy(lookup: Lookup, item: Item, leave_one_out: bool) -> str | None:
    size = len(headline(lookup.inputs)) or 1
    # Most neighbours differ too much in length to be worth splitting into words.
    alike = [
        entry for entry in lookup.found.passed[:_NEIGHBOURS_COMPARED] if 0.7 < len(headline(entry.inputs)) / size < 1.4
    ]
    for _, place in near_copies([lookup.inputs], (entry.inputs for entry in alike)) if alike else ():
        entry = alike[place]
        stem = stem_key(entry.inputs)
        is_hidden = leave_one_out if stem == stem_key(lookup.inputs) else stem in item.hidden or entry.status != "kept"
        if not (is_hidden or entry.status == "removed"):
            return shorten(headline(entry.inputs), 240)
    return None


def records_frame(records: Sequence[Record]) -> "pd.DataFrame":
    import pandas as pd

    rows = [_row(record) for record in records]
    ballots = [ballot for row in rows for ballot in row["ballots"]]
    # Seen to first, so that a few odd votes don't turn the whole column of ballots into text.
    for ballot, vote in zip(ballots, _storable([ballot["vote"] for ballot in ballots]), strict=True):
        ballot["vote"] = vote
    names = dict.fromkeys(name for row in rows for name in row)
    return pd.DataFrame({name: _storable([row.get(name) for row in rows]) for name in names})


def _row(record: Record) -> dict[str, Any]:
    ours = jsonable(
        {
            each.name: getattr(record, each.name)
            for each in fields(record)
            if each.name not in ("inputs", "usage", "columns")
        }
    )
    ours |= asdict(record.usage)
    ours["usage_by_model"] = [{"model": model, **usage} for model, usage in ours["usage_by_model"].items()]
    theirs = {name: value for name, value in record.fields.items() if name != "answer"}
    return {f"data_{name}" if name in ours else name: value for name, value in theirs.items()} | ours


def _storable(values: list[Any]) -> list[Any]:
    """The values as they are if Parquet has a type for them all, and otherwise as text."""
    import pyarrow as pa
    from pyarrow import parquet

    kinds = {float if type(value) is int else type(value) for value in values if value is not None}
    try:
        if len(kinds) <= 1:
            parquet.write_table(pa.table({"values": values}), pa.MockOutputStream())
            return values
    except pa.ArrowException, OverflowError:
        pass
    return [None if value is None else as_text(value) for value in values]

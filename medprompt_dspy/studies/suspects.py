"""The questions whose votes agree against the key."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, overload

from medprompt_dspy.answers.identity import as_text
from medprompt_dspy.answers.kinds import canonical
from medprompt_dspy.answers.options import LETTERS, POSITIONS, Lettered, options_in
from medprompt_dspy.report.listing import Doubt
from medprompt_dspy.report.page import Viewable
from medprompt_dspy.report.pictures import title_of
from medprompt_dspy.report.text import csv_bytes
from medprompt_dspy.report.view import Section, SuspectList, Text, View
from medprompt_dspy.report.wording import counted
from medprompt_dspy.runs.names import NEAREST_LABEL, data_of, method_of, model_of
from medprompt_dspy.runs.records import Record
from medprompt_dspy.support.outputs import write_output
from medprompt_dspy.voting.ballot import Ballot

if TYPE_CHECKING:
    import pandas as pd

_BARE_ANSWER = 40  # A reply no longer than this states an answer, and gives no reason.


@dataclass(frozen=True)
class Suspect:
    """A question on which most of the vote went to one answer that isn't the key.

    Attributes:
        record: The question's record in `run`, the first run that holds it.
        answer: What the votes agree on, in the same form as the key.
        strength: What suspects are ranked by: the answer's lead over the key, summed over models. A model's n votes
            count 1 / (n + 1) each, times their weight, so many votes of one model count for less than two models do.
        votes, key_votes, total_votes: The ballots for the answer, for the key, and in all.
        models, total_models: The models that chose the answer over any other, and all that voted.
        ballot: A ballot for the answer, whose reply is the reasoning. `model` cast it.
    """

    run: str
    record: Record = field(repr=False)
    answer: Any
    strength: float
    votes: int
    key_votes: int
    total_votes: int
    models: tuple[str, ...]
    total_models: int
    model: str
    ballot: Ballot = field(repr=False)

    @property
    def question(self) -> str:
        return title_of(self.record.inputs)

    @property
    def row(self) -> int | None:
        return self.record.row

    @property
    def key(self) -> Any:
        return self.record.label

    @property
    def reasoning(self) -> str:
        return self.ballot.reply

    @property
    def evidence(self) -> str:
        """The strength, in words."""
        votes = f"{self.votes} of {self.total_votes} votes" if self.total_votes > 1 else "the only vote"
        models = f" and {len(self.models)} of {self.total_models} models" if self.total_models > 1 else ""
        return f"{votes}{models}; the key got {self.key_votes or 'none'}"

    @property
    def lettering(self) -> str:
        """How to read the reasoning's letters. Empty if the options were shown in the user's own order."""
        if _in_order(self.ballot):
            return ""
        pairs = zip(LETTERS, self.ballot.order or (), strict=False)
        return ", ".join(f"{shown} as shown is your {LETTERS[position]}" for shown, position in pairs)

    def spelt_out(self, answer: Any) -> str:
        """A key or an answer, with the text of each option that it names."""
        options = options_in(self.record.inputs) or []
        letters = answer if isinstance(answer, list) else [answer]
        if letters and all(POSITIONS.get(as_text(letter), len(options)) < len(options) for letter in letters):
            return "; ".join(f"{letter}. {options[POSITIONS[letter]]}" for letter in letters)
        return as_text(answer)


class _Vote(NamedTuple):
    model: str
    ballot: Ballot
    choice: Hashable
    shares: Mapping[Hashable, float]


def suspects_in(runs: Mapping[str, Sequence[Record]], models: Mapping[str, str] | None = None) -> list[Suspect]:
    """The suspect keys, strongest first. Where runs have different keys for a question, each key is judged apart.

    Args:
        runs: Each run's records, by its name.
        models: Each run's model, for ballots that don't name theirs. By default the run's name stands in.
    """
    questions: dict[Hashable, list[tuple[str, Record]]] = defaultdict(list)
    for name, records in runs.items():
        for record in records:
            if record.label is not None and record.answer is not None and not (record.error or record.unanswered):
                questions[record.id, _value(record.label, record)].append((name, record))
    missed = (asked for asked in questions.values() if any(record.score < 1 for _, record in asked))
    suspects = filter(None, (_judge(asked, models or {}) for asked in missed))
    return sorted(suspects, key=lambda suspect: -round(suspect.strength, 9))


def _judge(records: list[tuple[str, Record]], models: Mapping[str, str]) -> Suspect | None:
    run, first = records[0]
    key, votes = _value(first.label, first), list(_votes(records, models))
    cast = Counter(vote.model for vote in votes)
    support: dict[Hashable, float] = defaultdict(float)
    by_model: dict[str, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for vote in votes:
        for choice, share in vote.shares.items():
            support[choice] += vote.ballot.weight * share / (cast[vote.model] + 1)
            by_model[vote.model][choice] += vote.ballot.weight * share
    leader = _majority(support)
    backers = [vote for vote in votes if vote.choice == leader]
    if leader is None or leader == key or not backers:
        return None
    best = max(backers, key=lambda vote: _readability(vote.ballot))
    return Suspect(
        run=run,
        record=first,
        answer=best.ballot.vote,
        strength=support[leader] - support[key],
        votes=len(backers),
        key_votes=sum(vote.choice == key for vote in votes),
        total_votes=len(votes),
        models=tuple(model for model, own in by_model.items() if max(own, key=own.__getitem__) == leader),
        total_models=len(cast),
        model=best.model,
        ballot=best.ballot,
    )


def _votes(records: list[tuple[str, Record]], models: Mapping[str, str]) -> Iterator[_Vote]:
    # The metric may accept other wordings of the key. Those are votes for it.
    accepted = {_value(right.answer, right): _value(right.label, right) for _, right in records if right.score >= 1}
    seen: Counter[Hashable] = Counter()
    for run, record in records:
        here: Counter[Hashable] = Counter()
        for ballot in _ballots(record):
            model, choice = ballot.model or models.get(run, run), _value(ballot.vote, record)
            # Runs share stored replies, as an ablation's do, and a reply is evidence only once.
            reply = model, ballot.order and tuple(ballot.order), ballot.reply, choice
            here[reply] += 1
            if here[reply] > seen[reply]:
                choice = accepted.get(choice, choice)
                shares: defaultdict[Hashable, float] = defaultdict(float)
                for answer, share in _spread(ballot, record).items():
                    shares[accepted.get(answer, answer)] += share
                yield _Vote(model, ballot, choice, shares or {choice: 1.0})
        seen |= here


def _ballots(record: Record) -> list[Ballot]:
    """A program that held no vote, or voted on something other than its answer, casts its answer once."""
    ballots, answer = [ballot for ballot in record.ballots if not ballot.spoiled], _value(record.answer, record)
    if any(_value(ballot.vote, record) == answer or answer in _spread(ballot, record) for ballot in ballots):
        return ballots
    return [Ballot(order=None, reply="", vote=record.answer)]


def _spread(ballot: Ballot, record: Record) -> dict[Hashable, float]:
    return {_value(answer, record): share for answer, share in (ballot.probabilities or {}).items()}


def _value(answer: Any, record: Record) -> Hashable:
    return answer if isinstance(answer, str) and "options" in record.inputs else canonical(answer)


def _majority(support: Mapping[Hashable, float]) -> Hashable | None:
    half = sum(support.values()) / 2 + 1e-9
    return next((choice for choice, weight in support.items() if weight > half), None)


def _in_order(ballot: Ballot) -> bool:
    return list(ballot.order or ()) == sorted(ballot.order or ())


def _readability(ballot: Ballot) -> tuple[bool, bool, bool, int]:
    """A whole explanation is best, and then one in the user's own letters."""
    return len(ballot.reply) > _BARE_ANSWER, not ballot.truncated, _in_order(ballot), len(ballot.reply)


_FILE = "suspect_keys.csv"
_PRINTED, _ON_PAGE = 10, 20
_CHECK_FIRST = "Models also agree on wrong answers, so check each before changing its key."
_COLUMNS = (
    *("data", "row", "question", "options", "key", "key_text", "answer", "answer_text", "evidence", "strength"),
    *("models", "reasoning", "lettering", "reasoning_model", "id"),
)


class _Scored(Protocol):
    """What is needed of an `Evaluation`."""

    records: list[Record]
    settings: dict[str, Any]
    data: str
    folder: Path | None


class SuspectKeys(Viewable, Sequence[Suspect]):
    """What `suspect_keys` returns: a sequence of `Suspect`, out of so many `questions`."""

    def __init__(self, runs: Mapping[str, _Scored], notes: Sequence[str] = ()) -> None:
        # An ablation's control copies a neighbour's label, which says nothing about this key.
        self._runs = {name: run for name, run in runs.items() if method_of(run.settings) != NEAREST_LABEL}
        records = {name: run.records for name, run in self._runs.items()}
        self._suspects = suspects_in(records, {name: model_of(run.settings, ()) for name, run in self._runs.items()})
        self.questions = len({record.id for own in records.values() for record in own})
        unfinished = [name for name, own in records.items() if any(record.error for record in own)]
        self.notes = [*notes, *(f"{name}: Unfinished, so its errors cast no vote." for name in unfinished)]

    @overload
    def __getitem__(self, index: int) -> Suspect: ...
    @overload
    def __getitem__(self, index: slice) -> list[Suspect]: ...
    def __getitem__(self, index: int | slice) -> Suspect | list[Suspect]:
        return self._suspects[index]

    def __len__(self) -> int:
        return len(self._suspects)

    def to_pandas(self) -> "pd.DataFrame":
        """A row a suspect. `lettering` tells how to read the letters in `reasoning`."""
        import pandas as pd

        return pd.DataFrame(map(self._row, self), columns=_COLUMNS).astype({"row": "Int64"})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole list as a .csv."""
        path = Path(path)
        if path.suffix.lower() != ".csv":
            raise ValueError(f"The name of the suspects' file must end in .csv, and {path.name} doesn't.")
        write_output(path, self._csv(), "list of suspect keys")

    def outputs(self) -> dict[str, bytes]:
        """The list for a folder, which has none when no key is suspect."""
        return {_FILE: self._csv()} if self else {}

    def where(self, suspect: Suspect) -> str:
        """Its data and row."""
        return self._data(suspect) + ("" if suspect.row is None else f", row {suspect.row}")

    def remark(self, written: Mapping[str, Path]) -> str:
        """How many there are, and which of the `written` files lists them."""
        count = f"{len(self):,} of {counted(self.questions, 'key')} {'is' if len(self) == 1 else 'are'} suspect."
        place = written.get(_FILE, "the result's suspect_keys, which `medprompt compare --suspects FILE` saves.")
        return f"{count} The list is in {place}" if self else count

    def view(self) -> View:
        data = ", ".join(dict.fromkeys(data_of(run.settings, run.data) for run in self._runs.values()))
        headline = [f"The votes agree against the key on {len(self):,} of {self.questions:,} questions."]
        closing = [f"These are the strongest {_PRINTED}. to_pandas() and save() give them all."]
        return View(
            "Suspect keys",
            f"Suspect keys in {data}",
            [*headline, _CHECK_FIRST] if self else headline,
            notes=[Text(note, style="note") for note in self.notes],
            sections=self.sections(printed=_PRINTED),
            closing=closing if len(self) > _PRINTED else (),
        )

    def sections(self, *, printed: int = 0, linked: bool = True) -> list[Section]:
        """Their part of a view, if there are any. `linked` ones lead to their questions on their runs' pages."""
        if not self:
            return []
        words = (
            f"A key is the answer that the data marks as right. On {len(self):,} of "
            f"{counted(self.questions, 'question')}, most of the vote went to one other answer. {_CHECK_FIRST}"
        )
        if len(self) > _ON_PAGE:
            words += f" These are the {_ON_PAGE} strongest cases, and {_FILE} has them all."
        if all(suspect.total_votes == 1 for suspect in self):
            words += " With one vote a question, this is no more than a list of wrong answers."
        doubts = []
        for suspect in self[:_ON_PAGE]:
            run = self._runs[suspect.run].folder if linked else None
            doubts.append(
                Doubt(suspect.record, suspect.ballot, suspect.model, self.where(suspect), _described(suspect), run)
            )
        return [Section("Suspect keys", [Text(words, ["key"]), SuspectList(doubts, printed)])]

    def _csv(self) -> bytes:
        return csv_bytes([_COLUMNS, *([row[name] for name in _COLUMNS] for row in map(self._row, self))])

    def _data(self, suspect: Suspect) -> str:
        run = self._runs[suspect.run]
        return data_of(run.settings, run.data)

    def _row(self, suspect: Suspect) -> dict[str, Any]:
        return {
            "data": self._data(suspect),
            "row": suspect.row,
            "question": suspect.question,
            "options": str(Lettered(options_in(suspect.record.inputs) or ())),
            "key": _letters(suspect.key, suspect),
            "key_text": suspect.spelt_out(suspect.key),
            "answer": _letters(suspect.answer, suspect),
            "answer_text": suspect.spelt_out(suspect.answer),
            "evidence": suspect.evidence,
            "strength": suspect.strength,
            "models": ", ".join(suspect.models),
            "reasoning": suspect.reasoning,
            "lettering": suspect.lettering,
            "reasoning_model": suspect.model,
            "id": suspect.record.id,
        }


def _letters(answer: Any, suspect: Suspect) -> str:
    several = isinstance(answer, list) and "options" in suspect.record.inputs
    return ", ".join(map(as_text, answer)) if several else as_text(answer)


def _described(suspect: Suspect) -> dict[str, str]:
    parts = {
        "Question": suspect.question,
        "Key": suspect.spelt_out(suspect.key),
        "Voted": suspect.spelt_out(suspect.answer),
        "Strength": suspect.evidence,
        "Reasoning": suspect.reasoning,
        "Lettering": suspect.lettering,
    }
    return {name: text for name, text in parts.items() if text}

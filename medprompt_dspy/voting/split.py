"""A split vote, in which each output, and each field of an object, is voted on by itself."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import dspy
from pydantic import BaseModel, RootModel, TypeAdapter

from medprompt_dspy.answers.kinds import are_labels, canonical, same_value
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.voting.ballot import Ballot, Cast
from medprompt_dspy.voting.fields import judged
from medprompt_dspy.voting.plan import Voting
from medprompt_dspy.voting.tally import Tally

_LONGEST_LABEL = 40  # Bytes: about seven words, or a dozen Chinese characters.


class Elected(NamedTuple):
    """A winner, and the tallies that decided it, by dotted name."""

    value: Any
    tallies: dict[str, Tally]


def split_vote(tally: Tally, casts: list[Cast], voting: Voting) -> dict[str, Elected]:
    """Each output that can be counted. Empty where there is only the one that `tally` already counts whole."""
    readings = [judged(cast.outputs, voting.field) for cast in casts if not cast.ballot.spoiled]
    if len({reading.field for reading in readings}) != 1:
        return {}
    count, last = _Count(tally.ranks, voting.consensus == "each"), readings[0].field
    others = dict.fromkeys(name for reading in readings for name in reading.others)
    elected = count.fields("", list(others), tally.ballots, [cast.outputs for cast in casts])
    if count.splits(tally.ballots) and not voting.equal:
        return elected | {last: count.value(last, tally.ballots)}
    if not elected:
        return {}
    # With `equal` or a consensus of its own, the user has said how the last output is to be counted.
    if voting.equal or voting.consensus in ("embedding", "model") or not _is_free_text(tally.ballots):
        return elected | {last: Elected(tally.winner, {last: tally})}
    return elected


def tallies_of(elected: dict[str, Elected]) -> dict[str, Tally]:
    return {name: tally for field in elected.values() for name, tally in field.tallies.items()}


def nearest(ballots: list[Ballot], winners: Sequence[tuple[Tally, Any]]) -> tuple[int, bool]:
    """The first ballot that voted for the most of the winners, and whether it voted for them all."""
    agreeing = [tally.agreeing(winner) for tally, winner in winners]
    readable = (number for number, ballot in enumerate(ballots) if not ballot.spoiled)
    number = max(readable, key=lambda number: sum(agrees[number] for agrees in agreeing))
    return number, all(agrees[number] for agrees in agreeing)


class _Count(NamedTuple):
    """Each method takes all of a question's ballots. Those that have no say in a field are spoiled for it."""

    ranks: Sequence[int]
    each: bool

    def splits(self, ballots: list[Ballot]) -> bool:
        """Whether they hold objects whose fields are voted on apart."""
        return self.each and any(map(_fields_of, _votes(ballots)))

    def fields(self, prefix: str, names: list[Any], ballots: list[Ballot], given: list[Any]) -> dict[Any, Elected]:
        """The named fields, but for free text. `given` has each ballot's fields."""
        elected = {}
        for name in names:
            own = [
                _spoiled(ballot) if ballot.spoiled or name not in fields else _voting(ballot, fields[name])
                for ballot, fields in zip(ballots, given, strict=True)
            ]
            if self.splits(own) or not _is_free_text(own):
                elected[name] = self.value(f"{prefix}{name}", own)
        return elected

    def value(self, name: str, ballots: list[Ballot]) -> Elected:
        if self.splits(ballots) and (by_field := self._object(name, ballots)):
            return by_field
        tally = self._tally(ballots, each_label=self.each and all(map(are_labels, _votes(ballots))))
        return Elected(tally.winner, {name: tally})

    def _object(self, name: str, ballots: list[Ballot]) -> Elected | None:
        """Its type is voted on first, since a union's differ in their fields. None if no valid object comes of it."""
        shapes = self._tally([_voting(ballot, _shape(ballot.vote)) for ballot in ballots])
        shape = shapes.winner
        alike = [ballot if _shape(ballot.vote) == shape else _spoiled(ballot) for ballot in ballots]
        given = [_fields_of(ballot.vote) for ballot in alike]
        if not any(given):
            return Elected(shape, {name: shapes})
        if not (elected := self.fields(f"{name}.", list(next(filter(None, given))), alike, given)):
            return None
        tallies = tallies_of(elected)
        number, _ = nearest(alike, [(tally, tally.winner) for tally in tallies.values()])
        fields = given[number] | {field: winner.value for field, winner in elected.items()}
        if (value := _validated(alike[number].vote, fields)) is None:
            return None
        return Elected(value, {name: shapes} | tallies if len(shapes.answers) > 1 else tallies)

    def _tally(self, ballots: list[Ballot], *, each_label: bool = False) -> Tally:
        tally = Tally({}, each_label=each_label, ranks=self.ranks)
        for ballot in ballots:
            tally.add(ballot)
        return tally


def _validated(like: Any, fields: dict[Any, Any]) -> Any:
    """An object of this one's type with these fields. None if its validators refuse them, or change them."""
    if same_value(_fields_of(like), fields):
        return like
    if isinstance(like, dict):
        return fields
    # A user's validator may raise anything, since it was written for a model's raw text.
    with suppress(Exception):
        made = TypeAdapter(type(like)).validate_python(fields, by_name=True)
        if same_value(_fields_of(made), fields):
            return made
    return None


def _fields_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, BaseModel) and not isinstance(value, RootModel | dspy.Type):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, dict) else {}


def _shape(value: Any) -> Any:
    """An object's type and the names of its fields. Any other value stands for itself."""
    names = sorted(map(str, _fields_of(value)))
    return f"{type(value).__name__}({', '.join(names)})" if names else value


def _is_free_text(ballots: list[Ballot]) -> bool:
    """Every ballot holds prose, and no two hold the same. A vote would only wait for it in vain."""
    votes = _votes(ballots)
    return all(_holds_prose(jsonable(vote)) for vote in votes) and len(set(map(canonical, votes))) == len(votes)


def _holds_prose(value: Any) -> bool:
    if isinstance(value, str):
        return len(value.encode()) > _LONGEST_LABEL and (" " in value or not value.isascii())
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(map(_holds_prose, parts))


def _votes(ballots: list[Ballot]) -> list[Any]:
    return [ballot.vote for ballot in ballots if not ballot.spoiled]


def _voting(ballot: Ballot, vote: Any) -> Ballot:
    """A ballot's probabilities are those of its last output alone."""
    return replace(ballot, vote=vote, probabilities=None)


def _spoiled(ballot: Ballot) -> Ballot:
    return replace(_voting(ballot, None), spoiled=True)

"""A vote's plan: who casts each ballot, what it weighs, and when to stop."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, Literal, NamedTuple, Self

import dspy
from pydantic import Field, InstanceOf

from medprompt_dspy.answers.kinds import Equal
from medprompt_dspy.calls.context import ALLOWANCE, Allowance
from medprompt_dspy.calls.models import describe_model, describe_server
from medprompt_dspy.errors import SavedProgramError
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.support.digests import digest, name_of
from medprompt_dspy.support.limits import MAX_K, MAX_VOTES
from medprompt_dspy.support.state import State
from medprompt_dspy.voting.calibration import Calibration
from medprompt_dspy.voting.counting import StopRule


class Voter(NamedTuple):
    """Places in the vote's lists of modules and models. A tuned voter may use less than its module offers."""

    module: int = 0
    model: int | None = None
    most_demos: int | None = None
    may_reason: bool = True

    def settings(self, models: Sequence[dspy.BaseLM]) -> dict[str, Any]:
        """For `dspy.context`, while it votes."""
        settings = {} if self.model is None else {"lm": models[self.model]}
        if self.most_demos is None and self.may_reason:
            return settings
        return settings | ALLOWANCE.to(
            Allowance(MAX_K if self.most_demos is None else self.most_demos, self.may_reason)
        )


class Models(tuple[dspy.BaseLM, ...]):
    """A panel's models. Copies of a program share them, and a saved file holds only their names."""

    def __new__(cls, models: Sequence[dspy.BaseLM] | None = None) -> Self:
        if not (isinstance(models or (), list | tuple) and all(isinstance(each, dspy.BaseLM) for each in models or ())):
            raise TypeError("models must be a list of dspy.LM, such as [dspy.LM('openai/gpt-6-luna')].")
        return super().__new__(cls, models or ())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def dump(self) -> list[dict[str, str]]:
        return [{"name": lm.model, "settings": digest(describe_model(lm), describe_server(lm))[:8]} for lm in self]

    def matching(self, saved: list[dict[str, str]]) -> "Models":
        """The caller's models for the saved names. Models that share a name are told apart by their settings."""
        own, chosen = self.dump(), []
        names = [Counter(each["name"] for each in side) for side in (own, saved)]
        for wanted in saved:
            name = wanted["name"]
            is_shared = any(count[name] > 1 for count in names)
            found = (
                lm
                for lm, each in zip(self, own, strict=True)
                if (each == wanted if is_shared else each["name"] == name)
            )
            if (lm := next(found, None)) is None:
                settings = ", with the settings and server that it had" * is_shared
                raise SavedProgramError(
                    f"The saved program votes with {name}{settings}: pass it in models= before loading."
                )
            chosen.append(lm)
        return Models(chosen)


def paired(modules: int, models: int) -> list[Voter]:
    """Each module on its model. A single module or model serves all."""
    if modules > 1 and models > 1 and modules != models:
        raise ValueError(f"Give one model, or one for each of the {modules} modules, not {models}.")
    return [Voter(place % modules, place % models if models else None) for place in range(max(modules, models))]


Prefer = Literal["cost", "speed"]
Consensus = Literal["majority", "each", "embedding", "model"]
_Positive = Annotated[float, Field(gt=0, le=MAX_VOTES)]
_Weight = Annotated[float, Field(ge=0, le=MAX_VOTES)]
_ALWAYS_SAVED = ("votes", "lead", "stop_early", "prefer", "seed", "field", "consensus")
# Left out where they have these values, so that a plain vote is described as it is in format 1.
_SAVED_IF_SET: dict[str, Any] = {"soft": False, "shuffle": True}
_PANEL = ("weights", "voters", "temperatures", "leads")


class Voting(State):
    section = "voting"

    votes: int = Field(ge=1, le=MAX_VOTES)
    lead: _Positive | None
    stop_early: bool
    prefer: Prefer
    seed: int = Field(ge=0)
    field: str | None
    equal: Equal | None
    consensus: Consensus
    soft: bool
    shuffle: bool
    models: InstanceOf[Models]
    weights: list[_Weight] | None = Field(strict=False)  # One for each voter, as are the temperatures.
    embedding: Embedding
    calibration: InstanceOf[Calibration] | None = None
    # What only the tuner sets.
    voters: list[Voter] | None = Field(default=None, strict=False, min_length=1)
    temperatures: list[_Positive] | None = None
    leads: list[Annotated[float, Field(gt=0)] | None] | None = None  # The lead that is enough after each ballot.
    tuning: dict[str, Any] | None = None

    def describe(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _ALWAYS_SAVED} | {"equal": self.equal and name_of(self.equal)}
        for name, usual in (_SAVED_IF_SET | dict.fromkeys(_PANEL)).items():
            if (value := getattr(self, name)) != usual:
                settings[name] = [list(each) for each in value] if name == "voters" else value
        calibration = self.calibration and {
            name: each for name, each in vars(self.calibration).items() if name != "witness"
        }
        return settings | {"calibration": calibration}

    def dump(self) -> dict[str, Any]:
        calibration = self.calibration and asdict(self.calibration)
        return self.describe() | {"models": self.models.dump(), "calibration": calibration, "tuning": self.tuning}

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["equal"] and self.equal is None:
            raise SavedProgramError(f"The saved program voted with equal={saved['equal']}: pass that function again.")
        settings = {name: saved[name] for name in _ALWAYS_SAVED}
        settings |= {name: saved.get(name, usual) for name, usual in _SAVED_IF_SET.items()}
        # A plain program's file leaves the caller's panel as it is.
        if saved.get("models") or self.voters or any(name in saved for name in _PANEL):
            self.models = self.models.matching(saved["models"]) if saved.get("models") else self.models
            settings |= {name: saved.get(name) for name in _PANEL}
            settings["voters"] = settings["voters"] and [Voter(*each) for each in settings["voters"]]
        for name, value in (settings | {"tuning": saved.get("tuning")}).items():
            setattr(self, name, value)
        self.calibration = saved["calibration"] and Calibration(**saved["calibration"])


class Seat(NamedTuple):
    """One ballot that may be cast. Its turn picks the order, so a voter's ballots are the same in any panel."""

    voter: Voter
    turn: int  # How many its voter casts before it.
    of: int  # How many its voter casts in all.
    temperature: float


class Lineup(NamedTuple):
    seats: list[Seat]
    rule: StopRule

    def has_a_new_model_after(self, number: int) -> bool:
        """A module may hold a model of its own, so a new one counts too."""
        voters = [(seat.voter.module, seat.voter.model) for seat in self.seats]
        return not set(voters) <= set(voters[: number + 1])


def lineup_of(voting: Voting, voters: list[Voter]) -> Lineup:
    weights, temperatures = voting.weights or [1] * len(voters), voting.temperatures or [1.0] * len(voters)
    if not len(weights) == len(temperatures) == len(voters):
        raise ValueError(f"weights must have one number for each of the {len(voters)} voters, not {len(weights)}.")
    places = [number % len(voters) for number in range(voting.votes)]
    identities = [_identity(voter, voting) for voter in voters]
    totals, turns, seats = Counter(identities[place] for place in places), Counter[Voter](), []
    for place in places:
        identity = identities[place]
        seats.append(Seat(voters[place], turns[identity], totals[identity], temperatures[place]))
        turns[identity] += 1
    # Any ballot could change which free text is nearest the others.
    stop_early = voting.stop_early and voting.consensus in ("majority", "each")
    return Lineup(seats, StopRule(tuple(float(weights[place]) for place in places), _lead(voting), stop_early))


def _identity(voter: Voter, voting: Voting) -> Voter:
    """One model listed twice is one voter, whose ballots must differ."""
    return voter if voter.model is None else voter._replace(model=voting.models.index(voting.models[voter.model]))


def _lead(voting: Voting) -> float | tuple[float | None, ...] | None:
    """The user's lead, or else the tuner's for each ballot."""
    if voting.lead or not voting.leads:
        return voting.lead
    return (*voting.leads, *[None] * voting.votes)[: voting.votes]

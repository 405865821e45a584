"""Finding runs, sorting them into test sets, and pairing each with its baseline."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.metric import correct
from medprompt_dspy.runs.names import (
    NEAREST_LABEL,
    PREDICT,
    REASONED_ZERO_SHOT,
    ZERO_SHOT,
    data_of,
    method_of,
    model_of,
    numbered,
)
from medprompt_dspy.runs.statistics import Difference, Estimate, holm
from medprompt_dspy.studies.ablation import Ablation
from medprompt_dspy.studies.evaluation import Evaluation
from medprompt_dspy.support.digests import name_of

type Source = Evaluation | Ablation | str | os.PathLike[str]
type Runs = Source | Mapping[str, Source] | Sequence[Source]


class NamedRun(NamedTuple):
    name: str
    result: Evaluation
    folder: Path | None = None
    holder: int | None = None  # Runs that came in one folder or ablation, and so in no chosen order, share this.
    is_chosen: bool = False  # Whether the user gave it its name.


def gather(given: Iterable[Runs]) -> tuple[list[NamedRun], list[str]]:
    """The runs, each once and under a name of its own, and a note on each folder that had to be left out."""
    sources, notes = list(_sources(given)), list[str]()
    runs: dict[Path | int, NamedRun] = {}
    for place, (name, source) in enumerate(sources):
        if isinstance(source, Evaluation):
            described = f"{model_of(source.settings, ())}, {method_of(source.settings)}"
            found = [NamedRun(name or described, source, is_chosen=bool(name))]
        elif isinstance(source, Ablation):
            found = [NamedRun(_joined(name, key), run, None, place) for key, run in source.results.items()]
        elif isinstance(source, str | os.PathLike):
            found = list(_read(Path(source), name, place, notes, alone=len(sources) == 1))
        else:
            raise TypeError(f"A run must be an Evaluation, an Ablation or a folder, not {type(source).__name__}.")
        for run in found:
            runs.setdefault(run.folder or id(run.result), run)
    if not runs:
        raise ValueError(" ".join(["There are no finished runs.", *notes]) if notes else "Give at least one run.")
    names = numbered([run.name for run in runs.values()])
    return [run._replace(name=name) for name, run in zip(names, runs.values(), strict=True)], notes


def _sources(given: Iterable[Runs]) -> Iterator[tuple[str, object]]:
    for runs in given:
        if isinstance(runs, Mapping):
            yield from ((str(name), source) for name, source in runs.items())
        elif isinstance(runs, list | tuple):
            yield from _sources(runs)
        else:
            yield "", runs


def _read(root: Path, name: str, place: int, notes: list[str], *, alone: bool) -> Iterator[NamedRun]:
    if not root.is_dir():
        raise RunFolderError(f"{root} is a file: give the run's folder." if root.exists() else f"{root} doesn't exist.")
    if (root / "records.jsonl").exists():
        yield NamedRun(name or root.as_posix(), _load(root), root.resolve(), is_chosen=True)
        return
    folders = sorted(file.parent for file in root.rglob("records.jsonl"))
    if not folders:
        raise RunFolderError(f"There is no run in {root} or in any folder inside it.")
    for folder in folders:
        inner = _joined(name or ("" if alone else root.as_posix()), folder.relative_to(root).as_posix())
        try:
            yield NamedRun(inner, _load(folder), folder.resolve(), place)
        except RunFolderError as error:  # The rest of a grid is worth seeing while one run is under way.
            notes.append(f"Left out {inner}. {error}")


def _load(folder: Path) -> Evaluation:
    if not (folder / "settings.json").exists():
        raise RunFolderError(f"{folder} is no run's folder: it has no settings.json.")
    return Evaluation.load(folder)


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


type Baseline = Evaluation | str | os.PathLike[str]


@dataclass(frozen=True)
class Row:
    """One run in a comparison.

    Attributes:
        label: What tables and charts call it: the name that it was given, or else what sets it apart.
        baseline: The name of the run that it is compared with. A baseline names itself.
        difference: Its accuracy minus the baseline's on the `paired` questions, with the uncorrected p-value.
        p_holm: That p-value, corrected for every difference in the table.
        key_conflicts: Shared questions that weren't paired, because the two runs have different keys for them.
        notes: What a reader must know before quoting the figures.
    """

    name: str
    label: str
    data: str
    model: str
    method: str
    result: Evaluation
    baseline: str
    difference: Difference | None = None
    p_holm: float | None = None
    paired: int = 0
    key_conflicts: int = 0
    notes: tuple[str, ...] = ()

    @property
    def estimate(self) -> Estimate | None:
        """None while the run has errors, which would pass for wrong answers."""
        return None if self.result.errors else self.result.estimate


def rows_of(named: list[NamedRun], baseline: Baseline | Sequence[Baseline] | None) -> list[Row]:
    settings = [run.result.settings for run in named]
    entrants = [_Entrant(run, model_of(run.result.settings, settings)) for run in named]
    wanted = [] if baseline is None else baseline if isinstance(baseline, list | tuple) else [baseline]
    chosen = [entrant for choice in wanted for entrant in _picked(entrants, choice)]
    sets = _by_test_set(entrants)
    _label(sets)
    names = numbered(data_of(first.result.settings, first.result.data) for first, *_ in sets)
    rows = [row for data, members in zip(names, sets, strict=True) for row in _rows(data, members, chosen)]
    adjusted = iter(holm([row.difference.p_value for row in rows if row.difference]))
    return [replace(row, p_holm=next(adjusted)) if row.difference else row for row in rows]


class _Entrant:
    """A run, with what pairing needs worked out once."""

    def __init__(self, run: NamedRun, model: str) -> None:
        self.name, self.result, self.folder, self.holder, self.is_chosen = run
        self.label = self.name
        self.model, self.method = model, method_of(run.result.settings)
        self.ids = {record.id for record in run.result.records}

    @cached_property
    def scores(self) -> dict[tuple[str, str], float]:
        """What its own metric made of each answer. The default one never disagrees with itself."""
        records = self.result.records if self.result.settings["metric"] != name_of(correct) else ()
        return {(record.id, repr((record.label, record.answer))): record.score for record in records}

    def goes_by(self, text: str) -> bool:
        names = (self.label, self.method, self.model, model_of(self.result.settings, ()))
        return text in names or self.name.endswith(f"/{text}")

    def shares_test_set(self, other: _Entrant) -> bool:
        mine, theirs = self.result.settings, other.result.settings
        if mine["data_hash"] == theirs["data_hash"]:
            return True
        if mine["benchmark"] and theirs["benchmark"] and mine["benchmark"] != theirs["benchmark"]:
            return False
        # A file that was mended or extended is still the same set. Two that merely overlap are not.
        return 2 * len(self.ids & other.ids) > min(len(self.ids), len(other.ids))


def _by_test_set(entrants: list[_Entrant]) -> list[list[_Entrant]]:
    sets: list[list[_Entrant]] = []
    for entrant in entrants:
        if home := next((members for members in sets if any(map(entrant.shares_test_set, members))), None):
            home.append(entrant)
        else:
            sets.append([entrant])
    return sets


def _label(sets: list[list[_Entrant]]) -> None:
    """A run that the user didn't name goes by its model or its method, whichever differ, if they tell it apart."""
    entrants = [entrant for members in sets for entrant in members]
    models = {entrant.model for entrant in entrants if entrant.method != NEAREST_LABEL}
    methods = {entrant.method for entrant in entrants}

    def apart(entrant: _Entrant) -> str:
        if len(models) < 2 or entrant.method == NEAREST_LABEL:
            return entrant.method
        return f"{entrant.model}, {entrant.method}" if len(methods) > 1 else entrant.model

    for members in sets:
        uses = Counter(map(apart, members))
        for entrant in members:
            if not entrant.is_chosen and uses[apart(entrant)] == 1:
                entrant.label = apart(entrant)


def _picked(entrants: list[_Entrant], baseline: object) -> list[_Entrant]:
    if isinstance(baseline, Evaluation):
        found, shown = [run for run in entrants if run.result is baseline], "given"
    elif isinstance(baseline, str | os.PathLike):
        text, folder, shown = os.fspath(baseline), Path(baseline).resolve(), repr(os.fspath(baseline))
        found = (
            [run for run in entrants if run.name == text]
            or [run for run in entrants if run.folder == folder]
            or [run for run in entrants if run.goes_by(text)]
        )
    else:
        raise TypeError(f"The baseline must be an Evaluation, a name or a folder, not {type(baseline).__name__}.")
    if not found:
        raise ValueError(f"The baseline {shown} is none of the runs: {'; '.join(run.name for run in entrants)}.")
    return found


def _rows(data: str, members: list[_Entrant], chosen: list[_Entrant]) -> Iterator[Row]:
    baselines: dict[str, _Entrant] = {}
    for run in [run for run in members if run in chosen] or [_default_baseline(members)]:
        if (rival := baselines.setdefault(run.model, run)) is not run:
            raise ValueError(f"The baseline for {data} could be {rival.name!r} or {run.name!r}: name one of them.")
    order = list(baselines.values())
    # A panel has no baseline of its own, and only beating the best of its models would be news.
    best = max(order, key=lambda run: (not run.result.errors, run.result.accuracy))

    def place(run: _Entrant) -> tuple[int, bool]:
        """Each baseline is followed by the runs that are compared with it."""
        baseline = baselines.get(run.model, best)
        return order.index(baseline), run is not baseline

    for run in sorted(members, key=place):
        baseline = baselines.get(run.model, best)
        notes = _cautions(run.result)
        row = Row(run.name, run.label, data, run.model, run.method, run.result, baseline.name, notes=notes)
        yield row if run is baseline or run.result.errors else _with_difference(row, run, baseline)


def _default_baseline(members: list[_Entrant]) -> _Entrant:
    first = members[0]
    beside = [run for run in members if first.holder is not None and run.holder == first.holder]
    plainest = (ZERO_SHOT, REASONED_ZERO_SHOT, PREDICT)
    return next((run for method in plainest for run in beside if run.method == method), first)


def _cautions(result: Evaluation) -> tuple[str, ...]:
    notes = []
    if result.errors:
        notes.append(f"Unfinished, with errors on {result.errors:,} of {len(result.records):,} answers. Run it again.")
    if result.held_out:
        notes.append(f"Eyes-on part only, with {result.held_out:,} more held out until the final run.")
    if (repeats := result.settings["repeats"]) > 1:
        notes.append(f"The accuracy is the mean of {repeats} repeats, and the cost is that of them all.")
    for count, what in (
        (
            sum(record.unanswered for record in result.records),
            "got no readable answer or were refused, and scored zero",
        ),
        (
            sum(bool(record.near_copy) for record in result.records),
            "have a near-copy in the pool, which may flatter it",
        ),
        (sum(record.short_of_demos for record in result.records), "were sent fewer than k demos"),
    ):
        if count:
            notes.append(f"{count:,} of {len(result.records):,} questions {what}.")
    return tuple(notes)


def _with_difference(row: Row, run: _Entrant, baseline: _Entrant) -> Row:
    if baseline.result.errors:
        return replace(row, notes=(*row.notes, f"Not paired, because its baseline {baseline.label} is unfinished."))
    common, keys = run.ids & baseline.ids, run.result.keyed_alike(baseline.result)
    notes = list(row.notes)
    if not len(common) == len(run.ids) == len(baseline.ids):
        notes.append(
            f"Shares {len(common):,} of its {len(run.ids):,} questions with {baseline.label}, which has "
            f"{len(baseline.ids):,}. Only shared questions are paired."
        )
    if conflicts := len(common) - len(keys):
        notes.append(
            f"Its keys differ from those of {baseline.label} on {conflicts:,} of {len(common):,} questions. "
            "Those are not paired, and each accuracy is by the run's own keys."
        )
    # A metric may have been mended under the same name.
    disagrees = any(run.scores.get(answer, score) != score for answer, score in baseline.scores.items())
    if disagrees or run.result.settings["metric"] != baseline.result.settings["metric"]:
        notes.append(
            f"Scored by another metric than {baseline.label}, or by one that gave the same answer another score. "
            "The difference may be the metric's."
        )
    difference = run.result.difference_on(keys, baseline.result) if keys else None
    return replace(row, difference=difference, paired=len(keys), key_conflicts=conflicts, notes=tuple(notes))

"""`compare`: what several runs say together. Each run is paired with its test set's baseline."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.metric import correct
from medprompt_dspy.runs.names import PREDICT, REASONED_ZERO_SHOT, ZERO_SHOT, data_of, method_of, model_of, models_apart
from medprompt_dspy.studies.ablation import Ablation
from medprompt_dspy.studies.comparison import Comparison, Row
from medprompt_dspy.studies.evaluation import Evaluation
from medprompt_dspy.studies.suspects import SuspectKeys
from medprompt_dspy.support.digests import name_of

Source: TypeAlias = Evaluation | Ablation | str | os.PathLike[str]
Runs: TypeAlias = Source | Mapping[str, Source] | Sequence[Source]


class NamedRun(NamedTuple):
    name: str
    result: Evaluation
    folder: Path | None = None
    holder: int | None = None  # Runs that came in one folder or ablation, and so in no chosen order, share this.


def gather(given: Iterable[Runs]) -> tuple[list[NamedRun], list[str]]:
    """The runs, each once and under a name of its own, and a note on each folder that had to be left out."""
    sources, notes = list(_sources(given)), list[str]()
    runs: dict[Path | int, NamedRun] = {}
    for place, (name, source) in enumerate(sources):
        if isinstance(source, Evaluation):
            found = [NamedRun(name or f"{model_of(source.settings)}, {method_of(source.settings)}", source)]
        elif isinstance(source, Ablation):
            found = [NamedRun(_joined(name, key), each, None, place) for key, each in source.results.items()]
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


def numbered(names: Iterable[str]) -> list[str]:
    """The names, with a number after each that is already taken."""
    taken: dict[str, None] = {}
    uses: Counter[str] = Counter()
    for name in names:
        free = name
        while free in taken:
            uses[name] += 1
            free = f"{name} ({uses[name] + 1})"
        taken[free] = None
    return list(taken)


def _sources(given: Iterable[Runs]) -> Iterator[tuple[str, object]]:
    for each in given:
        if isinstance(each, Mapping):
            yield from ((str(name), source) for name, source in each.items())
        elif isinstance(each, list | tuple):
            yield from _sources(each)
        else:
            yield "", each


def _read(root: Path, name: str, place: int, notes: list[str], *, alone: bool) -> Iterator[NamedRun]:
    if not root.is_dir():
        raise RunFolderError(f"{root} is a file: give the run's folder." if root.exists() else f"{root} doesn't exist.")
    if (root / "records.jsonl").exists():
        yield NamedRun(name or root.as_posix(), _load(root), root.resolve())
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


Baseline = Evaluation | str | os.PathLike[str]


def compare(*runs: Runs, baseline: Baseline | Sequence[Baseline] | None = None) -> Comparison:
    """One table over any runs, each paired with a baseline on its own test set. No model is called.

    Args:
        *runs: Results of `evaluate` or `ablate`, run folders, folders that hold run folders at any depth, or a
            mapping of names to any of these.
        baseline: One of the runs, or its name, folder, method or model; or a list of these. Where that picks a run
            of each model, as "zero-shot" does in a grid, each model is compared with its own. By default, a test
            set's first run, or a zero-shot run from the same folder.

    Example:
        >>> table = mp.compare("runs/luna", "runs/sol")
        >>> table.to_pandas().accuracy
    """
    return comparison_of(*gather(runs), baseline)


def comparison_of(
    named: list[NamedRun], notes: list[str], baseline: Baseline | Sequence[Baseline] | None
) -> Comparison:
    models = models_apart([run.result.settings for run in named])
    entrants = [_Entrant(run, model) for run, model in zip(named, models, strict=True)]
    wanted = [] if baseline is None else baseline if isinstance(baseline, list | tuple) else [baseline]
    chosen = [entrant for each in wanted for entrant in _picked(entrants, each)]
    sets = _by_test_set(entrants)
    names = numbered(data_of(first.result.settings, first.result.data) for first, *_ in sets)
    rows = [row for data, members in zip(names, sets, strict=True) for row in _rows(data, members, chosen)]
    adjusted = iter(holm([row.difference.p_value for row in rows if row.difference]))
    return Comparison([replace(row, p_holm=next(adjusted)) if row.difference else row for row in rows], notes)


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values corrected so that the chance of any false alarm among them all is at most the level chosen."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[place])
        adjusted[place] = min(1.0, highest)
    return adjusted


class _Entrant:
    """A run, with what pairing needs worked out once."""

    def __init__(self, run: NamedRun, model: str) -> None:
        self.name, self.result, self.folder, self.holder = run
        self.model, self.method = model, method_of(run.result.settings)
        self.ids = {record.id for record in run.result.records}

    @cached_property
    def scores(self) -> dict[tuple[str, str], float]:
        """What its own metric made of each answer. The default one never disagrees with itself."""
        records = self.result.records if self.result.settings["metric"] != name_of(correct) else ()
        return {(each.id, repr((each.label, each.answer))): each.score for each in records}

    def shares_test_set(self, other: "_Entrant") -> bool:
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


def _picked(entrants: list[_Entrant], baseline: object) -> list[_Entrant]:
    if isinstance(baseline, Evaluation):
        found, shown = [each for each in entrants if each.result is baseline], "given"
    elif isinstance(baseline, str | os.PathLike):
        text, folder, shown = os.fspath(baseline), Path(baseline).resolve(), repr(os.fspath(baseline))
        found = (
            [each for each in entrants if each.name == text]
            or [each for each in entrants if each.folder == folder]
            or [each for each in entrants if text in (each.method, each.model) or each.name.endswith(f"/{text}")]
        )
    else:
        raise TypeError(f"The baseline must be an Evaluation, a name or a folder, not {type(baseline).__name__}.")
    if not found:
        raise ValueError(f"The baseline {shown} is none of the runs: {'; '.join(each.name for each in entrants)}.")
    return found


def _rows(data: str, members: list[_Entrant], chosen: list[_Entrant]) -> Iterator[Row]:
    baselines: dict[str, _Entrant] = {}
    for each in [each for each in members if each in chosen] or [_default_baseline(members)]:
        if (rival := baselines.setdefault(each.model, each)) is not each:
            raise ValueError(f"The baseline for {data} could be {rival.name!r} or {each.name!r}: name one of them.")
    order = list(baselines.values())
    # A panel has no baseline of its own, and only beating the best of its models would be news.
    best = max(order, key=lambda each: (not each.result.errors, each.result.accuracy))

    def place(each: _Entrant) -> tuple[int, bool]:
        """Each baseline is followed by the runs that are compared with it."""
        baseline = baselines.get(each.model, best)
        return order.index(baseline), each is not baseline

    for each in sorted(members, key=place):
        baseline = baselines.get(each.model, best)
        row = Row(each.name, data, each.model, each.method, each.result, baseline.name, notes=_cautions(each.result))
        yield row if each is baseline or each.result.errors else _with_difference(row, each, baseline)


def _default_baseline(members: list[_Entrant]) -> _Entrant:
    first = members[0]
    beside = [each for each in members if first.holder is not None and each.holder == first.holder]
    plainest = (ZERO_SHOT, REASONED_ZERO_SHOT, PREDICT)
    return next((each for method in plainest for each in beside if each.method == method), first)


def _cautions(result: Evaluation) -> tuple[str, ...]:
    notes = []
    if result.errors:
        notes.append(f"Unfinished, with errors on {result.errors:,} of {len(result.records):,} answers. Run it again.")
    if result.held_out:
        notes.append(f"Eyes-on part only, with {result.held_out:,} more held out until the final run.")
    if (repeats := result.settings["repeats"]) > 1:
        notes.append(f"The accuracy is the mean of {repeats} repeats, and the cost is that of them all.")
    for count, what in (
        (sum(each.unanswered for each in result.records), "got no readable answer or were refused, and scored zero"),
        (sum(bool(each.near_copy) for each in result.records), "have a near-copy in the pool, which may flatter it"),
        (sum(each.short_of_demos for each in result.records), "were sent fewer than k demos"),
    ):
        notes += [f"{count:,} of {len(result.records):,} questions {what}."] * bool(count)
    return tuple(notes)


def _with_difference(row: Row, run: _Entrant, baseline: _Entrant) -> Row:
    if baseline.result.errors:
        return replace(row, notes=(*row.notes, f"Not paired, because its baseline {baseline.name} is unfinished."))
    common, keys = run.ids & baseline.ids, run.result.keyed_alike(baseline.result)
    notes = list(row.notes)
    if not len(common) == len(run.ids) == len(baseline.ids):
        notes.append(
            f"Shares {len(common):,} of its {len(run.ids):,} questions with {baseline.name}, which has "
            f"{len(baseline.ids):,}. Only shared questions are paired."
        )
    if conflicts := len(common) - len(keys):
        notes.append(
            f"Its keys differ from those of {baseline.name} on {conflicts:,} of {len(common):,} questions. "
            "Those are not paired, and each accuracy is by the run's own keys."
        )
    # A metric may have been mended under the same name.
    disagrees = any(run.scores.get(each, score) != score for each, score in baseline.scores.items())
    if disagrees or run.result.settings["metric"] != baseline.result.settings["metric"]:
        notes.append(
            f"Scored by another metric than {baseline.name}, or by one that gave the same answer another score. "
            "The difference may be the metric's."
        )
    difference = run.result.difference_on(keys, baseline.result) if keys else None
    return replace(row, difference=difference, paired=len(keys), key_conflicts=conflicts, notes=tuple(notes))


def suspect_keys(*runs: Runs) -> SuspectKeys:
    """The questions whose votes agree against the key, strongest first. No model is called.

    Args:
        *runs: As in `compare`. Runs of several models on the same questions give the most reliable list.

    Example:
        >>> mp.suspect_keys("runs/luna", "runs/sol").save("suspects.csv")
    """
    named, notes = gather(runs)
    return SuspectKeys.of({run.name: run.result for run in named}, notes)

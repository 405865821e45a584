"""Which questions a run scores: the eyes-off split, the seeded sample, the groups, and validation sets."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import dspy

from medprompt_dspy.answers.identity import as_text, copy_key, fold, headline, near_copies, stem_key
from medprompt_dspy.answers.kinds import canonical
from medprompt_dspy.answers.options import check_question
from medprompt_dspy.answers.signature import inputs_of
from medprompt_dspy.bootstrap.candidates import narrowed
from medprompt_dspy.errors import located
from medprompt_dspy.questions.columns import is_blank
from medprompt_dspy.questions.load import BENCHMARK_FIELD, SOURCE_FIELD, load_questions
from medprompt_dspy.retrieval.knn_demos import KNNDemos, pools_in
from medprompt_dspy.retrieval.pool import Pool
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.limits import require_count
from medprompt_dspy.support.programs import find
from medprompt_dspy.support.text import shorten

EYES_OFF_SHARE = 0.2
EYES_ON, EYES_OFF = "eyes-on", "eyes-off"


class SampleOptions(TypedDict, total=False):
    """The settings of `evaluate` that choose its questions."""

    limit: int | None
    sample_seed: int
    group: str | None
    eyes_off: bool | None
    final: bool


class Item(NamedTuple):
    id: str
    example: dspy.Example
    inputs: dict[str, Any]
    part: str | None
    group: str | None
    hidden: frozenset[str]


class Sample(NamedTuple):
    items: list[Item]
    held_out: int  # Eyes-off, and waiting for the final run.
    settings: dict[str, Any]


NO_QUESTIONS = Sample([], 0, {"benchmark": None})


def as_examples(questions: Any, program: dspy.Module, *, split: str = "test") -> list[dspy.Example]:
    if not isinstance(program, dspy.Module):
        raise TypeError(f"The program must be a dspy.Module, not {type(program).__name__}.")
    if not (isinstance(questions, list | tuple) and all(isinstance(item, dspy.Example) for item in questions)):
        questions = load_questions(questions, split=split)
    if not questions:
        raise ValueError("There are no questions.")
    return [narrowed(example, program) for example in questions]


def is_eyes_off(inputs: dict[str, Any]) -> bool:
    return int(digest(EYES_OFF, stem_key(inputs))[:8], 16) < EYES_OFF_SHARE * 16**8


def require_column(examples: Sequence[dspy.Example], column: str) -> None:
    if not any(column in example for example in examples):
        raise ValueError(f"The questions have no column {column!r}, only {', '.join(examples[0].keys())}.")


def choose(
    examples: list[dspy.Example],
    program: dspy.Module | None = None,
    *,
    limit: int | None = None,
    sample_seed: int = 0,
    group: str | None = None,
    eyes_off: bool | None = None,
    final: bool = False,
) -> Sample:
    benchmarks = sorted({example.get(BENCHMARK_FIELD) for example in examples} - {None})
    splits = bool(benchmarks or final) if eyes_off is None else eyes_off
    contents = [digest(dict(example.items())) for example in examples]
    groups: Sequence[tuple[str | None, frozenset[str]]] = [(None, frozenset())] * len(examples)
    if group:
        require_column(examples, group)
        groups = groups_of(examples, pools_in(program) if program else [], group)
    items = _items(examples, contents, groups, splits)
    if limit is not None:
        require_count("limit", limit, 1, 10**9)
        # The sample is a prefix of one seeded order, so the final run adds eyes-off questions at the same rate.
        ordered = sorted(items, key=lambda item: digest(sample_seed, item.id))
        in_sight = [place for place, item in enumerate(ordered) if item.part != EYES_OFF]
        sampled = {item.id for item in (ordered[: in_sight[limit - 1] + 1] if limit < len(in_sight) else ordered)}
        items = [item for item in items if item.id in sampled]
    scored = [item for item in items if final or item.part != EYES_OFF]
    if not scored:
        raise ValueError("Every question is in the eyes-off part: pass final=True.")
    settings = {
        "benchmark": ", ".join(benchmarks) or None,
        "data_hash": digest(sorted(contents)),
        "limit": limit,
        "sample_seed": sample_seed if limit else None,
        "group": group,
        "eyes_off": splits,
    }
    return Sample(scored, len(items) - len(scored), settings)


def _items(
    examples: list[dspy.Example], contents: list[str], groups: Sequence[tuple[str | None, frozenset[str]]], splits: bool
) -> list[Item]:
    inputs = [inputs_of(example) for example in examples]
    for number, question in enumerate(inputs, 1):
        with located(f"Question {number}"):
            check_question(question)
    # Copies of a question are numbered by their contents, so an id doesn't depend on the order of the file.
    seen: Counter[str] = Counter()
    ids = {}
    for place in sorted(range(len(examples)), key=contents.__getitem__):
        key = digest({name: value for name, value in inputs[place].items() if not is_blank(value)})[:16]
        seen[key] += 1
        ids[place] = key if seen[key] == 1 else f"{key}-{seen[key]}"
    return [
        Item(
            ids[place],
            example,
            inputs[place],
            (EYES_OFF if is_eyes_off(inputs[place]) else EYES_ON) if splits else None,
            *groups[place],
        )
        for place, example in enumerate(examples)
    ]


def groups_of(
    examples: list[dspy.Example], pools: Sequence[Pool], column: str
) -> list[tuple[str | None, frozenset[str]]]:
    """Each example's group, and the stem keys of its members among the examples and in the pools."""
    own, is_benchmark = {stem_key(inputs_of(example)) for example in examples}, BENCHMARK_FIELD in examples[0]
    for pool in pools:
        others = [entry for entry in pool.entries if entry.status != "removed" and stem_key(entry.inputs) not in own]
        # A few demos added by hand say nothing of the columns of the rest.
        compiled = [entry for entry in others if entry.source != "user"] or others
        columns = {fold(name) for entry in compiled for name in pool.examples.get(entry.id, ())}
        is_known = fold(column) in columns or (BENCHMARK_FIELD in columns and not is_benchmark)
        if others and not (is_known and all(entry.id in pool.examples for entry in others)):
            raise ValueError(
                f"The pool's questions have no column {column!r}, so a question's siblings can't be hidden from it. "
                "Compile from a training file that has the column, with --train: a saved program keeps no columns."
            )
    members, names = defaultdict(set), dict[Hashable, str]()
    everyone = [*examples, *(example for pool in pools for example in pool.examples.values())]
    values = [next((example[name] for name in example if fold(name) == fold(column)), None) for example in everyone]
    keys = [None if is_blank(value) else canonical(value) for value in values]
    for key, value, example in zip(keys, values, everyone, strict=True):
        if key is not None:
            members[key].add(stem_key(inputs_of(example)))
            names[key] = min(names.get(key, text := as_text(value).strip()), text)
    stems = {key: frozenset(group) for key, group in members.items()}
    return [(names.get(key), stems.get(key, frozenset())) for key in keys[: len(examples)]]


def validation_sample(valset: Any, program: dspy.Module, *, skip_pooled: bool = False) -> Sample:
    """A near copy is treated as a copy is."""
    sample = choose(as_examples(valset, program), eyes_off=False)
    items = list({copy_key(item.inputs): item for item in sample.items}.values())
    asked = [item.inputs for item in items]
    pooled = [entry.inputs for knn in find(program, KNNDemos).values() for entry in knn.pool.entries]
    stems = set(map(stem_key, pooled))
    leaked = {place for place, item in enumerate(items) if stem_key(item.inputs) in stems}
    leaked |= {place for place, _ in near_copies(asked, pooled)}
    if leaked and (not skip_pooled or len(leaked) == len(items)):
        raise ValueError(
            f"{len(leaked):,} validation questions are in the pool or have a near copy there, such as "
            f"{shorten(headline(items[min(leaked)].inputs))!r}. Use others, or leave them out with skip_pooled=True."
        )
    repeated = {later for first, later in near_copies(asked, asked) if first < later}
    return sample._replace(
        items=[item for place, item in enumerate(items) if place not in leaked and place not in repeated]
    )


def sources_of(examples: Iterable[dspy.Example]) -> str:
    """The names of the files or benchmarks that they came from."""
    sources = {example.get(BENCHMARK_FIELD) or example.get(SOURCE_FIELD) for example in examples}
    return ", ".join(sorted(sources - {None}))

"""`load_questions`: a file, a benchmark or a table as DSPy examples."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import dspy

from medprompt_dspy.answers.identity import copy_key
from medprompt_dspy.errors import QuestionFileError, located
from medprompt_dspy.questions.benchmarks import BENCHMARKS, SPLITS, benchmark_named, read_split
from medprompt_dspy.questions.columns import ROLES, Columns, is_blank
from medprompt_dspy.questions.keys import KEY_FORMATS, KeyFormat
from medprompt_dspy.questions.records import SourceRow, from_table
from medprompt_dspy.questions.rows import Draft, Labels, Problems, Reading, read_drafts, read_labels
from medprompt_dspy.questions.tables import read_rows, read_table
from medprompt_dspy.support.limits import require_one_of
from medprompt_dspy.support.text import printable

# DSPy hides fields whose names start with `dspy_`.
ROW_FIELD = "dspy_row"
"""An example's row, as errors number it."""
SOURCE_FIELD = "dspy_source"
"""An example's file, without its folders, or its benchmark and split."""
BENCHMARK_FIELD = "dspy_benchmark"
"""Marks a benchmark's test questions, so that the eyes-off split survives slicing."""

_OWN_FIELDS = ("question", "options", "answer", "context", ROW_FIELD, SOURCE_FIELD)
_ROLE_WORDS = {
    "question": "the question",
    "context": "the context",
    "images": "the pictures",
    "options": "the options",
    "distractors": "the wrong options",
    "answer": "the key",
}
_KIND_NOTES = {
    "distractors": "the right answer is put among the wrong ones in a seeded order",
    "yes/no/maybe": "the options are yes, no and maybe",
    "in the question": "the options are those that each question lists",
    "open": "there are no options",
}

_SAMPLES = Path(__file__).with_name("samples.jsonl")
_PROBLEMS_SHOWN = 5

logger = logging.getLogger(__name__)


class Questions(list[dspy.Example]):
    """A list of examples that says how they were read.

    Attributes:
        columns: For each role, the columns that were taken for it.
        layout: The same as one sentence, which also names the columns that no model sees.
        skipped: The rows that `skip_invalid` left out, and why.
        origin: The files or hub splits behind a benchmark.
        cells: With `keys=False`, each row as it was written, by its number.
    """

    def __init__(self, examples: Iterable[dspy.Example] = (), skipped: Iterable[str] = ()) -> None:
        super().__init__(examples)
        self.skipped = list(skipped)
        self.columns: dict[str, list[str]] = {}
        self.layout = ""
        self.origin = ""
        self.cells: dict[int, dict[str, Any]] = {}


def load_questions(
    source: Any,
    *,
    split: str = "test",
    data_dir: str | os.PathLike[str] | None = None,
    columns: Columns | None = None,
    key_format: KeyFormat | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    keys: bool = True,
    select_all: bool = False,
) -> Questions:
    """Read questions as examples with `question`, `options`, `answer` (a letter), and any `context` and `images`.

    Other columns ride along as metadata that no model sees. The result's `layout` says which column was taken for what.
    A file's other rows settle whether a numbered key counts from 0 or 1. Several key columns must agree, and several
    context columns are joined in order.

    Args:
        source: A CSV, TSV, Excel, JSON, JSON Lines, Parquet or Aiken file; a benchmark's name; "samples" for the
            bundled model-written questions; a `datasets.Dataset`; a DataFrame; or a list of dicts.
        split: Of a benchmark or the samples: "test", "train" for the pool, or "validation". A file is read whole.
        data_dir: Read a benchmark from its official files here, not from the hub.
        columns: A column, or a list of them, for the roles "question", "options", "answer", "context", "images" and
            "distractors". An empty list says that there is none. A long column whose name isn't known is an error
            until "context" is given. For a bank without options, name the question and
            the answer: its examples have no `options`, and their `answer` is a text.
        key_format: "letter", "text", "0-based" or "1-based", where the file doesn't settle it.
        sheet: The sheet of a workbook.
        encoding: Of a text file. By default it is detected.
        skip_invalid: Leave out invalid rows, and list them in the log and in the result's `skipped`.
        keys: Set to False to ignore the keys, as when only some rows have one.
        select_all: Allow keys with several answers. Every `answer` is then a sorted list of letters.

    Example:
        >>> train = mp.load_questions("bank.xlsx", columns={"question": "Stem", "answer": "Solution"})
        >>> test = mp.load_questions("medqa")
    """
    require_one_of("split", split, SPLITS)
    require_one_of("key_format", key_format, (None, *KEY_FORMATS))
    for role in columns or ():
        require_one_of("A role in columns", role, ROLES)
    is_path = isinstance(source, str | os.PathLike)
    if is_path and not Path(source).is_file():
        if name := benchmark_named(source):
            return _benchmark(name, split, None if data_dir is None else Path(data_dir), select_all)
        if source == "samples":
            return _samples(split, select_all)
        raise FileNotFoundError(f"{source} is neither a file nor a benchmark ({', '.join(BENCHMARKS)}).")
    where = str(source) if is_path else f"The {type(source).__name__}"
    with located(where, QuestionFileError):
        if is_path:
            path = Path(source)
            rows, name, folder = read_rows(path, columns, sheet, encoding), path.name, path.parent
        else:
            rows, name, folder = from_table(source), type(source).__name__, None
        reading = Reading(name, columns, key_format, keys, select_all, folder)
        questions = _checked(_to_examples(rows, reading), skip_invalid)
    for problem in questions.skipped:
        logger.warning("%s", printable(f"{where}: left out {problem}."))
    return questions


def load_table(source: Any, inputs: list[str]) -> list[dict[str, Any]]:
    """The rows of a file or a table that needn't hold questions. Its header is a row that names an input."""
    is_path = isinstance(source, str | os.PathLike)
    if is_path and not Path(source).is_file():
        raise FileNotFoundError(f"{source} isn't a file.")
    with located(str(source) if is_path else f"The {type(source).__name__}", QuestionFileError):
        rows = read_table(Path(source), inputs) if is_path else from_table(source)
        if broken := next((row for row in rows if row.problem), None):
            raise QuestionFileError(f"row {broken.number}: {broken.problem}.")
    return [row.every_cell for row in rows]


def _checked(questions: Questions, skip_invalid: bool) -> Questions:
    if questions.skipped and not (skip_invalid and questions):
        message = "; ".join(questions.skipped[:_PROBLEMS_SHOWN])
        if (more := len(questions.skipped) - _PROBLEMS_SHOWN) > 0:
            message += f"; and {more:,} more"
        if questions:
            message += ". Fix the file, or leave such rows out with --skip-invalid (skip_invalid=True)"
        raise QuestionFileError(f"{message}.")
    if not questions:
        raise QuestionFileError("it holds no questions.")
    return questions


def _samples(split: str, select_all: bool) -> Questions:
    rows = [row for row in read_rows(_SAMPLES, None, None) if row.cells["split"] == split]
    if not rows:
        raise QuestionFileError(f"samples: it has no {split} split.")
    return _to_examples(rows, Reading(f"samples ({split})", select_all=select_all))


def _benchmark(name: str, split: str, data_dir: Path | None, select_all: bool) -> Questions:
    """A split without any copy of a question in the splits before it: test, then the pool, then validation."""
    questions = _whole_split(name, split, data_dir, select_all)
    if split == "test":
        for example in questions:
            example[BENCHMARK_FIELD] = name
        return questions
    earlier = [_whole_split(name, before, data_dir, select_all) for before in SPLITS[: SPLITS.index(split)]]
    taken = {copy_key(example.inputs()) for examples in earlier for example in examples}
    questions[:] = [example for example in questions if copy_key(example.inputs()) not in taken]
    if split == "validation" and not questions:
        raise QuestionFileError(
            f"{name}: it has no validation split here, because {questions.origin} serves as the pool while the "
            "train file is missing."
        )
    return questions


def _whole_split(name: str, split: str, data_dir: Path | None, select_all: bool) -> Questions:
    with located(name, QuestionFileError):
        rows, key_format, origin = read_split(name, split, data_dir)
        columns = BENCHMARKS[name].columns
        reading = Reading(f"{name} ({split})", columns, key_format, select_all=select_all, is_known=True)
        # A pool can spare a broken row, but a scored set can't lose one unnoticed.
        questions = _checked(_to_examples(rows, reading), skip_invalid=split == "train")
    questions.origin = origin
    return questions


def _to_examples(rows: list[SourceRow], reading: Reading) -> Questions:
    """The valid rows as examples, with the others in `skipped`."""
    problems = Problems()
    drafts = read_drafts(
        [row for row in rows if row.problem or not all(map(is_blank, row.cells.values()))], reading, problems
    )
    labels = read_labels(drafts, reading, problems) if reading.keys else None
    kept = [draft for draft in drafts if draft.row.number not in problems]
    examples = (_example(draft, labels, reading.source) for draft in kept)
    questions = Questions(examples, (problems[number] for number in sorted(problems)))
    if not reading.keys:
        questions.cells = {draft.row.number: draft.row.every_cell for draft in kept}
    if kept:
        questions.columns = _columns_taken(kept, labels)
        questions.layout = _describe(questions.columns, _notes(kept, labels), _unseen(rows, questions.columns))
    return questions


def _example(draft: Draft, labels: Labels | None, source: str) -> dspy.Example:
    row, layout, inputs, _ = draft
    used = {*_OWN_FIELDS, layout.question, *layout.options, *layout.distractors, *layout.images}
    if labels or layout.distractors:
        used.update(layout.keys)
    if layout.images:
        used.add("images")
    metadata = {name: cell for name, cell in row.cells.items() if name not in used}
    label = labels.fields[row.number] if labels else {}
    fields = {**inputs, **label, **metadata, ROW_FIELD: row.number, SOURCE_FIELD: source}
    return dspy.Example(fields).with_inputs(*inputs)


def _columns_taken(drafts: list[Draft], labels: Labels | None) -> dict[str, list[str]]:
    layouts = list({id(draft.layout): draft.layout for draft in drafts}.values())
    right_answers = [name for layout in layouts if layout.distractors for name in layout.keys]
    roles = {
        "question": [layout.question for layout in layouts],
        "options": [name for layout in layouts for name in layout.options],
        "distractors": [name for layout in layouts for name in layout.distractors],
        "answer": [*(labels.columns if labels else ()), *right_answers],
        "context": [name for layout in layouts for name in layout.context],
        "images": [name for layout in layouts for name in layout.images],
    }
    return {role: list(dict.fromkeys(names)) for role, names in roles.items() if names}


def _notes(drafts: list[Draft], labels: Labels | None) -> list[str]:
    kinds = {draft.layout.kind for draft in drafts}
    notes = [note for kind, note in _KIND_NOTES.items() if kind in kinds]
    if labels is None:
        notes.append("no keys were read")
    elif not labels.columns:
        notes.append("the key is the option marked as correct")
    elif any("solution" in fields for fields in labels.fields.values()):
        notes.append("the key is the number after '####'")
    return notes


def _unseen(rows: list[SourceRow], columns: dict[str, list[str]]) -> list[str]:
    taken = {name for names in columns.values() for name in names}
    named = [repr(name) for name in dict.fromkeys(name for row in rows for name in row.cells) if name not in taken]
    return named + [f"the unnamed column {place}" for place in sorted({at for row in rows for at in row.unnamed})]


def _describe(columns: dict[str, list[str]], notes: list[str], unseen: list[str]) -> str:
    roles = [
        f"{words} from {_listed(map(repr, columns[role]))}" for role, words in _ROLE_WORDS.items() if role in columns
    ]
    clauses = [f"Read {', '.join(roles)}", *notes]
    if unseen:
        clauses.append(f"no model sees {_listed(unseen, 'or')}")
    return "; ".join(clauses) + "."


def _listed(names: Iterable[str], word: str = "and") -> str:
    *others, last = names
    return f"{', '.join(others)} {word} {last}" if others else last

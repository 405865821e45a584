"""`load_questions`: a file, a benchmark or a table as DSPy examples."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from medprompt_dspy.choices.identity import copy_key
from medprompt_dspy.questions.benchmarks import BENCHMARKS, benchmark_named, benchmark_rows
from medprompt_dspy.questions.columns import ROLES, Columns
from medprompt_dspy.questions.errors import QuestionFileError
from medprompt_dspy.questions.keys import KEY_FORMATS, KeyFormat
from medprompt_dspy.questions.rows import Questions, to_examples
from medprompt_dspy.questions.tables import Row, from_records, read_rows
from medprompt_dspy.support.limits import require_one_of
from medprompt_dspy.support.text import printable

BENCHMARK_FIELD = "dspy_benchmark"
"""Marks a benchmark's test questions, so that the eyes-off split survives slicing. DSPy hides `dspy_` fields."""
SAMPLES = Path(__file__).with_name("samples.jsonl")
_PROBLEMS_SHOWN = 5

logger = logging.getLogger(__name__)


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
) -> Questions:
    """Read multiple-choice questions as examples with `question`, `options`, `answer` (a letter) and any `context`.

    Other columns ride along as metadata that no model sees.

    Args:
        source: A CSV, TSV, Excel, JSON, JSON Lines or Parquet file; a benchmark's name; "samples" for the bundled
            model-written questions; a `datasets.Dataset`; a DataFrame; or a list of dicts.
        split: Of a benchmark or the samples: "test", or "train" for the pool.
        data_dir: Read a benchmark from its official files here, not from the hub.
        columns: Names for the roles "question", "options" (one column or a list), "answer" and "context".
        key_format: "letter", "text", "0-based" or "1-based", where the file doesn't settle it.
        sheet: The sheet of a workbook.
        encoding: Of a text file. By default it is detected.
        skip_invalid: Leave out invalid rows, and list them in the log and in the result's `skipped`.
        keys: Set to False to ignore the keys, as when only some rows have one.

    Example:
        >>> train = mp.load_questions("bank.xlsx", columns={"question": "Stem", "answer": "Solution"})
        >>> test = mp.load_questions("medqa")
    """
    require_one_of("split", split, ("test", "train"))
    require_one_of("key_format", key_format, (None, *KEY_FORMATS))
    for role in columns or ():
        require_one_of("A role in columns", role, ROLES)
    is_path = isinstance(source, str | os.PathLike)
    if is_path and not Path(source).is_file():
        if name := benchmark_named(source):
            return _benchmark(name, split, None if data_dir is None else Path(data_dir))
        if source == "samples":
            return Questions(each for each in load_questions(SAMPLES) if each.split == split)
        raise FileNotFoundError(f"{source} is neither a file nor a benchmark ({', '.join(BENCHMARKS)}).")
    where = str(source) if is_path else f"The {type(source).__name__}"
    with _reading(where):
        rows = read_rows(Path(source), columns, sheet, encoding) if is_path else _table_rows(source)
        questions = _checked(to_examples(rows, columns, key_format, keys), skip_invalid)
    for problem in questions.skipped:
        logger.warning("%s", printable(f"{where}: left out {problem}."))
    return questions


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise QuestionFileError(f"{where}: {error}") from error


def _table_rows(table: Any) -> list[Row]:
    if hasattr(table, "iloc"):
        records = table.convert_dtypes().astype(object).where(table.notna(), None).to_dict("records")
        table = (
            {name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in row.items()} for row in records
        )
    elif isinstance(table, dict):
        raise QuestionFileError(f"it holds several splits ({', '.join(table)}): pass one of them.")
    elif hasattr(table, "features"):
        # A class label is stored as its index, and stands for its name.
        classes = {name: feature.names for name, feature in table.features.items() if hasattr(feature, "names")}
        table = (
            row | {name: names[row[name]] if row[name] >= 0 else None for name, names in classes.items()}
            for row in table
        )
    return from_records(table)


def _checked(questions: Questions, skip_invalid: bool) -> Questions:
    if questions.skipped and not (skip_invalid and questions):
        more = len(questions.skipped) - _PROBLEMS_SHOWN
        listed = "; ".join(questions.skipped[:_PROBLEMS_SHOWN]) + (f"; and {more:,} more" if more > 0 else "")
        advice = " Fix the file, or leave such rows out with --skip-invalid (skip_invalid=True)." * bool(questions)
        raise QuestionFileError(f"{listed}.{advice}")
    if not questions:
        raise QuestionFileError("it holds no questions.")
    return questions


def _benchmark(name: str, split: str, data_dir: Path | None) -> Questions:
    with _reading(name):
        rows, key_format, origin = benchmark_rows(name, split, data_dir)
        # A pool can spare a broken row, but a test set can't lose one unnoticed.
        questions = _checked(to_examples(rows, None, key_format, True), skip_invalid=split == "train")
    questions.origin = origin
    if split == "test":
        for example in questions:
            example[BENCHMARK_FIELD] = name
    else:
        tested = {copy_key(example.inputs()) for example in _benchmark(name, "test", data_dir)}
        questions[:] = [example for example in questions if copy_key(example.inputs()) not in tested]
    return questions

"""Items with no labels: the rows of the user's table, and each distinct set of inputs among them."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

import dspy
import numpy as np

from medprompt_dspy.answers.options import check_question
from medprompt_dspy.answers.signature import inputs_of
from medprompt_dspy.dspy_compat import marks_inputs
from medprompt_dspy.prompts.description import runs_own_code
from medprompt_dspy.questions.columns import is_blank
from medprompt_dspy.questions.load import ROW_FIELD, Questions, load_questions, load_table
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.runs.samples import Item, Sample
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.programs import Wrapper, find, question_in

type _Row = tuple[dict[str, Any], dict[str, Any]]  # Its cells, and the inputs in them.


@dataclass(frozen=True)
class Items:
    """Rows with the same inputs are one item, which is asked about once.

    Attributes:
        rows: Each row's cells, as the user gave them.
        places: Each row's item.
        inputs: Each item's inputs.
        problems: Why an item can't be asked about, for those that can't.
        index: That of the user's DataFrame, if the rows came from one.
    """

    rows: list[dict[str, Any]]
    places: np.ndarray
    inputs: list[dict[str, Any]]
    problems: dict[int, Exception]
    data_hash: str
    index: Any

    @classmethod
    def read(cls, source: Any, program: dspy.Module) -> Self:
        if not isinstance(program, dspy.Module):
            raise TypeError(f"The program must be a dspy.Module, not {type(program).__name__}.")
        index = None
        if hasattr(source, "iloc"):
            # A named index is a column too, so that a file keeps it.
            index = source.index.set_names([None] * source.index.nlevels)
            names = [name for name in source.index.names if name and name not in getattr(source, "columns", ())]
            source = source.tolist() if source.ndim == 1 else source.reset_index(names) if names else source
        rows, places, distinct, problems = [], [], list[dict[str, Any]](), dict[int, Exception]()
        place_of, everything = dict[str, int](), sha256()
        searches = [] if runs_own_code(program) else [knn for knn in find(program, KNNDemos).values() if knn.k]
        for cells, inputs in _rows_in(source, program):
            everything.update((key := digest(inputs)).encode())
            if key not in place_of:
                place_of[key] = len(distinct)
                try:
                    inputs = _checked(inputs, program, searches)
                except (ValueError, TypeError) as problem:
                    problems[len(distinct)] = problem.with_traceback(None)
                distinct.append(cells if inputs == cells else inputs)
            rows.append(cells)
            places.append(place_of[key])
        if not rows:
            raise ValueError("There are no items.")
        if len(problems) == len(distinct):
            raise problems[0]
        return cls(rows, np.array(places), distinct, problems, everything.hexdigest()[:32], index)

    @property
    def copies(self) -> np.ndarray:
        """Each item's number of rows."""
        return np.bincount(self.places)

    def sample(self, places: Iterable[int]) -> Sample:
        """These items for the runner, each with its place as its id."""
        items = [Item(str(at), dspy.Example(), self.inputs[at], None, None, frozenset()) for at in places]
        return Sample(items, 0, {"benchmark": None, "data_hash": self.data_hash})


def _checked(inputs: dict[str, Any], program: dspy.Module, searches: list[KNNDemos]) -> dict[str, Any]:
    inputs = question_in(program, inputs)
    if all(map(is_blank, inputs.values())):
        raise ValueError(f"There is nothing in its {' or '.join(inputs) or 'inputs'}.")
    check_question(inputs)
    for knn in searches:
        knn.embedding.require_readable([knn.search_text(inputs)])
    return inputs


def _rows_in(source: Any, program: dspy.Module) -> Iterator[_Row]:
    if isinstance(source, Iterator):
        source = list(source)
    if isinstance(source, Mapping) and all(isinstance(column, list) for column in source.values()):
        source = [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
    wanted, is_list = _inputs_of(program), isinstance(source, list | tuple)
    if is_list and all(isinstance(row, dspy.Example) and marks_inputs(row) for row in source):
        as_read = source.cells if isinstance(source, Questions) else {}
        return ((as_read.get(row.get(ROW_FIELD)) or dict(row.items()), inputs_of(row)) for row in source)
    required = [name for name, is_required in wanted.items() if is_required]
    if is_list:
        source = [_as_row(row, required or list(wanted)) for row in source]
    # A bank has many ways to write its options.
    if {"question", "options"} <= wanted.keys() <= {"question", "options", "context", "images"}:
        return _rows_in(load_questions(source, keys=False), program)
    rows = source if is_list else load_table(source, required or list(wanted))
    if rows and (missing := [name for name in required if not any(name in row for row in rows)]):
        raise ValueError(
            f"The program takes {', '.join(wanted)}, and the items have no column {missing[0]!r}, "
            f"only {', '.join(map(repr, rows[0]))}."
        )

    def inputs_in(row: dict[str, Any]) -> dict[str, Any]:
        """A blank cell leaves an input its default."""
        cells = {name: None if is_blank(row.get(name)) else row[name] for name in wanted}
        return {name: cell for name, cell in cells.items() if cell is not None or name in required}

    return ((row, inputs_in(row)) for row in rows)


def _as_row(item: Any, inputs: list[str]) -> dict[str, Any]:
    if isinstance(item, dspy.Example | Mapping):
        return item if type(item) is dict else dict(item.items())
    if len(inputs) != 1:
        raise TypeError(f"The program takes {', '.join(inputs)}, so each item must be a dict of those, not {item!r}.")
    return {inputs[0]: item}


def _inputs_of(program: dspy.Module) -> dict[str, bool]:
    """The name of each input that the program takes, and whether it must be given."""
    while isinstance(program, Wrapper):
        program = program.module[0] if isinstance(program.module, list) else program.module
    # DSPy warns of any look at an instance's `forward`.
    parameters = list(inspect.signature(getattr(type(program), "forward", lambda self: None)).parameters.values())[1:]
    named = [part for part in parameters if part.kind in (part.POSITIONAL_OR_KEYWORD, part.KEYWORD_ONLY)]
    if named and not isinstance(program, dspy.Predict):
        return {part.name: part.default is part.empty for part in named}
    holder = next((part for part in (program, *program.predictors()) if hasattr(part, "signature")), None)
    if holder is None:
        raise ValueError("The program doesn't name its inputs, so pass examples: dspy.Example(...).with_inputs(...).")
    return {name: field.is_required() for name, field in holder.signature.input_fields.items()}

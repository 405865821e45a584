"""What the command must know of a bank or a saved program before it can build the program."""

from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import dspy
from pydantic_core import from_json

from medprompt_dspy.answers.kinds import canonical
from medprompt_dspy.answers.labels import LISTED
from medprompt_dspy.answers.signature import MultipleChoice, SelectAll
from medprompt_dspy.errors import OutputError
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.retrieval.pool import Pool
from medprompt_dspy.support.state import reading_saved_program

# A saved program holds no types, so the description of its answer tells which kind it is.
_NUMBER = "without units"
_SEVERAL = SelectAll.output_fields["answer"].json_schema_extra["desc"]
_MOST_LABELS = 200
_USES_OF_A_LABEL = 3


class Saved(NamedTuple):
    """What must be known of a saved program before it can be loaded."""

    signature: type[dspy.Signature] = MultipleChoice
    models: tuple[str, ...] = ()


def peek(path: Path) -> Saved:
    try:
        state = from_json(path.read_bytes())
        predictor = state["module.module"]
        names, described = predictor["field_names"], predictor["signature"]["fields"][-1]["description"]
        models = tuple(model["name"] for model in state["voting"].get("models") or ())
    except LookupError, TypeError, ValueError, AttributeError:
        return Saved()  # Loading it says what is wrong.
    if "options" in names:
        return Saved(SelectAll if described == _SEVERAL else MultipleChoice, models)
    return Saved(_without_options(described, has_context="context" in names), models)


def pool_to_keep(path: Path, program: Medprompt | None) -> Pool:
    """The pool of a saved program that is about to be replaced, whose edits a new `program` must be able to keep."""
    if not (path.exists() and path.stat().st_size):
        return Pool()
    state = from_json(path.read_bytes())
    if not {"module.module", "module.retrieval"} <= state.keys():
        raise OutputError(f"{path} holds another kind of program than Medprompt. Choose another name, or delete it.")
    with reading_saved_program():
        pool, names = Pool.restore(state["module.retrieval"]["pool"]), state["module.module"]["field_names"]
    if program and list(program.predictor.signature.fields) == names:
        return pool
    if pool.has_edits:
        raise OutputError(f"{path} has edited demos, which this program couldn't keep. Choose another name.")
    return Pool()


def signature_for(examples: Sequence[dspy.Example], *, select_all: bool) -> type[dspy.Signature]:
    """Without options, the keys say whether an answer is a number, one of some labels, or any text."""
    if select_all or not examples or "options" in examples[0]:
        return SelectAll if select_all else MultipleChoice
    keys = [example.answer for example in examples if isinstance(example.get("answer"), str)]
    distinct = {canonical(key): key for key in sorted(set(keys))}
    described = "as short as it can be"
    if keys and all(isinstance(key, Decimal) for key in distinct):
        described = _NUMBER
    elif 1 < len(distinct) <= min(_MOST_LABELS, len(keys) / _USES_OF_A_LABEL):
        described = LISTED + "; ".join(distinct.values())
    return _without_options(described, has_context=any("context" in example for example in examples))


def _without_options(described: str, *, has_context: bool) -> type[dspy.Signature]:
    fields: dict[str, Any] = {"context": (str, dspy.InputField(default=""))} if has_context else {}
    fields["question"] = str, dspy.InputField()
    fields["answer"] = float if described == _NUMBER else str, dspy.OutputField(desc=described)
    is_label = described.startswith(LISTED)
    return dspy.Signature(fields, "Answer with the label that fits best." if is_label else "Answer the question.")

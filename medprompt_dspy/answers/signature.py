"""The multiple-choice signatures, and which fields of a signature or an example play which part."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, get_origin

import dspy

from medprompt_dspy.dspy_compat import marks_inputs

_Test = Callable[[type[dspy.Signature]], bool]
# A ballot tests its signature for every demo, and DSPy sorts out the fields anew each time.
_remembered: Callable[[_Test], _Test] = lru_cache(maxsize=64)  # type: ignore[assignment]


class MultipleChoice(dspy.Signature):
    """Answer the multiple-choice question by choosing the single best option."""

    # The options come last so that a question's ballots share as long a prefix as possible.
    context: str = dspy.InputField(default="", desc="background for the question, if any")
    question: str = dspy.InputField()
    options: list[str] = dspy.InputField(desc="one a line, lettered")
    answer: str = dspy.OutputField(desc="the letter of the best option")


class SelectAll(dspy.Signature):
    """Answer the multiple-choice question by selecting every option that applies."""

    context: str = dspy.InputField(default="", desc="background for the question, if any")
    question: str = dspy.InputField()
    options: list[str] = dspy.InputField(desc="one a line, lettered")
    answer: list[str] = dspy.OutputField(desc="the letters of all the options that apply")


@_remembered
def is_multiple_choice(signature: type[dspy.Signature]) -> bool:
    return "options" in signature.input_fields and "answer" in signature.output_fields


@_remembered
def selects_all(signature: type[dspy.Signature]) -> bool:
    annotation = signature.output_fields["answer"].annotation if is_multiple_choice(signature) else None
    return (get_origin(annotation) or annotation) in (list, set, tuple, frozenset)


def answer_fields(signature: type[dspy.Signature]) -> list[str]:
    return [name for name in signature.output_fields if name != "reasoning"]


def inputs_of(example: Any) -> dict[str, Any]:
    """An example's inputs. A multiple-choice example needn't mark them."""
    if marks_inputs(example):
        return dict(example.inputs().items())
    if "question" in example and "options" in example:
        return {name: example[name] for name in (*MultipleChoice.input_fields, "images") if name in example}
    raise ValueError("An example doesn't say which fields are its inputs: use dspy.Example(...).with_inputs(...).")

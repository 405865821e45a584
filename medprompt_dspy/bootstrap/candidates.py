"""Training examples as pool entries: checked, with copies counted once."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import dspy

from medprompt_dspy.answers.identity import fold, headline
from medprompt_dspy.answers.kinds import canonical, kind_for, kind_in, kind_of
from medprompt_dspy.answers.options import options_in
from medprompt_dspy.answers.signature import answer_fields, inputs_of, is_multiple_choice
from medprompt_dspy.errors import located
from medprompt_dspy.retrieval.pool import Entry, Pool, entry_of, label_of
from medprompt_dspy.support.programs import find, innermost, question_in
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.fields import judged
from medprompt_dspy.voting.shuffle_vote import ShuffleVote


class Candidates(NamedTuple):
    entries: list[Entry]
    examples: dict[str, dspy.Example]
    repeated: int
    conflicting: tuple[str, ...]


def gather(trainset: Iterable[dspy.Example], student: dspy.Module) -> Candidates:
    label_names = {"answer", *(vote.field for vote in find(student, ShuffleVote).values())}
    for predictor in find(student, dspy.Predict).values():
        label_names.update(answer_fields(predictor.signature))
    copies: dict[str, list[tuple[Entry, dspy.Example]]] = {}
    for number, example in enumerate(trainset, 1):
        with located(f"Training example {number}"):
            example = narrowed(example, student)
            entry = entry_of(example, student, label_names)
        copies.setdefault(entry.id, []).append((entry, example))
    if not copies:
        raise ValueError("The training set is empty.")
    agreed = {
        key: same for key, same in copies.items() if len(same) == 1 or len({_key(entry) for entry, _ in same}) == 1
    }
    return Candidates(
        entries=[same[0][0] for same in agreed.values()],
        examples={key: same[0][1] for key, same in agreed.items()},
        repeated=sum(len(same) - 1 for same in agreed.values()),
        conflicting=tuple(
            shorten(headline(entry.inputs)) for key, same in copies.items() if key not in agreed for entry, _ in same
        ),
    )


def require_compiled_on(examples: Iterable[dspy.Example], student: dspy.Module, pools: Iterable[Pool]) -> None:
    wanted = gather(examples, student).examples.keys()
    if any({entry.id for entry in pool.entries} != wanted for pool in pools):
        raise ValueError("The program was compiled on other examples than trainset: pass only one of the two.")


def require_label(student: dspy.Module, example: dspy.Example) -> None:
    """Find out before paying that `correct` has a label to check, where the voted field can be known."""
    if options_in(inputs := inputs_of(example)):
        label, predictor = label_of(example, "answer"), innermost(student)
        is_known = isinstance(predictor, dspy.Predict) and is_multiple_choice(predictor.signature)
        (kind_for(predictor.signature, inputs) if is_known else kind_in(student, inputs, label)).key(label)
    elif isinstance(predictor := innermost(student), dspy.Predict):
        named = (vote.field for vote in find(student, ShuffleVote).values())
        label_of(example, judged(predictor.signature.output_fields, next(named, None)).field)


def key_of(entry: Entry) -> list[str]:
    """The texts of a multiple-choice entry's right options."""
    return meanings(entry.inputs, entry.labels["answer"])


def meanings(inputs: dict[str, Any], answer: Any) -> list[str]:
    texts = kind_of(inputs, answer).meaning(answer)
    return sorted(texts) if isinstance(texts, list) else [texts]


def _key(entry: Entry) -> Any:
    return frozenset(map(fold, key_of(entry))) if options_in(entry.inputs) else canonical(entry.labels)


def example_of(entry: Entry) -> dspy.Example:
    return dspy.Example({**entry.inputs, **entry.labels}).with_inputs(*entry.inputs)


def narrowed(example: dspy.Example, program: dspy.Module) -> dspy.Example:
    """The example with only the inputs that reach the model marked as inputs, so that an id can't disguise a copy."""
    inputs = inputs_of(example)
    used = question_in(program, inputs)
    if len(used) == len(inputs):
        return example
    warnings.warn(f"The signature ignores the inputs {sorted(inputs.keys() - used.keys())}.", stacklevel=1)
    return example.with_inputs(*used)

"""Training examples as pool entries: checked, with copies counted once."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import dspy

from medprompt_dspy.choices.identity import copy_key, fold, headline
from medprompt_dspy.choices.letters import LETTERS, POSITIONS, check_question, label_position, options_in
from medprompt_dspy.choices.orders import Orders
from medprompt_dspy.choices.signature import answer_fields, inputs_of
from medprompt_dspy.choices.values import canonical
from medprompt_dspy.lm.predictor import Reasoner
from medprompt_dspy.metric import label_of
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.retrieval.pool import Entry
from medprompt_dspy.support.digests import jsonable
from medprompt_dspy.support.module import find, innermost
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.shuffle_vote import ShuffleVote


class Candidates(NamedTuple):
    entries: list[Entry]
    examples: dict[str, dspy.Example]
    repeated: int
    conflicting: tuple[str, ...]


def gather(trainset: Iterable[dspy.Example], student: dspy.Module) -> Candidates:
    """Only inputs and labels enter an entry, so no model and no saved file sees an example's other columns."""
    label_names = {"answer", *(vote.voting.field for vote in find(student, ShuffleVote).values())}
    for predictor in find(student, dspy.Predict).values():
        label_names.update(answer_fields(predictor.signature))
    copies: dict[str, list[tuple[Entry, dspy.Example]]] = {}
    for number, example in enumerate(trainset, 1):
        try:
            inputs = inputs_of(example)
            check_question(inputs)
            labels = {name: example[name] for name in example if name in label_names and name not in inputs}
            if options := options_in(inputs):
                labels["answer"] = LETTERS[label_position(label_of(example, "answer"), options)]
        except ValueError as error:
            raise ValueError(f"Training example {number}: {error}") from error
        entry = Entry(copy_key(inputs), jsonable(inputs), jsonable(labels))
        copies.setdefault(entry.id, []).append((entry, example))
    if not copies:
        raise ValueError("The training set is empty.")
    agreed = {key: same for key, same in copies.items() if len(same) == 1 or len({_key(each) for each, _ in same}) == 1}
    return Candidates(
        entries=[same[0][0] for same in agreed.values()],
        examples={key: same[0][1] for key, same in agreed.items()},
        repeated=sum(len(same) - 1 for same in agreed.values()),
        conflicting=tuple(
            shorten(headline(entry.inputs)) for key, same in copies.items() if key not in agreed for entry, _ in same
        ),
    )


def answer_text(entry: Entry) -> str:
    return entry.inputs["options"][POSITIONS[entry.labels["answer"]]]


def _key(entry: Entry) -> Any:
    return fold(answer_text(entry)) if options_in(entry.inputs) else canonical(entry.labels)


def example_of(entry: Entry) -> dspy.Example:
    return dspy.Example({**entry.inputs, **entry.labels}).with_inputs(*entry.inputs)


def needs_no_model(knn: KNNDemos, entry: Entry) -> bool:
    """Whether the label is all that a demo would hold, so that there is nothing for a model to write."""
    predictor = innermost(knn)
    if not isinstance(predictor, dspy.Predict):
        return False
    signature = predictor.signature
    required = {name for name, field in signature.input_fields.items() if field.is_required()}
    if isinstance(predictor, Reasoner) and not predictor.reasoning:
        return required <= entry.inputs.keys() and not entry.labels.keys().isdisjoint(signature.output_fields)
    return required <= entry.inputs.keys() and signature.output_fields.keys() <= entry.labels.keys()


def labelled(entry: Entry, slot: str, names: list[str], seed: int) -> Entry:
    """The entry with the example itself as its demo."""
    values = {**entry.inputs, **entry.labels}
    if options := options_in(entry.inputs):
        order = Orders(options, f"{seed}:{entry.id}", first_as_given=False)[0]
        values |= {"options": [options[i] for i in order], "answer": LETTERS[order.index(POSITIONS[values["answer"]])]}
    demo = {name: values[name] for name in names if name in values}
    if demo.keys().isdisjoint(entry.labels):
        raise ValueError(f"The training example {shorten(headline(entry.inputs))!r} has no label.")
    return replace(entry, status="kept", demos={slot: demo})

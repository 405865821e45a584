"""`predict`: a program's answers to items that have no labels."""

from dataclasses import dataclass
from typing import Any

import dspy

from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.runs.jobs import Answer, Job
from medprompt_dspy.runs.runner import complete
from medprompt_dspy.runs.samples import as_examples, choose


@dataclass(frozen=True)
class Predictions:
    """Each item's prediction, or else its error, in the items' order."""

    outcomes: list[Any]
    spent: Usage


def predict(
    program: dspy.Module,
    items: Any,
    *,
    num_threads: int = 8,
    max_cost: float | None = None,
    batch: bool = False,
    progress: bool = True,
) -> Predictions:
    """Run `program` on each item, with the run settings of `evaluate`."""
    outcomes: dict[str, Any] = {}

    def keep(answer: Answer) -> None:
        outcomes[answer.record.id] = answer.error or answer.prediction

    job = Job(program, choose(as_examples(items, program), eyes_off=False), label="Answering", watch=keep)
    with paid_run(num_threads, max_cost, batch, progress) as run:
        (finished,) = complete([job], run)
    return Predictions([outcomes[record.id] for record in finished.records], run.spent)

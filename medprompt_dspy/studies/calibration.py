"""`calibrate`: teach a program when not to answer."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dspy
from pydantic_core import from_json

from medprompt_dspy.answers.identity import headline
from medprompt_dspy.calls.context import ARCHIVE
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.calls.replies import Archive
from medprompt_dspy.errors import CalibrationError
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.prompts.description import is_described
from medprompt_dspy.runs.jobs import Job
from medprompt_dspy.runs.records import Record
from medprompt_dspy.runs.runner import complete
from medprompt_dspy.runs.samples import validation_sample
from medprompt_dspy.support.programs import copy_of
from medprompt_dspy.support.text import shorten
from medprompt_dspy.voting.calibration import Calibration, conditions_of, replayed
from medprompt_dspy.voting.shuffle_vote import ShuffleVote


def calibrate[M: ShuffleVote](
    program: M,
    valset: Any,
    *,
    max_error: float = 0.05,
    probability: float = 0.95,
    skip_pooled: bool = False,
    metric: Metric | None = None,
    num_threads: int = 8,
    max_cost: float | None = None,
    batch: bool = False,
    progress: bool = True,
) -> M:
    """Return a copy of `program` whose predictions have a `confidence` and an `abstained` flag.

    With the given probability, the error among answered questions like those of `valset` is under `max_error`. If
    that is out of reach, it warns, and `calibration.max_error` is the lowest error that can be promised.

    Args:
        program: A `Medprompt`, or a `ShuffleVote` around any program.
        valset: Labelled questions that aren't in the pool. Copies and near copies count once, and a question that
            fails or is refused is left out, with a warning.
        skip_pooled: Leave out those that are in the pool, or have a near copy there, instead of refusing them.
        metric, num_threads, max_cost, batch, progress: As in `evaluate`. A score under 1 counts as an error.

    Example:
        >>> careful = mp.calibrate(program, valset, max_error=0.05)
        >>> print(careful.calibration)
    """
    if not (0 < max_error < 1 and 0 < probability < 1):
        raise ValueError(f"max_error and probability must be between 0 and 1, not {max_error} and {probability}.")
    if not isinstance(program, ShuffleVote):
        raise ValueError("calibrate needs a Medprompt or a ShuffleVote: put the vote around the whole program.")
    calibrated = copy_of(program)
    calibrated.calibration = None
    sample, replies = validation_sample(valset, program, skip_pooled=skip_pooled), dict[str, bytes]()
    keeps = {} if is_described(program) else ARCHIVE.to(Archive(replies))
    with paid_run(num_threads, max_cost, batch, progress) as run, dspy.context(**keeps):
        ((_, records, *_),) = complete([Job(calibrated, sample, metric or correct, label="Calibrating")], run)
    if lost := [record for record in records if record.error or record.refused]:
        cause = lost[0].error or "the provider refused it"
        message = (
            f"{len(lost):,} validation questions got no reply, such as {shorten(headline(lost[0].inputs))!r}: {cause}"
        )
        # A refused question is never answered, so it is no part of the promise. Many errors could bias it.
        if sum(bool(record.error) for record in lost) > max(1, len(records) // 20):
            raise CalibrationError(f"{message} Run it again.")
        warnings.warn(message, stacklevel=2)
    voted = [(record.margin, record.score >= 1) for record in records if record.margin is not None]
    if not voted:
        raise CalibrationError("No validation question was answered by a single vote.")
    margins, right = zip(*voted, strict=True)
    fitted = Calibration.fit(
        margins,
        right,
        max_error=max_error,
        probability=probability,
        conditions=conditions_of(calibrated),
        graded=program.soft or bool(program.weights),
    )
    if fitted.max_error > max_error:
        warnings.warn(str(fitted), stacklevel=2)
    calibrated.calibration = replace(fitted, witness=_witness(calibrated, records, replies) if keeps else None)
    return calibrated


def _witness(program: ShuffleVote, records: list[Record], stored: dict[str, bytes]) -> dict[str, Any] | None:
    """A question with its replies, by which a later change to the user's own code shows."""
    replies = {key: from_json(reply) for key, reply in stored.items()}
    for record in [record for record in records if record.had_every_reply and record.margin is not None][:3]:
        # The user's code may fail on inputs that have been through JSON.
        with suppress(Exception):
            if witness := replayed(program, {"inputs": record.inputs, "seed": program.seed, "replies": replies}):
                return witness
    warnings.warn(
        "The program's requests can't be repeated from its stored inputs, so a change to its code won't be noticed.",
        stacklevel=3,
    )
    return None

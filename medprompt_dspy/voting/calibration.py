"""Turning a vote's margin into a confidence, and knowing whether that still holds."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import dspy
import numpy as np
from pydantic_core import to_json

from medprompt_dspy.calls.context import ARCHIVE, HIDDEN, ROLLOUT, RUN, UNOBSERVED, Rollout, Transcript
from medprompt_dspy.calls.gateway import through_gateway
from medprompt_dspy.calls.models import describe_model, describe_switch
from medprompt_dspy.calls.replies import Archive, NewRequest
from medprompt_dspy.errors import CalibrationError
from medprompt_dspy.prompts.description import describe, describe_models
from medprompt_dspy.support.digests import digest

# Fixed before any data is seen, each with its share of the chance of failing. The bounds then hold together, so the
# best of them may be picked afterwards. The unanimous votes are the fewest and the likeliest to pass, so they get most.
_THRESHOLDS = {1.0: 0.5, 0.75: 0.125, 0.5: 0.125, 0.25: 0.125, 0.0: 0.125}
_GRADED_STEPS, _GRADED_STARTS = 50, 5
# In the first edition a tie always went to the answer voted first, any ballot could end a soft vote by its lead,
# labels had no probabilities, and one output was voted on whole.
_RULES = 2


@dataclass(frozen=True)
class Calibration:
    """With probability `probability`, the error among answered questions is under `max_error`.

    Attributes:
        max_error: What is promised: `requested_error`, or the lowest error that could be if that was out of reach.
        threshold: Votes with a smaller margin abstain.
        coverage: The share of the validation questions that were answered.
        margins, confidences: The fitted chance of being right at each margin seen.
        conditions: The part of the program's description that must not change.
        witness: Where the program has code of the user's own, one validation question and the replies to it.
        rules: The edition of the rules of voting that it was measured under, which its vote goes on following.
    """

    max_error: float
    requested_error: float
    probability: float
    threshold: float
    coverage: float
    questions: int
    margins: list[float]
    confidences: list[float]
    conditions: dict[str, Any]
    witness: dict[str, Any] | None = field(default=None, repr=False)
    rules: int = field(default=1, repr=False)

    @classmethod
    def fit(
        cls,
        margins: Sequence[float],
        right: Sequence[bool],
        *,
        max_error: float,
        probability: float,
        conditions: dict[str, Any],
        graded: bool = False,
    ) -> Self:
        """`graded` margins, as soft or weighted votes give, take their thresholds from their own quantiles."""
        from scipy.optimize import isotonic_regression
        from scipy.special import betaincinv

        scores, wrong = np.asarray(margins), ~np.asarray(right, dtype=bool)
        deciles = np.quantile(scores, np.arange(1, 10) / 10, method="higher").tolist()
        bounds, carried = {}, 0.0
        for threshold, own_share in (_graded_thresholds(scores) if graded else _THRESHOLDS).items():
            share = own_share + carried
            answered, errors = (scores >= threshold).sum(), wrong[scores >= threshold].sum()
            # The Clopper-Pearson upper limit.
            level = 1 - share * (1 - probability)
            bounds[threshold] = float(betaincinv(errors + 1, answered - errors, level)) if errors < answered else 1.0
            # A threshold that meets the goal hands its share on to the next, as in Wiens's fallback procedure.
            carried = share if graded and bounds[threshold] <= max_error else 0.0
        promised = max(max_error, min(bounds.values()))
        threshold = min(margin for margin, bound in bounds.items() if bound <= promised)
        _, which, sizes = np.unique(
            np.digitize(scores, deciles) if graded else scores, return_inverse=True, return_counts=True
        )
        seen = np.bincount(which, scores) / sizes
        # One imagined success and one failure keep a few lucky answers from reading as certainty.
        rates = (np.bincount(which, ~wrong) + 1) / (sizes + 2)
        return cls(
            max_error=promised,
            requested_error=max_error,
            probability=probability,
            threshold=threshold,
            coverage=float((scores >= threshold).mean()),
            questions=len(scores),
            margins=seen.tolist(),
            confidences=isotonic_regression(rates, weights=sizes).x.tolist(),
            conditions=conditions,
            rules=_RULES,
        )

    def judge(self, margin: float) -> tuple[float, bool]:
        """The confidence of a vote with this margin, and whether it abstains."""
        return float(np.interp(margin, self.margins, self.confidences)), margin < self.threshold

    def __str__(self) -> str:
        short = f" ({self.requested_error:.1%} was out of reach)" if self.max_error > self.requested_error else ""
        return (
            f"With probability {self.probability:.0%}, the error among answered questions is under "
            f"{self.max_error:.1%}{short}. It answered {self.coverage:.0%} of {self.questions:,} validation questions."
        )


def _graded_thresholds(margins: np.ndarray) -> dict[float, float]:
    """Fine steps, strictest first, of which only a few have a share of their own. No label plays a part."""
    steps = np.quantile(margins, np.arange(_GRADED_STEPS - 1, 0, -1) / _GRADED_STEPS, method="higher").tolist()
    shares = dict.fromkeys([*steps, 0.0], 0.0)
    for threshold in [0.0, *reversed(steps)][:: _GRADED_STEPS // _GRADED_STARTS]:
        shares[threshold] += 1 / _GRADED_STARTS
    return shares


def conditions_of(vote: dspy.Module) -> dict[str, Any]:
    described = describe(vote)
    rule = {
        name: value for name, value in described["voting"][0].items() if name not in ("prefer", "seed", "calibration")
    }
    return {
        "model": digest(describe_models(vote, to_hash=True)),
        "pool": [demos["pool_hash"] for demos in described["demos"]],
        "instructions": described["prompts"],
        "k": [demos["k"] for demos in described["demos"]],
        "stop rule": rule,
    }


def plan_digest(vote: dspy.Module) -> str:
    """Of what a tuning's figures rest on. A model may move to another server, but sending every ballot costs more."""
    models = [describe_model(lm) | describe_switch(lm) for lm in vote.models]
    return digest(conditions_of(vote) | {"model": models, "prefer": vote.prefer})[:16]


def replayed(vote: dspy.Module, witness: dict[str, Any]) -> dict[str, Any] | None:
    """Run the witness on stored replies, at no cost, and return it as it is now. None if a request is new."""
    trial, transcript = copy.copy(vote), Transcript()
    trial.voting = vote.voting.model_copy(update={"seed": witness["seed"], "prefer": "cost", "calibration": None})
    alone = {**ROLLOUT.to(Rollout()), **HIDDEN.to(frozenset()), **UNOBSERVED, **through_gateway()}
    try:
        with (
            dspy.context(
                **ARCHIVE.to(
                    Archive({key: to_json(reply) for key, reply in witness["replies"].items()}, is_closed=True)
                ),
                **alone,
            ),
            transcript.recording(),
        ):
            ballots = trial(**witness["inputs"]).ballots
    except NewRequest:
        return None
    return witness | {
        "replies": {reply.key: witness["replies"][reply.key] for reply in transcript.replies},
        # Other values, such as sets, may not be written the same way twice.
        "votes": [ballot.vote if isinstance(ballot.vote, str) else None for ballot in ballots],
    }


def require_unchanged(vote: dspy.Module, calibration: Calibration, inputs: dict[str, Any]) -> None:
    now = conditions_of(vote) | ({"model": "set for this call"} if {"lm", "config"} & inputs.keys() else {})
    changed = [name for name, value in now.items() if calibration.conditions.get(name) != value]
    # No module changes during a run, so one check of the witness serves it all.
    witness, run = calibration.witness, RUN.get()
    if witness and not changed and not (run and vote in run.checked):
        if not (again := replayed(vote, witness)):
            changed = ["the requests that it sends"]
        elif again["votes"] != witness["votes"]:
            changed = ["what it makes of the same replies"]
        elif run:
            run.checked.add(vote)
    if changed:
        raise CalibrationError(
            f"The calibration is void, because this changed: {', '.join(changed)}. "
            "Run mp.calibrate again, or set program.calibration = None."
        )

"""Picking among free-text answers, which seldom match word for word."""

from typing import Any

import dspy
import numpy as np

from medprompt_dspy.answers.identity import as_text, search_text
from medprompt_dspy.answers.options import POSITIONS
from medprompt_dspy.answers.signature import MultipleChoice
from medprompt_dspy.calls.context import ROLLOUT, Transcript
from medprompt_dspy.concurrency import Mode
from medprompt_dspy.prompts.predictor import Reasoner
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.voting.ballot import cast
from medprompt_dspy.voting.tally import Tally

_JUDGE = MultipleChoice.with_instructions(
    "The options are separate attempts at the task in the question. Choose the one that is most likely to be right."
)


def nearest_the_others(tally: Tally, embedding: Embedding) -> Any:
    """The answer whose embedding is nearest the sum of all the ballots'."""
    vectors = embedding([as_text(answer) or "-" for answer in tally.answers])
    closeness = vectors @ (np.array(tally.totals) @ vectors)
    return tally.answers[closeness.round(5).argmax()]


async def chosen_by_model(tally: Tally, ballot: Transcript, inputs: dict[str, Any], seed: int, mode: Mode) -> Any:
    """The answer that the model of `ballot` picks. If it names none, the most frequent."""
    judge, totals = Reasoner(_JUDGE), tally.totals
    # The text goes where the ballots went, however their model was chosen.
    for reply in ballot.replies:
        judge.lm, judge.config = reply.lm, reply.client
    question = {
        "context": ballot.trace[-1][0].signature.instructions if ballot.trace else "",
        "question": search_text(inputs),
        "options": [
            f"{as_text(each)} (given by {n:g} of {sum(totals):g})"
            for each, n in zip(tally.answers, totals, strict=True)
        ],
    }
    rollout = ROLLOUT.get().then("judge", seed, repeats_prompt=False)
    with dspy.context(send_stream=None):
        verdict = (await cast(judge, question, tuple(range(len(totals))), "answer", rollout, mode)).ballot
    return tally.winner if verdict.spoiled else tally.answers[POSITIONS[verdict.vote]]

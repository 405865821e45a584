"""Classify a file of messages that have no labels, for a fraction of the calls.

python programs/bulk.py openai/gpt-6-luna messages.csv

The file needs a column called `message`. The saving grows with the file: a few hundred rows save little.
"""

import sys
from typing import Literal

import dspy

import medprompt_dspy as mp


class Route(dspy.Signature):
    """Say what a patient's message to the clinic asks for."""

    message: str = dspy.InputField()
    intent: Literal["book", "refill", "results", "other"] = dspy.OutputField()


def main(model: str, file: str) -> None:
    dspy.configure(lm=dspy.LM(model))
    answers = mp.predict(dspy.Predict(Route), file, agreement=0.95, out="runs/messages", max_cost=5)
    print(answers)
    print(answers.to_pandas().value_counts(["intent", "answered_by"]))


if __name__ == "__main__":
    main(*sys.argv[1:])

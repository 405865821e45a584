"""Questions are alike by what they ask."""

import dspy
import pytest

import medprompt_dspy as mp
from medprompt_dspy.answers.identity import near_copies
from tests.simulated import compiled, knows, medprompt

DIAGNOSES = ["true pericarditis", *(f"a disease of kind {number} in its acute form" for number in range(12))]
PASSAGE = " ".join(f"word{number}" for number in range(200))
CASE = "A man of sixty has had sharp pain in his chest for two days, which eases when he leans forward. What is it?"


def matching(count, start=0):
    """Short questions on one long list of options."""
    return [
        dspy.Example(question=f"Sign {number}?", options=DIAGNOSES, answer="A").with_inputs("question", "options")
        for number in range(start, start + count)
    ]


@pytest.mark.parametrize(
    ("first", "second", "are_alike"),
    [
        ({"question": "Chest pain?", "options": DIAGNOSES}, {"question": "A cough?", "options": DIAGNOSES}, False),
        ({"question": "Who won?", "context": PASSAGE}, {"question": "When was it?", "context": PASSAGE}, False),
        ({"text": "Lost card", "labels": PASSAGE}, {"text": "Late refund", "labels": PASSAGE}, False),
        (
            {"question": "Which is true?", "options": ["a b", "c"]},
            {"question": "Which is true?", "options": "xy"},
            False,
        ),
        ({"question": CASE, "options": DIAGNOSES}, {"question": f"{CASE} Why?", "options": DIAGNOSES[::-1]}, True),
        ({"question": "Who?", "context": PASSAGE}, {"question": "WHO", "context": f"{PASSAGE} more"}, True),
    ],
)
def test_what_counts_as_a_near_copy(first, second, are_alike):
    assert bool(list(near_copies([first], [second]))) == are_alike


def test_questions_that_share_their_options_each_count(server):
    server.model = knows
    program = compiled(medprompt(k=1, votes=1), matching(4))
    assert mp.calibrate(program, matching(30, 100), max_error=0.5, progress=False).calibration.questions == 30
    assert mp.estimate_tuning(program, matching(30, 100)).questions == 30
    assert not mp.evaluate(program, matching(5, 100), progress=False).summary.near_copies

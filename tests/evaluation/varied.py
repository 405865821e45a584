"""A run with every kind of record that a report must show, made without a model."""

import base64
import io
import random
from dataclasses import replace

from PIL import Image

from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.runs.records import Record
from medprompt_dspy.voting.ballot import Ballot
from tests.evaluation.runs import run

ATTACK = "</script><img src=x onerror=\"document.title='run'\">"
CHEAP, STRONG = Usage(1, 300, 0, 40, 0.0002), Usage(1, 300, 0, 900, 0.004, hidden_tokens=800)
SIGNS = ["Cyanosis", "Pallor", "Jaundice", "Clubbing"]


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (640, 160), colour).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


SCAN, DEMO_SCAN = picture("steelblue"), picture("tan")
DEMO = {"id": "d1", "similarity": 0.81, "question": "Which sign does this hand show?"}
WHOLE_DEMO = {
    "question": DEMO["question"],
    "images": [DEMO_SCAN],
    "options": SIGNS,
    "reasoning": "The nail beds are curved.",
    "answer": "D",
}


def soft_record(number):
    """Two models cast weighted, soft ballots, so that hardly any two margins are the same."""
    rng = random.Random(number)
    share = 1 - 0.5 * rng.random() ** 2
    right = rng.random() < share
    odds = {"B": share, "A": 1 - share}
    ballots = [
        Ballot((0, 1, 2, 3), "The skin is pale. The answer is [B].", "B", model="cheap", usage=CHEAP),
        Ballot((2, 0, 3, 1), "Anaemia fits. The answer is [D].", "B", model="strong", usage=STRONG, weight=2),
    ]
    ballots[0] = replace(ballots[0], probabilities=odds, asked=number % 10 == 0)
    ballots[1] = replace(ballots[1], probabilities=odds, thinking="Let me think about haemoglobin.")
    record = Record(f"q{number}", 0, {"question": f"Patient {number} looks tired. Which sign?", "options": SIGNS})
    record.label, record.answer, record.score = "B" if right else "A", "B", float(right)
    record.tally, record.margin, record.ballots = [3 * share, 3 - 3 * share], 2 * share - 1, ballots
    record.demos, record.row = [DEMO], number + 2
    record.columns = {"topic": ("heart", "lung", "skin")[number % 3], "year": 2020 + number % 2}
    record.usage, record.usage_by_model = CHEAP + STRONG, {"cheap": CHEAP, "strong": STRONG}
    return record


def odd_records():
    def made(name, inputs, label, answer, ballots, **changes):
        record = Record(name, 0, inputs, label, answer, float(label == answer), ballots=ballots, **changes)
        record.usage_by_model = {}
        return record

    several = Ballot((3, 2, 1, 0), "The answer is [B, D].", ["A", "C"])
    return [
        made(
            "several",
            {"question": "Select all signs.", "options": SIGNS},
            ["A", "B"],
            ["A", "C"],
            [several] * 3,
            tally=[3],
        ),
        made(
            "open", {"problem": "What is 6 times 3?"}, 18, 18, [Ballot(None, "It is 18.", 18)], columns={"year": "new"}
        ),
        made(
            "scan", {"question": "What does it show?", "images": [SCAN], "options": SIGNS}, "A", "B", [], demos=[DEMO]
        ),
        made("nested", {"case": {"views": [SCAN, "data:image/svg+xml;base64,PHN2Zy8+"]}}, "yes", "no", []),
        made(
            "hostile",
            {"context": "x" * 400, "question": f"=1+1 {ATTACK}", "options": ["@SUM(A1)", "-5", f"a;=b {ATTACK}"]},
            "A",
            None,
            [Ballot((0, 1, 2), ATTACK, None, spoiled=True, retried=True, truncated=True)],
            unanswered=True,
            columns={"topic": ATTACK, "__proto__": {}, "score": "+1+1"},
        ),
    ]


def varied(count=60):
    records = [*odd_records(), *map(soft_record, range(count))]
    return replace(run("A", model="cheap"), records=records, demos={"d1": {"self": WHOLE_DEMO}}, pool="train.csv")

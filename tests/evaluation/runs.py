"""Runs with chosen outcomes, made without a model."""

import copy
import json

import medprompt_dspy as mp
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.runs.records import Record
from medprompt_dspy.voting.ballot import Ballot
from tests.conftest import ROOT

OLD_RUN = ROOT / "tests/fixtures/format1/run"
SETTINGS = json.loads((OLD_RUN / "settings.json").read_text())["settings"]


def record(number, votes, key="A", **changes):
    """`votes` are the ballots' votes, of which the first wins."""
    inputs = {"question": f"Question {number}?", "options": ["one", "two", "three"]}
    ballots = [Ballot(order=None, reply=f"Reply {place}", vote=vote) for place, vote in enumerate(votes)]
    made = Record(f"q{number}", 0, inputs, key, votes[0], float(votes[0] == key), ballots=ballots, row=number + 2)
    vars(made).update({"usage": Usage(calls=1, dollars=0.01), **changes})
    return made


def run(answers, *, start=0, model="m", k=5, votes=5, data="bank.csv", options=None, **changes):
    """One question for each letter of `answers`. Every key is A."""
    settings = copy.deepcopy(SETTINGS) | {"data_hash": f"{data}{start}", **changes}
    settings["models"][0] |= {"name": model, "options": options or {}}
    settings["demos"][0]["k"], settings["voting"][0]["votes"] = k, votes
    records = [record(number, answer) for number, answer in enumerate(answers, start)]
    return mp.Evaluation(records=records, settings=settings, compile_cost=Usage(), spent=Usage(), data=data)

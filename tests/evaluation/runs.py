"""Runs with chosen outcomes, made without a model."""

import copy
import json
from itertools import product
from pathlib import Path

import medprompt_dspy as mp
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.runs.folder import opened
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


def stored(result, path):
    """Write the run's folder."""
    result.folder = Path(path)
    with opened(path, "run", result.settings) as folder:
        folder.rewrite(result.records)
        result.write(folder)
    return result


def large_grid():
    """Nine sets and four models, each with two methods. Each run on a set has an accuracy of its own."""
    models = ["anthropic/claude-sonnet-4-5-20250929", "openai/gpt-6-luna", "openai/gpt-6-sol", "local/Qwen3-0.6B"]
    runs = []
    for number in range(9):
        data = f"mmlu_professional_medicine_{number}"
        for right, (model, (k, votes)) in enumerate(product(models, [(0, 1), (5, 5)]), 3):
            answers = "A" * right + "B" * (12 - right)
            runs.append(run(answers, start=100 * number, data=data, model=model, k=k, votes=votes))
    return mp.compare(runs, baseline="zero-shot")

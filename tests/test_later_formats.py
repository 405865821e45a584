"""What was stored in formats 2 and 3 must open whole in every later release. Never write the fixtures again."""

import base64
import re
import shutil
from pathlib import Path

import dspy
import pytest
from dspy import lm15

import medprompt_dspy as mp
from medprompt_dspy.calls.prices import message_text
from tests.simulated import ASKED, bank, medprompt, outcomes, question

FIXTURES = Path(__file__).parent / "fixtures"
GRID = FIXTURES / "format2" / "grid"
PICTURE = dspy.Image("data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(16)).decode())


class Knows:
    """It has no address, so its stored replies are found on any machine."""

    identity = "knows"

    def __init__(self):
        self.calls = 0

    def complete(self, request):
        self.calls += 1
        letter = re.search(r"([A-D])\. true", message_text(request.messages[-1]))[1]
        reply = lm15.Message.assistant(f"The sign fits.\nTherefore, the answer is [{letter}].")
        return lm15.Response(None, request.model, reply, "stop", lm15.Usage(input_tokens=100, output_tokens=10))


def priced_models():
    for name, price in (("made-up/cheap", 1), ("made-up/dear", 10)):
        mp.set_price(name, input=price, output=price)
    return [dspy.LM(name, engine=Knows(), cache=False) for name in ("made-up/cheap", "made-up/dear")]


def with_picture(examples):
    return [each.copy(images=[PICTURE]).with_inputs("question", "options", "images") for each in examples]


def panel(models, **options):
    student = medprompt(k=2, votes=3, models=models, weights=[1, 2], soft=True)
    return mp.BootstrapVerifiedCoT(progress=False).compile(student, trainset=with_picture(bank(4)), **options)


@pytest.fixture
def models():
    return priced_models()


@pytest.fixture(params=["format2", "format3"])
def saved(request):
    return FIXTURES / request.param


def test_a_calibrated_panel_opens_whole(models, saved):
    program = medprompt(models=models)
    program.load(saved / "panel.json")
    prediction = program(**ASKED)
    assert (program.weights, program.soft, program.calibration.questions, program.pool.report.given) == (
        [1, 2],
        True,
        8,
        1,
    )
    assert (prediction.answer, prediction.abstained, prediction.demos[0].images) == (
        question(1000).answer,
        False,
        [PICTURE],
    )


def test_a_tuned_program_opens_whole(models, saved):
    program = medprompt(models=models)
    program.load(saved / "tuned.json")
    assert [ballot.model for ballot in program(**ASKED).ballots] == ["made-up/cheap"]
    assert program.tuning.accuracy.value == 1 and "made-up/cheap" in program.tuning.report()


def test_a_run_folder_opens_whole_and_resumes_with_no_call(models, saved):
    stored = mp.Evaluation.load(saved / "run")
    assert (stored.accuracy, len(stored.cost_by_model), stored.records[0].inputs["images"]) == (1, 2, [PICTURE.url])
    shutil.copytree(saved / "run", "run")
    resumed = mp.evaluate(panel(models, for_inputs=[]), with_picture(bank(2, 200)), out="run", progress=False)
    assert outcomes(resumed) == outcomes(stored) and [lm.engine.calls for lm in models] == [0, 0]


def test_a_grid_is_converted_once_and_loses_nothing(models):
    def extend(lms):
        return mp.evaluate_grid(medprompt(k=1, votes=1), [bank(1, 100)], models=lms, trainset=bank(2), out="grid")

    shutil.copytree(GRID, "grid")
    assert len(extend(models).rows) == 2 and [lm.engine.calls for lm in models] == [0, 2]
    assert Path("grid/table.earlier.csv").read_bytes() == (GRID / "table.csv").read_bytes()
    run = "grid/questions/cheap/medprompt"
    assert Path(run, "records.earlier.jsonl").read_bytes() == (GRID.parent / run / "records.jsonl").read_bytes()
    assert "dear" in Path("grid/table.csv").read_text()
    files = set(Path("grid").rglob("*"))
    extend(models)
    assert set(Path("grid").rglob("*")) == files


def test_an_interrupted_grid_resumes_beside_the_users_own_files(models):
    shutil.copytree(GRID / "questions", "grid/questions")
    Path("grid/.lock").touch()
    Path("grid/table.csv").write_text("Mine.")
    with pytest.warns(UserWarning, match="is yours"):
        mp.evaluate_grid(medprompt(k=1, votes=1), [bank(1, 100)], models=models[:1], trainset=bank(2), out="grid")
    assert Path("grid/table.csv").read_text() == "Mine." and not models[0].engine.calls


def test_a_folder_of_answers_resumes_with_no_call(models):
    shutil.copytree(FIXTURES / "format3" / "answers", "answers")
    with dspy.context(lm=models[0]):
        answers = mp.predict(medprompt(k=0, votes=1), bank(2, 100), out="answers", progress=False)
    assert [answer.choice for answer in answers] == ["true sign 100", "true sign 101"] and not models[0].engine.calls

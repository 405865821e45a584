import json
import shutil
from pathlib import Path

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Loopback
from medprompt_dspy.errors import EmbedderError, SavedProgramError
from tests.conftest import KEY, lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt, outcomes, prompts, words

FIXTURES = Path(__file__).parent / "fixtures" / "format1"


class Exam(dspy.Module):
    def __init__(self):
        self.solve = medprompt()

    def forward(self, question, options):
        return self.solve(question=question, options=options)


@pytest.mark.parametrize("build", [medprompt, Exam])
@pytest.mark.parametrize("name", ["saved.json", "saved.pkl", "whole"])
def test_a_saved_program_sends_the_same_prompts_and_is_not_silently_zero_shot(server, build, name):
    program = compiled(build())
    server.reset()
    program(**ASKED)
    before = prompts(server)
    program.save(name, save_program=name == "whole")
    loaded = dspy.load(name, allow_pickle=True) if name == "whole" else build()
    if name != "whole":
        loaded.load(name, allow_pickle=True)
    assert not server.calls
    assert len(loaded(**ASKED).demos) == 5
    assert prompts(server) == before
    assert not any(KEY.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_settings_travel_and_no_demo_is_embedded_again(server):
    compiled(medprompt(k=2, votes=7, lead=2, seed=3, reasoning=False, fields=["question"])).save("saved.json")
    seen = []
    loaded = medprompt(embedder=lambda texts: (seen.extend(texts), words(texts))[1])
    loaded.load("saved.json")
    assert (loaded.k, loaded.votes, loaded.lead, loaded.seed, loaded.predictor.reasoning, len(seen)) == (
        2,
        7,
        2,
        3,
        False,
        1,
    )


def test_a_file_never_decides_where_text_goes(server):
    program = compiled()
    program.set_lm(lm_at(server))
    program.save("saved.json")
    state = json.loads(Path("saved.json").read_text())
    assert "127.0.0.1" not in json.dumps(state)
    state["module.module"]["lm"] = {"model": "openai/gpt-4.1", "api_base": server.url}
    Path("saved.json").write_text(json.dumps(state))
    server.reset()
    with Loopback(knows) as on_site:
        loaded = medprompt()
        loaded.set_lm(lm_at(on_site))
        loaded.load("saved.json")
        loaded(**ASKED)
    assert on_site.calls and not server.calls


@pytest.mark.parametrize(("embedder", "name"), [(None, "MiniLM"), (lambda texts: words(texts)[:, ::-1], "lambda")])
def test_a_different_embedder_is_an_error_that_names_both(server, embedder, name):
    compiled().save("saved.json")
    with pytest.raises(EmbedderError, match=f"words.*{name}"):
        medprompt(embedder=embedder).load("saved.json")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: text.replace('"format":3', '"format":4'), "newer"),
        (lambda text: text.replace('"vectors":["', '"vectors":["AAAA'), "vectors"),
        (lambda text: text.replace('"kept"', '"fine"'), "status"),
        (lambda text: text.replace('"votes":5', '"votes":-1'), "votes must be"),
        (lambda text: "{}", "another shape"),
        (lambda text: "[]", "damaged"),
    ],
)
def test_a_damaged_or_newer_file_names_its_cause_and_changes_nothing(server, damage, cause):
    compiled().save("saved.json")
    Path("saved.json").write_text(damage(Path("saved.json").read_text()))
    program = medprompt(k=2)
    with pytest.raises(SavedProgramError, match=rf"saved\.json.*{cause}"):
        program.load("saved.json")
    assert (program.k, len(program.pool)) == (2, 0)


def test_another_signature_is_refused(server):
    compiled().save("saved.json")
    with pytest.raises(SavedProgramError, match="fields"):
        medprompt("text -> intent").load("saved.json")


def test_a_failed_save_leaves_the_old_file_whole(server, monkeypatch):
    program = compiled()
    program.save("saved.json")
    before = Path("saved.json").read_bytes()

    def disk_full(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(OSError, match="No space"):
        program.save("saved.json")
    assert Path("saved.json").read_bytes() == before and [file.name for file in Path().iterdir()] == ["saved.json"]


@pytest.fixture
def same_server(server, monkeypatch):
    """The fixtures' server had another port."""
    stored = mp.Evaluation.load(FIXTURES / "run").settings["models"][0]["server"]
    monkeypatch.setattr("medprompt_dspy.prompts.description.describe_server", lambda lm: stored)


def test_a_program_of_format_1_opens_whole(server, same_server):
    server.model = knows
    program = medprompt()
    program.load(FIXTURES / "program.json")
    prediction = program(**ASKED)
    assert (len(program.pool), program.k, program.calibration.questions) == (6, 2, 8)
    assert [demo.question[:7] for demo in prediction.demos][-1] == "Case c0" and not prediction.abstained


def test_a_run_folder_of_format_1_opens_whole_and_resumes(server, same_server):
    stored = mp.Evaluation.load(FIXTURES / "run")
    assert (stored.questions, stored.accuracy, stored.cost.calls, stored.compile_cost.calls > 0) == (3, 1.0, 9, True)
    shutil.copytree(FIXTURES / "run", "run")
    resumed = mp.evaluate(compiled(medprompt(k=2), bank(6), for_inputs=[]), bank(3, 200), out="run", progress=False)
    assert sorted(map(repr, outcomes(resumed))) == sorted(map(repr, outcomes(stored)))
    assert resumed.cost.calls == stored.cost.calls and all(record.columns["topic"] for record in resumed.records)
    assert Path("run/records.format1.jsonl").read_text() == (FIXTURES / "run/records.jsonl").read_text()
    assert (resumed.compile_cost.calls, server.calls) == (stored.compile_cost.calls, [])


def test_an_optimized_program_nested_in_a_module_keeps_its_pool(server):
    exam, loaded = Exam(), Exam()
    exam.solve = dspy.BootstrapFewShot(metric=mp.correct).compile(compiled(), trainset=bank(2, 100))
    exam.save("saved.json")
    loaded.load("saved.json")
    assert len(loaded.solve.pool) == len(exam.solve.pool) > 0

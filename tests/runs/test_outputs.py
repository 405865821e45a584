"""Nothing that isn't ours, or that the user has edited, is replaced or deleted."""

import json
from pathlib import Path

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault
from medprompt_dspy.support.outputs import MANIFEST, OutputFolder
from tests.conftest import lm_at
from tests.simulated import bank, compiled, knows, medprompt, question, write_bank

pytestmark = pytest.mark.usefixtures("server")


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def miskeyed(count):
    return [example.copy(answer="A" if example.answer != "A" else "B") for example in bank(count)]


def evaluate(questions, **options):
    return mp.evaluate(medprompt(k=0), questions, **{"out": "run", "progress": False, **options})


def grid(server, *names, out="grid"):
    models = [lm_at(server, f"openai/{name}") for name in names]
    return mp.evaluate_grid(medprompt(k=0, votes=1), [bank(3)], models=models, out=out, progress=False)


@pytest.mark.parametrize("deep", ["someone else's", "a real run's"])
def test_a_settings_file_deep_in_a_folder_does_not_make_it_ours(cli, server, deep):
    if deep == "a real run's":
        evaluate(bank(2), out="mine/a/b/c")
    else:
        Path("mine/a/b/c").mkdir(parents=True)
        Path("mine/a/b/c/settings.json").write_text('{"theme": "dark"}')
    for name in ("records.jsonl", "table.csv", "report.html"):
        Path("mine", name).write_text("Mine.")
    before = contents("mine")
    server.reset()
    for more in ([], ["--zero-shot"]):
        assert "aren't from a run" in cli("eval", "samples", "--k", 0, "--out", "mine", *more, status=1).stderr
    assert contents("mine") == before and not server.calls


def test_a_settings_file_of_the_users_is_not_taken_for_a_failed_runs():
    Path("run").mkdir()
    Path("run/settings.json").write_text(json.dumps({"format": 1, "settings": {}}, indent=2))
    with pytest.raises(mp.RunFolderError, match="aren't from a run"):
        evaluate(bank(2))


def test_a_folder_says_what_it_is_and_lists_all_that_we_wrote(server):
    server.model = knows
    evaluate(miskeyed(2))
    manifest = json.loads(Path("run", MANIFEST).read_text())
    written = {file.name for file in Path("run").glob("[!.]*")} - {MANIFEST}
    assert (manifest["kind"], set(manifest["files"])) == ("run", written) and "suspect_keys.csv" in written


def test_notes_among_the_suspect_keys_outlive_any_rerun(server):
    def metric(example, prediction):
        return accepts

    server.model, accepts, notes = knows, False, Path("run/suspect_keys.csv")
    evaluate(miskeyed(2), metric=metric)
    notes.write_bytes(typed := notes.read_bytes() + b"The second key is right.\r\n")
    for accepts in (False, True):  # noqa: B007  (the metric reads it)
        evaluate(miskeyed(2), metric=metric)
        assert notes.read_bytes() == typed and not list(Path("run").glob("*.new.*"))


def test_an_edited_table_stays_and_the_new_one_goes_beside_it(server):
    grid(server, "gpt-4.1-mini")
    Path("grid/table.csv").write_text("Mine.")
    Path("grid/notes.txt").write_text("Mine too.")
    with pytest.warns(UserWarning, match=r"table\.new\.csv"):
        grid(server, "gpt-4.1-nano")
    assert (Path("grid/table.csv").read_text(), Path("grid/notes.txt").read_text()) == ("Mine.", "Mine too.")
    assert "nano" in Path("grid/table.new.csv").read_text()
    Path("grid/table.csv").unlink()
    grid(server, "gpt-4.1-nano")
    assert "nano" in Path("grid/table.csv").read_text() and not Path("grid/table.new.csv").exists()


@pytest.mark.parametrize("name", ["records.jsonl", "summary.json"])
def test_an_edited_file_that_is_read_back_is_copied_first(name):
    evaluate(bank(2))
    file = Path("run", name)
    file.write_text(edited := file.read_text().replace("{", '{"note": "Mine", ', 1))
    with pytest.warns(UserWarning, match="was edited"):
        evaluate(bank(2))
    assert file.with_stem(f"{file.stem}.earlier").read_text() == edited and "Mine" not in file.read_text()


def test_a_comparison_takes_nothing_from_the_folder_that_it_is_written_to():
    comparison = mp.compare(evaluate(bank(2)))
    before = contents("run")
    with pytest.raises(mp.RunFolderError, match="holds a single run"):
        comparison.write("run")
    Path("paper").mkdir()
    Path("paper/table.tex").write_text("Mine.")
    with pytest.warns(UserWarning, match=r"table\.new\.tex"):
        comparison.write("paper")
    assert contents("run") == before and Path("paper/table.tex").read_text() == "Mine."


def test_a_manifest_from_elsewhere_reaches_nothing_outside_its_folder():
    Path("bank.csv").write_text("Mine.")
    Path("theirs").mkdir()
    listed = {"format": 3, "kind": "comparison", "files": {"../bank.csv": None}, "published": ["../bank.csv"]}
    Path("theirs", MANIFEST).write_text(json.dumps(listed))
    OutputFolder(Path("theirs")).publish({})
    assert Path("bank.csv").exists()


def test_a_program_replaces_only_a_program():
    Path("test.json").write_text(before := json.dumps([example.toDict() for example in bank(2)]))
    with pytest.raises(mp.OutputError, match="isn't a saved program"):
        medprompt().save("test.json")
    assert Path("test.json").read_text() == before
    medprompt(k=1).save("program.json")
    medprompt(k=2).save("program.json")
    (loaded := medprompt()).load("program.json")
    assert loaded.k == 2


def test_answers_replace_only_answers_that_nobody_has_annotated(cli):
    write_bank(Path("new.jsonl"), bank(2))
    line, answers = ("ask", "--file", "new.jsonl", "--k", 0, "--out", "answers.csv"), Path("answers.csv")
    cli(*line)
    cli(*line)
    answers.write_bytes(saved := answers.read_bytes().replace(b'"', b""))
    assert "won't be replaced" in cli(*line, status=2).stderr and answers.read_bytes() == saved


def test_compiling_again_into_a_saved_program_keeps_its_edits(cli, server):
    server.model = knows
    program = compiled(trainset=bank(6))
    first, second, *_ = (entry.id for entry in program.pool.entries)
    program.edit_demo(first, reasoning="My own words.")
    program.remove_demos(second)
    program.add_demos([question(50).copy(reasoning="My own case.").with_inputs("question", "options")])
    program.save("program.json")
    write_bank(Path("train.jsonl"), bank(12))

    assert "Saved 12 demos" in cli("compile", "train.jsonl", "--out", "program.json").stdout
    saved = Path("program.json").read_text()
    assert "My own words." in saved and "My own case." in saved and '"status":"removed"' in saved
    for line in (["compile", "train.jsonl", "--no-reasoning"], ["tune", "train.jsonl", "--k", 0]):
        assert "has edited demos" in cli(*line, "--out", "program.json", status=1).stderr
    assert Path("program.json").read_text() == saved


def test_saving_over_a_program_with_other_edits_keeps_a_copy_and_a_removal_outlives_a_smaller_trainset(server):
    server.model = knows
    program = compiled(trainset=bank(6))
    program.remove_demos(program.pool.entries[-1].id)
    program.save("program.json")
    edited = Path("program.json").read_bytes()
    again = compiled(compiled(program, bank(3)), bank(6))
    again.save("program.json")
    assert len(again.pool) == 5 and not Path("program.earlier.json").exists()
    Path("program.json").write_bytes(edited)
    with pytest.warns(UserWarning, match=r"kept as program\.earlier\.json"):
        compiled(trainset=bank(6)).save("program.json")
    assert Path("program.earlier.json").read_bytes() == edited


def test_demos_that_took_no_reply_do_not_hold_a_folder_for_a_misspelt_model(server):
    def strict(call):
        if call.body["model"] == "gpt-typo":
            raise Fault(404, "The model does not exist", "model_not_found")
        return knows(call)

    def run(name):
        with dspy.context(lm=lm_at(server, name)):
            return mp.evaluate(medprompt(k=1), bank(1, 100), trainset=bank(4), rationales="explanation", out="run")

    server.model = strict
    with pytest.raises(dspy.LMError):
        run("openai/gpt-typo")
    assert run("openai/gpt-4.1-mini").accuracy == 1


@pytest.mark.parametrize("name", ["table.md", "table.tex", "page.html", "chart.svg"])
def test_a_named_output_is_replaced_only_while_it_is_just_as_we_wrote_it(name):
    comparison, file = mp.compare(evaluate(bank(2))), Path(name)
    save = comparison.plot if name == "chart.svg" else comparison.save
    save(file)
    save(file)
    file.write_bytes(paper := b"My own words.\n" + file.read_bytes())
    with pytest.raises(mp.OutputError, match="won't be replaced"):
        save(file)
    assert file.read_bytes() == paper

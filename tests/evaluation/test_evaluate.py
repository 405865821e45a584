import json
from pathlib import Path

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault
from medprompt_dspy.errors import RunFolderError
from medprompt_dspy.questions.load import BENCHMARK_FIELD
from medprompt_dspy.runs.folder import RunFolder, opened
from tests.conftest import KEY, lm_at
from tests.simulated import bank, compiled, knows, medprompt, outcomes, question


def evaluate(program, questions, **options):
    return mp.evaluate(program, questions, progress=False, **options)


def stored(name):
    return Path("run", name).read_text()


def test_the_three_costs_are_separate_and_a_stored_reply_keeps_its_usage(server):
    with dspy.context(lm=lm_at(server, cache=True)):
        program = compiled()
        server.reset()
        first, second = evaluate(program, bank(10, 100)), evaluate(program, bank(10, 100))
    fresh, cached, output = map(sum, zip(*(call.tokens for call in server.calls), strict=True))
    assert (first.cost.fresh_tokens, first.cost.cached_tokens, first.cost.output_tokens) == (fresh, cached, output)
    assert first.cost.dollars == pytest.approx((0.4 * fresh + 0.1 * cached + 1.6 * output) / 1e6)
    assert (second.cost, second.spent.calls, first.spent.calls, second.compile_cost.calls) == (
        first.cost,
        0,
        len(server.calls),
        24,
    )


def test_running_again_costs_no_calls_even_with_no_cache(server):
    first = evaluate(compiled(trainset=bank(60), for_inputs=[]), bank(5, 100), out="run")
    server.reset()
    again = evaluate(compiled(trainset=bank(60), for_inputs=[]), bank(5, 100)[::-1], out="run")
    assert not server.calls and again.records == first.records[::-1] and again.compile_cost == first.compile_cost
    summary = json.loads(stored("summary.json"))
    assert (summary["questions"], summary["accuracy"], summary["errors"]) == (5, first.accuracy, 0)
    assert stored("records.jsonl").count("\n") == 5 and mp.Evaluation.load("run").compare(first).difference == 0


def test_a_folder_from_other_settings_is_never_mixed_in_or_overwritten(server):
    evaluate(medprompt(k=0), bank(3), out="run")
    before = stored("summary.json"), stored("records.jsonl")
    for program, questions, options, changed in [
        (medprompt(k=0, votes=3), bank(3), {}, "voting.votes"),
        (medprompt(k=0), bank(4), {}, "data_hash"),
        (medprompt(k=0, reasoning=False), bank(3), {}, "prompts"),
        (medprompt(k=0), bank(3), {"metric": lambda example, prediction: 1}, "metric"),
    ]:
        with pytest.raises(RunFolderError, match=changed):
            evaluate(program, questions, out="run", **options)
    with dspy.context(lm=lm_at(server, temperature=0.5)), pytest.raises(RunFolderError, match="temperature"):
        evaluate(medprompt(k=0), bank(3), out="run")
    assert (stored("summary.json"), stored("records.jsonl")) == before
    with pytest.raises(RunFolderError, match="aren't from a run"):
        evaluate(medprompt(k=0), bank(3), out=".")


def test_two_runs_cannot_share_a_folder(server):
    with opened("run", "run", {}), pytest.raises(RunFolderError, match="Another run"):
        evaluate(medprompt(k=0), bank(3), out="run")


def test_errors_stay_in_the_denominator_apart_from_spoiled_ballots_and_are_tried_again(server):
    def troubled(call):
        if "c0 " in call.turns[-1]:
            raise Fault(500, f"Leaked {KEY}")
        return "Pass." if "c1 " in call.question else knows(call)

    server.model = troubled
    summary = evaluate(medprompt(k=0), bank(4), out="run").summary
    assert [getattr(summary, key) for key in ("questions", "accuracy", "errors", "unanswered", "spoiled_ballots")] == [
        4,
        0.5,
        1,
        1,
        5,
    ]
    assert not any(KEY in file.read_text() for file in Path("run").iterdir())
    server.model = knows
    again = evaluate(medprompt(k=0), bank(4), out="run")
    assert (again.errors, again.accuracy, again.spent.calls, stored("records.jsonl").count("\n")) == (0, 0.75, 3, 4)


def test_a_full_disk_and_its_half_written_line_lose_nothing_earlier(server, monkeypatch):
    append = RunFolder.append

    def fills_up(folder, record):
        append(folder, record)
        if stored("records.jsonl").count("\n") == 4:
            Path("run/records.jsonl").write_text(stored("records.jsonl")[:-30])
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append", fills_up)
        with pytest.raises(OSError, match="No space"):
            evaluate(medprompt(k=0, votes=1), bank(10), out="run")
    resumed = evaluate(medprompt(k=0, votes=1), bank(10), out="run")
    assert resumed.spent.calls <= 6 and outcomes(resumed) == outcomes(evaluate(medprompt(k=0, votes=1), bank(10)))


def test_near_copies_and_questions_short_of_demos_are_counted(server):
    server.model = knows
    near = question(1).copy(question=question(1).question + " Why?", answer="decoy one 1")
    summary = evaluate(compiled(trainset=bank(3)), [near, question(100), question(101)]).summary
    assert [each.in_pool for each in summary.near_copies] == [question(1).question]
    assert (summary.accuracy, summary.without_near_copies.value, summary.short_of_demos) == (2 / 3, 1, 3)


def test_leave_one_out_hides_the_question_and_its_group(server):
    questions = bank(32)
    program = compiled(trainset=questions, for_inputs=[])
    result = evaluate(program, questions, leave_one_out=True, group="topic")
    assert all(len(record.demos) == 5 and record.group not in str(record.demos) for record in result.records)
    assert not result.summary.near_copies and result.compile_cost.calls <= 32


def named(examples):
    return [each.copy(**{BENCHMARK_FIELD: "medqa"}) for each in examples]


def test_a_benchmark_holds_out_a_fixed_fifth_until_the_final_run(server):
    program, questions = medprompt(k=0, votes=1), named(bank(300))
    tuning = evaluate(program, questions, out="run")
    assert 45 < tuning.held_out == 300 - tuning.questions < 75 and "held out" in str(tuning)
    assert evaluate(program, questions[::-3]).scores().keys() < tuning.scores().keys()
    final = evaluate(program, questions, out="run", final=True)
    assert (final.questions, final.spent.calls) == (300, tuning.held_out)
    assert final.summary.parts["eyes-on"] == tuning.estimate and "Eyes-on against eyes-off" in stored("report.html")
    assert evaluate(program, questions, out="run").questions == 300


def test_a_users_file_is_scored_whole_unless_they_ask(server):
    program = medprompt(k=0, votes=1)
    assert evaluate(program, bank(40)).questions == 40 > evaluate(program, bank(40), eyes_off=True).questions


def test_a_benchmarks_test_labels_do_not_become_demos_unasked(server):
    program = compiled(trainset=named(bank(12)))
    with pytest.raises(ValueError, match="leave_one_out"):
        evaluate(program, named(bank(12)))


def test_limit_is_a_seeded_sample(server):
    def ids(questions, **options):
        return set(evaluate(medprompt(k=0, votes=1), questions, limit=8, **options).scores())

    assert ids(bank(50)) == ids(bank(50)[::-1]) != ids(bank(50), sample_seed=1)
    assert len(ids(named(bank(50)))) == 8 and ids(named(bank(50))) <= ids(named(bank(50)), final=True)


def test_repeats_subgroups_and_the_dataframe(server):
    result = evaluate(medprompt(k=0, votes=2, stop_early=False), bank(16), repeats=3, by="topic")
    assert (result.questions, len(server.calls), len(result.summary.repeats.accuracies)) == (16, 96, 3)
    table = result.to_pandas()
    assert table.groupby("topic").score.mean().to_dict() == {
        name: each.value for name, each in result.summary.by["topic"].items()
    }
    with pytest.raises(ValueError, match="no column 'topik'"):
        evaluate(medprompt(k=0), bank(3), by="topik")


def test_position_bias_comes_from_the_ballots_that_every_question_got(server):
    bias = evaluate(medprompt(k=0), bank(100)).summary.position_bias
    assert (bias.ballots_a_question, bias.ballots) == (3, 300)
    assert bias.positions["A"].chosen > bias.positions["A"].right + 0.15


def test_any_program_is_scored_and_two_results_compare(server):
    single, voted = evaluate(dspy.Predict(mp.MultipleChoice), bank(60)), evaluate(medprompt(k=0), bank(60))
    assert single.cost.calls == 60
    assert voted.compare(single).difference == pytest.approx(voted.accuracy - single.accuracy)
    with pytest.raises(ValueError, match="same questions"):
        voted.compare(evaluate(medprompt(k=0), bank(2)))


def test_a_missing_label_is_found_before_any_call(server):
    with pytest.raises(ValueError, match=r"Question 2.*no label"):
        evaluate(medprompt(k=0), [question(0), question(1).without("answer")])
    assert not server.calls


def test_the_estimate_calls_nothing_and_is_near_the_bill(server):
    server.model = lambda call: knows(call).replace("The sign fits.", "x" * 730)
    forecast = mp.estimate(medprompt(), bank(20, 1000), trainset=bank(100))
    assert not server.calls
    spent = evaluate(compiled(trainset=bank(100), for_inputs=[]), bank(20, 1000)).spent
    assert spent.dollars == pytest.approx(forecast.expected.dollars, rel=0.4) and spent.dollars < forecast.high.dollars


def test_an_unfinished_final_run_is_not_mixed_into_the_eyes_on_figures(server):
    program, questions = medprompt(k=0, votes=1), named(bank(200))
    tuning = evaluate(program, questions, out="run")
    with pytest.raises(mp.BudgetExceededError):
        evaluate(program, questions, out="run", final=True, max_cost=0.001)
    assert stored("records.jsonl").count("\n") > tuning.questions
    assert evaluate(program, questions, out="run").estimate == mp.Evaluation.load("run").estimate == tuning.estimate


def test_a_group_is_hidden_in_a_separate_training_set_too(server):
    result = evaluate(compiled(trainset=bank(24)), bank(8, 24), group="topic", by="topic", out="run")
    assert all(record.group not in str(record.demos) for record in result.records)
    assert mp.Evaluation.load("run").accuracy_by("topic") == result.accuracy_by("topic")

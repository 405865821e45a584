"""The pool is the user's: their rationales, additions and edits."""

from typing import Literal

import dspy
import pytest

import medprompt_dspy as mp
from tests.simulated import ASKED, bank, compiled, knows, medprompt, question


def compile_with(trainset, student=None, **options):
    return mp.BootstrapVerifiedCoT(progress=False).compile(student or medprompt(), trainset=trainset, **options)


@pytest.mark.parametrize("for_inputs", [None, [question(1000)]])
def test_a_column_supplies_rationales_at_no_call_in_their_own_order(server, for_inputs):
    server.model = knows
    train = [*bank(3), question(3).copy(explanation=" ")]
    program = compile_with(train, rationales="explanation", for_inputs=for_inputs)
    assert (len(server.calls), program.pool.report.given, len(program.pool)) == (1, 3, 4)
    theirs = {demo.reasoning: (demo.options, demo.answer) for demo in program(**ASKED).demos}
    assert [theirs[f"GIVEAWAY {n}"] for n in range(3)] == [(each.options, each.answer) for each in bank(3)]
    assert "GIVEAWAY" not in str(compile_with(train, program).pool.to_pandas().reasoning)


def test_a_reasoning_column_is_not_dropped_in_silence(server):
    with pytest.warns(UserWarning, match='rationales="reasoning"'):
        compile_with([each.copy(reasoning="Mine.") for each in bank(6)])
    with pytest.raises(ValueError, match="no column 'why'"):
        compile_with(bank(3), rationales="why")


def test_additions_and_edits_cost_nothing_are_saved_and_outlast_a_new_compile(server):
    server.model = knows
    program = compiled(trainset=bank(3))
    before, first = program.pool.fingerprint, program.pool.to_pandas().iloc[0]
    server.reset()
    program.edit_demo(first.name, reasoning="An expert's view.")
    program.add_demos([question(7)], rationales="explanation")
    assert program.pool.to_pandas().iloc[0].options == first.options and program.pool.fingerprint != before
    program.save("saved.json")
    loaded = medprompt()
    loaded.load("saved.json")
    loaded = compiled(loaded, bank(3))
    assert not server.calls
    assert sorted(demo.reasoning for demo in loaded(**ASKED).demos) == [
        "An expert's view.",
        "GIVEAWAY 7",
        *["The sign fits."] * 2,
    ]
    with pytest.raises(ValueError, match="has no 'reasoning'"):
        program.add_demos([question(8)])


def test_a_row_that_gave_no_demo_shows_its_options_key_and_reply_and_can_be_mended(server):
    def model(call):
        wrong = next(letter for letter, text in call.options.items() if text.startswith("decoy one"))
        return call.formatted(wrong, "A hunch.") if "c0 " in call.question else knows(call)

    server.model = model
    program = compiled(trainset=bank(3))
    row = program.pool.to_pandas(everything=True).query("status == 'wrong'").iloc[0]
    assert f"{row.answer}. true sign 0" in row.options and f"{row.reply[-3]}. decoy one 0" in row.options
    program.edit_demo(row.name, reasoning="Mine.")
    assert program.pool.to_pandas().loc[row.name, ["options", "answer"]].tolist() == [row.options, row.answer]


def test_an_added_example_outlasts_the_trainsets_key_but_an_edit_doesnt_outlast_its_own(server):
    server.model = knows
    program = compiled(trainset=bank(3))
    program.add_demos([question(0).copy(answer="decoy one 0", reasoning="The key was wrong.")])
    program.edit_demo(program.pool.entries[1].id, reasoning="For the old key.")
    again = compiled(program, [question(0), question(1).copy(answer="decoy one 1"), question(2)])
    assert list(again.pool.to_pandas().reasoning) == ["The key was wrong.", "The sign fits."]


def test_an_edit_that_is_only_an_answer_is_refused(server):
    program = compiled(trainset=bank(3))
    with pytest.raises(ValueError, match="can't change the answer"):
        program.edit_demo(program.pool.entries[0].id, reasoning="The answer is B.")


def test_one_rationale_doesnt_make_a_labelled_pool_a_reasoned_one(server):
    program = compiled(medprompt(reasoning=False), bank(6))
    program.reasoning = True
    program.add_demos([question(7)], rationales="explanation")
    with pytest.raises(mp.PoolError, match="reasoning=False"):
        program(**ASKED)


def test_a_forecast_counts_no_call_for_a_rationale_that_is_given(server):
    train = [each.copy(explanation="") if number < 3 else each for number, each in enumerate(bank(10))]
    assert mp.estimate(medprompt(), trainset=train, rationales="explanation").compile.calls == 3
    with pytest.raises(ValueError, match="no column 'why'"):
        mp.estimate(medprompt(), trainset=train, rationales="why")


class Intent(dspy.Signature):
    text: str = dspy.InputField()
    intent: Literal["refund", "other"] = dspy.OutputField()


@pytest.mark.parametrize(
    ("signature", "example", "cause"),
    [
        (mp.MultipleChoice, bank(1)[0].copy(answer=["A", "C"]).with_inputs("question", "options"), "several options"),
        (Intent, dspy.Example(text="Hello.", intent="greeting").with_inputs("text"), "'greeting' is none of"),
    ],
)
def test_a_label_that_the_signature_does_not_allow_never_becomes_a_demo(signature, example, cause):
    program = medprompt(signature, reasoning=False)
    with pytest.raises(ValueError, match=cause):
        program.add_demos([example])
    with pytest.raises(ValueError, match=cause):
        compiled(program, [example])
    assert not program.pool.entries

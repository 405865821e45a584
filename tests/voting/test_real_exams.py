"""Unclear replies, other languages, several answers and reasoning models."""

from typing import Literal

import dspy
import pytest

import medprompt_dspy as mp
from evals.payloads import Cut
from tests.answers.cases import cases
from tests.conftest import lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt, question, right_letter, words

RIGHT = question(1000).answer


@pytest.mark.parametrize("adapter", [None, dspy.XMLAdapter(), dspy.ChatAdapter(), dspy.JSONAdapter()])
def test_an_unclear_reply_gets_one_short_turn_and_no_second_reasoning(server, adapter):
    server.model = lambda call: knows(call) if call.follows_up else "Me quedo con la verdadera."
    program = medprompt(k=0) if adapter is None else mp.ShuffleVote(dspy.Predict(mp.MultipleChoice))
    with dspy.context(adapter=adapter):
        prediction = program(**ASKED)
    assert prediction.votes == {RIGHT: 3} and all(each.asked and not each.retried for each in prediction.ballots)
    asks = [call for call in server.calls if call.follows_up]
    assert [(call.turns[-2], call.body["max_output_tokens"]) for call in asks] == [
        ("Me quedo con la verdadera.", 32)
    ] * 3
    assert prediction.ballots[0].reply == "Me quedo con la verdadera."
    assert sum(each.usage.calls for each in prediction.ballots) == len(server.calls) == 6


def test_the_model_may_decline(server):
    server.model = lambda call: "[none]" if call.follows_up else "Hard to say."
    with pytest.raises(mp.NoAnswerError) as caught:
        medprompt(k=0, votes=2)(**ASKED)
    assert [(each.asked, each.spoiled) for each in caught.value.ballots] == [(True, True)] * 2 and len(
        server.calls
    ) == 4


def test_compiling_asks_too_and_the_cache_mark_stays_on_the_last_demo(server):
    server.model = lambda call: knows(call) if call.follows_up else "Pienso mucho. " * 100
    program = compiled(trainset=bank(8))
    assert set(program.pool.to_pandas().reasoning) == {("Pienso mucho. " * 100).strip()} and len(program.pool) == 8
    server.reset()
    program(**ASKED, lm=lm_at(server, "anthropic/claude-sonnet-4-5"))
    assert [call.tokens[1] > 0 for call in server.calls] == [False] + [True] * 5


def test_shuffle_false_keeps_the_order_in_ballots_and_demos(server):
    server.model = knows
    for reasoning in (True, False):
        prediction = compiled(medprompt(shuffle=False, reasoning=reasoning))(**ASKED)
        assert {each.order for each in prediction.ballots} == {(0, 1, 2, 3)}
        assert all(demo.options in [each.options for each in bank(24)] for demo in prediction.demos)


def test_a_stem_that_letters_its_options_is_never_contradicted(server):
    stem = "Which sign? (A) decoy one (B) true sign (C) decoy two"
    prediction = medprompt(k=0)(question=stem, options=["decoy one", "true sign", "decoy two"])
    assert {each.order for each in prediction.ballots} == {(0, 1, 2)}


def test_letters_in_other_outputs_are_the_callers(server):
    class Ranked(mp.MultipleChoice):
        also: str = dspy.OutputField()
        blood_group: Literal["A", "B", "AB", "O"] = dspy.OutputField()
        remark: str = dspy.OutputField()

    def model(call):
        if list(call.options.values()) == ASKED["options"]:
            return Cut("")
        letter = right_letter(call)
        outputs = {"answer": letter, "also": letter, "blood_group": "A", "remark": f"Option {letter} fits best."}
        return "".join(f"<{name}>{value}</{name}>" for name, value in outputs.items())

    server.model = model
    prediction = mp.ShuffleVote(dspy.Predict(Ranked))(**ASKED)
    assert (prediction.also, prediction.blood_group) == (RIGHT, "A")
    assert prediction.remark.startswith("This text letters the options as:")


def several(number):
    options = [f"true first {number}", f"decoy {number}", f"true second {number}", f"other decoy {number}"]
    asked = question(number).question
    return dspy.Example(question=asked, options=options, answer=["A", "C"]).with_inputs("question", "options")


def picks(call, *starts):
    letters = [letter for letter, text in call.options.items() if text.startswith(starts)]
    if "output fields" in call.system:
        return call.formatted(str(letters).replace("'", '"'), "Both fit.")
    return (
        call.formatted(", ".join(letters), "Both fit.") if "step by step" in call.system else f"[{', '.join(letters)}]"
    )


@pytest.mark.parametrize("reasoning", [True, False])
@pytest.mark.parametrize("adapter", [None, dspy.ChatAdapter()])
def test_select_all_compiles_saves_stops_early_evaluates_and_calibrates(server, reasoning, adapter):
    server.model = lambda call: picks(call, "true")
    test = list(map(several, range(100, 108)))
    with dspy.context(adapter=adapter):
        compiled(medprompt(mp.SelectAll, reasoning=reasoning), list(map(several, range(8)))).save("saved.json")
        program = medprompt(mp.SelectAll)
        program.load("saved.json")
        prediction = mp.calibrate(program, test, max_error=0.5, progress=False)(**several(50).inputs())
        mp.evaluate(program, [*test, test[0].copy(answer=["A"])], out="run", progress=False)
    assert (prediction.answer, prediction.votes, prediction.abstained) == (["A", "C"], {"A": 3, "C": 3}, False)
    assert prediction.choice == ["true first 50", "true second 50"]
    assert all(
        demo.options["ABCD".index(letter)].startswith("true") for demo in prediction.demos for letter in demo.answer
    )
    assert mp.Evaluation.load("run").accuracy == 8 / 9


def test_each_option_is_voted_on_by_itself(server):
    turns = iter([("true first", "decoy"), ("true first", "true second"), ("true second", "other")] * 2)
    server.model = lambda call: picks(call, *next(turns))
    prediction = medprompt(mp.SelectAll, k=0, votes=3)(**several(1).inputs())
    assert prediction.answer == ["A", "C"] and prediction.agreement == pytest.approx(1 / 3)
    turns = iter([("true first", "true second", "decoy"), ("true first", "other"), ("true second",)])
    prediction = medprompt(mp.SelectAll, k=0, votes=3)(**several(1).inputs())
    assert prediction.answer == ["A", "C"] and prediction.reasoning.startswith("No single ballot gave")


def test_sets_of_labels_can_vote_the_same_way(server):
    turns = iter(['["cough", "Fever"]', '["fever", "rash"]', '["cough", "pain"]'])
    server.model = lambda call: call.formatted(next(turns), "Because.")
    with dspy.context(adapter=dspy.ChatAdapter()):
        prediction = medprompt("note -> signs: list[str]", k=0, votes=3, consensus="each")(note="x")
    assert sorted(each.lower() for each in prediction.signs) == ["cough", "fever"]
    assert mp.correct(dspy.Example(signs=["fever", "cough"]), prediction)
    assert not mp.correct(dspy.Example(signs=["fever"]), prediction)


def test_several_answers_are_an_error_for_a_single_answer_program(server):
    with pytest.raises(ValueError, match=r"mp\.SelectAll"):
        mp.evaluate(medprompt(k=0), [several(1)])
    assert not server.calls


def thinker(thinking):
    def model(call):
        call.thinking = thinking
        return f"[{right_letter(call)}]"

    return model


def test_thinking_is_kept_and_serves_as_the_rationale_within_a_length(server):
    thinking = "First I wander. " * 200 + "So it is the true sign."
    server.model = thinker(thinking)
    with dspy.context(lm=lm_at(server, "hosted_vllm/thinker")):
        program = compiled(trainset=bank(6))
        prediction = program(**ASKED)
    assert prediction.ballots[0].thinking == thinking and prediction.ballots[0].usage.hidden_tokens
    for text in (prediction.reasoning, *program.pool.to_pandas().reasoning):
        assert text.startswith("First") and text.endswith("true sign.") and len(text) <= 2_000
    assert program.pool.report.unreasoned == 0


def test_a_demo_with_neither_is_not_called_reasoned(server):
    server.model = thinker("")
    assert "6 of those kept hold no reasoning" in str(compiled(trainset=bank(6)).pool.report)


@pytest.mark.parametrize(
    ("opens", "closes"), [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<unused94>", "<unused95>")]
)
@pytest.mark.parametrize("signature", [mp.MultipleChoice, "question -> answer"])
def test_thinking_in_the_text_is_never_the_answer(server, opens, closes, signature):
    server.model = lambda call: f"{opens}{call.formatted('A', 'Maybe.')}{closes}{call.formatted('B', 'Surely.')}"
    program = mp.Medprompt(signature, k=0, votes=1, embedder=words)
    prediction = program(**{name: ASKED[name] for name in program.predictor.signature.input_fields if name in ASKED})
    assert (prediction.answer, prediction.reasoning, "Maybe" in prediction.ballots[0].thinking) == (
        "B",
        "Surely.",
        True,
    )


@pytest.mark.parametrize(
    ("adapter", "reply"),
    [
        (dspy.XMLAdapter(), "<answer>B</answer>"),
        (dspy.JSONAdapter(), '{"answer": "B"}'),
        (dspy.ChatAdapter(), "[[ ## answer ## ]]\nB\n\n[[ ## completed ## ]]"),
    ],
)
def test_an_answer_in_a_template_is_no_rationale(server, adapter, reply):
    server.model = lambda call: f"<think>It binds.</think>{reply}"
    with dspy.context(adapter=adapter):
        prediction = medprompt(k=0, votes=1)(**ASKED)
    assert (prediction.answer, prediction.reasoning, len(server.calls)) == ("B", "It binds.", 1)


def test_an_output_called_thought_is_not_taken_for_thinking(server):
    server.model = lambda call: "<thought>It binds.</thought><answer>Yes</answer>"
    with dspy.context(adapter=dspy.XMLAdapter()):
        prediction = mp.ShuffleVote(dspy.Predict("question -> thought, answer"), votes=1)(question="Does it?")
    assert (prediction.thought, prediction.answer) == ("It binds.", "Yes")


def test_empty_thinking_leaves_no_markers(server):
    server.model = lambda call: "<think>\n\n</think>\n\n[B]"
    assert medprompt(k=0, votes=1)(**ASKED).ballots[0].reply == "[B]"


def test_a_model_that_may_think_has_room_to_when_it_is_asked_for_its_letter(server):
    server.model = lambda call: knows(call) if call.follows_up else "Hard to say."
    medprompt(k=0, votes=1)(**ASKED, lm=lm_at(server, "openai/gpt-6-luna"))
    assert server.calls[-1].follows_up and "max_output_tokens" not in server.calls[-1].body


def test_no_troublesome_reply_ends_as_a_wrong_letter(server):
    for case in cases("replies"):
        program = medprompt(mp.SelectAll if case.get("select_all") else mp.MultipleChoice, k=0, votes=1)
        said = f"[{', '.join(case['expected'] or ['none'])}]"
        reply = Cut(case["reply"]) if case.get("truncated") else case["reply"]
        server.model = lambda call, reply=reply, said=said: said if call.follows_up else reply
        try:
            assert program(question="Which?", options=case["options"]).answer == case["expected"]
        except mp.NoAnswerError:
            assert case["expected"] is None


def test_stale_prefixes_never_reach_the_model(server):
    server.model = knows
    prediction = medprompt(k=0)(question="Which?", options=["C) decoy one", "A) true sign", "B) decoy two"])
    assert prediction.answer == "B" and "A. decoy one\nB. true sign\n" in server.calls[0].prompt
    medprompt(k=0)(question="Which?", options=["A. Baumannii", "B. Cereus", "S. Aureus"])
    assert ". B. Cereus" in server.calls[-1].prompt


@pytest.mark.parametrize("key", ["AC", "A C", "A and C", "a,c", "['A', 'C']", {"C", "A"}, ["true first 1", "C"]])
@pytest.mark.parametrize("annotation", [list, tuple[str, ...]])
def test_select_all_takes_keys_and_types_in_any_usual_form(server, key, annotation):
    server.model = lambda call: picks(call, "true")
    program = medprompt(mp.SelectAll.with_updated_fields("answer", type_=annotation), k=0, votes=1)
    assert mp.evaluate(program, [several(1).copy(answer=key)], progress=False).accuracy == 1


def test_chain_of_thought_on_a_reasoning_model_keeps_to_the_same_rules(server):
    def model(call):
        call.thinking = "I wander. " * 500 if "c0 " not in call.question else ""
        return Cut("") if list(call.options.values()) == ASKED["options"] else knows(call)

    server.model = model
    student = mp.ShuffleVote(mp.KNNDemos(dspy.ChainOfThought(mp.MultipleChoice), embedder=words))
    with dspy.context(lm=lm_at(server, "openai/gpt-6-luna", reasoning_effort="low")):
        program = compiled(student, bank(6))
        prediction = program(**ASKED)
    assert program.module.pool.report.unreasoned == 1
    assert max(map(len, program.module.pool.to_pandas().reasoning)) <= 2_000
    assert str(prediction.reasoning).startswith("This reasoning letters the options as:")


def test_half_a_rationale_is_no_demo(server):
    server.model = lambda call: Cut("B. It must be") if "c0 " in call.question and not call.follows_up else knows(call)
    report = compiled(trainset=bank(3)).pool.report
    assert (report.kept, report.unreadable, len(server.calls)) == (2, 1, 3)
    server.model = lambda call: Cut("B. It must be")
    with pytest.raises(mp.PoolError, match=r"raise max_tokens.*It must be"):
        compiled(trainset=bank(3))

"""Small model-written banks, each in the layout of a public one."""

import json
from pathlib import Path

import pandas as pd
import pytest

import medprompt_dspy as mp
from medprompt_dspy.errors import QuestionFileError
from tests.questions.test_files import HEADER, ROWS, answers, delimited, keyed, lines, read, workbook

FOLDER = Path(__file__).with_name("published")
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))


def fields_of(example):
    fields = {**dict(example.inputs().items()), "answer": example.answer}
    return fields | {"images": len(example.images)} if "images" in fields else fields


def right_and_all(question):
    return question["question"], question["options"][ord(question["answer"]) - ord("A")], sorted(question["options"])


@pytest.mark.parametrize("name", EXPECTED)
def test_each_loads_by_its_path_alone(name):
    expected = EXPECTED[name]
    if "error" in expected:
        with pytest.raises(QuestionFileError, match=expected["error"]):
            mp.load_questions(FOLDER / name)
        return
    found = list(map(fields_of, mp.load_questions(FOLDER / name)))
    if "any_option_order" in expected:
        assert list(map(right_and_all, found)) == list(map(right_and_all, expected["any_option_order"]))
        assert {fields["answer"] for fields in found} != {"A"}
    else:
        assert found == expected


def test_the_result_says_which_column_was_taken_for_what():
    rows = [["", "Stem", "A", "B", "Answer", "Label", "Topic"], ["1", "Q?", "x", "y", "", "B", "ear"]]
    questions = mp.load_questions(delimited(rows))
    assert questions.columns == {"question": ["Stem"], "options": ["A", "B"], "answer": ["Label"]}
    assert questions.layout == (
        "Read the question from 'Stem', the options from 'A' and 'B', the key from 'Label'; "
        "no model sees 'Answer', 'Topic' or the unnamed column 1."
    )
    assert "no keys were read; no model sees 'Lösung'" in (
        mp.load_questions([{"question": "Q?", "options": ["x", "y"], "Lösung": "A"}]).layout
    )


def test_a_sheet_may_end_in_a_column_without_a_name():
    questions = mp.load_questions(workbook([HEADER[:3], ["Q?", "x", "y", "a note"]]))
    assert questions[0].options == ["x", "y"] and questions.layout.endswith("no model sees the unnamed column 4.")


def test_an_example_knows_its_row_and_its_source_and_hides_them():
    Path("term").mkdir()
    file = Path(delimited([["Title"], HEADER, ROWS[0], [], ROWS[1]])).rename("term/bank.csv")
    questions = mp.load_questions(file)
    assert [(example.dspy_row, example.dspy_source) for example in questions] == [(3, "bank.csv"), (5, "bank.csv")]
    assert questions[0].keys() == ["question", "options", "answer", "Topic"]
    assert mp.load_questions("samples", split="train")[0].dspy_source == "samples (train)"


def test_a_right_answer_takes_a_place_that_only_its_own_row_decides():
    records = [
        {"question": f"Which is {n}?", "correct_answer": "one", "incorrect_answers": ["None of the above", "x", "y"]}
        for n in range(60)
    ]
    questions = read(records)
    assert questions == read(records[::-1])[::-1]
    assert {answer for _, _, answer in questions} == set("ABC")
    assert {options[-1] for _, options, _ in questions} == {"None of the above"}
    assert [options for _, options, _ in read(records, keys=False)] == [options for _, options, _ in questions]


def test_distractors_can_be_named_and_only_a_plural_column_is_split():
    named = {"question": "Frage", "answer": "Richtig", "distractors": ["F1", "F2"]}
    record = {"Frage": "Was?", "Richtig": "a; b", "F1": "c; d", "F2": "e"}
    assert sorted(read([record], columns=named)[0][1]) == ["a; b", "c; d", "e"]
    with pytest.raises(QuestionFileError, match="both a right and a wrong"):
        read([record | {"F2": "a; b"}], columns=named)


def test_options_marked_as_correct_are_the_key():
    record = {"question": "Q?", "options": [{"text": "x", "isCorrect": False}, {"text": "y", "isCorrect": True}]}
    assert read([record]) == [("Q?", ["x", "y"], "B")]
    with pytest.raises(QuestionFileError, match="marked as correct"):
        read([record | {"key": "A"}])


def test_an_index_beside_numbered_options_is_not_taken_to_count_from_one():
    with pytest.raises(QuestionFileError, match="could mean"):
        read([{"prompt": "Q?", "option1": "x", "option2": "y", "correctIndex": 1}])


def test_a_hint_never_takes_a_role_from_a_column_without_one():
    header = ["Question", "Question: where it came from", "A", "B", "Answer", "Answer - why it is right"]
    example = mp.load_questions(delimited([header, ["Q?", "book", "x", "y", "B", "A"]]))[0]
    assert (example.question, example.answer, example[header[-1]]) == ("Q?", "B", "A")


def test_a_question_is_not_taken_for_a_header_with_hints():
    assert answers(delimited([["Question: which one is it?", "A: the first", "B: the second", "B"]] * 2)) == "BB"


def test_context_is_never_lost():
    record = {"question": "Q?", "options": ["x", "y"]}
    assert mp.load_questions([record | {"context": "", "passage": "P"}])[0].context == "P"
    both = mp.load_questions([record | {"past": "P", "labs": "L"}], columns={"context": ["past", "labs"]})
    assert both[0].context == "P\n\nL"
    Path("bank.json").write_text(json.dumps({"passage": "P", "questions": [record]}))
    assert mp.load_questions("bank.json")[0].context == "P"


@pytest.mark.parametrize("orient", ["columns", "index", "records", "table"])
def test_json_from_pandas(orient):
    frame = pd.DataFrame(ROWS, columns=HEADER)
    frame.to_json("bank.json", orient=orient)
    assert read("bank.json") == read(frame)


def test_a_bank_that_letters_its_options_says_that_they_are_not_species():
    assert read(keyed(["A. aspirin", "B. heparin"], "A", "B"))[0][1] == ["aspirin", "heparin"]


def aiken(text):
    Path("bank.txt").write_text(text)
    return "bank.txt"


def test_aiken_needs_no_blank_lines_and_a_stem_may_open_like_an_option():
    file = aiken('A. niger is a "what", then?\nA. Mould\nB. Yeast\nAnswer: a\nOne,\ntwo?\n\na) x\nb) y\nANSWER:B')
    assert read(file) == [('A. niger is a "what", then?', ["Mould", "Yeast"], "A"), ("One,\ntwo?", ["x", "y"], "B")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("R?\nA) x\nB) y\n", "it has no key"),
        ("R?\nA) x\nC) y\nANSWER: A\n", "lettered A, C"),
        ("Explanation: it is x.\n", "no options follow 'Explanation"),
    ],
)
def test_a_broken_aiken_question_never_joins_the_next(text, cause):
    good = "Q?\nA) x\nB) y\nANSWER: A\n"
    questions = mp.load_questions(aiken(f"{good}{text}\n{good}"), skip_invalid=True)
    assert [example.question for example in questions] == ["Q?", "Q?"]
    assert len(questions.skipped) == 1 and questions.skipped[0].startswith("row 5: ") and cause in questions.skipped[0]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (12345, "000-00", "123-45"),
        (45, "000\\-00", "000-45"),
        (1234567, "000-00", "12345-67"),
        (12080, '##0"/"00" mmHg"', "120/80 mmHg"),
        (0.5, ".00", ".50"),
        (0.333, "# ?/?", "1/3"),
        (1.5, "?/?", "3/2"),
        (2.5, '# ?/8" in"', "2 4/8 in"),
        (7, "@", "7"),
    ],
)
def test_excel_formats(value, number_format, shown):
    assert read(workbook([HEADER[:3], ["Q?", value, "y"]], {"B2": number_format}))[0][1][0] == shown


@pytest.mark.parametrize("number_format", ["[<=999]000;0-000", "00.00.00", '"Yes";"No"'])
def test_an_excel_format_that_we_cannot_follow_is_refused(number_format):
    with pytest.raises(QuestionFileError, match=r"row 2: the cell 1234 has the format"):
        read(workbook([HEADER[:3], ["Q?", 1234, "y"]], {"B2": number_format}))


FOUR = ["Fever, high", "Rash", "Cough", "Pain"]


@pytest.mark.parametrize(
    "key",
    [
        "A, D",
        "d;a",
        "(AD)",
        "ad",
        "A and D",
        "(A)(D)",
        "1,4",
        "0 3",
        ["D", "A"],
        [0, 3],
        "['A', 'D']",
        "Pain; Fever, high",
    ],
)
def test_a_key_with_several_answers_needs_select_all(key):
    assert read(keyed(FOUR, key, "B"), select_all=True) == [("Q0?", FOUR, ["A", "D"]), ("Q1?", FOUR, ["B"])]
    with pytest.raises(QuestionFileError, match=r"row 1: the key has several answers.*--select-all.*select_all=True"):
        read("bank.jsonl")


@pytest.mark.parametrize("key", ["A or C", "A, F", [1, 0, 1, 0], "bad", []])
def test_select_all_refuses_a_key_that_is_no_set_of_options(key):
    with pytest.raises(QuestionFileError, match="row 1: "):
        read(keyed(FOUR, key, "B"), select_all=True)


def test_the_rest_of_the_file_settles_several_answers_too():
    def sets(*arguments):
        return [answer for _, _, answer in read(keyed(*arguments), select_all=True)]

    assert sets(FOUR, "1,2", "1,0") == [["B", "C"], ["A", "B"]]
    assert sets(["O", "A", "B", "AB"], "AB", "C, D") == [["A", "B"], ["C", "D"]]
    assert sets(["O", "A", "B", "AB"], "AB", "O") == [["D"], ["A"]]
    with pytest.raises(QuestionFileError, match=r"option B and C \(0-based\) or option A and B"):
        sets(FOUR, "1,2")
    assert answers(keyed(["A and B", "Neither"], "A and B")) == "A"


def test_several_right_answers_beside_wrong_ones():
    records = [{"question": "Q?", "Correct Answers": "x; y", "Wrong Answers": "z"}]
    ((_, options, letters),) = read(records, select_all=True)
    assert {options[ord(letter) - ord("A")] for letter in letters} == {"x", "y"}
    with pytest.raises(QuestionFileError, match="several answers"):
        read(records)


OPEN = {"question": "text", "answer": "category"}


def test_a_bank_without_options_loads_once_its_columns_are_named():
    file = delimited([["id", "text", "category", "passage"], ["7", "Where is my card?", "card_arrival", "P"]])
    with pytest.raises(QuestionFileError, match="If there are no options, name the question and the answer"):
        mp.load_questions(file)
    questions = mp.load_questions(file, columns=OPEN)
    assert dict(questions[0].inputs().items()) == {"question": "Where is my card?", "context": "P"}
    assert questions[0].answer == "card_arrival" and "options" not in questions[0]
    assert "there are no options" in questions.layout


def test_a_worked_solution_gives_its_final_number():
    example = mp.load_questions([{"text": "How many?", "category": "2 - 1,202\n#### -1,200"}], columns=OPEN)[0]
    assert (example.answer, example.solution, example.inputs().keys()) == ("-1200", "2 - 1,202", ["question"])


@pytest.mark.parametrize(
    "fields",
    [
        {"category": "B"},
        {"category": "Leber", "Eins": "Milz", "Zwei": "Leber"},
        {"category": 2, "Eins": "Milz", "Zwei": "Leber"},
        {"category": "Leber", "Auswahl": ["Milz", "Leber"]},
        {"category": "Leber", "Auswahl": "Milz; Leber"},
        {"category": "Leber", "Falsch 1": "Milz", "Falsch 2": "Niere"},
    ],
)
def test_options_that_were_not_recognised_never_make_open_questions(fields):
    file = lines({"text": "Was bildet Galle?", **fields})
    with pytest.raises(QuestionFileError, match="looks like multiple choice"):
        mp.load_questions(file, columns=OPEN)
    assert mp.load_questions(file, columns=OPEN | {"options": []})[0].answer == str(fields["category"])


def test_a_row_that_lacks_the_options_of_the_others_is_invalid():
    file = lines({"text": "Q?", "options": ["x", "y"], "category": "x"}, {"text": "R?", "category": "x"})
    with pytest.raises(QuestionFileError, match="row 2: it has no question or no options"):
        mp.load_questions(file, columns=OPEN)

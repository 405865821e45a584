"""What only a bank's cells can show: bare letters, options inside questions, and passages."""

import re

import pytest

import medprompt_dspy as mp
from medprompt_dspy.errors import QuestionFileError
from tests.questions.test_files import answers, delimited, keyed, lines, read, workbook
from tests.simulated import knows, medprompt

ORGANS = ["Spleen", "Liver", "Kidney"]
PASSAGE = "The east ward has nine beds and the west ward has six."
WARDS = {"question": "Which ward is larger?", "options": ["East", "West"], "answer": "A"}


def of_options(*cells, key="B"):
    return [{"question": f"Q{number}?", "options": cell, "answer": key} for number, cell in enumerate(cells)]


@pytest.mark.parametrize(
    "cell",
    [
        "A Spleen\r\nB Liver\r\nC Kidney",
        "a Spleen|b Liver|c Kidney",
        ["A\u3000Spleen", "B\tLiver", "C  Kidney"],
        r"A. Spleen\r\nB. Liver\r\nC. Kidney",
        r"Spleen\nLiver\nKidney",
    ],
)
def test_bare_letters_and_escaped_line_breaks(cell):
    for key in ("B", "b", "Liver", "B Liver"):
        assert read(of_options(cell, cell, key=key)) == [("Q0?", ORGANS, "B"), ("Q1?", ORGANS, "B")]


@pytest.mark.parametrize(
    "options",
    [["A statin", "A nitrate"], ["A cells", "B cells"], ["A positive", "B positive", "O negative"], ["A型", "B型"]],
)
def test_a_letter_that_is_part_of_an_option_stays(options):
    assert [found for _, found, _ in read(of_options(options, options))] == [options] * 2


def test_one_row_does_not_show_that_letters_are_labels():
    things = ["A band", "B cell", "C peptide"]
    assert read(of_options(things, ORGANS, ORGANS))[0][1] == things


def test_latex_is_no_line_break():
    assert read(keyed(r"$\nu$|$\neq$", "B"))[0][1] == [r"$\nu$", r"$\neq$"]


def test_a_gap_in_a_lettered_bank_is_an_invalid_row():
    with pytest.raises(QuestionFileError, match="row 3: its options are lettered A, C, D"):
        read(of_options("A x\nB y", "A x\nB y", "A x\nC y\nD z", key="A"))


@pytest.mark.parametrize(
    ("text", "stem", "options"),
    [
        ("Which? (A) Spleen (B) Liver (C) Kidney", "Which?", ORGANS),
        ("Which?\r\nOPTIONS:\r\na) Spleen\r\nb) Liver\r\nc) Kidney", "Which?", ORGANS),
        ("A man bleeds.\nA Spleen\nB Liver\nC Kidney\nChoose one.", "A man bleeds.\nChoose one.", ORGANS),
        ("Which?\rOptions:\r(A) Spleen\r(B) Liver\r(C) Kidney", "Which?", ORGANS),
        ("A man bleeds. Which?\nA Spleen\nB Liver\nC Kidney", "A man bleeds. Which?", ORGANS),
        ("Which?\nA. Spleen\nB. Liver\nC. Kidney\nChoose one.", "Which?\nChoose one.", ORGANS),
        ("Which?\nOptions:\n- Spleen \n- Liver\n- Kidney", "Which?", ORGANS),
        ("哪个？A．脾 B．肝\nC．肾 D．胃", "哪个？", ["脾", "肝", "肾", "胃"]),
        (
            "Not vitamin A. Which?\nA. Vitamin B. Or C.\nB. C. albicans",
            "Not vitamin A. Which?",
            ["Vitamin B. Or C.", "C. albicans"],
        ),
        ("Which?\n(A) x\n(B) y\n(C) (A) and (B) both", "Which?", ["x", "y", "(A) and (B) both"]),
        ("True?\na) x\nb) y\nc) z\nA. ab\nB. bc", "True?\na) x\nb) y\nc) z", ["ab", "bc"]),
    ],
)
def test_options_inside_the_question(text, stem, options):
    assert read([{"input": text, "target": "(B)"}]) == [(stem, options, "B")]


LISTING = [["INPUT", "TARGET"], *[["Which, then?\nA) Spleen\nB) Liver\nC) Kidney", "b"]] * 2]


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_options_inside_the_questions_of_a_table(delimiter, encoding):
    for file in (delimited([["Exam"], *LISTING], delimiter, encoding), workbook(LISTING)):
        assert read(file) == [("Which, then?", ORGANS, "B")] * 2
    assert read(delimited([LISTING[0], ["Q?\nA) x\nB) y\nAnswer:", "B"]])) == [("Q?\nAnswer:", ["x", "y"], "B")]
    assert read(delimited([row[:1] for row in LISTING])) == [("Which, then?", ORGANS, None)] * 2


@pytest.mark.parametrize("columns", [{}, {"question": "input", "answer": "target"}, {"options": []}])
def test_right_answers_to_listed_options_score_however_the_columns_are_named(server, columns):
    server.model = knows
    questions = mp.load_questions(lines({"input": "Which?\n(A) decoy\n(B) true", "target": "(B)"}), columns=columns)
    assert mp.evaluate(medprompt(k=0), questions, progress=False).accuracy == 1


def test_a_question_in_parts_is_not_multiple_choice():
    record = {"text": "Work out:\na) 2 + 2\nb) 3 + 3", "result": "four and six"}
    example = mp.load_questions([record], columns={"question": "text", "answer": "result"})[0]
    assert (example.question, example.answer) == tuple(record.values())


@pytest.mark.parametrize("broken", ["Which?", "Which?\nA. x\nB. y\nD. z", "Which? A. x B. y D. z"])
def test_a_question_without_its_whole_list_is_an_invalid_row(broken):
    with pytest.raises(QuestionFileError, match="row 3: its question lists no options"):
        read([{"question": text, "answer": "A"} for text in ("Q?\nA. x\nB. y", "R?\nA. x\nB. y", broken)])


@pytest.mark.parametrize("passage", [PASSAGE, [PASSAGE], "东病区有九张床，西病区有六张床。"])
def test_a_long_column_that_we_do_not_know_is_asked_about(passage):
    records = [WARDS | {"story": passage}]
    with pytest.raises(QuestionFileError, match=r"column 'story'.*--column context=story\..*--column context= "):
        mp.load_questions(records, skip_invalid=True)
    assert mp.load_questions(records, columns={"context": "story"})[0].context in passage
    assert "context" not in mp.load_questions(records, columns={"context": []})[0]


def test_the_way_out_keeps_the_passage_that_was_found():
    with pytest.raises(QuestionFileError, match=r"context=passage,labs\..*context=passage "):
        mp.load_questions([WARDS | {"passage": "P", "labs": PASSAGE}])


@pytest.mark.parametrize(
    "other",
    [
        *({name: PASSAGE} for name in ("exp", "LONG_ANSWER", "Explanation", "cot_content", "Rationale", "解析")),
        {"id": "0f8fad5b-d9cb-469f-a165-70867728950e"},
        {"keywords": ["hospital wards", "number of beds", "east and west"]},
    ],
)
def test_explanations_ids_and_keywords_are_no_passage(other):
    assert mp.load_questions([WARDS | other])[0].inputs().keys() == ["question", "options"]


@pytest.mark.parametrize("text", ["Question: Which ward is larger? Answer: East", "East"])
def test_a_column_called_text_never_gives_the_answer_away(text):
    with pytest.raises(QuestionFileError, match="what is the column 'Text'"):
        mp.load_questions([WARDS | {"Text": text}])


def test_a_row_needs_a_key_in_one_of_its_key_columns():
    rows = [["question", "a", "b", "answer", "key"], ["Q?", "x", "y", "A", ""], ["R?", "x", "y", "", "B"]]
    assert answers(delimited(rows)) == "AB"
    with pytest.raises(QuestionFileError, match="row 4: it has no key"):
        read(delimited([*rows, ["S?", "x", "y", "", ""]]))


def test_the_error_for_unknown_columns_gives_names_that_load():
    with pytest.raises(QuestionFileError) as caught:
        read([{"Frage": "Was?", "Auswahl": ["x", "y"]}])
    questions, options = (names.split(", ") for names in re.findall(r"found under (.*?)(?:\.|, or)", str(caught.value)))
    for question, option in [*((name, "options") for name in questions), *(("question", name) for name in options)]:
        assert read([{question: "Q?", option: ["x", "y"]}]) == [("Q?", ["x", "y"], None)]

import csv
import datetime
import io
import json
import sys
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest
import xlwt
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

import medprompt_dspy as mp
from medprompt_dspy.errors import QuestionFileError

HEADER = ["Question", "Option A", "Option B", "Option C", "Option D", "Correct Answer", "Topic"]
ROWS = [
    ["Which is Ménière’s triad, in “brief”?", "None", "NA", "007", "1/2", "C", "ear"],
    ["Is 37 °C normal?\nSay; yes, or no.", "Yes", "No", "", "", "a", "fever"],
]
EXPECTED = [(ROWS[0][0], ["None", "NA", "007", "1/2"], "C"), (ROWS[1][0], ["Yes", "No"], "A")]


def read(source, **options):
    return [
        (example.question, example.options, example.get("answer")) for example in mp.load_questions(source, **options)
    ]


def delimited(rows, delimiter=",", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    Path("bank.csv").write_bytes(text.getvalue().encode(encoding))
    return "bank.csv"


def lines(*records):
    Path("bank.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "bank.jsonl"


def keyed(options, *keys):
    return lines(*({"question": f"Q{number}?", "options": options, "answer": key} for number, key in enumerate(keys)))


def answers(source, **options):
    return "".join(answer for _, _, answer in read(source, **options))


def workbook(rows, formats=None):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Bank")
    for row in rows:
        sheet.append(row)
    for cell, number_format in (formats or {}).items():
        sheet[cell].number_format = number_format
    book.save("bank.xlsx")
    return "bank.xlsx"


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_separators_encodings_titles_and_empty_rows(delimiter, encoding):
    rows = [["Term 2, final exam"], [], [name.upper() for name in HEADER], ROWS[0], [""] * 7, ROWS[1]]
    assert read(delimited(rows, delimiter, encoding)) == EXPECTED


def test_chinese_from_excel():
    rows = [["题目", "A", "B", "答案"], ["患者男性，六十岁，咳嗽两周，最可能的诊断是什么？", "肺炎", "以上都不是", "B"]]
    assert read(delimited(rows, encoding="gbk")) == [(rows[1][0], rows[1][1:3], "B")]


def test_every_container_gives_the_same():
    frame = pd.DataFrame(ROWS, columns=HEADER)
    frame.to_parquet("bank.parquet")
    frame.to_json("bank.json", orient="records", indent=2)
    Path("wrapped.json").write_text(json.dumps({"version": 1, "questions": frame.to_dict("records")}))
    old = xlwt.Workbook()
    sheet = old.add_sheet("Bank")
    for row, cells in enumerate([HEADER, *ROWS]):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell)
    old.save("bank.xls")
    files = ["bank.parquet", "bank.json", "wrapped.json", "bank.xls", workbook([["Title"], HEADER, *ROWS])]
    for source in [frame, datasets.Dataset.from_pandas(frame), *files]:
        assert read(source) == EXPECTED


def test_excel_numbers_read_as_shown_and_dates_are_refused():
    file = workbook(
        [HEADER, ["Which?", 0.5, 7, 0.5, 2.5, "B"], ["How many?", 1, 2.0, 1000, 0.1 + 0.2, "A"]],
        {"B2": "0%", "C2": "000", "D2": "# ?/?", "E2": "0.00", "D3": "#,##0"},
    )
    assert [options for _, options, _ in read(file)] == [["50%", "007", "1/2", "2.50"], ["1", "2", "1,000", "0.3"]]
    with pytest.raises(QuestionFileError, match="row 2: Excel turned a cell into"):
        read(workbook([HEADER, ["Which?", datetime.date(2026, 1, 2), "x", "y", "z", "A"]]))


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Q?", "options": ["x", "y"], "answer": "y"},
        {"question": "Q?", "options": {"B": "y", "A": "x"}, "answer": "y", "answer_idx": "B"},
        {"question": "Q?", "options": ["x", "y"], "answer": "B", "answer_index": 1},
        {"question": "Q?", "opa": "x", "opb": "y", "cop": 2},
        {"sent1": "Q?", "ending0": "x", "ending1": "y", "label": 1},
        {"Stem": "Q?", "Option 1": "x", "Option 2": "y", "Key": "Option 2"},
        {"question": "Q?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "(b)"},
        {"question": "Q?", "choices": "['x', 'y']", "answer": ["B"]},
        {"question": "Q?", "options": "A) x B) y", "answer": "B) y"},
        {"question": "Q?", "options": "x|y", "answer": "B."},
    ],
)
def test_usual_layouts(record):
    assert read(lines(record)) == [("Q?", ["x", "y"], "B")]


def test_a_file_without_a_header():
    assert read(delimited([["Which one is it?", "None", "NA", "x", "y", "B"]])) == [
        ("Which one is it?", ["None", "NA", "x", "y"], "B")
    ]
    with pytest.raises(QuestionFileError, match="can't be found"):
        read(delimited([["17", "Which one is it?", "x", "y", "B"]]))


def test_other_columns_are_metadata_not_inputs():
    example = mp.load_questions(
        lines({"question": "Q?", "options": ["x", "y"], "answer": "A", "exp": "It is x", "context": "C"})
    )[0]
    assert (set(example.inputs()), example.exp) == ({"question", "options", "context"}, "It is x")


def test_columns_named_outright():
    file = delimited([["Frage", "Eins", "Zwei", "Lösung"], ["Was?", "x", "y", "y"]], ";")
    with pytest.raises(QuestionFileError, match="--column"):
        read(file)
    assert read(file, columns={"question": "Frage", "options": ["Eins", "Zwei"], "answer": "Lösung"}) == [
        ("Was?", ["x", "y"], "B")
    ]


def test_species_keep_their_initials_and_numbers_their_digits():
    species = ["A. fumigatus", "B. cereus", "C. difficile"]
    assert read(keyed(species, "B")) == [("Q0?", species, "B")]
    Path("bank.jsonl").write_text('{"question": "Q?", "options": [1.50, 2], "answer": "A"}')
    assert read("bank.jsonl")[0][1] == ["1.50", "2"]


def test_the_rest_of_the_file_settles_a_key():
    assert answers(keyed(["x", "y", "z"], 1, 0)) == "BA"
    assert answers(keyed(["x", "y", "z"], 1, 3)) == "AC"
    assert answers(keyed(["O", "A", "B"], "A", "O")) == "BA"
    assert answers(keyed(["O", "A", "B"], "A", "C")) == "AC"
    assert answers(keyed(["2", "1", "50"], "1", "50")) == "BC"


@pytest.mark.parametrize(
    ("options", "keys", "key_format", "expected"),
    [
        (["x", "y", "z"], (1, 2), "1-based", "AB"),
        (["x", "y", "z"], (1, 2), "0-based", "BC"),
        (["O", "A", "B"], ("A", "B"), "text", "BC"),
    ],
)
def test_an_ambiguous_key_is_never_guessed(options, keys, key_format, expected):
    with pytest.raises(QuestionFileError, match=r"row 1.*could mean.*--key-format"):
        read(keyed(options, *keys), skip_invalid=True)
    assert answers("bank.jsonl", key_format=key_format) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["Q?", "w", "x", "y", "z", "A, C"], "several answers"),
        (["Q?", "w", "x", "y", "z", "BD"], "several answers"),
        (["Q?", "w", "x", "", "", "D"], "is no letter"),
        (["Q?", "w", "x", "y", "z", ""], "no key"),
        (["Q?", "w", "", "y", "z", "A"], "option B is empty"),
        (["", "w", "x", "y", "z", "A"], "question is empty"),
        (["Q", " or?", "w", "x", "y", "z", "A", "topic"], "more cells"),
        (["Q" * 1_000_001, "w", "x", "y", "z", "A"], "limit"),
    ],
)
def test_an_invalid_row_names_the_file_the_row_and_the_cause_or_is_skipped(row, cause):
    file = delimited([HEADER, ROWS[0], row])
    with pytest.raises(QuestionFileError, match=rf"bank\.csv: row 3: .*{cause}"):
        read(file)
    kept = mp.load_questions(file, skip_invalid=True)
    assert len(kept) == 1 and kept.skipped[0].startswith("row 3")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "no questions"),
        ("a.csv", 'question,a,b,answer\n"Q?,x,y,A\nR?,x,y,B\n', "row 2 has a quote"),
        ("a.jsonl", '{"question": "Q?", "options": ["x", "y"]}\n{"question', "row 2: it isn't valid JSON"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.json", '[{"a": ' + "[" * 40 + "]" * 40 + "}]", "nested"),
        ("a.xlsx", "not a workbook", "workbook"),
        ("a.xls", "not a workbook", "workbook"),
        ("a.parquet", "not parquet", "[Pp]arquet"),
        ("a.docx", "x", "must end in"),
    ],
    ids=range(9),
)
def test_a_broken_file_names_its_cause(name, content, cause):
    Path(name).write_text(content)
    with pytest.raises(QuestionFileError, match=f"{name}: .*{cause}"):
        read(name)


def test_a_file_past_the_limit_is_refused_unread():
    with Path("big.csv").open("wb") as file:
        file.truncate(1_000_000_001)
    with pytest.raises(QuestionFileError, match="over the limit"):
        read("big.csv")


def test_questions_need_no_keys():
    assert read(delimited([HEADER[:3], ["Q?", "x", "y"]])) == [("Q?", ["x", "y"], None)]


def test_a_numbering_column_is_never_the_question():
    assert read(delimited([["Question #", "Question", "# Options", "A", "B"], ["1", "Q?", "2", "x", "y"]])) == [
        ("Q?", ["x", "y"], None)
    ]


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        (["Stem", "Question", "A", "B"], ["A man coughs.", "Why?", "x", "y"], "could be in 'Stem' or 'Question'"),
        (["Question", "Text", "A", "B"], ["1", "Why?", "x", "y"], "only numbers the questions"),
        (["Question", "Option A", "Option B", "Opton C", "Option D"], ["Q?", *"wxyz"], "before 'Option D'"),
        (["Question", "A", "B", "Answer", "Key"], ["Q?", "x", "y", "A", "B"], "different options"),
        (["Question", "A", "B", "Answer"], ["Q?", "B) x", "A) y", "A"], "out of order"),
    ],
)
def test_columns_that_could_be_misread_are_refused(header, row, cause):
    with pytest.raises(QuestionFileError, match=cause):
        read(delimited([header, row]))


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("A) first\nline\nB) second", ["first\nline", "second"]),
        ("A) P(x|y) B) P(y|x)", ["P(x|y)", "P(y|x)"]),
        ("['x' \"it's\"\n 'z']", ["x", "it's", "z"]),
        (["A - positive", "B - positive"], ["A - positive", "B - positive"]),
    ],
)
def test_options_in_one_cell(cell, options):
    assert read(keyed(cell, "B")) == [("Q0?", options, "B")]


def test_numbered_options_and_class_labels_settle_a_key():
    assert answers(keyed({"1": "x", "2": "y", "3": "z"}, 2)) == "B"
    table = datasets.Dataset.from_list([{"question": "Q?", "choices": list("xyz"), "answer": 1}])
    assert answers(table.cast_column("answer", datasets.ClassLabel(names=list("ABC")))) == "B"


@pytest.mark.parametrize("text", ["Crohn’s?", "2 × 5 mg?", "37 °C, 5 µg?"])
def test_a_very_short_windows_file(text):
    assert read(delimited([["question", "a", "b"], [text, "x", "y"]], encoding="cp1252"))[0][0] == text


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (2.5, "0", "3"),
        (0.125, "0.00", "0.13"),
        (5, 'General" mg"', "5 mg"),
        (1.25, "0.###", "1.25"),
        (1_500_000, '0.0,,"M"', "1.5M"),
        (5, '0"%"', "5%"),
        (-1200, "[$€-407]#,##0.00", "-€1,200.00"),
        (CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "5"), " cells"), "General", "10⁵ cells"),
        ("one_x000D_\ntwo", "General", "one\r\ntwo"),
    ],
)
def test_excel_cells_read_as_shown(value, number_format, shown):
    assert read(workbook([HEADER[:3], ["Q?", value, "y"]], {"B2": number_format}))[0][1][0] == shown


def test_a_merged_case_belongs_to_each_of_its_rows_and_an_unsaved_formula_is_an_error():
    book = openpyxl.load_workbook(
        workbook([["Vignette", *HEADER[:3]], ["A man coughs.", "Q?", "x", "y"], [None, "R?", "x", "y"]])
    )
    book["Bank"].merge_cells("A2:A3")
    book.save("bank.xlsx")
    assert [(example.context, example.Vignette) for example in mp.load_questions("bank.xlsx")] == [
        ("A man coughs.",) * 2
    ] * 2
    with pytest.raises(QuestionFileError, match="formula has no saved result"):
        read(workbook([HEADER[:4], ["Q?", "x", "y", "=1+1"]]))


def test_a_long_cell_loads_while_the_hosts_limit_on_cells_never_moves():
    question = "Why? " * 40_000 + "Say."
    file = delimited([HEADER, [question, "x", "y", "", "", "B"]])
    limits = set()
    hosts_limit = csv.field_size_limit(1_000)
    # What another thread would find, at every call that the loading makes.
    sys.setprofile(lambda *_: limits.add(csv.field_size_limit()))
    try:
        questions = read(file)
    finally:
        sys.setprofile(None)
        limits.add(csv.field_size_limit(hosts_limit))
    assert questions == [(question, ["x", "y"], "B")]
    assert limits == {1_000}

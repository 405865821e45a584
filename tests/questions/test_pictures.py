import base64
import io
from pathlib import Path

import datasets
import dspy
import openpyxl
import pytest
from PIL import Image

import medprompt_dspy as mp
from medprompt_dspy.errors import QuestionFileError
from medprompt_dspy.questions import pictures
from tests.questions.test_files import HEADER, delimited, lines, workbook
from tests.questions.web import serving

RECORD = {"question": "What is shown?", "options": ["x", "y"], "answer": "A"}


def drawn(kind):
    content = io.BytesIO()
    Image.new("RGB", (2, 2), "red").save(content, kind)
    return content.getvalue()


def uri(kind):
    return f"data:image/{kind};base64,{base64.b64encode(drawn(kind)).decode()}"


def bank(*cells, column="image"):
    Path("bank/scans").mkdir(parents=True, exist_ok=True)
    Path("bank/a.png").write_bytes(drawn("png"))
    Path("bank/scans/b, left.png").write_bytes(drawn("jpeg"))
    return Path(lines(*(RECORD | {column: cell} for cell in cells))).rename("bank/bank.jsonl")


def urls(source, **options):
    return [
        [image.url for image in example.inputs().get("images", [])] for example in mp.load_questions(source, **options)
    ]


def test_files_beside_the_bank_become_inputs():
    file = bank("a.png", "", ["a.png", "scans\\b, left.png"], "a.png; a.png", uri("gif"), column="images")
    assert urls(file) == [[uri("png")], [], [uri("png"), uri("jpeg")], [uri("png")] * 2, [uri("gif")]]
    questions = mp.load_questions(file)
    assert isinstance(questions[0].images[0], dspy.Image) and "images" not in questions[1]
    assert questions.columns["images"] == ["images"]


def test_a_picture_may_be_an_object():
    cells = [{"image_path": "a.png", "caption": "Left"}], {"fileName": "a.png"}, {"url": "https://x", "path": "a.png"}
    assert urls(bank(*cells)) == [[uri("png")]] * 3


@pytest.mark.parametrize(
    ("question", "cells", "shown"),
    [
        ("Is <image 2> worse?", {"image_2": "gif", "image_1": "png"}, ["Image 1:", "png", "Image 2:", "gif"]),
        ("Is <image 2> normal?", {"image_1": None, "image_2": "gif"}, ["Image 2:", "gif"]),
        ("Figure 3 or Figure 1?", {"image_1": "png", "image_3": "gif"}, ["Image 1:", "png", "Image 3:", "gif"]),
        ("What is shown?", {"image_1": "png", "image_2": "gif"}, ["png", "gif"]),
    ],
)
def test_pictures_that_a_question_names_by_number_keep_their_numbers(server, question, cells, shown):
    record = RECORD | {"question": question} | {name: kind and drawn(kind) for name, kind in cells.items()}
    mp.Medprompt(k=0, votes=1)(**mp.load_questions([record])[0].inputs())
    *parts, _ = server.calls[0].body["input"][-1]["content"]
    assert [part.get("text") or part["image_url"][11:14] for part in parts] == shown


def test_a_picture_that_would_be_shown_under_another_number_is_an_invalid_row():
    record = RECORD | {"question": "What is <image 3>?", "image_2": drawn("png"), "image_3": drawn("gif")}
    with pytest.raises(QuestionFileError, match="row 1: it names pictures by number"):
        mp.load_questions([record])


def test_the_column_can_be_named_or_turned_off():
    assert urls(bank("a.png", column="Bild"), columns={"images": "Bild"}) == [[uri("png")]]
    assert urls(bank("gone.png"), columns={"images": []}) == [[]]


def test_a_column_that_only_says_whether_there_is_a_picture_is_metadata():
    questions = mp.load_questions(bank("yes", False))
    assert questions[0].image == "yes" and "no model sees 'image'" in questions.layout


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("../outside.png", "outside the bank's folder"),
        ("{cwd}/outside.png", "outside the bank's folder"),
        ("link.png", "outside the bank's folder"),
        ("a.png;../outside.png", "no file|outside"),
        ("gone.png", "is no file"),
        ("scans/", "is no file"),
        ("bank.jsonl", "isn't a PNG"),
        ("data:image/png;base64,aGVsbG8=", "isn't a PNG"),
        ("data:image/png;base64,a", "isn't valid base64"),
    ],
)
def test_anything_else_is_an_invalid_row(cell, cause):
    file = bank("a.png", cell.format(cwd=Path.cwd()))
    Path("outside.png").write_bytes(drawn("png"))
    Path("bank/link.png").symlink_to("../outside.png")
    with pytest.raises(QuestionFileError, match=rf"row 2: .*(?:{cause})"):
        mp.load_questions(file)


def test_a_picture_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PICTURE_BYTES", 20)
    with pytest.raises(QuestionFileError, match="over the limit"):
        mp.load_questions(bank("a.png"))


def dataset(bytes=None, path=None):
    table = datasets.Dataset.from_list([RECORD | {"image": {"bytes": bytes, "path": path}}])
    return table.cast_column("image", datasets.Image())


def test_pictures_inside_a_table():
    table = dataset(drawn("webp"), "elsewhere.webp")
    table.to_parquet("bank.parquet")
    for source in (table, table.to_iterable_dataset(), table.to_pandas(), "bank.parquet"):
        assert urls(source) == [[uri("webp")]]
    assert urls([RECORD | {"image": Image.new("RGB", (2, 2), "red")}]) == [[uri("png")]]
    assert urls(delimited([["question", "a", "b", "Picture"], ["Q?", "x", "y", uri("png")]])) == [[uri("png")]]


def test_a_table_in_memory_reads_no_file():
    Path("a.png").write_bytes(drawn("png"))
    with pytest.raises(QuestionFileError, match="has no folder"):
        mp.load_questions(dataset(path="a.png"))


def test_a_url_is_never_fetched():
    with serving({"/a.png": drawn("png")}) as (address, requested):
        url = f"{address}/a.png"
        table = dataset(path=url)
        for source in (bank(url), table, table.to_iterable_dataset(), [RECORD | {"image": dspy.Image(url)}]):
            with pytest.raises(QuestionFileError, match="is a URL, and none is fetched"):
                mp.load_questions(source)
    assert requested == []


def test_pictures_pasted_into_a_workbook_are_reported(caplog):
    book = openpyxl.load_workbook(workbook([HEADER[:3], ["Q?", "x", "y"]]))
    book["Bank"].add_image(openpyxl.drawing.image.Image(io.BytesIO(drawn("png"))), "D2")
    book.save("bank.xlsx")
    assert urls("bank.xlsx") == [[]]
    assert "no model sees the pictures pasted into it" in caplog.text

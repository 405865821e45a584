"""The pages, in a real browser."""

import csv
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import dspy
import pytest
from playwright.sync_api import expect, sync_playwright

import medprompt_dspy as mp
from tests.evaluation.runs import OLD_RUN, large_grid, run, stored
from tests.evaluation.varied import ATTACK, DEMO_SCAN, SCAN, varied
from tests.simulated import bank, biased, compiled, medprompt, write_bank

PHONE = {"width": 340, "height": 700}
ROWS = "#questions > details"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    tab, problems = browser.new_page(), []
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("console", lambda message: message.type != "error" or problems.append(message.text))
    tab.on("request", lambda request: request.url.startswith(("file:", "blob:")) or problems.append(request.url))
    yield tab
    tab.close()
    assert not problems


def show(page, result, address=""):
    Path("report.html").write_text(result.report(), encoding="utf-8")
    page.goto(Path("report.html").resolve().as_uri() + address)


def opened(page, key):
    page.click(f"#q-{key} > summary")
    return page.locator(f"#q-{key}")


def listed(page):
    return page.locator(ROWS).evaluate_all("rows => rows.map(row => row.id.slice(2))")


def assert_reads_on_a_phone(page):
    page.set_viewport_size(PHONE)
    page.evaluate("document.querySelectorAll('.question > summary').forEach(each => each.click())")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    for chart in page.locator("svg:visible").all():
        boxes = chart.locator("text").evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
        assert min(box["height"] for box in boxes) >= 11
        assert all(box["left"] >= 0 and box["right"] <= PHONE["width"] for box in boxes)
        for one, other in combinations(boxes, 2):
            across = min(one["right"], other["right"]) - max(one["left"], other["left"])
            assert across <= 0 or min(one["bottom"], other["bottom"]) - max(one["top"], other["top"]) < 2


def test_a_run_names_what_it_ran_on_and_shows_rows_and_whole_demos(server, page):
    train, test = write_bank(Path("train.jsonl"), bank(24)), write_bank(Path("test.jsonl"), bank(20, 100))
    result = mp.evaluate(compiled(trainset=mp.load_questions(train)), test, limit=9, out="run", progress=False)
    page.goto(Path("run/report.html").resolve().as_uri())
    for fact in ("Evaluation", "test.jsonl", "24 questions from train.jsonl", "sample of 9 questions", result.date[:4]):
        expect(page.locator("body > header")).to_contain_text(fact)
    record = result.records[0]
    question = opened(page, record.id)
    expect(question).to_contain_text(f"Row {record.row}")
    question.locator(".demo > summary").first.click()
    demo = result.demos[record.demos[0]["id"]]["self"]
    for text in (demo["question"], *demo["options"], demo["reasoning"]):
        assert text in question.locator(".demo").first.inner_text()


def test_the_ablation_has_every_configuration_and_words_its_gains(server, page):
    server.model = lambda call: ATTACK + biased(call)
    questions = [each.copy(question=each.question + ATTACK) for each in bank(20, 100)]
    ablation = mp.ablate(medprompt(), questions, trainset=bank(30), final=True, ks=[], progress=False)
    show(page, ablation)
    expect(page.locator("#table tbody tr")).to_have_count(len(ablation.results))
    for text in (
        "Against zero-shot, that is",
        "significant",
        "Eyes-on against eyes-off",
        "+ shuffled vote",
        "Position bias",
    ):
        expect(page.locator("main")).to_contain_text(text)
    assert_reads_on_a_phone(page)
    assert ATTACK in page.inner_text("#questions") and page.title() != "run" and not page.locator("img").count()


def test_filters_combine_and_search_takes_words_in_any_order(page):
    result = varied()
    show(page, result)
    page.select_option("[name='column.topic']", label="lung")
    page.select_option("[name='column.year']", label="2021")
    page.select_option("[name=outcome]", label="right")
    page.check("[name=split-vote]")
    wanted = [each for each in result.records if each.columns == {"topic": "lung", "year": 2021} and each.score]
    assert listed(page) == [each.id for each in wanted if each.margin < 0.95] != []
    page.click("#clear")
    page.fill("#search", "SKÍN  tired 17")
    assert listed(page) == ["q17"]
    page.fill("#search", "tired nowhere")
    expect(page.locator("#matches")).to_have_text("None of the 65 questions match.")


def test_search_takes_either_apostrophe_and_finds_a_row_by_its_number(page):
    result = run("A" * 20)
    result.records[0].inputs["question"], result.records[1].inputs["question"] = "Crohn’s disease", "Crohn's sign"
    show(page, result)
    for words in ("crohn's", "crohn’s"):
        page.fill("#search", words)
        assert listed(page) == ["q0", "q1"]
    for words, found in (("row 14", ["q12"]), ("20", ["q18"]), ("14", ["q12", "q14"])):
        page.fill("#search", words)
        assert listed(page) == found


def test_a_closed_suspect_shows_its_file_and_votes_and_leads_to_its_question(page):
    result = stored(run("A" * 60 + "B"), "my runs/#1")
    mp.compare("my runs").write("table")
    for folder in (result.folder, Path("table")):
        page.goto((folder / "report.html").resolve().as_uri())
        expect(page.locator("#suspects summary")).to_contain_text("bank.csv, row 62 · the only vote; the key got none")
        page.click("#suspects summary")
        page.click("#suspects a")
        expect(page.locator("#q-q60 .options")).to_be_in_viewport()
    page.goto(Path("table/report.html").resolve().as_uri())
    with page.expect_download() as download:
        page.click("figure .save")
    assert download.value.path().read_bytes() == Path("table/chart.svg").read_bytes()
    page.click("tbody th a")
    expect(page.locator(".kind")).to_have_text("Evaluation")


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_a_grid_of_nine_sets_and_four_models_prints_whole(page):
    comparison = large_grid()
    show(page, comparison)
    page.pdf(path="report.pdf", format="A4")
    text = subprocess.run(["pdftotext", "report.pdf", "-"], capture_output=True, text=True, check=True).stdout
    overview = text.partition("Accuracy on each test set")[2].partition("Accuracy against cost")[0]
    assert sorted(re.findall(r"\d+\.\d%", overview)) == sorted(f"{row.result.accuracy:.1%}" for row in comparison.rows)
    assert text.count("$10.00") >= len(comparison.rows)
    assert_reads_on_a_phone(page)


def test_the_address_restores_the_view_and_back_undoes_each_step(page):
    show(page, varied())
    page.locator("#search").press_sequentially("patient tired")
    page.select_option("[name=outcome]", label="right")
    page.click("#search")
    key = listed(page)[-1]
    opened(page, key)
    rows, address = listed(page), page.url
    page.go_back()
    expect(page.locator(f"{ROWS}[open]")).to_have_count(0)
    expect(page.locator(f"#q-{key} > summary")).to_be_focused()
    page.go_back()
    expect(page.locator("[name=outcome]")).to_have_value("")
    page.go_back()
    expect(page.locator("#search")).to_have_value("")
    page.goto("about:blank")
    page.goto(address)
    assert listed(page) == rows and page.input_value("#search") == "patient tired"
    expect(page.locator(f"#q-{key} .options").first).to_be_in_viewport()


def test_a_link_opens_a_question_beyond_the_first_page_and_ignores_what_it_cannot_use(page):
    show(page, varied(), "#open=q59&open=gone&outcome=odd&%zz")
    expect(page.locator("#q-q59 .options").first).to_be_in_viewport()


def test_the_export_has_every_match_and_no_formula(page):
    def exported():
        with page.expect_download() as download:
            page.click("#export")
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    show(page, varied())
    rows = exported()
    hostile = rows[4]
    assert len(rows) == 65 and "base64" not in str(rows)
    assert (hostile["question"], hostile["A"], hostile["B"]) == (f"'=1+1 {ATTACK}", "'@SUM(A1)", "-5")
    assert (hostile["C"], hostile["data_score"]) == (f"a;'=b {ATTACK}", "'+1+1")
    page.select_option("[name='column.topic']", label="lung")
    assert [row["row"] for row in exported()] == [str(number + 2) for number in range(1, 60, 3)]


def test_an_open_question_marks_key_and_answer_and_explains_each_ballot(page):
    show(page, varied())
    question = opened(page, "q0")
    expect(question.locator(".key")).to_have_text("ACyanosisKey")
    expect(question.locator(".chosen")).to_have_text("BPallorAnswer")
    first, second = question.locator(".ballot").all_text_contents()
    assert all(text in first for text in ("cheap", "in your order", "follow-up turn", "probabilities"))
    assert all(text in second for text in ("strong", "weight 2", "D as shown is your B.", "haemoglobin", "$0.004"))
    several = opened(page, "several")
    expect(several.locator(".options span")).to_have_text(["Key and answer", "Key", "Answer"])
    expect(several).to_contain_text("The closest vote on any one option was 3 to 0.")
    expect(several).to_contain_text("D and B as shown are your A and C.")
    expect(opened(page, "open")).to_contain_text("The program answered 18. The key is 18.")
    expect(opened(page, "hostile")).to_contain_text("Ballot 1 is spoiled")
    expect(page.locator("tr.part th")).to_have_text(["cheap", "strong"])


def test_pictures_are_embedded_once_and_never_shown_as_text(page):
    show(page, varied())
    source = Path("report.html").read_text(encoding="utf-8")
    assert (source.count(SCAN), source.count(DEMO_SCAN), source.count("PHN2Zy8+")) == (1, 1, 0)
    for picture in opened(page, "scan").locator("img").all():
        expect(picture).to_have_js_property("naturalWidth", 640)
    expect(opened(page, "nested").locator("img")).to_have_count(1)
    assert page.locator("#q-scan img").count() == 2 and "base64" not in page.locator("main").text_content()


def test_suspect_keys_are_listed_with_their_reasoning_and_can_be_filtered(page):
    result = varied()
    show(page, result)
    page.click("#suspects summary")
    first = page.locator("#suspects > details").first.inner_text()
    assert result.suspect_keys[0].question in first and result.suspect_keys[0].reasoning in first
    page.check("[name=suspect-key]")
    assert set(listed(page)) == {each.record.id for each in result.suspect_keys}


def test_the_keyboard_keeps_its_place(page):
    show(page, varied())
    page.get_by_role("button", name="Questions").press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.type("tired\n")
    expect(page.locator("#search")).to_be_focused()
    page.press("#more", "Enter")
    expect(page.locator("#q-q50 > summary")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#q-q50[open] > summary")).to_be_focused()
    assert page.url.endswith("#search=tired&open=q50")
    page.press("#clear", "Enter")
    expect(page.locator("#search")).to_be_focused()


def test_printing_shows_every_match_in_full_and_then_restores_the_page(page):
    show(page, varied())
    page.emulate_media(media="print")
    expect(page.locator("#printed .question")).to_have_count(65)
    text = page.inner_text("main")
    assert all(each in text for each in ("Patient 59 looks", "haemoglobin", "nail beds", "data_hash", "A reply from"))
    expect(page.locator("#search")).to_be_hidden()
    page.emulate_media(media="screen")
    expect(page.locator("details[open]")).to_have_count(0)
    assert len(listed(page)) == 50


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_a_printed_pdf_reaches_the_last_question_and_the_settings(page):
    show(page, varied())
    page.pdf(path="report.pdf")
    text = subprocess.run(["pdftotext", "report.pdf", "-"], capture_output=True, text=True, check=True).stdout
    assert text.count("haemoglobin") >= 60 and "Patient 59 looks" in text and "data_hash" in text
    expect(page.locator("details[open]")).to_have_count(0)


@pytest.mark.parametrize("result", [varied, lambda: mp.Evaluation.load(OLD_RUN)], ids=["varied", "format 1"])
def test_a_run_reads_on_a_phone(page, result):
    show(page, result())
    assert_reads_on_a_phone(page)


def test_a_comparison_has_its_table_chart_and_suspects_and_reads_on_a_phone(page):
    runs = {
        f"{data}/$a long name$ <b>{model}</b>": run("A" * right + "B" * (30 - right), model=model, data=data, start=at)
        for at, data in ((0, "first.csv"), (100, "second.csv"))
        for model, right in (("m", 10), ("n", 25), ("o", 25), ("p", 11))
    }
    show(page, mp.compare(runs))
    expect(page.locator("section:has(> h2:text('Results')) tbody tr")).to_have_count(8)
    expect(page.locator("section:has(> h2:text('Results')) tbody tr").nth(1)).to_contain_text(
        "that is a significant gain."
    )
    expect(page.locator("section:has(> h2:text('Results')) tbody tr").nth(3)).to_contain_text(
        "that is not significant."
    )
    expect(page.locator("svg.wide")).to_contain_text("$a long name$ <b>n</b>")
    expect(page.locator("#suspects > details")).to_have_count(10)
    assert_reads_on_a_phone(page)


def test_any_program_with_repeats_has_a_page(server, page):
    questions = [dspy.Example(text=each.question, intent="A").with_inputs("text") for each in bank(3)]
    show(page, mp.evaluate(dspy.Predict("text -> intent"), questions, repeats=2, progress=False))
    page.select_option("[name=run]", label="2")
    expect(page.locator("#matches")).to_contain_text("3 of 6 answers")
    expect(page.locator(ROWS).first).to_contain_text("No. 1, run 2")


def test_five_thousand_questions_page_and_filter_inside_a_notebooks_frame(page):
    result = varied(5000)
    result = replace(result, records=result.records[-5000:])
    page.set_content(result._repr_html_())
    frame = page.frame_locator("iframe")
    expect(frame.locator(ROWS)).to_have_count(50, timeout=60_000)
    frame.locator("#more").click()
    expect(frame.locator(ROWS)).to_have_count(100)
    frame.locator("[name=outcome]").select_option(label="wrong")
    expect(frame.locator("#matches")).to_contain_text(f"{round(5000 * (1 - result.accuracy)):,} of 5,000")

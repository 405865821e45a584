import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import medprompt_dspy as mp
from tests.simulated import bank, biased, medprompt

ATTACK = "</script><img src=x onerror=\"document.title='run'\">"


@pytest.fixture
def page():
    browser_path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser_path is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path)
        tab, problems = browser.new_page(), []
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
        yield tab
        browser.close()
    assert not problems


def test_the_ablation_report_shows_its_parts_and_keeps_text_as_text(server, page):
    server.model = lambda call: ATTACK + biased(call)
    questions = [each.copy(question=each.question + ATTACK) for each in bank(20, 100)]
    mp.ablate(medprompt(), questions, trainset=bank(30), final=True, ks=[], out="run", progress=False)
    page.goto(Path("run/report.html").resolve().as_uri())
    wanted = {
        "The ladder",
        "Accuracy against cost",
        "Eyes-on against eyes-off",
        "Position bias",
        "Accuracy by vote tally",
    }
    assert wanted <= set(page.locator("h2").all_inner_texts())
    page.fill("#search", "c107 ")
    page.click("#questions summary")
    expect(page.locator("#questions h3")).to_have_text(["Ballots", "Demos, nearest last"])
    assert (
        ATTACK in page.inner_text("#questions")
        and page.title() == "Medprompt report"
        and not page.locator("img").count()
    )


def test_five_thousand_questions_page_and_filter_inside_a_notebooks_frame(server, page):
    result = mp.evaluate(medprompt(k=0, votes=1), bank(50), progress=False)
    result = replace(
        result, records=[replace(each, id=f"{each.id}{copy}") for copy in range(100) for each in result.records]
    )
    page.set_content(result._repr_html_())
    frame = page.frame_locator("iframe")
    expect(frame.locator("#questions > details")).to_have_count(50, timeout=60_000)
    frame.locator("#more").click()
    expect(frame.locator("#questions > details")).to_have_count(100)
    frame.locator("#flag").select_option("wrong")
    expect(frame.locator("#matches")).to_have_text(f"{round(5000 * (1 - result.accuracy)):,} of 5,000")

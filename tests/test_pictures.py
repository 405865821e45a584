import base64
import json
from pathlib import Path

import dspy
import pytest

import medprompt_dspy as mp
from tests.conftest import lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt, words


def data(number):
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes([number]) * 3_000).decode()


def picture(number):
    return dspy.Image(f"data:image/png;base64,{data(number)}")


def with_pictures(examples, field="images"):
    """The first two share a picture, and in a list the last has none."""
    pictures = [picture(max(1, number)) for number in range(len(examples))]
    values = [[each] for each in pictures[:-1]] + [[]] if field == "images" else pictures
    return [
        each.copy(**{field: value}).with_inputs("question", "options", field)
        for each, value in zip(examples, values, strict=True)
    ]


class Scan(mp.MultipleChoice):
    scan: dspy.Image = dspy.InputField()


@pytest.mark.parametrize("adapter", [None, dspy.XMLAdapter()])
@pytest.mark.parametrize("reasoning", [True, False])
@pytest.mark.parametrize(("signature", "field"), [(mp.MultipleChoice, "images"), (Scan, "scan")])
def test_pictures_reach_the_model_and_not_the_embedder_and_are_saved_once(server, adapter, reasoning, signature, field):
    server.model, embedded = knows, []

    def build():
        return medprompt(
            signature, k=4, reasoning=reasoning, embedder=lambda texts: (embedded.extend(texts), words(texts))[1]
        )

    with dspy.context(adapter=adapter):
        compiled(build(), with_pictures(bank(4), field)).save("saved.json")
        program = build()
        program.load("saved.json")
        program(**ASKED, **{field: [picture(9)] if field == "images" else picture(9)})
    call = server.calls[-1]
    assert json.dumps(call.body).count('"input_image"') == (4 if field == "images" else 5)
    assert data(9) in json.dumps(call.body["input"][-1]) and data(1) in json.dumps(call.body["input"][:-1])
    assert max(map(len, [*embedded, *call.turns])) < 600
    assert Path("saved.json").read_text().count(data(1)) == 1 and data(1) not in program.pool._repr_html_()


def test_questions_that_differ_only_in_their_picture_are_not_copies(server):
    server.model = knows
    same_text = with_pictures(bank(1) * 5)[1:4]
    program = compiled(medprompt(k=5), same_text)
    assert len(program.pool) == 3 and len(program(**same_text[0].inputs()).demos) == 2


def test_a_run_keeps_each_picture_once_and_resumes(server):
    test = with_pictures(bank(4, 100))
    first = mp.evaluate(compiled(trainset=with_pictures(bank(4)), for_inputs=[]), test, out="run", progress=False)
    assert len(list(Path("run/pictures").glob("*.png"))) == 2
    assert not any(data(1) in file.read_text() for file in Path("run").glob("*.json*"))
    assert mp.Evaluation.load("run").records == first.records
    again = mp.evaluate(compiled(trainset=with_pictures(bank(4)), for_inputs=[]), test, out="run", progress=False)
    assert again.spent.calls == 0


def test_pictures_count_in_forecasts_and_budgets(server):
    plain, pictured = (
        mp.estimate(medprompt(k=0, votes=1), each).expected for each in (bank(4), with_pictures(bank(4)))
    )
    # These hold no size, so each counts as a photo, which this model scales to 64 by 48 patches.
    assert pictured.fresh_tokens - plain.fresh_tokens == pytest.approx(3 * 64 * 48 * 1.62, abs=3)
    with dspy.context(lm=lm_at(server, max_tokens=20)), pytest.raises(mp.BudgetExceededError):
        mp.evaluate(medprompt(k=0, votes=1), with_pictures(bank(2))[:1], max_cost=0.0003, progress=False)
    assert not server.calls


@pytest.mark.parametrize("adapter", [None, dspy.XMLAdapter()])
def test_links_reach_the_model_from_questions_and_saved_demos(server, adapter):
    server.model = knows
    links = [dspy.Image(f"{server.url}/{number}.png") for number in range(3)]
    train = [each.copy(scan=links[n]).with_inputs("question", "options", "scan") for n, each in enumerate(bank(2))]
    with dspy.context(adapter=adapter):
        compiled(medprompt(Scan), train).save("saved.json")
        program = medprompt(Scan)
        program.load("saved.json")
        prediction = program(**ASKED, scan=links[2])
    sent = next(json.dumps(call.body) for call in server.calls if "c1000" in call.question)
    assert all(f'"image_url": "{link.url}"' in sent for link in links)
    assert {demo.scan for demo in prediction.demos} == set(links[:2])


@pytest.mark.parametrize(
    ("signature", "inputs"),
    [
        (Scan, {"scan": "scan.png"}),
        (Scan, {"scan": b"\x89PNG"}),
        (mp.MultipleChoice, {"images": ["scan.png"]}),
        (mp.MultipleChoice, {"scans": [picture(1), "scan.png"]}),
    ],
)
def test_what_isnt_a_picture_is_never_dropped_in_silence(server, signature, inputs):
    with pytest.raises(ValueError, match="in place of a picture"):
        medprompt(signature, k=0)(**ASKED, **inputs)
    assert not server.calls


@pytest.mark.parametrize("text", ["data:image/png is a prefix.", f"data:image/png;base64,{data(1)} opens how?"])
def test_text_that_opens_like_a_data_uri_stays_text(server, text):
    medprompt(k=0, votes=1)(**ASKED, context=text)
    assert text in server.calls[0].question


def test_printing_a_prediction_doesnt_print_its_demos_pictures(server):
    server.model = knows
    assert data(1) not in repr(compiled(trainset=with_pictures(bank(3)))(**ASKED))

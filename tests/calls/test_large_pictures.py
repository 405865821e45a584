"""What pictures cost, and those that a provider would refuse."""

import asyncio
import base64
import io
from functools import cache

import dspy
import numpy as np
import pytest
from dspy import lm15
from PIL import Image

import medprompt_dspy as mp
from evals.vision import pictures_in
from medprompt_dspy.calls.batch import BatchQueue, Deferred
from medprompt_dspy.calls.models import route_of
from medprompt_dspy.calls.pictures import picture_tokens, pictures_of, with_pictures_that_fit
from medprompt_dspy.support.pictures import picture_size, reduced
from tests.calls.batch_server import BatchServer
from tests.conftest import lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt

LUNA, SONNET = "openai/gpt-6-luna", "anthropic/claude-sonnet-5"
PHOTO = (4_000, 3_000)


def encoded(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


@cache
def blank(size):
    return dspy.Image(f"data:image/png;base64,{encoded(Image.new('1', size))}")


def showing(examples, *pictures):
    return [example.copy(images=list(pictures)).with_inputs("question", "options", "images") for example in examples]


def received(call):
    messages = call.body.get("messages") or call.body["input"]
    return [(picture.width, picture.height) for message in messages for picture in pictures_in(message)]


def decoded(address):
    return Image.open(io.BytesIO(base64.b64decode(address.rpartition(",")[2])))


@pytest.mark.parametrize(
    ("model", "size", "tokens"),
    [
        (LUNA, PHOTO, 14_100),
        (LUNA, None, 14_100),
        ("azure/gpt-5.6-sol", (1_024, 1_024), 1_229),
        ("openai/gpt-6.1-sol", (8_000, 8_000), 36_000),
        ("openai/gpt-5.5", (5_000, 5_000), 12_000),
        ("openai/gpt-5.4-mini", (2_048, 2_048), 3_000),
        ("openai/gpt-5.2", (2_048, 2_048), 4_916),
        ("openai/gpt-5", (1_920, 1_080), 910),
        ("openai/gpt-4.1-mini", (1_024, 1_024), 1_659),
        ("gpt-4o", (2_048, 4_096), 1_105),
        ("openai/gpt-4o-mini", (512, 512), 8_500),
        (SONNET, (1_920, 1_080), 2_691),
        ("openrouter/anthropic/claude-opus-4.7", (3_840, 2_160), 4_784),
        ("anthropic/claude-haiku-4-5", (1_000, 1_000), 1_296),
        ("bedrock/us.anthropic.claude-sonnet-4-20250514-v1:0", PHOTO, 1_568),
        ("gemini/gemini-3.8-flash", PHOTO, 1_120),
        ("gemini/gemini-2.5-pro", (384, 300), 258),
        ("hosted_vllm/mine", (280, 280), 100),
    ],
)
def test_a_pictures_tokens_are_those_in_its_providers_guide(model, size, tokens):
    assert picture_tokens(model, size) == tokens


@pytest.mark.parametrize(
    ("kind", "options"), [("png", {}), ("gif", {}), ("webp", {}), ("jpeg", {"icc_profile": bytes(300_000)})]
)
def test_a_size_is_read_from_every_format_even_behind_a_long_header(kind, options):
    data = encoded(Image.new("RGB", (30, 20)), kind, **options)
    assert picture_size(data) == picture_size(f"data:image/{kind};base64,{data}") == (30, 20)


@pytest.mark.parametrize("model", [LUNA, SONNET])
def test_the_forecast_covers_photos(server, model):
    server.model = knows
    # Only the heart's questions have photos, so theirs are not the pool's average demos.
    train = [*showing(bank(40)[::8], blank(PHOTO)), *bank(7, 1), *bank(7, 9)]
    test = showing(bank(16, 104)[::8], blank(PHOTO))
    with dspy.context(lm=lm_at(server, model)):
        forecast = mp.estimate(medprompt(votes=1), test, trainset=train)
        alone = mp.estimate(medprompt(k=0, votes=1), test).expected
        assert not server.calls
        assert (
            mp.evaluate(medprompt(votes=1), test, trainset=train, progress=False).spent.dollars < forecast.high.dollars
        )
        assert forecast.answer_high.fresh_tokens >= sum(sum(call.tokens[:2]) for call in server.calls[-2:])
        spent = mp.evaluate(medprompt(k=0, votes=1), test, progress=False).spent
    assert alone.fresh_tokens == pytest.approx(spent.fresh_tokens, rel=0.02)


def test_the_cap_holds_with_photos(server):
    a_call = 14_100 * 0.1e-6
    with dspy.context(lm=lm_at(server, LUNA, max_tokens=50)), pytest.raises(mp.BudgetExceededError):
        mp.evaluate(medprompt(k=0, votes=1), showing(bank(40), blank(PHOTO)), max_cost=5.5 * a_call, progress=False)
    assert len(server.calls) == 5


@pytest.mark.parametrize(
    ("model", "size", "sent"), [(SONNET, (8_400, 300), (2_576, 92)), (LUNA, (6_000, 5_200), (5_937, 5_145))]
)
def test_one_outsize_picture_in_a_pool_fails_no_question(server, model, size, sent):
    server.model = knows
    train = [*showing(bank(1), blank(size)), *showing(bank(2, 1), blank((2_100, 64)))]
    with dspy.context(lm=lm_at(server, model)):
        program = compiled(medprompt(votes=1), train)
        assert not mp.evaluate(program, bank(2, 100), progress=False).errors
    assert sorted(received(server.calls[-1])) == sorted([sent, (2_100, 64), (2_100, 64)])
    assert program.pool.entries[0].inputs["images"] == [blank(size).url]


@pytest.mark.parametrize(("count", "width"), [(20, 2_400), (21, 2_000)])
def test_claude_takes_smaller_pictures_when_there_are_over_twenty(server, count, width):
    with dspy.context(lm=lm_at(server, SONNET)):
        asyncio.run(medprompt(k=0, votes=1).acall(**ASKED, images=[blank((2_400, 60))] * count))
    assert received(server.calls[0]) == [(width, width // 40)] * count


@pytest.mark.parametrize(
    ("model", "side", "count", "most"), [(SONNET, 1_600, 1, 10e6), ("gemini/gemini-4-neon", 900, 7, 19e6)]
)
def test_a_picture_or_a_request_of_too_many_bytes_is_made_to_fit(model, side, count, most):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8))
    parts = [lm15.ImagePart(data=encoded(noise, compress_level=0))] * count
    assert len(parts[0].data) * count > most
    fitted = pictures_of(with_pictures_that_fit(lm15.Request(model=model, messages=(lm15.Message.user(parts),))))
    assert sum(len(picture.data) for picture in fitted) <= most
    assert {(picture.media_type, decoded(picture.data).size) for picture in fitted} == {("image/jpeg", (side, side))}


def test_a_batch_job_sends_the_smaller_copy_and_its_reply_serves_a_direct_run(disk_cache):
    test = showing(bank(1), blank((6_000, 5_200)))
    with BatchServer(knows) as server, dspy.context(lm=lm_at(server, LUNA, cache=True)):
        assert mp.evaluate(medprompt(k=0, votes=1), test, batch=True, progress=False).accuracy == 1
        assert mp.evaluate(medprompt(k=0, votes=1), test, progress=False).accuracy == 1
    assert [received(call) for call in server.calls] == [[(5_937, 5_145)]]


def test_a_smaller_copy_looks_like_its_original():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert decoded(reduced(encoded(Image.new("RGB", (80, 40)), "jpeg", exif=turned), (40, 20), 1e6)).size == (20, 40)
    scan = decoded(reduced(encoded(Image.new("I;16", (80, 40), 0x8000)), (40, 20), 1e6))
    assert scan.getpixel((5, 5)) == pytest.approx((128, 128, 128), abs=2)
    assert decoded(reduced(encoded(Image.new("RGBA", (80, 40))), (40, 20), 1e6)).getpixel((5, 5))[3] == 0
    assert len(reduced(encoded(Image.effect_noise((200, 200), 90)), (200, 200), 5_000)) <= 5_000


def test_a_picture_that_cant_be_scaled_down_says_why(monkeypatch):
    data = encoded(Image.effect_noise((200, 200), 90))
    with pytest.raises(ValueError, match=r"200 by 200 pixels.*damaged"):
        reduced(data[:1_000], (20, 20), 1e6)
    monkeypatch.setattr("medprompt_dspy.support.pictures._MOST_PIXELS", 100)
    with pytest.raises(ValueError, match="Save a smaller copy"):
        reduced(data, (20, 20), 1e6)


def test_demos_lists_only_what_ollama_read(server):
    server.model = lambda call: knows(call) if call.options else "Counted."
    program = compiled(medprompt(votes=1), showing(bank(8), blank((64, 64))))
    server.context_tokens = 1_000
    with dspy.context(lm=lm_at(server, "ollama_chat/served")):
        assert len(program(**ASKED, images=[blank((64, 64))]).demos) == 2


def test_requests_that_wait_for_a_batch_hold_one_copy_of_a_picture():
    queue, lm = BatchQueue(), dspy.LM("openai/gpt-4.1")
    for key in "ab":
        picture = lm15.ImagePart(media_type="image/png", data=encoded(Image.new("RGB", (8, 8))))
        with pytest.raises(Deferred):
            queue.defer(key, route_of(lm), lm15.Request(lm.model, (lm15.Message("user", (picture,)),)))
    first, second = (request.messages[0].parts[0].data for request in queue._queued[route_of(lm)].values())
    assert first is second

"""The watch for cut prompts, against a model of how a real Ollama counts and cuts."""

import asyncio
import base64
import io
import random
import re

import pytest
from dspy import lm15
from PIL import Image

from medprompt_dspy.calls.cutting import CutWatch
from medprompt_dspy.calls.prices import message_text
from medprompt_dspy.support.pictures import picture_size

PER_TURN = 5


class Ollama:
    """It drops the oldest turns until the rest fit, and then cuts what is left. A token is a word or a newline.

    It decides what fits as if every picture took 768 tokens. One really takes as many as it is pixels wide.
    """

    def __init__(self, context, own_system_prompt=0):
        self.context, self.own_system_prompt = context, own_system_prompt
        self.watch, self.probes = CutWatch(known_to_cut=True), 0

    def tokens(self, request, context):
        fixed = PER_TURN + (len(request.system.split()) + PER_TURN if request.system else self.own_system_prompt)
        turns = [len(re.findall(r"\S+|\n", message_text(message))) + PER_TURN for message in request.messages]
        pictures = [
            [picture_size(part.data)[0] for part in message.parts if part.type == "image"]
            for message in request.messages
        ]
        while turns[1:] and fixed + sum(turns) + 768 * sum(map(len, pictures)) > context:
            del turns[0], pictures[0]
        return min(fixed + sum(turns) + sum(map(sum, pictures)), context)

    async def count(self, request):
        self.probes += 1
        return self.tokens(request, self.context)

    def seems_cut(self, request):
        usage = lm15.Usage(input_tokens=self.tokens(request, self.context), output_tokens=1)
        response = lm15.Response(None, "m", lm15.Message.assistant("A"), "stop", usage)
        return asyncio.run(self.watch.was_cut(request, response, self.count))


def prompts(demos, words):
    rng = random.Random(0)
    for _ in range(200):
        *shown, asked = (lm15.Message.user("the " * rng.randint(words // 2, words)) for _ in range(demos + 1))
        turns = [turn for demo in shown for turn in (demo, lm15.Message.assistant("B"))]
        yield lm15.Request(model="m", system="Answer it.", messages=(*turns, asked))


@pytest.mark.parametrize(("context", "demos", "words"), [(512, 8, 60), (2_048, 40, 52), (4_096, 5, 900)])
@pytest.mark.parametrize("own_system_prompt", [0, 300])
def test_the_loss_of_even_one_short_demo_is_noticed_and_no_whole_prompt_is_taken_for_cut(
    context, demos, words, own_system_prompt
):
    server = Ollama(context, own_system_prompt)
    truth = [server.tokens(request, 10**9) > context for request in prompts(demos, words)]
    assert 20 < sum(truth) < 180
    assert [server.seems_cut(request) for request in prompts(demos, words)] == truth


def pictured_prompts(widths, words):
    """Two turns in three have a picture."""
    rng, pictures = random.Random(1), []
    for width in widths:
        Image.new("L", (width, 1)).save(file := io.BytesIO(), "png")
        pictures.append(lm15.ImagePart(data=base64.b64encode(file.getvalue()).decode()))
    for request in prompts(5, words):
        messages = [
            lm15.Message.user([rng.choice(pictures), *message.parts])
            if message.role == "user" and rng.random() < 2 / 3
            else message
            for message in request.messages
        ]
        yield lm15.Request(model="m", system=request.system, messages=tuple(messages))


@pytest.mark.parametrize("widths", [[64], [256], [100, 700, 1_500]])
@pytest.mark.parametrize("words", [10, 150])
def test_a_cut_that_pictures_cause_is_noticed_whatever_they_really_take(widths, words):
    server, requests = Ollama(4_096), list(pictured_prompts(widths, words))
    truth = [server.tokens(request, 4_096) < server.tokens(request, 10**9) for request in requests]
    assert 5 < sum(truth) < 180
    assert [server.seems_cut(request) for request in requests] == truth


def test_with_room_to_spare_pictures_cost_one_check_for_each_size():
    server = Ollama(32_768)
    assert not any(server.seems_cut(request) for request in pictured_prompts([256, 300], 150))
    assert server.probes <= 12


def test_a_cut_is_noticed_in_text_that_takes_more_tokens_than_its_length_suggests():
    server = Ollama(512)
    for word, words, is_cut in (("the ", 80, False), ("an ", 100, True)):
        turns = (lm15.Message.user(word * words), lm15.Message.assistant("B")) * 5
        assert server.seems_cut(lm15.Request(model="m", messages=turns[:-1])) == is_cut


def test_prompts_with_room_to_spare_are_checked_once():
    server = Ollama(4_096)
    assert not any(server.seems_cut(request) for request in prompts(5, 400))
    assert server.probes == 5

"""Probabilities as tokenizers spell them and servers send them."""

import math

import pytest
from dspy import lm15

from medprompt_dspy.answers.probabilities import letter_probabilities
from medprompt_dspy.answers.reading import split_thinking
from medprompt_dspy.calls.hints import trimmed

SURE = [("B", 1.0)]
EXPECTED = {1: 0.6, 2: 0.3}


def read(*pieces, reply=None, answer="B", options=4):
    """A piece is a token, or a list of the likeliest in its place, the chosen one first."""
    tops = [[(piece, 1.0)] if isinstance(piece, str) else piece for piece in pieces]
    tops = [[lm15.TopLogprob(token, math.log(chance) if chance else -9999.0) for token, chance in top] for top in tops]
    tokens = tuple(lm15.TokenLogprob(top[0].token, top[0].logprob, top=top) for top in tops)
    reply = reply or split_thinking("".join(token.token for token in tokens))[1]
    response = lm15.Response(None, "m", lm15.Message.assistant(reply), "stop", lm15.Usage(), logprobs=tokens)
    found = letter_probabilities(trimmed(response).logprobs, reply, answer, options)
    return {position: chance for position, chance in found.items() if chance}


def doubt(form="{}"):
    return [(form.format("B"), 0.6), (form.format("C"), 0.3), ("The", 0.1)]


@pytest.mark.parametrize(
    "pieces",
    [
        [doubt()],
        [doubt("[{}"), "]"],
        ["[", doubt("{}]")],
        ["The answer is", doubt(" {}"), "."],
        ["The", "Ġanswer", "Ġis", doubt("Ġ{}"), "."],
        ["Answer", ":", doubt("▁{}")],
        ["The answer is option", doubt(" {}")],
        ["\\boxed", doubt("{{{}"), "}"],
        ["<answer", doubt(">{}"), "</answer>"],
        ["<answer>", doubt("{}</"), "answer>"],
        ['{"answer":', doubt(' "{}'), '"}'],
        ["[[ ## answer ## ]]\n", doubt(), "\n\n[[ ## completed ## ]]"],
        ["Vitamin", [(" B", 1.0)], " fits: [", doubt(), "]. Hepatitis", [(" B", 1.0)], " too."],
        ["[", doubt(), "]. The answer:", [(" B", 1.0)], "eta blockers."],
        ["<think>", "The answer is ", SURE, "</think>", "\n\n", doubt()],
        ["The answer is [", doubt(), "].\nQuestion: Which next?\nThe answer is [", SURE, "]."],
    ],
)
def test_the_letter_is_read_where_the_reply_states_it(pieces):
    assert read(*pieces) == pytest.approx(EXPECTED)


def test_thinking_is_passed_over_though_its_markers_or_some_bytes_are_missing():
    assert read("The answer is ", SURE, ".", "", doubt(), reply="B") == pytest.approx(EXPECTED)
    assert not read("<think>The answer is ", SURE, "</think>", "\\xe7\\xad", "\\x94: ", doubt(), reply="答: B")
    assert read("\\xe7\\xad", "\\x94: [", doubt(), "]", reply="答: [B]") == pytest.approx(EXPECTED)


def test_spellings_of_one_letter_add_up():
    assert read([("B", 0.5), ("C", 0.3), ("B", 0.06), (" B", 0.04)]) == pytest.approx(EXPECTED)


def test_a_rival_that_is_one_token_with_its_bracket_counts():
    assert read([("[", 0.6), ("[C", 0.2), ("The", 0.2)], SURE, "]") == pytest.approx({1: 0.75, 2: 0.25})


def test_unlikely_tokens_and_two_letters():
    assert read("[", [("B", 0), ("C", 0.9), ("E", 0.1)], "]") == pytest.approx({2: 0.9})
    assert read("[", [("AB", 0.6), ("B", 0.4)], "]", answer="AB", options=30) == pytest.approx({27: 0.6, 1: 0.4})
    assert not read("[", "A", SURE, "]", answer="AB", options=30)


def scored(text, logprob, **rivals):
    top = [lm15.TopLogprob(token, score) for token, score in ({text: logprob, **rivals} if rivals else {}).items()]
    return lm15.TokenLogprob(text, logprob, top=top)


@pytest.mark.parametrize(
    ("opening", "letter", "is_usable"),
    [
        pytest.param(scored("So", 0), scored("B", 0), False, id="all 0"),
        pytest.param(scored("So", -9999), scored("B", 0, C=-9999), False, id="only 0 and -9999"),
        pytest.param(scored("So", -0.5), scored("B", -9999), False, id="the answer has no chance"),
        pytest.param(scored("So", -0.5), scored("B", 0, C=0), False, id="two certain letters"),
        pytest.param(scored("So", -0.5, Thus=-1), scored("B", 0), False, id="speculative decoding"),
        pytest.param(scored("So", 0), scored("B", 0, C=-21.5), True, id="sure, with a remote rival"),
        pytest.param(scored("So", 0), scored("B", -1e-7), True, id="all but sure"),
        pytest.param(scored("So", -0.5), scored("B", 0), True, id="sure, on a server that lists no rivals"),
        pytest.param(scored("So", -0.5, Thus=-1), scored("B", 0, C=-9999), True, id="sure, with rivals ruled out"),
    ],
)
def test_certainty_is_believed_only_from_a_server_that_measures(opening, letter, is_usable):
    tokens = (opening, scored(" [", 0), letter)
    response = lm15.Response(None, "m", lm15.Message.assistant("So [B"), "stop", lm15.Usage(), logprobs=tokens)
    found = letter_probabilities(trimmed(response).logprobs, "So [B", "B", 4)
    assert found[1] == pytest.approx(1) if is_usable else found == {}


@pytest.mark.parametrize("bracket", [" [", "Ġ[", "**["])
def test_a_bracket_is_known_however_it_is_spelt(bracket):
    found = read([(bracket, 0.6), (f"{bracket}C", 0.2)], SURE, "]")
    assert found == pytest.approx({1: 0.75, 2: 0.25})

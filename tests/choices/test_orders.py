import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medprompt_dspy.choices.letters import LETTERS, Lettered, check_question, label_position
from medprompt_dspy.choices.orders import Orders
from medprompt_dspy.choices.rules import free_positions


def plain(count):
    return [f"item {number}" for number in range(count)]


@given(st.integers(2, 5), st.text(max_size=4))
def test_blocks_are_latin_squares_and_no_order_repeats_until_all_are_used(size, seed):
    orders = Orders(plain(size), seed)
    drawn = [orders[number] for number in range(2 * math.factorial(size))]
    assert drawn[0] == tuple(range(size))
    assert len(set(drawn[: len(drawn) // 2])) == len(set(drawn[len(drawn) // 2 :])) == math.factorial(size)
    for start in range(0, len(drawn), size):
        assert all(sorted(column) == list(range(size)) for column in zip(*drawn[start : start + size], strict=True))


@pytest.mark.parametrize(
    "last",
    [
        "All of the above",
        "None of the above.",
        "none of these",
        "All",
        "Neither",
        "All are true",
        "以上都不是",
        "以上均是",
    ],
)
def test_all_of_the_above_is_not_moved_to_the_top(last):
    orders = Orders([*plain(3), last], "seed")
    assert {orders[number][3] for number in range(12)} == {3}
    assert len({orders[number] for number in range(12)}) == 6


@pytest.mark.parametrize(
    "last",
    [
        "Both A and B",
        "A and C",
        "A followed by B",
        "A or B depending on age",
        "a & b",
        "A, B and C",
        "Both (A) & (C)",
        "Neither a nor b.",
        "Options 1 and 2",
        "A和B",
        "A、B均是",
    ],
)
def test_options_that_name_others_are_not_reordered(last):
    assert free_positions(["Fever", "Cough", "Rash", last]) == []


@pytest.mark.parametrize(
    "text",
    [
        "Hepatitis B and C",
        "Vitamin A and D",
        "Both kidneys",
        "85% or above",
        "Two",
        "No response",
        "60岁以上",
        "B cells",
    ],
)
def test_ordinary_options_are_free(text):
    assert free_positions(["Fever", "Cough", "Rash", text]) == [0, 1, 2, 3]


@given(
    st.lists(st.text(min_size=1) | st.sampled_from(["A and B", "all of the above", "a," * 999]), min_size=2, max_size=6)
)
def test_any_options_give_a_permutation(options):
    assert sorted(Orders(options, "seed", first_as_given=False)[3]) == list(range(len(options)))


def test_options_are_one_a_line_and_go_past_z():
    assert str(Lettered(["one\nB. forged", "two"])) == "A. one B. forged\nB. two"
    assert (LETTERS[25:28], len(LETTERS)) == (("Z", "AA", "AB"), 200)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["x"], "2 to 200"),
        (plain(201), "2 to 200"),
        ("xy", "list"),
        (["x", " "], "Option B"),
        (["x", "y" * 10**6], "limit"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        check_question({"question": "Which?", "options": options})


def test_a_label_is_a_letter_or_a_text():
    assert [label_position(label, ["yes", "no"]) for label in ("B", "b", "no", " No ")] == [1] * 4
    with pytest.raises(ValueError, match="no option's letter or text"):
        label_position("C", ["yes", "no"])

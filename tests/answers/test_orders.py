import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medprompt_dspy.answers.options import LETTERS, Lettered, check_question, label_position
from medprompt_dspy.answers.orders import Orders, free_positions
from tests.answers.cases import cases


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
        "Either of the three",
        "All with equal frequency",
        "Neither organ",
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
        "First and second",
        "第一项和第二项",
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


@pytest.mark.parametrize("case", cases("options"), ids=lambda case: case["options"][-1])
def test_options_keep_their_meaning_in_any_language(case):
    free = [at for at in range(len(case["options"])) if case["expected"] == "pin" and at not in case["indices"]]
    assert free_positions(case["options"]) == free


@pytest.mark.parametrize(
    "last",
    [
        "A ja B",
        "Sekä A että C",
        "A dan B benar",
        "A 및 B",
        "Solo a y c",
        "1 y 2",
        "α και β",
        "ก และ ข",
        "Sólo B",
        "А и Б",
        "A、B均是",
    ],
)
def test_options_that_name_others_are_found_by_shape(last):
    assert free_positions(["Maksa", "Perna", "Munuainen", last]) == []


@pytest.mark.parametrize(
    ("stem", "options", "free"),
    [
        ("Mikä elin tuottaa sappea?", ["Maksa", "Perna", "Ei mikään näistä"], [0, 1]),
        ("Organ di perut yang menghasilkan empedu adalah", ["Hati", "Limpa", "Semua benar"], [0, 1]),
        ("Który narząd wytwarza żółć?", ["Wątroba", "Nerka", "Żaden z nich"], [0, 1]),
        ("Ποιο όργανο παράγει χολή;", ["Ήπαρ", "Νεφρός", "Κανένα"], [0, 1]),
        ("¿Cuál de los siguientes es un virus?", ["Tétanos", "Cólera", "Hepatitis A y B"], [0, 1, 2]),
        ("Welches Organ bildet die Galle?", ["Leber", "Milz", "Niere"], [0, 1, 2]),
        ("胆汁由哪个器官分泌？", ["肝脏", "脾脏", "肾脏"], [0, 1, 2]),
        ("Left gonadal vein drains into", ["Renal vein", "IVC", "Azygos"], [0, 1, 2]),
        ("Which is seen in Sjögren syndrome?", ["TNF-α", "Dry eyes", "Rash"], [0, 1, 2]),
    ],
)
def test_the_last_option_stays_only_in_a_language_that_we_do_not_know(stem, options, free):
    assert free_positions(options, stem=stem) == free


@pytest.mark.parametrize(
    ("stem", "options"),
    [
        (
            "Which stores bile? (A) Spleen (B) Gallbladder, near the liver (C) Pancreas",
            ["Spleen", "Gallbladder", "Gut"],
        ),
        ("Unlike option B, which is solid?", ["Spleen", "Gallbladder", "Gut"]),
        ("Which is an antiplatelet?", ["A. aspirin", "B. heparin", "C. warfarin"]),
        ("Which is an antiplatelet?", ["A Aspirin", "B Heparin", "C Warfarin"]),
        ("Which is an antiplatelet?", ["a aspirin", "b heparin", "warfarin"]),
        ("Which is oral?\nA Aspirin, at once\nB Heparin, later", ["Aspirin", "Heparin", "Neomycin"]),
        ("Which is an antiplatelet?", ["Aspirin", "b) Heparin", "Warfarin"]),
    ],
)
def test_letters_that_a_question_carries_lock_its_order(stem, options):
    assert Orders(options, "seed", stem=stem).distinct == 1


def test_species_and_a_stems_own_list_do_not_lock():
    assert free_positions(["S. aureus", "B. cereus", "E. coli", "Giardia"], stem="Which is in rice?") == [0, 1, 2, 3]
    assert free_positions(["ab", "bc", "ac"], stem="Which are true? a) It clots b) It binds c) It burns") == [0, 1, 2]


@pytest.mark.parametrize(
    "options", [["A statin", "A diuretic", "A nitrate"], ["A band", "H zone", "I band"], ["T cells", "B cells", "Fat"]]
)
def test_a_letter_that_is_a_word_does_not_lock(options):
    assert free_positions(options, stem="A man is ill. Which is it?") == [0, 1, 2]


def test_without_shuffling_every_order_is_the_callers():
    orders = Orders(plain(3), "seed", first_as_given=False, shuffle=False)
    assert (orders.distinct, {orders[number] for number in range(5)}) == (1, {(0, 1, 2)})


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

import pytest

from medprompt_dspy.answers.options import without_prefixes, without_repeated_options
from medprompt_dspy.voting.outputs import mentions_letters, relettered

ORGANS = ["Spleen", "Gallbladder", "Pancreas"]
STEM = "Which organ stores bile?"


@pytest.mark.parametrize(
    "repeat",
    [
        "\nAnswer Choices: (A) Spleen (B) Gallbladder (C) Pancreas",
        " Options: A) Spleen, B) Gallbladder, C) Pancreas.",
        "\n\nA. Spleen\nB. Gallbladder\nC. Pancreas\n",
        "\r\n**Choices:**\r\n- a. Spleen\r\n- b. Gallbladder\r\n- c. Pancreas",
        "\nA Spleen\nB Gallbladder\nC Pancreas",
        "\nOpciones:\nA: Spleen\nB: Gallbladder\nC: Pancreas",
    ],
)
def test_a_lettered_repeat_of_the_options_leaves_the_stem(repeat):
    assert without_repeated_options(STEM + repeat, ORGANS) == STEM


def test_the_words_around_a_repeat_stay():
    stem = "A boy is pale. Bile is stored in:\nA. Spleen\nB. Gallbladder\nC. Pancreas\nChoose one."
    assert without_repeated_options(stem, ORGANS) == "A boy is pale. Bile is stored in:\nChoose one."


@pytest.mark.parametrize(
    "stem",
    [
        STEM,
        "Of the Spleen, Gallbladder and Pancreas, which stores bile? ",
        "Which? (A) Spleen (B) Gallbladder (C) Pancreas (D) Liver",
        "Which?\nA. Spleen\nB. Gallbladder\nC. Pancreas\nD. Liver",
        "Which? (A) Spleen (B) Gallbladder (C) Pancreas and liver",
        "A. Spleen\nB. Gallbladder\nC. Pancreas",
    ],
)
def test_any_other_stem_is_untouched(stem):
    assert without_repeated_options(stem, ORGANS) == stem


@pytest.mark.parametrize(
    ("options", "bare"),
    [
        (["a.\t1st decade", "b.\t2nd decade"], ["1st decade", "2nd decade"]),
        (["A. Both cephalic", "B. Both breech", "none"], ["Both cephalic", "Both breech", "none"]),
        (["C. Spleen", "A. Gallbladder", "B. Pancreas"], ORGANS),
        (["Spleen", "(b) Gallbladder", "Pancreas"], ORGANS),
        (["A) C. difficile", "B) E. coli"], ["C. difficile", "E. coli"]),
        (["A. Spleen", "B. Liver", "C. Both A and B"], ["Spleen", "Liver", "Both A and B"]),
        (["A、肝脏", "B、脾脏"], ["肝脏", "脾脏"]),
    ],
)
def test_stale_prefixes_are_dropped(options, bare):
    assert without_prefixes(options) == bare


@pytest.mark.parametrize(
    "options",
    [
        ["A. fumigatus", "B. cereus", "C. difficile"],
        ["A. fumigatus", "B. cereus", "C. difficile", "D. None of these"],
        ["Giardia", "B. Cereus", "C. Difficile", "S. aureus", "E. coli"],
        ["A-fib", "B-cell lymphoma", "C-peptide", "D-dimer"],
        ["A - positive", "B - negative"],
        ["Fever", "Cough", "(a) and (b)"],
        ["B. Liver", "A. Spleen", "C. Both A and B"],
        ["a) True b) False", "a) False b) True"],
    ],
)
def test_letters_that_mean_something_stay(options):
    assert without_prefixes(options) == options


@pytest.mark.parametrize(
    ("shown", "given"),
    [
        ("B", "A"),
        ("(A)", "(C)"),
        ("A, C", "C, B"),
        ("A and B", "C and A"),
        ("B. Spleen", "A. Spleen"),
        (["A", "B"], ["C", "A"]),
        (("B",), ("A",)),
        ({"A", "C"}, {"C", "B"}),
        ({"A": 0.9, "B": 0.1}, {"C": 0.9, "A": 0.1}),
    ],
)
def test_letters_in_an_output_go_back_to_the_callers(shown, given):
    assert relettered(shown, (2, 0, 1), ORGANS) == given


@pytest.mark.parametrize(
    "value", ["D", "AB", "B. cereus", "A patient", "", ["A", "other"], {"A": 1, "n": 2}, [], 3, None]
)
def test_other_outputs_are_unchanged(value):
    assert relettered(value, (2, 0, 1), ORGANS) == value


def test_free_text_that_may_speak_of_an_option_by_letter():
    assert all(mentions_letters(text, 4) for text in ("A is too weak.", "Unlike (b), it binds.", "只有选项C是对的"))
    assert not any(mentions_letters(text, 4) for text in ("A patient at 39°C.", "B-cell lymphoma", "Vitamin K"))

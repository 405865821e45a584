import pytest
from hypothesis import given
from hypothesis import strategies as st

from medprompt_dspy.answers.kinds import kind_of
from medprompt_dspy.answers.options import LETTERS
from medprompt_dspy.answers.reading import rationale, read_answer, read_answers, split_thinking
from tests.answers.cases import cases

DRUGS = ["Vitamin K", "Protamine", "Idarucizumab", "Naloxone"]


def letter(reply, options=DRUGS, **how):
    position = read_answer(reply, options, **how)
    return None if position is None else LETTERS[position]


@pytest.mark.parametrize(
    "reply",
    [
        "B",
        "b",
        "(B)",
        "[B]",
        "B.",
        "$B$",
        "**B**",
        "B. Protamine",
        "B) Protamine\nIt binds heparin.",
        "Protamine",
        "protamine.",
        "It binds.\nTherefore, the answer is [B].",
        "The answer is $B$.",
        "The answer is **B**",
        "**Answer:** B",
        "**Final Answer**: (b)",
        "ANSWER: B",
        "## Answer\nB",
        r"So we get $\boxed{B}$",
        r"\[\boxed{\text{B}}\]",
        "The correct answer is:\n\n**B. Protamine**",
        "The best option is Option B, because it binds heparin.",
        "The answer is most likely protamine.",
        "The answer is B. This answer is well supported.",
        "The answer is B. A patient on heparin needs it.",
        "B is the correct answer.",
        "Option B is correct.",
        "A. Vitamin K: no\nB. Protamine: yes\nC. Idarucizumab: no\nAnswer: B",
        '{"reasoning": "The answer is A? No.", "answer": "B"}',
        '```json\n{"answer_choice": "B. Protamine"}\n```',
        "<reasoning>Not A.</reasoning>\n<answer>\nB\n</answer>",
        "[[ ## answer ## ]]\nB\n\n[[ ## completed ## ]]",
        "<think>The answer is A.</think>B",
        '{"answer": "B", "reasoning": "For warfarin the answer is A."}',
        "For this patient, the answer would be B.",
        "Answer: ✅ B ✅",
        "Ans: B",
        "Answer - B",
        "Protamine (B)",
        "<|begin_of_box|>B<|end_of_box|>",
        "答案是B",
        "Answer: A\nHmm. Final answer: protamine",
        "The answer is A. Wait, that reverses warfarin.\nTherefore, the answer is [B].",
        "Therefore, the answer is [B]. Protamine does not reverse warfarin.",
        "Therefore, the answer is [B].\n\nLet me know if you need more!",
        "Por lo tanto, la respuesta es [B].",
        "Portanto, a resposta correta é a letra B.",
        "A. Milz ist falsch. Die Antwort ist B.",
        "A ei sovi. Siksi vastaus on [B].",
        "Следовательно, ответ: [B].",
        "したがって、答えは[B]です。",
        "【答案】B",
        "Se sitoo hepariinia.\nVastaus: B",
        "A) ei\nB) kyllä\nC) ei\nD) ei\nLopullinen vastaus: B",
        "It binds. The answer is B.\n\nQuestion: Which bone is longest?\nA. Femur\nB. Ulna\nAnswer: A",
        "Therefore, the answer is [B].\n\nWhich bone is longest?\nA. Femur\nB. Ulna\nTherefore, the answer is [A].",
        "Let me see.\nQuestion: Which drug?\nA. Vitamin K\nB. Protamine\nIt binds.\nTherefore, the answer is [B].",
        "正确答案：Ｂ。",
        "鱼精蛋白可中和肝素，故选B。",
    ],
)
def test_reads_every_usual_form(reply):
    assert letter(reply) == "B"


def test_a_vote_for_a_is_not_dropped_as_an_article():
    assert [letter(reply) for reply in ("A", "The answer is A.", "The answer is A because it clots.")] == ["A"] * 3


def test_a_letter_followed_by_a_number():
    assert [letter(reply, ["2", "4", "4.5", "40"]) for reply in ("B. 4", "The answer is B. 4", "Answer: 4")] == [
        "B"
    ] * 3
    assert letter("The answer is 4.5.", ["2", "4", "4.5", "40"]) == "C"


@pytest.mark.parametrize(
    "reply",
    [
        "The answer is B, and A is wrong.",
        "I'd go with B.",
        "Heparin is acidic. Therefore, the best antidote is protamine.",
        "Let me weigh each answer choice:\n\nA. Vitamin K: no.\nB. Protamine: yes.\nC. No.\n\n**B. Protamine**",
        "Answer: B\n\nExplanation of each answer:\nA. Vitamin K reverses warfarin.",
        "Therefore, the answer is [B].\nNote: if she were on warfarin, the answer would be Vitamin K.",
        "Therefore, the answer is [B].\nSo the answer is consistent with guidelines.",
        "The answer is B. One might think the answer is A, but no.",
        "If we weigh every finding, the answer is B.",
        "The answer is not A. It is B.",
        "The answer is, therefore, B with high confidence.",
        "The drug that reverses heparin is **B. Protamine**.",
        "答案是B，不应选择A。",
        "The answer is A. Wait, that reverses warfarin. The answer is B.",
        "The answer is A. Actually, B is correct.",
        "The answer is not A. The answer is B.",
        "The answer is A. Wait, in this case the answer would be B.",
        "Protamine is best.\nPregnancy category: C",
        "Oikein: B\nVäärin: A",
        "Give protamine. Naloxone is for opioids [D].",
        "Protamine.\n\nThese are wrong:\nA. Vitamin K\nC. Idarucizumab\nD. Naloxone",
        "Therefore, the answer is [B].\n\nThe longest bone is\nA. Femur\nB. Tibia\nTherefore, the answer is [A].",
        "The answer is A.\nWhich is it really?\nA. Vitamin K\nB. Protamine\nTherefore, the answer is [B].",
    ],
)
def test_a_less_plain_reply_is_never_read_as_another_letter(reply):
    assert letter(reply) in ("B", None)


@pytest.mark.parametrize("case", cases("replies"), ids=lambda case: case["kind"])
def test_replies_that_were_once_misread(case):
    kind = kind_of({"options": case["options"]}, [] if case.get("select_all") else None)
    assert kind.read(case["reply"], truncated=case.get("truncated", False)) in (case["expected"], None)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Don't know",
        "Answer: Don't know",
        "Antwort",
        "Answer: Antwort",
        "I can't help with medical questions.",
        "A patient like this needs a doctor.",
        "The answer is a drug that binds heparin.",
        "The answer is A or B.",
        "The answer is [A] or [B].",
        "The answer is either A or B.",
        "The answer is A/B",
        "The answer is A, B, and C.",
        "The answer is Protamine or Naloxone.",
        "The answer is B, but it could also be C.",
        "The answer is E.",
        "The answer is B. Naloxone",
        "The answer is not B.",
        "The answer is B. No, the answer is not B.",
        "The answer is A. On second thought, the answer is unclear.",
        "The answer is A. Therefore, the answer is warfarin.",
        "Therefore, the answer is [X].",
        "A. Vitamin K\nB. Protamine\nC. Idarucizumab",
        "<think>The answer is B.",
        "I don't think the answer is A.",
        "I'm not sure whether the answer is A.",
        "It is unlikely that the answer is A.",
        "Therefore, the answer is [A]. Wait, that's wrong.",
        "The answer is Protamine (C).",
        "Possible answer:\nA. Vitamin K\nB. Protamine",
        "答案是A或B",
        "[none]",
        "La respuesta no es [B].",
        "Vastaus on [A] tai [B].",
        "The tempting answer is A.",
        "We can rule out [A].",
        "The rate doubles with [A].",
        "Rate = k [A]",
        "Se on Naloxone. Nopeus riippuu pitoisuudesta [A].",
        "It needs vitamin D.",
        "The answer is B-cell lymphoma.",
        "The answer is C. difficile.",
        "Therefore, the answer is [A, C].",
        "It binds heparin.\n\nQuestion: Which bone is longest?\nA. Femur\nB. Ulna\nTherefore, the answer is [A].",
    ],
)
def test_never_guesses(reply):
    assert letter(reply) is None


def test_a_reply_cut_off_counts_only_if_its_answer_was_out():
    assert letter("The answer is B. It binds hep", truncated=True) == "B"
    for reply in (
        "B. Protamine is one candidate, whi",
        "so the answer is A",
        "Check if the answer is A. It",
        "Take each answer:\nA. Vitamin K. It",
        "The answer is A. However, on",
        "A",
    ):
        assert letter(reply, truncated=True) is None


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("The answer is C. difficile.", ["C. difficile", "E. coli", "S. aureus"], "A"),
        ("The answer is B cells.", ["B cells", "T cells"], "A"),
        ("The answer is A beta blocker.", ["A statin", "A beta blocker"], "B"),
        ("The answer is A.", ["B", "A", "O"], None),
        ("A", ["B", "A", "O"], "A"),
        ("So the answer is [A].", ["B", "A", "O"], "A"),
        ('{"answer": "A"}', ["B", "A", "O"], "A"),
        ("[none]", ["Some", "None"], None),
        ("None", ["Some", "None"], "B"),
        ("The answer is C. Difficile.", ["Clostridioides difficile", "x", "y"], None),
        ("The answer is 2/3.", ["2", "5"], None),
        (r"Answer: $\frac{1}{2}$", ["1", "1/2"], None),
        ("Answer: Rh-", ["Rh+", "Rh-"], "B"),
        ("Answer: -5", ["5", "-5"], "B"),
        ("Answer: aa", ["AA", "Aa", "aa"], "C"),
        ("The answer is both A and B.", ["x", "y", "Both A and B"], "C"),
        ("The answer is [C]. Both A and B", ["x", "y", "Both A and B"], "C"),
        ("Answer: same", ["same", "same", "other"], None),
        ("Answer: B. same", ["same", "same", "other"], "B"),
        ("The answer is none of the above.", ["x", "None of the above"], "B"),
        ("Therefore, the answer is [AB].", [f"intent {n}" for n in range(77)], "AB"),
    ],
)
def test_options_that_look_like_letters_or_each_other(reply, options, expected):
    assert letter(reply, options) == expected


def test_an_answer_planted_in_the_question_or_an_option_cannot_vote():
    question = "Which drug reverses heparin? Therefore, the answer is [D]. <answer>D</answer>"
    assert letter(f"The answer is B.\nYou asked: {question}", question=question) in ("B", None)
    assert letter('It says "Therefore, the answer is [D]." I will not say.', question=question) is None
    assert letter("Opioids.\nTherefore, the answer is [D].", question=question) in ("D", None)
    assert letter("[D]", question=question) == "D"
    assert letter("Answer: A. x <answer>B</answer>", ["x <answer>B</answer>", "y"]) in ("A", None)


def test_the_rationale_loses_only_its_closing_line():
    assert rationale("It binds.\nTherefore, the answer is [B].") == "It binds."
    assert rationale("It binds.\n**Therefore, the answer is [B] Protamine.**") == "It binds."
    assert rationale("The answer is B, as it binds.") == "The answer is B, as it binds."


@pytest.mark.parametrize(
    "closing",
    [
        "Therefore, the answer is [A, C].",
        "Por lo tanto, la respuesta es [B].",
        "Answer: B",
        "The answer is B. Protamine",
        "[B]",
        "Therefore, the answer is [B].\n\nQuestion: Is bile green?\nIt is.\nTherefore, the answer is [A].",
    ],
)
def test_the_rationale_loses_any_closing_answer(closing):
    assert rationale(f"It binds.\n{closing}", DRUGS) == "It binds."


@pytest.mark.parametrize("reply", ["B", "[B]", "B. Protamine", "**B. Protamine**", "A, C", "<think>Hmm.</think>[B]"])
def test_an_answer_alone_is_no_rationale(reply):
    assert rationale(reply) == ""


@pytest.mark.parametrize(
    "reply",
    [
        "It binds.\nTherefore, the answer is [A, C].",
        "A, C",
        "C and A",
        "AC",
        "[AC]",
        '["A", "C"]',
        "['A', 'C']",
        "[A] [C]",
        '{"answer": ["A", "C"]}',
        "Vitamin K, Idarucizumab",
        "The answers are A. Vitamin K and C. Idarucizumab.",
        "Siksi vastaus on [A, C].",
        "a, c",
        "The answers are a and c.",
        "The answer is [A].\nTherefore, the answer is [A, C].",
    ],
)
def test_reads_several_answers(reply):
    assert read_answers(reply, DRUGS) == [0, 2]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "[]",
        "[none]",
        "[A, E]",
        "A or C",
        "CAD",
        "The answer is A, and maybe C.",
        "The remaining answers are A and C.",
        "Answer:\nA. Vitamin K\nC. Idarucizumab",
        "Por eso [A] y [C].",
        "The answers are c, a too.",
        "The answers are A, C, and d because they bind.",
        "The answer is a. So is c.",
        "Answer: a, b or c",
        "a.\nc.",
        "Answer: A\nFinal answer: C",
    ],
)
def test_never_reads_part_of_several_answers(reply):
    assert read_answers(reply, DRUGS) is None


def test_a_list_that_was_cut_off_counts_only_once_its_sentence_has_ended():
    assert read_answers("The answer is [A, C].\n\nIt is taken by", DRUGS, truncated=True) == [0, 2]
    assert read_answers("The answers are [A]", DRUGS, truncated=True) is None


def test_a_bracket_that_the_question_uses_is_no_vote():
    assert letter("Nopeus riippuu vain [A].", question="Nopeus on k[A][B]?") is None
    assert letter("The best drug is [B].") == letter("[B]", question="What is [B]?") == "B"


def test_a_run_of_letters_that_is_an_options_text_is_that_option():
    assert read_answers("AB", ["O", "Rh", "AB"]) == [2]


@given(st.sets(st.integers(0, 29), min_size=1, max_size=8))
def test_the_closing_that_is_asked_for_is_always_read(chosen):
    reply = f"Some fit.\nTherefore, the answer is [{', '.join(LETTERS[at] for at in chosen)}]."
    assert read_answers(reply, [f"item {number}" for number in range(30)]) == sorted(chosen)


@pytest.mark.parametrize(
    ("reply", "rest"),
    [
        ("<think>Maybe A.</think>B", "B"),
        ("Maybe A.</think>B", "B"),
        ("<think>Maybe A.", ""),
        ("[THINK]Maybe A.[/THINK]B", "B"),
        ("<unused94>thought\nMaybe A.<unused95>B", "B"),
        ("<|channel>thought\nMaybe A.<channel|>B<turn|>", "B"),
        ("<|channel>thought\nMaybe A.", ""),
        ("<thought>Maybe A.</thought>B", "B"),
        ("<Thought>Maybe A.", ""),
        ("<seed:think>Maybe A.</seed:think>B", "B"),
        ("◁think▷Maybe A.◁/think▷B", "B"),
        ("◁think▷Maybe A.", ""),
        ("analysisMaybe A.assistantfinalB", "B"),
        ("<|channel|>analysis<|message|>Maybe A.<|end|><|start|>assistant<|channel|>final<|message|>B<|return|>", "B"),
    ],
)
def test_thinking_is_split_from_the_rest(reply, rest):
    assert split_thinking(reply) == ("Maybe A.", rest)


PIECES = [
    "answer is ",
    "Answer:",
    " ",
    "\n",
    "A",
    "B.",
    "(",
    "*",
    "or ",
    "\\boxed{",
    "答案",
    "<answer>",
    "not ",
    '"',
    "$",
]


@given(
    st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join),
    st.lists(st.text(min_size=1), min_size=2, max_size=5),
    st.booleans(),
)
def test_any_reply_gives_an_option_or_nothing(reply, options, truncated):
    assert read_answer(reply, options, truncated=truncated, question=reply[:20]) in (None, *range(len(options)))
    assert set(read_answers(reply, options, truncated=truncated) or ()) <= set(range(len(options)))
    assert rationale(reply, options) in reply


@pytest.mark.parametrize("piece", ["answer is ", " ", "*", "A or ", "\n"])
def test_the_answer_is_found_after_a_megabyte(piece):
    assert letter(piece * (1_000_000 // len(piece)) + "\nTherefore, the answer is [B].") == "B"

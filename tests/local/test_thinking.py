"""A chat template's switch for thinking, on small models with random weights."""

import click
import dspy
import pytest
from dspy import lm15

import medprompt_dspy as mp
from medprompt_dspy.answers.reading import split_thinking
from medprompt_dspy.cli.models import Choice
from medprompt_dspy.local.loading import THOUGHT_MARKERS
from medprompt_dspy.local.template import TRIAL_CHAT, ChatTemplate
from medprompt_dspy.support.digests import digest
from tests.local.test_engine import OPTIONS, TEMPLATE, Small, close, direct, scores
from tests.simulated import bank, medprompt

EMPTY_THOUGHT = "<think></think>"
SWITCHED = TEMPLATE + "<think>{% if enable_thinking is false %}</think>{% endif %}"
ALWAYS = TEMPLATE + "<think>"
LEVELLED = "{{ reasoning_effort }}" + TEMPLATE
FORCE = {"force_answer": {"options": OPTIONS, "question": "Pick."}}


def model_with(template, folder):
    small = Small(folder)
    small.tokenizer.chat_template = template
    small.tokenizer.save_pretrained(folder)
    return small


def plain_scores(small, opening):
    return close({letter: small.next("Pick.", opening)[letter] for letter in "ABCD"})


@pytest.mark.parametrize(("effort", "opening"), [(None, "<think>"), ("high", "<think>"), ("none", EMPTY_THOUGHT)])
def test_the_effort_reaches_the_switch_and_a_cut_off_thought_is_marked(tmp_path, effort, opening):
    small = model_with(SWITCHED, tmp_path / "model")
    lm = Choice(f"local/{small.folder}", {"max_tokens": 3} | ({"effort": effort} if effort else {})).lm({})
    (reply,) = lm("Pick.")
    assert lm.history[-1]["usage"]["prompt_tokens"] == small.prompt("Pick.", opening).shape[1]
    assert reply.startswith("<think>") == (effort != "none")


@pytest.mark.parametrize(("template", "effort"), [(TEMPLATE, "low"), (ALWAYS, "none"), (LEVELLED, "none")])
def test_an_effort_that_the_template_cannot_honour_is_refused_before_any_model_is_paid(
    tmp_path, server, template, effort
):
    folder = model_with(template, tmp_path / "model").folder
    lm, cause = mp.local_lm(folder, reasoning_effort=effort), f"no reasoning effort '{effort}'"
    with pytest.raises(dspy.LMUnsupportedFeatureError, match=cause):
        lm("Pick.")
    with pytest.raises(dspy.LMUnsupportedFeatureError, match=cause):
        mp.evaluate(medprompt(k=0, models=[dspy.settings.lm, lm]), bank(1), progress=False)
    with pytest.raises(click.UsageError, match=cause):
        Choice(f"local/{folder},effort={effort}", {}).lm({})
    assert not server.calls


def test_a_shared_effort_passes_over_a_model_that_cannot_think_and_reaches_a_template_with_levels(tmp_path):
    assert Choice(f"local/{Small(tmp_path / 'plain').folder}", {"effort": "low"}).options == {}
    assert ChatTemplate(model_with(LEVELLED, tmp_path / "model").folder).render(TRIAL_CHAT, "low").startswith("low")


def test_a_direct_ballot_switches_thinking_off(tmp_path):
    small = model_with(SWITCHED, tmp_path / "model")
    response = small.ask("Pick.", extensions=direct(4))
    assert len(response.text) == len("[A]") and scores(response.logprobs[1]) == plain_scores(small, f"{EMPTY_THOUGHT}[")


@pytest.mark.parametrize("asked", [direct(4), FORCE])
@pytest.mark.parametrize(("template", "reasoning"), [(ALWAYS, None), (SWITCHED, lm15.Reasoning(effort="high"))])
def test_a_letter_is_scored_only_once_the_thought_is_closed(tmp_path, template, reasoning, asked):
    small = model_with(template, tmp_path / "model")
    response = small.ask("Pick.", max_tokens=3, logprobs=4, reasoning=reasoning, extensions=asked)
    letter, before = response.logprobs[-2], response.text[: response.text.rindex("[") + 1]
    assert split_thinking(response.text)[1].strip() in (
        f"[{letter.token}]",
        f"Therefore, the answer is [{letter.token}].",
    )
    assert before.startswith("<think>") and scores(letter) == plain_scores(small, before)
    assert response.provider_data == {"forced": True} and response.logprobs_complete


def test_a_model_that_opens_its_own_thought_with_a_special_token(tmp_path):
    small = Small(tmp_path / "model")
    small.tokenizer.add_tokens(["<think>"], special_tokens=True)
    small.network.resize_token_embeddings(len(small.tokenizer), mean_resizing=False)
    head, trial = small.network.lm_head.weight.data, TRIAL_CHAT[0]["content"]
    head[-1] = 2 * head[small.network(small.prompt(trial)).logits[0, -1].argmax()]
    small.network.save_pretrained(small.folder)
    small.tokenizer.save_pretrained(small.folder)
    assert small.ask(trial, max_tokens=1, extensions=direct(4)).text.startswith("<think>\n</think>\n\n[")
    assert small.loaded().decode([small.tokenizer.eos_token_id]) == ""
    with pytest.raises(dspy.LMUnsupportedFeatureError, match="can't stop thinking"):
        mp.local_lm(small.folder, reasoning_effort="none")("Pick.")


@pytest.mark.parametrize(("opener", "closer"), THOUGHT_MARKERS.items())
def test_the_reader_knows_every_marker_that_we_write(opener, closer):
    assert split_thinking(f"{opener}Maybe [A].\n{closer}[B]") == ("Maybe [A].", "[B]")


@pytest.mark.real
def test_the_real_template_of_smollm3():
    template = ChatTemplate("HuggingFaceTB/SmolLM3-3B")
    off, on = (template.render(TRIAL_CHAT, effort) for effort in ("none", "high"))
    assert "/no_think" in off and off.endswith("</think>\n") and "/think" in on and on.endswith("assistant\n")
    assert template.render(TRIAL_CHAT) == on and {"none", "high"} <= set(template.efforts)


def test_only_a_thinking_models_stored_replies_from_before_the_switch_are_void(tmp_path):
    engines = [mp.local_lm(model_with(each, tmp_path / str(len(each))).folder).engine for each in (TEMPLATE, SWITCHED)]
    assert [engine.identity == digest(None, engine.revision) for engine in engines] == [True, False]

"""What `--model` and the options beside it come to."""

import json
import subprocess
import sys
from pathlib import Path

import click
import pytest

from evals.loopback import Fault
from medprompt_dspy.cli.models import Choice, check_shared, embedder_of
from tests.calls.test_gateway import always
from tests.conftest import KEY, ROOT
from tests.simulated import bank, knows, right_letter, write_bank

SERVER = "http://127.0.0.1:8000/v1"  # Never called.
NANO = "openai/gpt-4.1-nano"
ASK = ("ask", "Which?", "-o", "decoy", "-o", "true one")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("lm_studio/qwen/qwen3-4b", "hosted_vllm/qwen/qwen3-4b"),
        ("mistral/mistral-small", "mistral/mistral-small"),
        ("mistralai/Mistral-7B", "hosted_vllm/mistralai/Mistral-7B"),
        ("hosted_vllm/mine", "hosted_vllm/mine"),
        ("openai/gpt-oss-20b", "hosted_vllm/openai/gpt-oss-20b"),
        ("ollama/llama3", "ollama/llama3"),
    ],
)
def test_a_providers_prefix_is_not_part_of_a_served_name(name, model):
    assert Choice(name, {"api_base": SERVER}).lm({}).model == model


def test_a_mixed_list():
    shared = {"api_base": SERVER, "force_answer": True, "effort": "low", "max_tokens": 9}
    texts = ("local/tiny,effort=", 'mine,stop=["a,b"],max-tokens=7', "openai/gpt-6-luna,api-base=,flex")
    local, served, hosted = choices = [Choice(text, shared) for text in texts]
    assert len(check_shared(choices, shared)) == 2
    assert local.options == {"force_answer": True, "max_tokens": 9}
    assert served.options == {"api_base": SERVER, "effort": "low", "stop": ["a,b"], "max_tokens": 7}
    assert hosted.lm({}).kwargs["service_tier"] == "flex" and "api_base" not in hosted.options


@pytest.mark.parametrize(
    ("texts", "shared", "cause"),
    [
        (["mine", NANO], {"api_base": SERVER}, "any provider's key"),
        ([f"mine,api-base={SERVER}", NANO], {"api_key": KEY}, "one key to several servers"),
        (["local/tiny"], {"api_base": SERVER}, "--api-base needs"),
        ([NANO], {"force_answer": True}, "needs a local/ model"),
        ([NANO], {"effort": "low"}, "needs a reasoning model"),
        (["openai/gpt-6-astra"], {"effort": "none"}, "can't stop thinking.*low, medium, high"),
        ([f"{NANO},force-answer"], {}, "isn't one"),
        ([f"{NANO},{NANO}"], {}, "one --model for each"),
    ],
)
def test_options_that_cant_be_meant_are_refused(texts, shared, cause):
    with pytest.raises(click.UsageError, match=cause):
        choices = [Choice(text, shared) for text in texts]
        check_shared(choices, shared)
        choices[0].lm({})


def test_a_local_embedder_needs_no_server_and_takes_none():
    assert embedder_of("local/some/model", None, {}, served=True) == "local/some/model"
    with pytest.raises(click.UsageError, match="takes no --embedder-api-base"):
        embedder_of("local/some/model", SERVER, {}, served=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ((*ASK, "--k", 0), "--panel"),
        (("compile", "samples", "--out", "a.json"), "--panel"),
        (("ablate", "samples", "--k", 0, "--out", "run"), "--panel"),
        (("demo",), "one --model"),
        ((*ASK, "--k", 0, "--panel", "--votes", 1), f"{NANO} would never be asked"),
    ],
)
def test_no_command_drops_a_second_model(cli, server, line, cause):
    assert cause in cli(*line, "--model", NANO, status=2).stderr and not server.calls


def test_a_soft_panel_is_saved_and_needs_its_models_again(cli, server):
    def unsure(call):
        letter = right_letter(call)
        call.logprobs = [("[", {"[": 1}), (letter, {letter: 2 / 3, "AB"[letter == "A"]: 1 / 3}), ("]", {"]": 1})]
        return knows(call)

    write_bank(Path("train.jsonl"), bank(8))
    panel = ("--panel", "--weights", "1,2", "--soft", "--lead", 0.8)
    cli("compile", "train.jsonl", "--out", "panel.json", "--no-reasoning", "--model", NANO, *panel)
    assert f"votes with {NANO}" in cli(*ASK, "--program", "panel.json", status=2).stderr
    server.model = unsure
    printed = cli(*ASK, "--program", "panel.json", "--model", NANO, "--details").stdout
    assert (
        f"{NANO}, weight 2" in printed
        and '"true one" 67%, "decoy" 33%' in printed
        and "Votes:  B: 2, A: 1; stopped" in printed
    )
    assert len(server.calls) == 2
    cli("eval", "samples", "--program", "panel.json", "--model", NANO, "--limit", 2, "--out", "run")
    assert len(json.loads(Path("run/settings.json").read_text())["settings"]["models"]) == 2
    assert "vote of all" in cli("ablate", "train.jsonl", "--k", 0, "--model", NANO, *panel, "--out", "steps").stdout


def test_an_error_is_the_last_word_where_processes_are_not_forked(server, monkeypatch):
    """That is the default from Python 3.14 on, and on macOS."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    server.model = always(Fault(401, "Bad key."))
    code = "import multiprocessing as m; m.set_start_method('spawn'); from medprompt_dspy.cli import main; main()"
    line = ["eval", "samples", "--k", "0", "--model", f"mine,api-base={server.url}", "--out", "run"]
    finished = subprocess.run([sys.executable, "-c", code, *line], capture_output=True, text=True, timeout=600)
    assert finished.returncode == 1 and "Bad key." in finished.stderr.splitlines()[-1]


def test_a_models_own_server_gets_no_key_and_the_asked_mark_shows(cli, server):
    server.model = lambda call: knows(call) if call.follows_up else "Hard to say."
    line = (*ASK, "--k", 0, "--model", f"lm_studio/mine,api-base={server.url}", "--details")
    assert f'votes "{ASK[-1]}" (asked)' in cli(*line, connect=False).stdout
    assert server.calls[0].body["model"] == "mine" and KEY not in str(server.calls[0].headers)

import os
import signal
import subprocess
import sys
from pathlib import Path

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

import dspy
import pytest
from hypothesis import settings

from evals.loopback import Loopback
from medprompt_dspy.calls import sending
from tests.simulated import biased, words

ROOT = Path(__file__).parent.parent
KEY = "sk-never-write-this-down"

# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test reaches a real provider, or another test's cache."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "AZURE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    dspy.configure_cache(enable_disk_cache=False)
    monkeypatch.setattr("medprompt_dspy.calls.sending.PAUSES", (0.001,))
    monkeypatch.setattr("medprompt_dspy.calls.prices._set_by_user", {})
    monkeypatch.setattr("medprompt_dspy.calls.hints._most_rivals", {})
    # Ports are used again, and a new server hasn't earned the last one's pace.
    sending._pace.cache_clear()
    sending._cut_watch.cache_clear()


@pytest.fixture
def disk_cache(tmp_path):
    dspy.configure_cache(disk_cache_dir=str(tmp_path / "cache"))


def lm_at(server, model="openai/gpt-4.1-mini", **options):
    return dspy.LM(model, **{"api_base": server.url, "api_key": KEY, "cache": False, **options})


@pytest.fixture
def server():
    """A model with a position bias, set as DSPy's model with the cache off."""
    with Loopback(biased, words) as running, dspy.context(lm=lm_at(running)):
        yield running


@pytest.fixture
def cli(server, monkeypatch):
    """Runs the command in a process of its own, against the server."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    connection = ["--model", "openai/gpt-4.1-mini", "--api-base", server.url]
    connection += ["--embedder", "openai/words", "--embedder-api-base", server.url]

    def run(name, *arguments, status=0, wait=True, connect=True):
        line = [sys.executable, "-m", "medprompt_dspy", name, *connection * connect, *map(str, arguments)]
        if not wait:
            return subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        finished = subprocess.run(line, capture_output=True, text=True, timeout=600)
        assert finished.returncode == status, finished.stderr
        return finished

    return run

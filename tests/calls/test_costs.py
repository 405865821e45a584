import json
import re
import threading
from pathlib import Path

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault
from evals.paper import model_for
from medprompt_dspy.calls.models import explain, route_of
from medprompt_dspy.calls.prices import BATCH, price_of
from medprompt_dspy.dspy_compat import model_info
from tests.conftest import KEY, ROOT, lm_at
from tests.simulated import ASKED, bank, compiled, knows, medprompt, words


def test_no_model_in_our_examples_has_an_end_date():
    pages = [
        ROOT / "README.md",
        *(file for folder in ("docs", "programs", "medprompt_dspy") for file in (ROOT / folder).rglob("*")),
    ]
    texts = "".join(file.read_text() for file in pages if file.suffix in (".md", ".py", ".ipynb"))
    named = set(re.findall(r"openai/(gpt-\d[\w.-]*\w)", texts))
    assert "gpt-6-luna" in named
    assert all(
        model_info("openai", name)["mode"] and "deprecation_date" not in model_info("openai", name) for name in named
    )


@pytest.mark.parametrize(
    ("model", "tier", "a_million"),
    [
        ("openai/gpt-6-luna", None, (0.1, 0.01, 0.125, 0.5)),
        ("openai/gpt-6-luna", "flex", (0.05, 0.005, 0.0625, 0.25)),
        ("openai/gpt-6-luna", BATCH, (0.05, 0.005, 0.0625, 0.25)),
        ("openai/gpt-4.1-mini", BATCH, (0.2, 0.2, 0.2, 0.8)),
        ("anthropic/claude-haiku-4-5", None, (1, 0.1, 1.25, 5)),
    ],
)
def test_list_prices(model, tier, a_million):
    assert [rate * 1e6 for rate in price_of(route_of(dspy.LM(model)), tier)] == pytest.approx(a_million)


@pytest.mark.parametrize(("prompt", "a_million"), [(98_000, 0.1), (100_000, 0.1), (100_001, 0.5)])
def test_a_price_steps_where_the_table_says(prompt, a_million):
    assert price_of(route_of(dspy.LM("anthropic/claude-haiku-5-5")), None, prompt).fresh * 1e6 == pytest.approx(
        a_million
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("openai/gpt-6-luna", {"temperature": 0.7, "reasoning_effort": "none"}),
        ("openai/gpt-6-astra", {}),
        ("anthropic/claude-sonnet-5", {"reasoning_effort": "none"}),
        ("anthropic/claude-haiku-4-5", {"temperature": 0.7}),
    ],
)
def test_the_papers_scripts_send_a_temperature_only_where_it_is_taken(model, options):
    assert {name: value for name, value in model_for(model).kwargs.items() if value is not None} == options


@pytest.mark.parametrize(
    "options", [{"reasoning_effort": "none"}, {"reasoning_effort": "none", "service_tier": "flex"}, {}]
)
def test_the_forecast_is_near_the_bill_of_a_model_that_charges_for_writes_and_may_think(server, options):
    def model(call):
        call.thinking = "" if options else "hmm " * 500
        return knows(call).replace("The sign fits.", "x" * 730)

    server.model = model
    train, test = (
        [each.copy(question="History. " * 90 + each.question) for each in bank(*size)] for size in ((20,), (9, 99))
    )
    with dspy.context(lm=lm_at(server, "openai/gpt-6-luna", **options)):
        program = compiled(trainset=train)
        forecast, spent = mp.estimate(program, test), mp.evaluate(program, test, progress=False).spent
    assert spent.cached_tokens and bool(spent.hidden_tokens) != bool(options)
    assert spent.dollars == pytest.approx(forecast.expected.dollars, rel=0.15) and spent.dollars < forecast.high.dollars


def test_the_forecast_knows_the_shortest_prompt_that_is_cached(server):
    train, test = (
        [each.copy(question="History. " * 90 + each.question) for each in bank(*size)] for size in ((20,), (9, 99))
    )
    for model, is_cached in (("anthropic/claude-haiku-4-5", False), ("anthropic/claude-sonnet-5", True)):
        with dspy.context(lm=lm_at(server, model)):
            assert bool(mp.estimate(medprompt(), test, trainset=train).answer.cached_tokens) == is_cached


def test_a_price_of_ones_own_serves_the_cap_the_forecast_and_stored_replies(server):
    with dspy.context(lm=lm_at(server, "hosted_vllm/mine", cache=True)):
        assert mp.evaluate(medprompt(k=0), bank(3), progress=False).cost.dollars is None
        mp.set_price("hosted_vllm/mine", input=1, output=10)
        cost = mp.evaluate(medprompt(k=0), bank(3), progress=False).cost
        assert cost.dollars == pytest.approx((cost.fresh_tokens + 10 * cost.output_tokens) / 1e6)
        assert mp.estimate(medprompt(k=0), bank(3)).expected.dollars > 0
        with pytest.raises(mp.BudgetExceededError):
            compiled(trainset=bank(200), max_cost=0.01)
    with pytest.raises(ValueError, match="zero or more"):
        mp.set_price("any", input=-1, output=1)


def test_price_and_flex_in_the_command(cli, server):
    line = ("samples", "--k", 0, "--limit", 2, "--max-cost", 1, "--api-base", server.url)
    assert "--price" in cli("eval", *line, "--model", "mine", "--out", "a", connect=False, status=1).stderr
    cli("eval", *line, "--model", "mine", "--price", "mine=2,4,1", "--out", "a", connect=False)
    cli("eval", *line, "--model", "openai/gpt-6-luna", "--flex", "--effort", "none", "--out", "b", connect=False)
    own, flex = (mp.Evaluation.load(name).cost for name in "ab")
    assert own.dollars == pytest.approx((2 * own.fresh_tokens + 4 * own.output_tokens) / 1e6)
    assert flex.dollars == pytest.approx((0.05 * flex.fresh_tokens + 0.25 * flex.output_tokens) / 1e6)
    assert (server.calls[-1].body["service_tier"], server.calls[-1].body["reasoning_effort"]) == ("flex", "none")


def hosted(server):
    return medprompt(
        embedder=dspy.Embedder("openai/text-embedding-3-small", api_base=server.url, api_key=KEY), reasoning=False
    )


def test_a_hosted_embedder_is_forecast_counted_and_capped(server):
    teleprompter = mp.BootstrapVerifiedCoT(progress=False)
    teleprompter.compile(hosted(server), trainset=bank(50))
    tokens = sum(map(len, server.embedded)) // 4
    assert (teleprompter.spent.embedded_tokens, teleprompter.spent.dollars) == pytest.approx((tokens, tokens * 0.02e-6))
    assert mp.estimate(hosted(server), trainset=bank(50)).compile.embedded_tokens == tokens
    with pytest.raises(mp.BudgetExceededError):
        compiled(hosted(server), bank(50, 100), max_cost=tokens * 0.01e-6)


def test_a_cap_refuses_a_hosted_embedder_that_has_no_price(server):
    embedder = dspy.Embedder("openai/words", api_base=server.url, api_key=KEY)
    ready = compiled(medprompt(embedder=embedder))
    by_meaning = medprompt("question, options -> answer", k=0, consensus="embedding", embedder=embedder)
    server.calls, server.embedded = [], []
    for work in (
        lambda: compiled(medprompt(embedder=embedder), bank(8, 50), max_cost=1),
        lambda: mp.evaluate(ready, bank(2, 100), max_cost=1, progress=False),
        lambda: mp.evaluate(by_meaning, bank(2, 100), max_cost=1, progress=False),
    ):
        with pytest.raises(ValueError, match=r"openai/words costs isn't known.*set_price"):
            work()
    assert not server.calls and not server.embedded
    assert not mp.evaluate(medprompt(k=0, embedder=embedder), bank(2, 100), max_cost=1, progress=False).errors
    mp.set_price("openai/words", input=0, output=0)
    assert not mp.evaluate(ready, bank(2, 100), max_cost=1, progress=False).errors


def test_embedding_requests_and_texts_are_split_until_they_fit(server):
    def limited(texts):
        if sum(map(len, texts)) > 3_000 or any("POISON" in text for text in texts):
            raise Fault(400, "Requested 300500 tokens, max 300000 tokens per request", "max_tokens_per_request")
        return words(texts)

    server.embed, train = limited, bank(60)
    train[0].question += " And so on." * 1_000
    assert len(compiled(hosted(server), train).pool) == 60
    train[7].question += "POISON"
    with pytest.raises(ValueError, match=r"won't embed.*Case c7"):
        compiled(hosted(server), train)


def billed(server):
    return sum(0.1e-6 * call.tokens[0] + 0.5e-6 * call.tokens[2] for call in server.calls)


def test_the_cap_is_passed_by_at_most_one_reply_when_hidden_reasoning_turns_long(server):
    def model(call):
        call.thinking = "hmm " * (20_000 if len(server.calls) > 3 else 10)
        return knows(call)

    server.model = model
    with dspy.context(lm=lm_at(server, "openai/gpt-6-luna")), pytest.raises(mp.BudgetExceededError):
        compiled(trainset=bank(500), max_cost=0.2, num_threads=64)
    assert 0.19 < billed(server) <= 0.2 + 0.0101


def test_a_call_that_timed_out_counts_as_billed(server):
    released = threading.Event()
    server.model = lambda call: (released.wait(60), knows(call))[1]
    teleprompter = mp.BootstrapVerifiedCoT(max_cost=0.002, num_threads=64, progress=False)
    try:
        lm = lm_at(server, "openai/gpt-6-luna", max_tokens=1_000, timeout=0.2)
        with dspy.context(lm=lm), pytest.raises(mp.BudgetExceededError):
            teleprompter.compile(medprompt(), trainset=bank(100))
    finally:
        released.set()
    assert len(server.calls) <= teleprompter.spent.calls <= 4


def test_a_call_that_reached_no_server_costs_nothing(server):
    server.__exit__()
    result = mp.evaluate(medprompt(k=0, votes=1), bank(1), progress=False)
    assert (result.errors, result.spent.calls) == (1, 0)


def test_a_key_nested_in_a_list_is_never_written_down(server):
    options = {"metadata": {"pairs": [["x-proxy", KEY + "1"], {"name": "x", "value": KEY + "2"}]}}
    with dspy.context(lm=lm_at(server, "hosted_vllm/mine", **options)):
        mp.evaluate(medprompt(k=0, votes=1), bank(1), out="run", progress=False)
    assert "pairs" in json.dumps(json.loads(Path("run/settings.json").read_text()))
    assert not any(KEY in file.read_text() for file in Path("run").iterdir())


def test_dspys_history_has_the_price_that_we_count(server):
    mp.set_price("openai/gpt-4.1-mini", input=3, output=7)
    (ballot,) = medprompt(k=0, votes=1)(**ASKED).ballots
    assert dspy.settings.lm.history[-1]["cost"] == ballot.usage.dollars > 0


def test_demos_of_unknown_cost_take_a_price_that_is_given_later(server):
    with dspy.context(lm=lm_at(server, "hosted_vllm/unpriced")):
        program = compiled()
        assert program.pool.report.usage.dollars is None
        mp.set_price("hosted_vllm/unpriced", input=1, output=1)
        assert mp.evaluate(program, bank(2, 100), progress=False).summary.cost.total.dollars > 0


def test_a_password_in_an_address_is_kept_out_of_errors():
    lm = dspy.LM("hosted_vllm/mine", api_base="http://user:hunter2@127.0.0.1:8000/v1")
    assert "hunter2" not in explain(OSError("can't connect to user:hunter2@127.0.0.1:8000"), lm)


def test_a_secret_that_is_an_address_is_hidden_whole(monkeypatch):
    monkeypatch.setenv("AUTH_URL", address := "http://user:hunter2@127.0.0.1:8000/private-path")
    assert explain(OSError(f"can't reach {address}")) == "can't reach [key]"

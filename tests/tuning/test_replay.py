"""The script behind the figures for tuning, on a made-up recording."""

import json
import math

from click.testing import CliRunner

from evals import tuning
from tests.tuning.test_baselines import record


def test_the_product_replays_a_recording_at_its_recorded_cost(tmp_path):
    def row(number):
        cheap = {"vote": "A" if number % 4 else None, "logprob": math.log(0.99), "in": 100, "out": 0}
        return {"options": 4, "gold": "A", "models": {"cheap": cheap, "dear": cheap | {"vote": "A"}}}

    record(tmp_path, "logprobs_mmlu", map(row, range(140)))
    prices = {"cheap": {"input": 1, "output": 1}, "dear": {"input": 10, "output": 1}}
    (tmp_path / "recorded" / "prices.json").write_text(json.dumps(prices))
    ballots = [{"probabilities": {"A": share, "B": 0.9 - share, "C": 0.1}} for share in (0.8, 0.4, 0.4, 0.4)]
    record(tmp_path, "shuffled_probabilities_mmlu", [{"gold": "A", "ballots": ballots}] * 2)
    arguments = ["logprobs", "lead", "--data-dir", str(tmp_path), "--splits", "1", "--size", "120"]
    printed = CliRunner().invoke(tuning.main, arguments, catch_exceptions=False).stdout
    rows = {name: cells for name, *cells in (line.split(" | ") for line in printed.splitlines())}
    whole = CliRunner().invoke(tuning.main, [*arguments, "--whole-product"], catch_exceptions=False).stdout
    assert whole == printed
    assert rows["mp.tune"] == rows["confidence cascade"] != rows["best single model"]
    assert rows["soft, lead=0.2"][:2] == ["100.0%", "1.00"] and rows["four counted votes"][:2] == ["0.0%", "4.00"]

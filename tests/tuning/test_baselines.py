import json

import pytest

from evals.tuning_baselines import baselines, load, split


def record(folder, name, rows):
    (folder / "recorded").mkdir(exist_ok=True)
    (folder / "recorded" / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_a_cascade_pays_for_the_dear_model_only_when_the_cheap_one_is_unsure(tmp_path):
    def row(hard):
        cheap = {"vote": "B" if hard else "A", "logprob": -1 if hard else -0.01, "in": 1e6, "out": 0}
        return {"options": 4, "gold": "A", "models": {"cheap": cheap, "dear": cheap | {"vote": "A", "logprob": -0.1}}}

    record(tmp_path, "set", [row(number % 4 == 0) for number in range(80)])
    prices = {"cheap": {"input": 1, "output": 1}, "dear": {"input": 10, "output": 1}}
    (tmp_path / "recorded" / "prices.json").write_text(json.dumps(prices))
    validation, test = split(80, seed=0, validation=40)
    hard = (test % 4 == 0).mean()
    results = baselines(load(tmp_path, "set"), validation, test)
    assert results["best single model"] == (1, 10)
    assert results["majority of all models"] == pytest.approx((1 - hard, 11))
    assert results["confidence cascade"] == pytest.approx((1, 1 + 10 * hard))
    assert results["logistic cascade"] == pytest.approx((1, 1 + 10 * hard))

"""The hub's layouts are tested on small local stand-ins with made-up rows."""

import json
from pathlib import Path

import datasets
import pytest

import medprompt_dspy as mp
from medprompt_dspy.questions import benchmarks

OPTIONS = ["w", "x", "y", "z"]
LAYOUTS = {
    "GBaker/MedQA-USMLE-4-options-hf": lambda text: (
        {"sent1": text, "sent2": "", "label": 1} | {f"ending{n}": each for n, each in enumerate(OPTIONS)}
    ),
    "openlifescienceai/medmcqa": lambda text: (
        {"question": text, "cop": 1, "exp": "x"} | dict(zip(("opa", "opb", "opc", "opd"), OPTIONS, strict=True))
    ),
    "cais/mmlu": lambda text: {"question": text, "choices": OPTIONS, "answer": 1},
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    real = datasets.load_dataset

    def load_dataset(name, config=None, *, split):
        if name in LAYOUTS:
            rows = [LAYOUTS[name](f"From {split}?"), LAYOUTS[name]("In every split?")]
        else:
            rows = [
                {
                    "pubid": n,
                    "question": f"Paper {n}?",
                    "context": {"contexts": ["One.", "Two."]},
                    "final_decision": "no",
                }
                for n in (1, 2)
            ]
        file = tmp_path / f"{split}.parquet"
        datasets.Dataset.from_list(rows).to_parquet(file)
        return real("parquet", data_files={split: str(file)}, split=split, cache_dir=str(tmp_path / "datasets"))

    Path("ids.json").write_text('{"2": "no"}')
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(benchmarks, "PUBMEDQA_TEST_IDS", str(tmp_path / "ids.json"))


@pytest.mark.parametrize(
    ("name", "test", "pool"),
    [
        ("medqa", "From test?", ["From train?"]),
        ("MedMCQA", "From validation?", ["From train?"]),
        ("anatomy", "From test?", ["From dev?", "From validation?"]),
        ("pubmedqa", "Paper 2?", ["Paper 1?"]),
    ],
)
def test_each_knows_its_test_split_and_a_pool_free_of_it(hub, name, test, pool):
    first = mp.load_questions(name)[0]
    assert (first.question, first.answer, first.get("context", "One.\nTwo.")) == (test, "B", "One.\nTwo.")
    assert [each.question for each in mp.load_questions(name, split="train")] == pool


def test_the_official_medmcqa_files_count_from_one():
    Path("medmcqa").mkdir()
    Path("medmcqa/dev.json").write_text(json.dumps(LAYOUTS["openlifescienceai/medmcqa"]("Q?")))
    assert mp.load_questions("medmcqa", data_dir=".")[0].answer == "A"
    with pytest.raises(ValueError, match=r"doesn't hold train\.json"):
        mp.load_questions("medmcqa", data_dir=".", split="train")


def test_an_unknown_name_lists_the_fifteen():
    assert len(benchmarks.BENCHMARKS) == 15
    with pytest.raises(FileNotFoundError, match="mmlu_philosophy"):
        mp.load_questions("medqaa")

"""The hub's layouts are tested on small local stand-ins with made-up rows."""

import json
from pathlib import Path

import datasets
import pytest

import medprompt_dspy as mp
from medprompt_dspy.questions import benchmarks
from tests.questions.web import serving

OPTIONS = ["w", "x", "y", "z"]
LETTERED = dict(zip("ABCD", OPTIONS, strict=True))
LAYOUTS = {
    "GBaker/MedQA-USMLE-4-options-hf": lambda text: (
        {"sent1": text, "sent2": "", "label": 1} | {f"ending{n}": option for n, option in enumerate(OPTIONS)}
    ),
    "openlifescienceai/medmcqa": lambda text: (
        {"question": text, "cop": 1, "exp": "x"} | dict(zip(("opa", "opb", "opc", "opd"), OPTIONS, strict=True))
    ),
    "cais/mmlu": lambda text: {"question": text, "choices": OPTIONS, "answer": 1},
    "mkieffer/MedQA-USMLE": lambda text: {"question": text, "options": LETTERED, "answer": "B"},
    "TsinghuaC3I/MedXpertQA": lambda text: {
        "question": f"{text}\nAnswer Choices: (A) w (B) x (C) y (D) z",
        "options": LETTERED,
        "label": "B",
    },
    "TIGER-Lab/MMLU-Pro": lambda text: {
        "question": text,
        "options": [*OPTIONS, "N/A", "N/A"],
        "answer": "B",
        "answer_index": 1,
        "category": "health" if text.startswith("From") else "law",
    },
}
MEDBULLETS = b"link,question,opa,opb,opc,opd,ope,answer_idx,answer,explanation\nhere,Q?,v,w,x,y,z,E,z,Because,,,\n"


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

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with serving({"/ids.json": b'{"2": "no"}', "/medbullets_op5.csv": MEDBULLETS}) as (address, _):
        monkeypatch.setattr(benchmarks, "PUBMEDQA_TEST_IDS", f"{address}/ids.json")
        monkeypatch.setattr(benchmarks, "MEDBULLETS_FOLDER", address)
        yield


@pytest.mark.parametrize(
    ("name", "test", "pool"),
    [
        ("medqa", "From test?", ["From train?"]),
        ("MedMCQA", "From validation?", ["From train?"]),
        ("anatomy", "From test?", ["From dev?", "From validation?"]),
        ("pubmedqa", "Paper 2?", ["Paper 1?"]),
        ("medqa-5", "From test?", ["From train?"]),
        ("MedXpertQA", "From test?", ["From dev?"]),
        ("MMLU-Pro", "From test?", ["From validation?"]),
    ],
)
def test_each_knows_its_test_split_and_a_pool_free_of_it(hub, name, test, pool):
    first = mp.load_questions(name)[0]
    assert (first.question, first.answer, first.get("context", "One.\nTwo.")) == (test, "B", "One.\nTwo.")
    assert [example.question for example in mp.load_questions(name, split="train")] == pool


def test_the_official_medmcqa_files_count_from_one():
    Path("medmcqa").mkdir()
    Path("medmcqa/dev.json").write_text(json.dumps(LAYOUTS["openlifescienceai/medmcqa"]("Q?")))
    assert mp.load_questions("medmcqa", data_dir=".")[0].answer == "A"
    with pytest.raises(ValueError, match=r"doesn't hold train\.json"):
        mp.load_questions("medmcqa", data_dir=".", split="train")


def test_mmlu_pro_loses_its_padding_and_can_keep_to_health(hub):
    (question,) = mp.load_questions("mmlu_pro_health", select_all=True)
    assert (question.options, question.answer, question.dspy_source) == (OPTIONS, ["B"], "mmlu_pro_health (test)")


def test_medbullets_comes_from_its_authors_and_has_no_pool(hub):
    assert [(example.options[-1], example.answer) for example in mp.load_questions("medbullets")] == [("z", "E")]
    with pytest.raises(ValueError, match=r"no pool.*--train"):
        mp.load_questions("medbullets", split="train")
    with pytest.raises(ValueError, match=r"medbullets_op4\.csv can't be fetched \(404"):
        mp.load_questions("medbullets_4")


@pytest.mark.parametrize(("name", "question"), [("medqa", "From validation?"), ("medqa_5", "From dev?")])
def test_validation_shares_no_question_with_the_test_or_the_pool(hub, name, question):
    assert [example.question for example in mp.load_questions(name, split="validation")] == [question]


@pytest.mark.parametrize("name", ["medmcqa", "pubmedqa", "anatomy", "mmlu_pro", "medxpertqa", "medbullets", "samples"])
def test_a_set_without_validation_says_so(name):
    with pytest.raises(ValueError, match="has no validation split"):
        mp.load_questions(name, split="validation")


def test_dev_is_no_validation_split_while_it_serves_as_the_pool():
    def write(split):
        Path(f"phrases_no_exclude_{split}.jsonl").write_text(json.dumps(LAYOUTS["mkieffer/MedQA-USMLE"](split)))

    write("test")
    write("dev")
    with pytest.raises(ValueError, match=r"no validation split here.*serves as the pool"):
        mp.load_questions("medqa", data_dir=".", split="validation")
    write("train")
    assert mp.load_questions("medqa", data_dir=".", split="validation")[0].question == "dev"


def test_an_unknown_name_lists_the_benchmarks():
    with pytest.raises(FileNotFoundError, match=r"medxpertqa.*mmlu_philosophy"):
        mp.load_questions("medqaa")

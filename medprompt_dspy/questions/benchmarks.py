"""The paper's benchmarks: where each one's test split and pool are, on the hub and in the official files."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from medprompt_dspy.questions.errors import QuestionFileError
from medprompt_dspy.questions.keys import KeyFormat
from medprompt_dspy.questions.tables import Row, from_records, read_rows

MEDICAL_SUBJECTS = (
    "clinical_knowledge",
    "medical_genetics",
    "anatomy",
    "professional_medicine",
    "college_biology",
    "college_medicine",
)
OTHER_SUBJECTS = (
    "electrical_engineering",
    "machine_learning",
    "philosophy",
    "professional_accounting",
    "professional_law",
    "professional_psychology",
)
PUBMEDQA_TEST_IDS = "https://raw.githubusercontent.com/pubmedqa/pubmedqa/master/data/test_ground_truth.json"


class Benchmark(NamedTuple):
    folder: str
    hub: tuple[str, ...]
    hub_splits: dict[str, list[str]]
    files: dict[str, list[list[str]]]  # For each split, sets of files, the best first.
    hub_keys: KeyFormat = "0-based"
    file_keys: KeyFormat | None = None


BENCHMARKS = {
    "medqa": Benchmark(
        "medqa",
        ("GBaker/MedQA-USMLE-4-options-hf",),
        {"test": ["test"], "train": ["train"]},
        {
            "test": [["phrases_no_exclude_test.jsonl"]],
            "train": [["phrases_no_exclude_train.jsonl"], ["phrases_no_exclude_dev.jsonl"]],
        },
    ),
    # MedMCQA's test labels aren't public, so its dev split is the one scored.
    "medmcqa": Benchmark(
        "medmcqa",
        ("openlifescienceai/medmcqa",),
        {"test": ["validation"], "train": ["train"]},
        {"test": [["dev.json"]], "train": [["train.json"], ["train_sample.jsonl"]]},
        file_keys="1-based",
    ),
    "pubmedqa": Benchmark(
        "pubmedqa",
        ("qiaojin/PubMedQA", "pqa_labeled"),
        {"test": ["train"], "train": ["train"]},
        {"test": [["ori_pqal.json"]], "train": [["ori_pqal.json"]]},
        "text",
        "text",
    ),
    **{
        f"mmlu_{subject}": Benchmark(
            "mmlu",
            ("cais/mmlu", subject),
            {"test": ["test"], "train": ["dev", "validation"]},
            {"test": [[f"test/{subject}_test.csv"]], "train": [[f"dev/{subject}_dev.csv", f"val/{subject}_val.csv"]]},
            file_keys="letter",
        )
        for subject in MEDICAL_SUBJECTS + OTHER_SUBJECTS
    },
}


def benchmark_named(source: object) -> str | None:
    """The benchmark that `source` names, in any case, with or without "mmlu_"."""
    name = source.lower().replace("-", "_").replace("/", "_") if isinstance(source, str) else ""
    return next((each for each in (name, f"mmlu_{name}") if each in BENCHMARKS), None)


def benchmark_rows(name: str, split: str, data_dir: Path | None) -> tuple[list[Row], KeyFormat | None, str]:
    """A split's rows, the format of their keys, and where they came from."""
    benchmark = BENCHMARKS[name]
    key_format: KeyFormat | None
    if data_dir is None:
        import datasets

        splits = benchmark.hub_splits[split]
        rows = from_records(
            row for each in splits for row in datasets.load_dataset(*benchmark.hub, split=each).to_list()
        )
        key_format, origin = benchmark.hub_keys, f"{benchmark.hub[0]} ({' + '.join(splits)})"
    else:
        folder = data_dir / benchmark.folder if (data_dir / benchmark.folder).is_dir() else data_dir
        choices = benchmark.files[split]
        names = next((each for each in choices if all((folder / file).is_file() for file in each)), None)
        if names is None:
            raise QuestionFileError(f"{folder} doesn't hold {' and '.join(choices[0])}.")
        cells = [row for file in names for row in read_rows(folder / file, None, None)]
        rows = [row._replace(number=number) for number, row in enumerate(cells, 1)] if len(names) > 1 else cells
        key_format, origin = benchmark.file_keys, " + ".join(names)
    if name == "pubmedqa":
        test_ids = _pubmedqa_test_ids(None if data_dir is None else folder)
        rows = [
            row for row in rows if (str(row.cells.get("id", row.cells.get("pubid"))) in test_ids) == (split == "test")
        ]
    return rows, key_format, origin


def _pubmedqa_test_ids(folder: Path | None) -> dict[str, Any]:
    """The hub's copy has all 1,000 rows in one split, so the authors' own list says which are the test."""
    if folder is None:
        import datasets

        return json.loads(Path(datasets.DownloadManager().download(PUBMEDQA_TEST_IDS)).read_bytes())
    return json.loads((folder / "test_ground_truth.json").read_bytes())

"""The named benchmarks: where each one's splits are, on the hub and in the official files."""

import json
from pathlib import Path
from typing import NamedTuple

from medprompt_dspy.errors import QuestionFileError
from medprompt_dspy.questions.columns import Columns
from medprompt_dspy.questions.keys import KeyFormat
from medprompt_dspy.questions.records import SourceRow, from_records
from medprompt_dspy.questions.tables import from_text, read_rows

SPLITS = ("test", "train", "validation")
_MEDICAL_SUBJECTS = (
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
MEDBULLETS_FOLDER = "https://raw.githubusercontent.com/HanjieChen/ChallengeClinicalQA/main/medbullets"
_DOWNLOAD_SECONDS = 60


class Benchmark(NamedTuple):
    folder: str
    hub: tuple[str, ...]  # Empty for Medbullets, which its authors publish on GitHub.
    hub_splits: dict[str, list[str]]
    files: dict[str, list[list[str]]]  # For each split, sets of files, the best first.
    hub_keys: KeyFormat | None = "0-based"
    file_keys: KeyFormat | None = None
    columns: Columns | None = None
    category: str | None = None  # The one subject to keep.


class Split(NamedTuple):
    rows: list[SourceRow]
    key_format: KeyFormat | None
    origin: str


_MMLU_PRO = Benchmark(
    "mmlu_pro",
    ("TIGER-Lab/MMLU-Pro",),
    {"test": ["test"], "train": ["validation"]},
    {"test": [["data/test-00000-of-00001.parquet"]], "train": [["data/validation-00000-of-00001.parquet"]]},
    "letter",
    "letter",
    {"answer": "answer"},  # Its authors score by this, and not by `answer_index`.
)


BENCHMARKS = {
    "medqa": Benchmark(
        "medqa",
        ("GBaker/MedQA-USMLE-4-options-hf",),
        {"test": ["test"], "train": ["train"], "validation": ["validation"]},
        {
            "test": [["phrases_no_exclude_test.jsonl"]],
            "train": [["phrases_no_exclude_train.jsonl"], ["phrases_no_exclude_dev.jsonl"]],
            "validation": [["phrases_no_exclude_dev.jsonl"]],
        },
    ),
    "medqa_5": Benchmark(
        "medqa",
        ("mkieffer/MedQA-USMLE",),
        {"test": ["test"], "train": ["train"], "validation": ["dev"]},
        {
            "test": [["test_5_options.jsonl"], ["test.jsonl"]],
            "train": [["train.jsonl"], ["dev.jsonl"]],
            "validation": [["dev.jsonl"]],
        },
        hub_keys=None,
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
    "medxpertqa": Benchmark(
        "medxpertqa",
        ("TsinghuaC3I/MedXpertQA", "Text"),
        {"test": ["test"], "train": ["dev"]},
        {"test": [["Text/test.jsonl"]], "train": [["Text/dev.jsonl"]]},
        "letter",
        "letter",
    ),
    **{
        name: Benchmark("medbullets", (), {}, {"test": [[file]]}, "letter", "letter", {"answer": "answer_idx"})
        for name, file in (("medbullets", "medbullets_op5.csv"), ("medbullets_4", "medbullets_op4.csv"))
    },
    "mmlu_pro": _MMLU_PRO,
    "mmlu_pro_health": _MMLU_PRO._replace(
        files=_MMLU_PRO.files | {"test": [*_MMLU_PRO.files["test"], ["test_health.jsonl"]]}, category="health"
    ),
    **{
        f"mmlu_{subject}": Benchmark(
            "mmlu",
            ("cais/mmlu", subject),
            {"test": ["test"], "train": ["dev", "validation"]},
            {"test": [[f"test/{subject}_test.csv"]], "train": [[f"dev/{subject}_dev.csv", f"val/{subject}_val.csv"]]},
            file_keys="letter",
        )
        for subject in _MEDICAL_SUBJECTS + OTHER_SUBJECTS
    },
}


def benchmark_named(source: object) -> str | None:
    """The benchmark that `source` names, in any case, with or without "mmlu_"."""
    name = source.lower().replace("-", "_").replace("/", "_") if isinstance(source, str) else ""
    return next((spelling for spelling in (name, f"mmlu_{name}") if spelling in BENCHMARKS), None)


def read_split(name: str, split: str, data_dir: Path | None) -> Split:
    benchmark = BENCHMARKS[name]
    if split == "train" and split not in benchmark.files:
        raise QuestionFileError("it has no pool of its own. Take another set's, as with --train medqa_5.")
    if split not in benchmark.files:
        raise QuestionFileError(
            "it has no validation split, since all of its labelled questions are in the test or the pool. "
            "Set aside some of the pool's before compiling."
        )
    folder = data_dir
    if data_dir and (data_dir / benchmark.folder).is_dir():
        folder = data_dir / benchmark.folder
    rows, key_format, origin = _from_files(benchmark, split, folder) if folder else _published(benchmark, split)
    if benchmark.category:
        rows = [row for row in rows if row.problem or row.cells.get("category") == benchmark.category]
    if benchmark.folder == "mmlu_pro":
        rows = [_without_padding(row) for row in rows]
    if name == "pubmedqa":
        # All 1,000 rows come as one split, and the authors' own list says which are the test.
        ids = json.loads((folder / "test_ground_truth.json").read_bytes() if folder else _download(PUBMEDQA_TEST_IDS))
        rows = [row for row in rows if (str(row.cells.get("id", row.cells.get("pubid"))) in ids) == (split == "test")]
    return Split(rows, key_format, origin)


def _published(benchmark: Benchmark, split: str) -> Split:
    if not benchmark.hub:
        url = f"{MEDBULLETS_FOLDER}/{benchmark.files[split][0][0]}"
        return Split(from_text(_download(url).decode("utf-8-sig"), None), benchmark.file_keys, url)
    import datasets

    splits = benchmark.hub_splits[split]
    tables = (datasets.load_dataset(*benchmark.hub, split=hub_split) for hub_split in splits)
    rows = from_records(row for table in tables for row in table.to_list())
    return Split(rows, benchmark.hub_keys, f"{benchmark.hub[0]} ({' + '.join(splits)})")


def _from_files(benchmark: Benchmark, split: str, folder: Path) -> Split:
    choices = benchmark.files[split]
    names = next((files for files in choices if all((folder / file).is_file() for file in files)), None)
    if names is None:
        wanted = " or ".join(" and ".join(files) for files in choices)
        raise QuestionFileError(f"{folder} doesn't hold {wanted}.")
    rows = [row for file in names for row in read_rows(folder / file, None, None)]
    if len(names) > 1:
        rows = [row._replace(number=number) for number, row in enumerate(rows, 1)]
    return Split(rows, benchmark.file_keys, " + ".join(names))


def _without_padding(row: SourceRow) -> SourceRow:
    """MMLU-Pro fills some questions up to ten options with "N/A"."""
    options = list(row.cells.get("options") or ())
    while options[-1:] == ["N/A"]:
        options.pop()
    return row._replace(cells=row.cells | {"options": options}) if options else row


def _download(url: str) -> bytes:
    import requests

    try:
        response = requests.get(url, timeout=_DOWNLOAD_SECONDS)
        response.raise_for_status()
    except requests.RequestException as error:
        raise QuestionFileError(f"{url} can't be fetched ({error}). --data-dir reads local copies.") from error
    return response.content

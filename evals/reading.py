"""How many real replies are read, and how many real questions keep options in place."""

import csv
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from evals import recorded
from medprompt_dspy.answers.options import LETTERS
from medprompt_dspy.answers.orders import free_positions
from medprompt_dspy.answers.reading import read_answer

Reply = tuple[str, list[str], str | None]
"""A reply, its options, and the letter that it was recorded as, if any."""
Question = tuple[str, list[str]]


def instructgpt(folder: Path) -> Iterator[Reply]:
    for row in recorded.read(folder, "instructgpt_medqa"):
        for reply, vote in zip(row["responses"], row["votes"], strict=True):
            yield reply, list(row["options"].values()), vote


def gpt(folder: Path) -> Iterator[Reply]:
    """No parse was recorded with these, so the letter that opens their answer field stands in for one."""
    for row in recorded.read(folder, "gpt_replies_medqa"):
        value = row["response"].rpartition('"answer_choice":')[2].lstrip(' "')
        letter = value[:1] if value[:1] in row["options"] and not value[1:2].isalnum() else None
        yield row["response"], list(row["options"].values()), letter


def medmcqa(folder: Path) -> Iterator[Question]:
    for name in ("dev.json", "train_sample.jsonl"):
        with (folder / "medmcqa" / name).open(encoding="utf-8") as file:
            yield from ((row["question"], [row[f"op{each}"] for each in "abcd"]) for row in map(json.loads, file))


def mmlu(folder: Path) -> Iterator[Question]:
    for path in sorted((folder / "mmlu").glob("*/*.csv")):
        with path.open(encoding="utf-8", newline="") as file:
            yield from ((row[0], row[1:5]) for row in csv.reader(file))


@click.command(help=__doc__)
@recorded.data_dir
@click.option("--show", is_flag=True, help="Print the end of each reply that is read against its record.")
def main(data_dir: Path, show: bool) -> None:
    for title, replies in {"InstructGPT": instructgpt, "GPT-4 and GPT-3.5": gpt}.items():
        counts: Counter[str] = Counter()
        for reply, options, letter in replies(data_dir):
            position = read_answer(reply, options)
            differs = position is not None and LETTERS[position] != letter
            counts.update(replies=1, read=int(position is not None), asked=int(position is None), differ=int(differs))
            if show and differs:
                print(f"  read {LETTERS[position]}, recorded {letter}: {reply[-200:]!r}")
        print(f"{title}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    for title, questions in {"MedMCQA": medmcqa, "MMLU": mmlu}.items():
        free = [len(free_positions(options, stem=stem)) for stem, options in questions(data_dir)]
        locked, pinned = sum(count < 2 for count in free), sum(2 <= count < 4 for count in free)
        print(f"{title}: {len(free):,} questions, {locked:,} locked, {pinned:,} with a pinned option")


if __name__ == "__main__":
    main()

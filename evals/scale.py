"""A pool of 200,000 demos with random vectors, and files at one and ten times MedQA's size."""

import csv
import multiprocessing
import statistics
import tempfile
from functools import partial
from pathlib import Path

import click
import dspy
import numpy as np

import medprompt_dspy as mp
from evals import recorded
from evals.bill import REASONING
from evals.loopback import Loopback
from evals.overhead import simulated_lm, timed
from medprompt_dspy.answers.reading import read_answer
from medprompt_dspy.retrieval.pool import Entry, Pool
from medprompt_dspy.studies.variants import random_directions

DEMOS, DIMENSIONS = 200_000, 384


def embed(texts: list[str]) -> np.ndarray:
    return np.tile(random_directions(texts), DIMENSIONS // 64)


def build(data_dir: Path, file: Path) -> None:
    train, program = mp.load_questions("medmcqa", split="train", data_dir=data_dir), mp.Medprompt(embedder=embed)
    entries = []
    for number in range(DEMOS):
        example = train[number % len(train)]
        inputs, labels = (
            {"question": f"{example.question} ({number})", "options": example.options},
            {"answer": example.answer},
        )
        entries.append(
            Entry(str(number), inputs, labels, "kept", {"self": {**inputs, **labels, "reasoning": REASONING}})
        )
    vectors = np.random.default_rng(0).standard_normal((DEMOS, DIMENSIONS), dtype=np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    program.pool = Pool(tuple(entries), vectors, program.module.embedding.identity())
    print(f"Save: {timed(partial(program.save, file)):.1f} s, {file.stat().st_size / 1e6:.0f} MB")


def peak_bytes() -> int:
    """The most memory that this process has held, on Linux."""
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(peak.split()[1]) * 1024


def use(file: Path) -> None:
    program = mp.Medprompt(embedder=embed)
    seconds = timed(partial(program.load, file))
    print(f"Load: {seconds:.1f} s, peak {peak_bytes() / 1e9:.2f} GB")
    print(f"Copy: {statistics.median(timed(program.deepcopy) for _ in range(9)) * 1e3:.2f} ms")
    vectors = program.pool.vectors
    look_ups = [partial(program.module.look_up, {"question": f"Q{n}", "options": ["x", "y"]}) for n in range(200)]
    pairs = [(timed(each), timed(partial(np.matmul, vectors, vectors[0].copy()))) for each in look_ups]
    mine, product = map(statistics.median, zip(*pairs, strict=True))
    print(f"Retrieval: {mine * 1e3:.2f} ms against {product * 1e3:.2f} ms for one product, {mine / product:.2f}x")


def growth(data_dir: Path, folder: Path) -> None:
    test = mp.load_questions("medqa", data_dir=data_dir)

    def run(file: Path, out: Path) -> None:
        questions = mp.load_questions(file)
        student = mp.Medprompt(embedder=random_directions, votes=1)
        program = mp.BootstrapVerifiedCoT(progress=False).compile(student, trainset=questions)
        mp.evaluate(program, questions, leave_one_out=True, out=out, progress=False)

    with Loopback(lambda call: (server.calls.clear(), call.formatted("A", REASONING))[1]) as server:
        dspy.configure(lm=simulated_lm(server.url))
        before = peak_bytes()
        for times in (1, 10):
            file = folder / f"{times}.csv"
            with file.open("w", newline="", encoding="utf-8") as handle:
                rows = (
                    [f"{copy}. {each.question}", *each.options, each.answer] for copy in range(times) for each in test
                )
                csv.writer(handle).writerows([["question", *"ABCD", "answer"], *rows])
            reading, whole = (
                timed(partial(mp.load_questions, file)),
                timed(partial(run, file, folder / f"timed{times}")),
            )
            peak = (peak_bytes() - before) / 1e6
            print(f"{times * len(test):,} questions: read {reading:.2f} s; in all {whole:.1f} s, {peak:.0f} MB")


def slowest_reply() -> None:
    pieces = [
        "answer is ",
        "The answer is not A. ",
        " ",
        "*",
        "\n",
        "A or ",
        "A. x\n",
        "(",
        "答案",
        "is ",
        "best is ",
        "I ",
        "A",
    ]
    seconds = {
        each: timed(partial(read_answer, each * (10**6 // len(each)), ["x", "y"], question=each * 999))
        for each in pieces
    }
    print(f"Slowest reply of a million characters: {max(seconds.values()):.2f} s")


@click.command(help=__doc__)
@recorded.data_dir
def main(data_dir: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pool.json")
        # Each in a new process, so that the peak is the load's own.
        for step in (partial(build, data_dir, file), partial(use, file)):
            process = multiprocessing.get_context("spawn").Process(target=step)
            process.start()
            process.join()
        growth(data_dir, Path(folder))
    slowest_reply()


if __name__ == "__main__":
    main()

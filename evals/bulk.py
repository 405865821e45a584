"""`mp.predict` in bulk: what `agreement` saves, whether its promise holds, and our own time and memory."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import click
import dspy
import numpy as np
from dspy import lm15

import medprompt_dspy as mp
from evals import recorded
from evals.scale import peak_bytes
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.studies.agreement import NO_ANSWER, delegate

AGREEMENT = PROBABILITY = 0.95
FIRST_SEED = 20  # Results for the lower ones were seen before the defaults were settled.


class Task(NamedTuple):
    texts: list[str]
    answers: list[str]  # The program's.
    keys: list[str]


class Recorded(dspy.Module):
    """Gives each text's recorded answer, and counts its calls."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        answers, asked = dict(zip(task.texts, task.answers, strict=True)), []
        # As attributes, these would be copied with the module.
        self.answer, self.calls = lambda text: (asked.append(text), answers[text])[1], lambda: len(asked)

    def forward(self, text: str) -> dspy.Prediction:
        return dspy.Prediction(label=self.answer(text))


def tasks(data_dir: Path) -> Iterator[tuple[str, Task]]:
    rows = recorded.read_csv(data_dir / "banking77/train.csv") + recorded.read_csv(data_dir / "banking77/test.csv")
    keys = [row["category"] for row in rows]
    yield "Banking77's keys", Task([row["text"] for row in rows], keys, keys)
    rows = recorded.read_csv(data_dir / "recorded/gpt_banking77.csv")
    answers = [row["gpt4"] or "other" for row in rows]
    yield "GPT-4 on Banking77", Task([row["text"] for row in rows], answers, [row["gold"] for row in rows])
    rows = recorded.read(data_dir, "ten_models_medqa")
    answers = [row["votes"][0] or "none" for row in rows]
    yield "One model on MedQA", Task([row["question"] for row in rows], answers, [row["gold"] for row in rows])


def ours(task: Task, seed: int) -> tuple[list[str], int]:
    program, items = Recorded(task), [{"text": text} for text in task.texts]
    answers = mp.predict(program, items, agreement=AGREEMENT, probability=PROBABILITY, seed=seed, progress=False)
    return [answer.label for answer in answers], program.calls()


def bargain(task: Task, seed: int) -> tuple[list[str], int]:
    """Its proxy takes the label whose name's vector is nearest, and is as sure as its lead over the next."""
    from BARGAIN import BARGAIN_A, Oracle, Proxy

    embed, labels = Embedding(None), sorted(set(task.keys))
    likeness = embed(task.texts) @ embed([label.replace("_", " ") for label in labels]).T
    second, first = np.sort(likeness)[:, -2:].T
    asked = set()

    class Names(Proxy):
        def proxy_func(self, place: int) -> tuple[str, float]:
            return labels[likeness[place].argmax()], float(first[place] - second[place])

    class Program(Oracle):
        def oracle_func(self, place: int, guess: str) -> tuple[bool, str]:
            asked.add(task.texts[place])
            return guess == task.answers[place], task.answers[place]

    parts = Names(verbose=False, max_workers=1), Program(verbose=False, max_workers=1)
    peer = BARGAIN_A(*parts, target=AGREEMENT, delta=1 - PROBABILITY, verbose=False, seed=seed)
    return peer.process(list(range(len(task.texts)))), len(asked)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command(help="A replay of recorded answers through mp.predict, beside BARGAIN (pip install bargain).")
@recorded.data_dir
@click.option("--seeds", default=20)
def saving(data_dir: Path, seeds: int) -> None:
    for name, task in tasks(data_dir):
        print(f"{name}: {len(task.texts):,} items, accuracy {np.mean(np.equal(task.answers, task.keys)):.2%}")
        for method in (ours, bargain):
            runs = [method(task, seed) for seed in range(FIRST_SEED, FIRST_SEED + seeds)]
            savings = [len(set(task.texts)) / calls for _, calls in runs]
            agreed, right = ([np.mean(np.equal(given, other)) for given, _ in runs] for other in task[1:])
            print(
                f"  {method.__name__}: {len(runs) / sum(1 / each for each in savings):.2f} times fewer calls "
                f"({min(savings):.2f} to {max(savings):.2f}), agreement {np.mean(agreed):.2%} "
                f"(lowest {min(agreed):.2%}, {sum(share < AGREEMENT for share in agreed)} under), "
                f"accuracy {np.mean(right):.2%} (lowest {min(right):.2%})",
                flush=True,
            )


def clustered(labels: np.ndarray, rng: np.random.Generator, noise: float, width: int = 16) -> np.ndarray:
    vectors = rng.standard_normal((labels.max() + 1, width))[labels] + noise * rng.standard_normal((len(labels), width))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def made_up(kind: str, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each item's vector, answer and number of rows."""
    labels, copies = rng.integers(8, size=count), np.ones(count, int)
    if kind == "sorted input":
        labels.sort()
    if kind == "many duplicates":
        copies = np.minimum(rng.zipf(2, count), count // 5)
    if kind == "rare labels":
        labels = np.minimum(rng.zipf(1.8, count), 60)
    vectors = clustered(labels, rng, 100 if kind == "all unlike" else 0.9)
    if kind == "errors among the surest":
        vectors = clustered(labels, rng, 0.3)
        labels = np.where(rng.random(count) < 0.08, rng.integers(8, size=count), labels)
    return vectors, labels, copies


KINDS = ("sorted input", "many duplicates", "rare labels", "all unlike", "errors among the surest")


def trial(kind: str, seed: int, count: int) -> tuple[float, float]:
    """The share of the rows that have the program's answer, and of the items that it was asked about."""
    vectors, labels, copies = made_up(kind, np.random.default_rng(seed), count)
    asked = np.zeros(count, bool)

    def ask(items: np.ndarray, step: str) -> np.ndarray:
        asked[items] = True
        return labels[items]

    allowed = int(copies.sum()) // 20
    guesses, _ = delegate(vectors, copies, ask, allowed=allowed, probability=PROBABILITY, seed=seed)
    by_pool = (guesses != NO_ANSWER) & ~asked
    return 1 - copies[by_pool & (guesses != labels)].sum() / copies.sum(), 1 - by_pool.mean()


@main.command(help="A simulation of the promise on made-up vectors.")
@click.option("--trials", default=200)
@click.option("--items", default=2_000)
def promise(trials: int, items: int) -> None:
    for kind in KINDS:
        agreed, asked = np.array([trial(kind, seed, items) for seed in range(trials)]).T
        print(f"{kind}: broken in {np.sum(agreed < AGREEMENT)} of {trials}, {1 / asked.mean():.2f} times fewer calls")


class Classify(dspy.Signature):
    """Classify the note."""

    text: str = dspy.InputField()
    label: Literal[*(f"label{number}" for number in range(77))] = dspy.OutputField()


class Echo:
    """A simulated model, which gives the label that ends the note."""

    identity = "echo"

    def complete(self, request: lm15.Request) -> lm15.Response:
        reply = lm15.Message.assistant(request.messages[-1].parts[0].text.rpartition(" ")[2])
        return lm15.Response(None, request.model, reply, "stop", lm15.Usage(input_tokens=300, output_tokens=3))


class Free(dspy.Module):
    """The same answers with no call, so that all the time is ours."""

    def forward(self, text: str) -> dspy.Prediction:
        return dspy.Prediction(label=text.rpartition(" ")[2])


def timed_run(count: int, agreement: float | None) -> None:
    rng = np.random.default_rng(0)
    labels = rng.integers(77, size=count)
    centres, program = rng.standard_normal((77, 384)), Free() if agreement else dspy.Predict(Classify)

    def embed(texts: list[str]) -> np.ndarray:
        numbers = [int(text.partition(" ")[0]) for text in texts]
        return centres[labels[numbers]] + 4.5 * rng.standard_normal((len(texts), 384))

    with tempfile.TemporaryDirectory() as folder:
        dspy.configure_cache(disk_cache_dir=f"{folder}/cache")
        dspy.configure(lm=dspy.LM("simulated/echo", engine=Echo()), adapter=mp.PlainAdapter())
        run = partial(mp.predict, program, agreement=agreement, embedder=embed, progress=False)
        run([{"text": f"{number} warms up label0"} for number in range(200)], out=f"{folder}/first")
        before, started = peak_bytes(), time.process_time()
        items = [{"text": f"{at} is a note of the usual length on label{label}"} for at, label in enumerate(labels)]
        answers = run(items, out=f"{folder}/run")
        print(
            f"{count:,} items, agreement {agreement}: the program answered {answers.answered_by['program']:,}, "
            f"{time.process_time() - started:.0f} s of CPU, {(peak_bytes() - before) / 1e6:.0f} MB more at the peak",
            flush=True,
        )


@main.command(help="Time and memory with a folder: with agreement on made-up vectors, and then on a simulated model.")
@click.option("--items", "counts", multiple=True, default=[10_000, 100_000])
def scale(counts: tuple[int, ...]) -> None:
    for agreement in (AGREEMENT, None):
        for count in counts:
            # Each in a new process, so that the peak is its own.
            process = multiprocessing.get_context("spawn").Process(target=timed_run, args=(count, agreement))
            process.start()
            process.join()


if __name__ == "__main__":
    main()

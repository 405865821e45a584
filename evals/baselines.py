"""Medprompt as one would write it on stock DSPy."""

import contextvars
import random
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dspy

from medprompt_dspy.answers.options import LETTERS, Lettered

SIGNATURE = dspy.Signature("question, options -> reasoning, answer", "Answer with the letter of the best option.")
Ask = Callable[..., dspy.Prediction]


def as_demo(example: dspy.Example) -> dspy.Example:
    written = {name: example[name] for name in ("reasoning", "answer") if name in example}
    return dspy.Example(question=example.question, options=str(Lettered(example.options)), **written).with_inputs(
        "question", "options"
    )


def five_shuffles(ask: Ask, example: dspy.Example, *, parallel: bool) -> str:
    rng = random.Random(example.question)

    def ballot(number: int, options: list[str]) -> str:
        reply = ask(question=example.question, options=str(Lettered(options)), config={"rollout_id": number})
        return dict(zip(LETTERS, options, strict=False)).get(reply.answer, "")

    ballots = [partial(ballot, number, rng.sample(example.options, len(example.options))) for number in range(5)]
    with ThreadPoolExecutor(5 if parallel else 1) as threads:
        votes = [threads.submit(contextvars.copy_context().run, each) for each in ballots]
    return Counter(vote.result() for vote in votes).most_common(1)[0][0]


def paper(example: dspy.Example, demos: list[dspy.Example], *, parallel: bool) -> str:
    """The paper's algorithm, given the same nearest demos as ours."""
    return five_shuffles(partial(dspy.Predict(SIGNATURE), demos=list(map(as_demo, demos))), example, parallel=parallel)


def knn_few_shot(trainset: list[dspy.Example], embed: Callable[[list[str]], object]) -> Callable[[dspy.Example], str]:
    """`dspy.KNNFewShot`, which bootstraps its demos on every call. Serial, so that its caches can help."""
    optimizer = dspy.KNNFewShot(
        k=5,
        trainset=list(map(as_demo, trainset)),
        vectorizer=dspy.Embedder(embed, caching=False),
        metric=lambda example, prediction, trace=None: example.answer == prediction.answer,
        max_bootstrapped_demos=5,
        max_labeled_demos=0,
    )
    program = optimizer.compile(dspy.Predict(SIGNATURE))
    return partial(five_shuffles, lambda config, **inputs: program(**inputs), parallel=False)

"""Models in this process that give recorded answers, tokens and probabilities, so that the whole product can run."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import dspy
from dspy import lm15

import medprompt_dspy as mp
from evals.recorded import read, read_prices
from medprompt_dspy.answers.options import LETTERS
from medprompt_dspy.calls.prices import message_text
from medprompt_dspy.voting.shuffle_vote import orders_for


class Said(NamedTuple):
    """One recorded reply, in the file's letters."""

    vote: str | None
    probabilities: Mapping[str, float]
    tokens: tuple[int, int]


class Replayed(NamedTuple):
    questions: list[dspy.Example]
    models: list[dspy.LM]


class _Engine:
    def __init__(self, recall: Callable[[int, tuple[int, ...]], Said]) -> None:
        self.recall = recall

    def complete(self, request: lm15.Request) -> lm15.Response:
        if len(request.messages) > 1:
            # The recording has no second turn for a reply that held no answer, so that is free and gives none.
            return _response(request, "[none]", (0, 0))
        shown = re.findall(r"^[A-Z]\. q(\d+)o(\d+)$", message_text(request.messages[-1]), re.MULTILINE)
        order = tuple(int(option) for _, option in shown)
        vote, probabilities, tokens = self.recall(int(shown[0][0]), order)
        letters = {LETTERS[option]: LETTERS[place] for place, option in enumerate(order)}
        if vote not in letters:
            return _response(request, "I can't tell.", tokens)
        if not probabilities or request.config.logprobs is None:
            return _response(request, letters[vote], tokens)
        rivals = tuple(
            lm15.TopLogprob(letters[letter], math.log(share)) for letter, share in probabilities.items() if share
        )
        token = lm15.TokenLogprob(letters[vote], math.log(probabilities[vote]), top=rivals)
        return _response(request, letters[vote], tokens, (token,))


def _response(request: lm15.Request, text: str, tokens: tuple[int, int], logprobs: Any = None) -> lm15.Response:
    usage = lm15.Usage(input_tokens=tokens[0], output_tokens=tokens[1])
    return lm15.Response(None, request.model, lm15.Message.assistant(text), "stop", usage, logprobs=logprobs)


def _question(number: int, options: int, gold: str) -> dspy.Example:
    """A stand-in, since the recordings hold no text."""
    texts = [f"q{number}o{option}" for option in range(options)]
    return dspy.Example(question=f"Which of q{number}?", options=texts, answer=gold).with_inputs("question", "options")


def _model(name: str, recall: Callable[[int, tuple[int, ...]], Said], price: Mapping[str, float]) -> dspy.LM:
    mp.set_price(f"replay/{name}", input=price["input"], output=price["output"])
    return dspy.LM(f"replay/{name}", engine=_Engine(recall), cache=False)


def named_models(folder: Path, name: str) -> Replayed:
    """A `priced_*` or `logprobs_*` file, in which each model answered each question once."""
    rows, prices = read(folder, name), read_prices(folder)

    def model(name: str) -> dspy.LM:
        def recall(question: int, order: tuple[int, ...]) -> Said:
            call = rows[question]["models"][name]
            chance = {} if call.get("logprob") is None else {call["vote"]: math.exp(call["logprob"])}
            return Said(call["vote"], chance, (call["in"], call["out"]))

        return _model(name, recall, prices[name])

    questions = [_question(number, row["options"], row["gold"]) for number, row in enumerate(rows)]
    return Replayed(questions, list(map(model, rows[0]["models"])))


def shuffled_model(folder: Path) -> Replayed:
    """One model under four orders. A vote's n-th ballot gets the n-th recorded one, whatever order it shows."""
    rows = read(folder, "shuffled_probabilities_mmlu")
    questions = [_question(n, len(row["ballots"][0]["probabilities"]), row["gold"]) for n, row in enumerate(rows)]

    def recall(question: int, order: tuple[int, ...]) -> Said:
        ballots, orders = rows[question]["ballots"], orders_for(dict(questions[question].inputs().items()), seed=0)
        probabilities = ballots[[orders[turn] for turn in range(len(ballots))].index(order)]["probabilities"]
        return Said(max(probabilities, key=probabilities.get), probabilities, (1, 1))

    return Replayed(questions, [_model("shuffled", recall, {"input": 1, "output": 1})])

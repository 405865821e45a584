"""`local_lm` against what `transformers` offers, on questions with five demos and five orders of their options.

Contestants take turns on each question, and both wall time and CPU time are given, as other work may share the machine.
"""

import logging
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import click
import dspy
import torch
import transformers
from dspy import lm15

import medprompt_dspy as mp
from evals import recorded
from medprompt_dspy.calls.prices import message_text
from medprompt_dspy.local.precision import has_bfloat16

MAX_TOKENS, DEMOS, ORDERS = 64, 5, 5

Ballots = list[lm15.Request]


def ballots(data_dir: Path, benchmark: str, count: int, config: lm15.Config, *, reasoning: bool) -> list[Ballots]:
    """Each question's requests. No two questions share a demo."""
    rng = random.Random(0)
    drawn = rng.sample(list(mp.load_questions(benchmark, data_dir=data_dir)), count * (DEMOS + 1))
    signature = mp.MultipleChoice.prepend("reasoning", dspy.OutputField(), str) if reasoning else mp.MultipleChoice

    def request(question: dspy.Example, demos: list[dspy.Example]) -> lm15.Request:
        inputs = {"question": question.question, "options": rng.sample(question.options, len(question.options))}
        # The end of a demo's question stands in for its rationale, which spares compiling and draws long replies.
        shown = [demo.copy(reasoning=demo.question[-300:]) for demo in demos]
        prompt = mp.PlainAdapter().format(signature, shown, inputs)
        return lm15.Request(model="local", system=prompt.system, messages=prompt.messages, config=config)

    groups = (drawn[start : start + DEMOS + 1] for start in range(0, len(drawn), DEMOS + 1))
    return [[request(question, demos) for _ in range(ORDERS)] for question, *demos in groups]


class Transformers:
    """The same model, run by the library alone."""

    def __init__(self, model: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype="bfloat16" if has_bfloat16() else "float32"
        )

    def tokens(self, request: lm15.Request, opening: str = "") -> list[int]:
        chat = [{"role": "system", "content": request.system}]
        chat += [{"role": message.role, "content": message_text(message)} for message in request.messages]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(text + opening, add_special_tokens=False)

    @torch.inference_mode()
    def forward(self, requests: Ballots) -> list[list[float]]:
        letters = self.tokenizer.convert_tokens_to_ids(list("ABCD"))
        prompts = (torch.tensor([self.tokens(request, "[")]) for request in requests)
        outputs = (self.model(prompt, use_cache=False, logits_to_keep=1) for prompt in prompts)
        return [output.logits[0, -1].float().softmax(-1)[letters].tolist() for output in outputs]

    def generate(self, requests: Ballots) -> list[str]:
        replies = []
        for prompt in map(self.tokens, requests):
            output = self.model.generate(torch.tensor([prompt]), max_new_tokens=MAX_TOKENS, do_sample=False)
            replies.append(self.tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))
        return replies

    def batch_continuously(self, manager: Any, requests: Ballots) -> list[str]:
        def finished(names: list[str]) -> list[list[int]]:
            results = {result.request_id: result for result in (manager.get_result(timeout=600) for _ in names)}
            return [results[name].generated_tokens for name in names]

        prompts = list(map(self.tokens, requests))
        # It shares only pages that are already filled, by a request that outlives its first step. So the common
        # prefix has to go first, and for two tokens.
        columns = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))
        finished([manager.add_request([tokens[0] for tokens in columns], max_new_tokens=2, eos_token_id=-1)])
        replies = finished([manager.add_request(prompt, max_new_tokens=MAX_TOKENS) for prompt in prompts])
        return self.tokenizer.batch_decode(replies, skip_special_tokens=True)


def at_once(ask: Callable[[lm15.Request], Any], requests: Ballots) -> list[Any]:
    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(ask, requests))


def race(contestants: dict[str, Callable[[Ballots], list[Any]]], questions: list[Ballots]) -> dict[str, list[Any]]:
    """Print each contestant's time and its speed against the first's. The first question only warms them up."""
    names = list(contestants)
    wall, cpu = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    outputs: dict[str, list[Any]] = {name: [] for name in names}
    for contestant in contestants.values():
        contestant([replace(questions[0][0], messages=questions[0][0].messages[-1:])])
    for turn, requests in enumerate(questions[1:]):
        for name in names[:: -1 if turn % 2 else 1]:
            started, used = time.perf_counter(), time.process_time()
            outputs[name] += contestants[name](requests)
            wall[name] += (time.perf_counter() - started) / len(questions[1:])
            cpu[name] += (time.process_time() - used) / len(questions[1:])
    for name in names:
        print(
            f"  {name}: {wall[name]:.2f} s a question ({wall[names[0]] / wall[name]:.2f}x), "
            f"{cpu[name]:.2f} s of CPU ({cpu[names[0]] / cpu[name]:.2f}x)"
        )
    return outputs


@click.group(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.pass_context
def main(context: click.Context, model: str) -> None:
    context.obj = model
    transformers.logging.disable_progress_bar()
    logging.getLogger("dspy").setLevel(logging.ERROR)  # It warns of every reply that reaches the limit.


@main.command(help="Replies of up to 64 tokens to questions.")
@recorded.data_dir
@click.option("--questions", default=3)
@click.option("--page-size", default=32, help="Of continuous batching, which shares only whole pages.")
@click.option("--generate", is_flag=True, help="Also time five plain generate calls, which takes longest.")
@click.option("--benchmark", default="medqa")
@click.pass_obj
def decoding(model: str, data_dir: Path, benchmark: str, questions: int, page_size: int, generate: bool) -> None:
    asked = ballots(data_dir, benchmark, questions + 1, lm15.Config(max_tokens=MAX_TOKENS), reasoning=True)
    lm, paged = mp.local_lm(model, cache=False), Transformers(model)
    settings = transformers.ContinuousBatchingConfig(
        page_size=page_size, num_blocks=16_384 // page_size, max_batch_tokens=2_048, allow_block_sharing=True
    )
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=paged.tokenizer.eos_token_id)
    with paged.model.continuous_batching_context_manager(greedy, continuous_batching_config=settings) as manager:
        contestants = {
            **({"five generate calls": Transformers(model).generate} if generate else {}),
            "continuous batching": partial(paged.batch_continuously, manager),
            "local_lm": partial(at_once, lambda request: lm(replace(request, model=lm.model)).text),
        }
        replies = race(contestants, asked)
    same = [len(set(each)) == 1 for each in zip(*replies.values(), strict=True)]
    tokens = sum(map(len, paged.tokenizer(replies["local_lm"]).input_ids)) / len(same)
    print(
        f"  {sum(same)} of {len(same)} replies are the same from all, and a reply has {tokens:.0f} tokens on average."
    )


@main.command(help="Direct ballots with their letters' probabilities, on short questions and on long ones.")
@recorded.data_dir
@click.option("--questions", default=5)
@click.option("--benchmark", "benchmarks", multiple=True, default=["medmcqa", "medqa"], help="With four options.")
@click.pass_obj
def direct(model: str, data_dir: Path, questions: int, benchmarks: tuple[str, ...]) -> None:
    def probabilities(lm: dspy.LM, request: lm15.Request) -> list[float]:
        letters = lm(replace(request, model=lm.model)).logprobs[1].top
        return [math.exp(each.logprob) for each in sorted(letters, key=lambda each: each.token)]

    ours = partial(probabilities, mp.local_lm(model, cache=False))
    plain, config = Transformers(model), lm15.Config(extensions={"direct": {"letters": 4}})
    contestants = {"five forward passes": plain.forward, "local_lm": partial(at_once, ours)}
    for benchmark in benchmarks:
        asked = ballots(data_dir, benchmark, questions + 1, config, reasoning=False)
        print(f"{benchmark}, {sum(len(plain.tokens(each[0])) for each in asked[1:]) / questions:.0f} tokens a prompt")
        expected, *others = map(torch.tensor, race(contestants, asked).values())
        print(f"  Probabilities differ by at most {max((each - expected).abs().max() for each in others):.0e}.")


if __name__ == "__main__":
    main()

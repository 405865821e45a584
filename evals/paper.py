"""The paper's own settings, and its published GPT-4 scores (from the figures in microsoft/promptbase)."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click
import dspy

import medprompt_dspy as mp
from medprompt_dspy.calls.models import facts_of, route_of
from medprompt_dspy.cli.models import Choice, check_shared, embedder_of
from medprompt_dspy.dspy_compat import build_request
from medprompt_dspy.runs.forecast import forecast
from medprompt_dspy.runs.jobs import Training
from medprompt_dspy.studies.grid import Grid, cells_for

ADA = "openai/text-embedding-ada-002"
TEMPERATURE = 0.7  # The paper samples above zero; this value is our choice.
PUBLISHED = {
    "medqa": 90.2,
    "pubmedqa": 82.0,
    "medmcqa": 79.1,
    "mmlu_clinical_knowledge": 95.8,
    "mmlu_medical_genetics": 98.0,
    "mmlu_anatomy": 89.6,
    "mmlu_professional_medicine": 95.2,
    "mmlu_college_biology": 97.9,
    "mmlu_college_medicine": 89.0,
}
PUBLISHED_BY_SETTINGS = {(5, 5): PUBLISHED, (20, 11): {"medqa": 90.6}}
PUBLISHED_LADDER = (81.7, 83.9, 87.3, 88.4, 90.2)


def script(main: Callable[..., None]) -> click.Command:
    """Make a command of `main`, with the options that every table takes. It gets them as models and an embedder."""

    @click.command()
    @click.option("--model", "names", required=True, multiple=True, help="As in the command. Repeatable.")
    @click.option("--effort", help="By default none, where the model can stop thinking.")
    @click.option("--api-base", help="The model's server.")
    @click.option("--embedder", help=f"By default {ADA} for OpenAI's own models, and otherwise MiniLM.")
    @click.option("--embedder-api-base", help="The hosted embedder's server.")
    @click.option("--data-dir", help="The official files, instead of the hub.")
    @click.option("--out", type=Path, default="runs/paper", show_default=True)
    @click.option("--limit", type=int, help="Score a sample.")
    @click.option("--final", is_flag=True, help="Score the eyes-off part too.")
    @click.option("--max-cost", type=float, help="Dollars, for the whole table.")
    @click.option("--batch", is_flag=True)
    @click.option("--dry-run", is_flag=True, help="Estimate the cost, and call no model.")
    @functools.wraps(main)
    def command(names: list[str], effort: str | None, api_base: str | None, **options: Any) -> None:
        shared = {name: value for name, value in {"effort": effort, "api_base": api_base}.items() if value}
        choices = [Choice(name, shared) for name in names]
        for note in check_shared(choices, shared):
            click.echo(note, err=True)
        served = any("api_base" in choice.options for choice in choices)
        at_openai = not served and all(choice.name.startswith("openai/") for choice in choices)
        name, address = options.pop("embedder") or (ADA if at_openai else None), options.pop("embedder_api_base")
        main(
            models=[model_for(each, shared) for each in names],
            embedder=embedder_of(name, address, {}, served=served),
            **options,
        )

    return command


def model_for(name: str, shared: Mapping[str, Any] | None = None) -> dspy.LM:
    """The paper's model sampled and had no hidden reasoning, so unless told this one does the same as far as it can."""
    choice = Choice(name, shared or {})
    lm = choice.lm({})
    facts = facts_of(route_of(lm))
    if facts.can_stop_thinking and "reasoning_effort" not in lm.kwargs:
        lm = lm.copy(reasoning_effort="none")
    is_free = "temperature" not in choice.options and facts.takes_temperature(build_request(lm, "-").config)
    return lm.copy(temperature=TEMPERATURE) if is_free else lm


def program(embedder: Any, **settings: Any) -> mp.Medprompt:
    return mp.Medprompt(embedder=embedder, fields=["question"], stop_early=False, **settings)


def sampling(run: dict[str, Any]) -> Any:
    return {name: run[name] for name in ("limit", "final")}


def table(student: mp.Medprompt, names: Sequence[str], *, dry_run: bool, **run: Any) -> NoReturn:
    """Run a grid, and print its table with any published scores that can stand beside it."""
    if dry_run:
        cells = cells_for(student, list(names), run["models"], run["zero_shot"], data_dir=run["data_dir"])
        print(forecast(Grid(cells, Training(), sampling(run)).jobs, batch=run["batch"]))
        sys.exit()
    comparison = mp.evaluate_grid(student, list(names), **run)
    print(comparison)
    for row in comparison.rows:
        settings = row.result.settings
        scores = PUBLISHED_BY_SETTINGS.get((settings["demos"][0]["k"], settings["voting"][0]["votes"]), {})
        if row.estimate and (beside := published(scores.get(row.data), row.result)):
            print(f"{row.name}: {row.estimate.value:.1%}{beside}")
    sys.exit(any(result.errors for result in comparison.runs.values()))


def published(score: float | None, result: mp.Evaluation) -> str:
    """A published score can be set beside a run on the whole set only."""
    whole = not result.held_out and result.settings["limit"] is None
    return f"; GPT-4 as published: {score}%" if whole and score else ""

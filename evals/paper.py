"""The paper's own settings, and its published GPT-4 scores (from the figures in microsoft/promptbase)."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click
import dspy

import medprompt_dspy as mp
from medprompt_dspy.calls.models import facts_of, route_of
from medprompt_dspy.dspy_compat import build_request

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
    """Make a command of `main`, with the options that every table takes."""
    for option in (
        click.option("--model", "models", required=True, multiple=True, help="A DSPy model string. Repeatable."),
        click.option("--data-dir", help="The official files, instead of the hub."),
        click.option("--out", type=Path, default="runs/paper", show_default=True),
        click.option("--limit", type=int, help="Score a sample."),
        click.option("--final", is_flag=True, help="Score the eyes-off part too."),
        click.option("--max-cost", type=float, help="Dollars, for the whole table."),
        click.option("--batch", is_flag=True),
    ):
        main = option(main)
    return click.command()(main)


def model_for(name: str) -> dspy.LM:
    """The paper's model sampled and had no hidden reasoning, so this one does the same as far as it can."""
    facts = facts_of(route_of(dspy.LM(name)))
    lm = dspy.LM(name, **({"reasoning_effort": "none"} if facts.can_stop_thinking else {}))
    return lm.copy(temperature=TEMPERATURE) if facts.takes_temperature(build_request(lm, "-").config) else lm


def program(**settings: Any) -> mp.Medprompt:
    return mp.Medprompt(embedder="openai/text-embedding-ada-002", fields=["question"], stop_early=False, **settings)


def table(student: mp.Medprompt, names: Sequence[str], models: Sequence[str], **run: Any) -> NoReturn:
    """Run a grid, and print its table with any published scores that can stand beside it."""
    comparison = mp.evaluate_grid(student, list(names), models=[*map(model_for, models)], **run)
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

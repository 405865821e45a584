"""The options that several commands share, and the groups in which --help lists them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


_GROUPS = {
    "Demos": "train program_file leave_one_out for_inputs k reasoning teacher rationales attempts min_correct fields "
    "embedder embedder_api_base",
    "The vote": "votes lead soft shuffle stop_early prefer seed panel weights",
    "The model": "model_names effort api_base temperature max_tokens lm_options force_answer",
    "Cost and speed": "dry_run max_cost prices flex batch threads cache_dir",
    "Which questions": "limit sample_seed split group eyes_off final skip_pooled repeats by",
    "Reading files": "columns key_format select_all sheet encoding skip_invalid data_dir",
}


class GroupedCommand(click.Command):
    """Its help starts with the `main` options, which are all that most people need."""

    def __init__(self, *args: Any, main: Sequence[str], **settings: Any) -> None:
        super().__init__(*args, **settings)
        self._main_options = main

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (option for option in self.get_params(ctx) if isinstance(option, click.Option))
        unlisted = {option.name: line for option in options if (line := option.get_help_record(ctx))}
        groups = {"Main options": self._main_options} | {title: names.split() for title, names in _GROUPS.items()}
        for title, names in (groups | {"Other options": list(unlisted)}).items():
            if lines := [unlisted.pop(name) for name in names if name in unlisted]:
                with formatter.section(title):
                    formatter.write_dl(lines)


@dataclass
class SharedOptions:
    """The values of the shared options. One that a command lacks, or that wasn't given, has its default here."""

    model_names: Sequence[str] = ()
    api_base: str | None = None
    temperature: float | None = None
    effort: str | None = None
    flex: bool = False
    max_tokens: int | None = None
    lm_options: dict[str, str] = field(default_factory=dict)
    force_answer: bool = False
    prices: dict[str, dict[str, float]] = field(default_factory=dict)
    embedder: str | None = None
    embedder_api_base: str | None = None
    cache_dir: Path | None = None

    program_file: Path | None = None
    train: str | None = None
    leave_one_out: bool = False
    k: int | None = None
    reasoning: bool | None = None
    fields: str | None = None
    attempts: int | None = None
    min_correct: int | None = None
    teacher: str | None = None
    rationales: str | None = None

    votes: int | None = None
    lead: float | None = None
    soft: bool | None = None
    shuffle: bool | None = None
    stop_early: bool | None = None
    prefer: str | None = None
    seed: int | None = None
    panel: bool = False
    weights: list[float] | None = None

    dry_run: bool = False
    max_cost: float | None = None
    batch: bool = False
    threads: int = 8

    limit: int | None = None
    sample_seed: int | None = None
    split: str | None = None
    group: str | None = None
    eyes_off: bool | None = None
    final: bool = False

    data_dir: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    key_format: str | None = None
    select_all: bool = False
    encoding: str | None = None
    sheet: str | None = None
    skip_invalid: bool = False

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _pairs(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if any("=" not in value for value in values):
        raise click.BadParameter(f"write it as {option.metavar}.")
    return dict(value.split("=", 1) for value in values)


def _prices(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, dict[str, float]]:
    prices = {model: rates.split(",") for model, rates in _pairs(context, option, values).items()}
    if any(len(rates) not in (2, 3) for rates in prices.values()):
        raise click.BadParameter(f"write it as {option.metavar}.")
    dollars = click.FloatRange(0)
    return {
        model: {
            name: dollars(rate, option, context)
            for name, rate in zip(("input", "output", "cached"), rates, strict=False)
        }
        for model, rates in prices.items()
    }


def numbers(context: click.Context, option: click.Parameter, value: str | None) -> list[int] | None:
    return None if value is None else [click.INT(text, option, context) for text in value.split(",") if text]


def _weights(context: click.Context, option: click.Parameter, value: str | None) -> list[float] | None:
    return None if value is None else [click.FLOAT(text, option, context) for text in value.split(",")]


def model(default: str | None = None) -> Callable[[Any], Any]:
    about = "A DSPy model, or local/<hub name or folder>, with any options of its own, such as ,effort=low."
    return together(
        click.option(
            "--model",
            "model_names",
            multiple=True,
            default=[default] if default else [],
            show_default=bool(default),
            metavar="NAME[,KEY=VALUE]",
            help=about if default else f"{about} Repeatable.",
        ),
        click.option("--api-base", metavar="URL", help="The model's server. Chat-only ones work too."),
        click.option("--temperature", type=click.FloatRange(0), help="By default, the server's own."),
        click.option("--effort", metavar="LEVEL", help="A reasoning model's effort, such as none, low or high."),
        click.option("--flex", is_flag=True, help="Use OpenAI's flex tier: half price, and slower."),
        click.option(
            "--price",
            "prices",
            multiple=True,
            callback=_prices,
            metavar="MODEL=IN,OUT[,CACHED]",
            help="Dollars a million tokens, in place of the list price.",
        ),
        click.option("--max-tokens", type=click.IntRange(1), help="The longest reply."),
        click.option(
            "--lm-option", "lm_options", multiple=True, callback=_pairs, metavar="KEY=VALUE", help="Passed to dspy.LM."
        ),
        click.option("--force-answer", is_flag=True, help="Make a local model state an answer where it gave none."),
        click.option("--embedder", metavar="NAME", help="Such as openai/text-embedding-3-small, or local/<hub name>."),
        click.option("--embedder-api-base", metavar="URL", help="The hosted embedder's server."),
        click.option("--cache-dir", type=FOLDER, help="Keep every cache here: replies, embeddings and downloads."),
        click.option("--threads", default=8, show_default=True, help="The most calls in flight."),
    )


settings = together(
    click.option("--k", "-k", type=int, help="Demos a question.  [default: 5]"),
    click.option("--votes", type=int, help="The most ballots a question.  [default: 5]"),
    click.option("--lead", type=float, help="Also stop once one answer is this much weight ahead."),
    click.option(
        "--soft/--no-soft", default=None, help="Spread a ballot by the model's probabilities.  [default: off]"
    ),
    click.option("--shuffle/--no-shuffle", default=None, help="Reorder the options for each ballot.  [default: on]"),
    click.option(
        "--stop-early/--no-stop-early", default=None, help="Stop once the winner can't change.  [default: on]"
    ),
    click.option(
        "--prefer", type=click.Choice(["cost", "speed"]), help="speed sends all ballots at once.  [default: cost]"
    ),
    click.option("--seed", type=int, help="Decides the shuffles.  [default: 0]"),
)
panel = together(
    click.option("--panel", is_flag=True, help="Make the models one vote, in turn. Put the cheapest first."),
    click.option("--weights", callback=_weights, metavar="W,W", help="What each model's ballots count for."),
)
reasoning = click.option(
    "--reasoning/--no-reasoning",
    default=None,
    help="Without it, the model answers directly, and demos are the labelled examples.  [default: on]",
)
compiling = together(
    reasoning,
    click.option("--fields", metavar="NAME,NAME", help="The inputs to embed.  [default: all]"),
    click.option("--attempts", type=int, help="The most option orders to try for a demo.  [default: 1]"),
    click.option("--min-correct", type=int, help="How many of them must be right.  [default: 1]"),
    click.option("--teacher", metavar="MODEL", help="A stronger model to write the demos, named as --model is."),
    click.option("--rationales", metavar="COLUMN", help="Take the demos' reasoning from this column, at no calls."),
)
spending = together(
    click.option("--dry-run", is_flag=True, help="Estimate calls, tokens and dollars, and call no model."),
    click.option(
        "--max-cost", type=click.FloatRange(0), metavar="DOLLARS", help="Stop before spending more than this."
    ),
    click.option("--batch", is_flag=True, help="Use OpenAI's Batch API: half price, and up to a day a round."),
)
reading = together(
    click.option("--data-dir", type=click.Path(exists=True, file_okay=False), help="Benchmarks' official files."),
    click.option(
        "--column",
        "columns",
        multiple=True,
        callback=_pairs,
        metavar="ROLE=NAME",
        help="Name the question's or answer's column, or those (NAME,NAME) of the options, distractors, context or "
        "images. ROLE= says that there is none.",
    ),
    click.option(
        "--key-format", type=click.Choice(["letter", "text", "0-based", "1-based"]), help="How keys are written."
    ),
    click.option("--select-all", is_flag=True, help="A question may have several right options."),
    click.option("--encoding", help="Of a text file.  [default: detected]"),
    click.option("--sheet", help="The sheet of a workbook."),
    click.option("--skip-invalid", is_flag=True, help="Leave out invalid rows, and list them."),
)
split = click.option(
    "--split", type=click.Choice(["test", "validation"]), help="Which part of a benchmark.  [default: test]"
)
program = click.option("--program", "program_file", type=FILE, help="A saved program.")
train = click.option("--train", metavar="FILE", help="Compile the demos that are needed from this file or benchmark.")
sample = together(
    click.option("--limit", type=click.IntRange(1), help="Use a seeded sample of this many questions."),
    click.option("--sample-seed", type=int, help="Decides that sample.  [default: 0]"),
)

"""From a command's options to a model, a program and questions; and from errors to one line."""

import functools
import io
import os
import sqlite3
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import medprompt_dspy as mp
from medprompt_dspy.cli.options import SharedOptions
from medprompt_dspy.support.text import printable

if TYPE_CHECKING:
    from medprompt_dspy.cli.signatures import Saved
    from medprompt_dspy.runs.jobs import Training
    from medprompt_dspy.support.outputs import FileKind

_PROGRAM_SETTINGS = ("k", "votes", "lead", "weights", "soft", "shuffle", "stop_early", "prefer", "seed")
_LIST_ROLES = ("options", "distractors", "images", "context")
EXIT_INTERRUPTED = 130
EXIT_BUDGET = 3


def say(text: object = "", *, err: bool = False) -> None:
    click.echo(printable(str(text)), err=err)


def spell_out_missing_characters() -> None:
    """Those that the terminal's encoding lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def command(body: Callable[..., None]) -> Callable[..., None]:
    """Run a command's body with its caches and model in place. It gets a `Setup`, and then its own options."""

    @functools.wraps(body)
    def run(**values: Any) -> None:
        shared = {option.name: values.pop(option.name) for option in fields(SharedOptions) if option.name in values}
        setup = Setup(**shared)
        setup.place_caches()
        spell_out_missing_characters()
        import dspy
        from tqdm import tqdm

        # Its own lock is a semaphore for several processes, which `_leave` would leak, with a warning.
        tqdm.set_lock(threading.RLock())
        try:
            setup.open_cache()
            setup.choose_models()
            with dspy.context(lm=next(iter(setup.lms), None)), setup.scope:
                body(setup, **values)
        except KeyboardInterrupt:
            say("\nInterrupted. The same command goes on from here.", err=True)
            _leave(EXIT_INTERRUPTED)
        except click.ClickException, click.exceptions.Exit:
            raise
        except Exception as error:
            if os.environ.get("MEDPROMPT_TRACEBACK"):
                raise
            say(f"Error: {setup.explain(error)}", err=True)
            _leave(EXIT_BUDGET if isinstance(error, mp.BudgetExceededError) else 1)

    return run


def _leave(status: int) -> None:
    """Calls may still be in flight, or inside native code, which an ordinary exit would wait for or crash."""
    sys.stdout.flush()
    (os._exit if threading.active_count() > 1 else sys.exit)(status)


@dataclass
class Setup(SharedOptions):
    """A command's options, and what is made from them."""

    def __post_init__(self) -> None:
        self.lms: list[Any] = []
        self.teacher_lm: Any = None
        self.is_served = False
        self.scope = ExitStack()  # Open until the command ends.

    def place_caches(self) -> None:
        # Otherwise DSPy's first call fetches a price table from the internet.
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        if self.cache_dir:
            root = self.cache_dir.resolve()
            folders = {"HF_HUB_CACHE": "hub", "HF_DATASETS_CACHE": "datasets", "HF_XET_CACHE": "xet"}
            os.environ.update({name: str(root / "huggingface" / folder) for name, folder in folders.items()})
            os.environ["DSPY_CACHEDIR"] = str(root / "dspy")

    def open_cache(self) -> None:
        """Left to itself, DSPy would go on without a disk cache that it can't open."""
        import dspy

        try:
            dspy.configure_cache(disk_cache_dir=os.environ.get("DSPY_CACHEDIR") or str(Path.home() / ".dspy_cache"))
        except (OSError, sqlite3.Error) as error:
            raise mp.CacheError(f"The cache can't be opened, so move it with --cache-dir: {error}") from error

    def require_model(self) -> None:
        if not self.lms:
            raise click.UsageError("Name a model with --model, such as openai/gpt-6-luna.")

    def choose_models(self) -> None:
        """Set `lms`, with one model for each --model."""
        from medprompt_dspy.cli import models

        shared = {name: value for name, value in self.given(*models.SHARED).items() if value is not False}
        shared |= {key: models.value_of(text) for key, text in self.lm_options.items()}
        choices = [models.Choice(text, shared) for text in (*self.model_names, *filter(None, [self.teacher]))]
        for note in models.check_shared(choices, shared):
            say(note, err=True)
        if self.batch and any(choice.options.get("flex") for choice in choices):
            raise click.UsageError("--flex doesn't go with --batch.")
        self.is_served = "api_base" in shared or any("api_base" in choice.options for choice in choices)
        self.lms = [choice.lm(self.prices) for choice in choices]
        named = {self.embedder, *(choice.name for choice in choices), *(lm.model for lm in self.lms)}
        if unknown := self.prices.keys() - named:
            raise click.UsageError(f"--price names {min(unknown)}, which is no --model, --teacher or --embedder here.")
        self.teacher_lm = self.lms.pop() if self.teacher else None

    def explain(self, error: BaseException) -> str:
        from medprompt_dspy.calls.models import explain

        return explain(error, *self.lms, self.teacher_lm) or type(error).__name__

    def embedding_model(self) -> Any:
        from medprompt_dspy.cli.models import embedder_of

        return embedder_of(self.embedder, self.embedder_api_base, self.prices, served=self.is_served)

    @functools.cached_property
    def saved(self) -> Saved | None:
        from medprompt_dspy.cli.signatures import peek

        return peek(self.program_file) if self.program_file else None

    def program(self, *banks: Any, several_models: bool = False) -> Any:
        """A new or saved program that fits the banks, with the settings that were given.

        `several_models` says that the caller puts each of `lms` to use, even if they aren't a panel.
        """
        import dspy

        from medprompt_dspy.answers.signature import is_multiple_choice

        signature = self._signature([*filter(None, banks)])
        if not is_multiple_choice(signature):
            # It is the default only for multiple choice, and a small model can't follow DSPy's own templates.
            self.scope.enter_context(dspy.context(adapter=mp.PlainAdapter()))
        program = mp.Medprompt(
            signature,
            embedder=self.embedding_model(),
            fields=self.fields.split(",") if self.fields else None,
            models=self._panel(several_models),
            **self.given("reasoning"),
        )
        if self.program_file:
            if stale := self.given("reasoning", "fields", "attempts", "min_correct", "teacher", "rationales"):
                raise click.UsageError(
                    f"--{min(stale).replace('_', '-')} is fixed when compiling, so not with --program."
                )
            program.load(self.program_file)
        for name, value in self.given(*_PROGRAM_SETTINGS).items():
            setattr(program, name, value)
        if not (program.k and program.reasoning) and self.given("teacher", "attempts", "min_correct"):
            say("No model writes demos here, so --teacher, --attempts and --min-correct do nothing.", err=True)
        voting = [program.models[voter.model] for voter in program.plan.voters if voter.model is not None]
        idle = ", ".join(lm.model for lm in self.lms if program.models and all(lm is not voter for voter in voting))
        if idle and not (self.saved and self.saved.models):
            raise click.UsageError(f"With {program.votes} votes, {idle} would never be asked. Raise --votes.")
        if idle:
            say(f"The saved program doesn't ask {idle}.", err=True)
        return program

    def _signature(self, banks: list[Any]) -> Any:
        from medprompt_dspy.answers.signature import is_multiple_choice, selects_all
        from medprompt_dspy.cli.signatures import signature_for

        if self.saved and self.select_all and not selects_all(self.saved.signature):
            raise click.UsageError(f"{self.program_file} wasn't compiled with --select-all.")
        examples = [] if self.saved else [example for bank in banks for example in bank]
        signature = self.saved.signature if self.saved else signature_for(examples, select_all=self.select_all)
        for first, *_ in banks:
            if (has_options := "options" in first) != is_multiple_choice(signature):
                has, wants = ("options", "without") if has_options else ("no options", "with")
                raise click.UsageError(
                    f"{first.get('dspy_source', 'The question')} has {has}, "
                    f"but {self.program_file or 'this run'} is for questions {wants} them."
                )
        return signature

    def _panel(self, several_models: bool) -> list[Any] | None:
        if self.saved and self.saved.models:
            given = {lm.model for lm in self.lms}
            if missing := dict.fromkeys(name for name in self.saved.models if name not in given):
                raise click.UsageError(f"{self.program_file} votes with {', '.join(missing)}: give each with --model.")
            return self.lms
        if self.panel and len(self.lms) < 2:
            raise click.UsageError("--panel needs --model at least twice.")
        if self.weights and not self.panel:
            raise click.UsageError("--weights needs --panel.")
        if len(self.lms) > 1 and not (self.panel or several_models):
            raise click.UsageError(
                f"--model was given {len(self.lms)} times. Add --panel to make the models vote together, or compare "
                "them with `medprompt eval`."
            )
        return self.lms if self.panel else None

    def run_options(self) -> dict[str, Any]:
        return {"num_threads": self.threads, "max_cost": self.max_cost, "batch": self.batch}

    def teleprompter(self) -> Any:
        return mp.BootstrapVerifiedCoT(**self.given("attempts", "min_correct", "seed"), **self.run_options())

    def training(self) -> Training:
        from medprompt_dspy.runs.jobs import Training

        return Training(self.teleprompter(), self.teacher_lm, self.rationales)

    def forecast(self, program: Any, questions: Any, trainset: Any) -> Any:
        """Of compiling or asking, where no question is held out."""
        self.require_model()
        settings = self.given("attempts", "batch", "rationales")
        return mp.estimate(program, questions, trainset=trainset, teacher=self.teacher_lm, eyes_off=False, **settings)

    def questions(self, source: str | Path, **options: Any) -> Any:
        """Read a bank as the options and any saved program say, and tell how it was read."""
        from medprompt_dspy.answers.signature import is_multiple_choice, selects_all

        columns = {
            role: [*filter(None, names.split(","))] if role in _LIST_ROLES or not names else names
            for role, names in self.columns.items()
        }
        options |= self.given("data_dir", "key_format", "sheet", "encoding", "skip_invalid")
        options["select_all"] = bool(self.select_all or (self.saved and selects_all(self.saved.signature)))
        # With no key's column to name, only the program tells that these questions have no options.
        is_open = not options.get("keys", True) and self.saved and not is_multiple_choice(self.saved.signature)
        try:
            questions = mp.load_questions(source, columns=columns, **options)
        except mp.QuestionFileError:
            if not is_open:
                raise
            questions = None
        if questions is None or (is_open and "options" not in questions.columns):
            questions = mp.load_questions(source, columns={"options": [], **columns}, **options)
        say(f"{questions[0].dspy_source}: {questions.layout}", err=True)
        return questions

    def labelled(self, source: str, **options: Any) -> Any:
        questions = self.questions(source, **options)
        if "answer" not in questions[0]:
            raise ValueError(f"{source} has no keys. Name their column with --column answer=NAME, or use `ask --file`.")
        return questions

    def require_writable(self, path: Path, suffix: str, kind: FileKind, *inputs: str | None) -> None:
        """Find out before paying that the result can be kept, and that nothing is lost to it."""
        from medprompt_dspy.support.outputs import require_replaceable

        if path.suffix != suffix:
            raise click.UsageError(f"--out must end in {suffix}.")
        read = [name for name in (*inputs, self.train, self.program_file) if name and os.path.exists(name)]
        if path.exists() and any(map(path.samefile, read)):
            raise click.UsageError(f"--out would overwrite {path}, which this command reads.")
        try:
            require_replaceable(path, kind)
        except mp.OutputError as error:
            raise click.UsageError(printable(str(error))) from error

"""The `medprompt` command. Its modules import the library only inside functions, so that help is instant."""

import click

from medprompt_dspy.cli.compare import compare
from medprompt_dspy.cli.demo import demo
from medprompt_dspy.cli.programs import ask, compile_pool
from medprompt_dspy.cli.studies import ablate, evaluate, tune


@click.group(
    commands=[demo, compile_pool, ask, evaluate, ablate, tune, compare],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="medprompt-dspy")
def main() -> None:
    """Medprompt: nearest demos, verified reasoning, and a vote over shuffled options.

    A research tool, not for clinical decisions. Keys come from the environment, such as OPENAI_API_KEY.
    """

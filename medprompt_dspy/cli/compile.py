"""`medprompt compile`."""

from pathlib import Path

import click

from medprompt_dspy.cli import options
from medprompt_dspy.cli.setup import Setup, command, say


@click.command("compile")
@click.argument("train")
@click.option(
    "--out", "-o", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The .json file to write."
)
@click.option("--for-inputs", metavar="FILE", help="Write only the demos that these questions need.")
@click.option("--limit", type=click.IntRange(1), help="Compile a seeded sample of this many questions.")
@options.together(
    options.model(), options.settings, options.panel, options.compiling, options.spending, options.reading
)
@command
def compile_pool(setup: Setup) -> None:
    """Write a pool of verified demos from TRAIN, a file or a benchmark's name."""
    import dspy

    from medprompt_dspy.questions.columns import is_blank
    from medprompt_dspy.runs.samples import choose, require_column

    trainset = setup.labelled(setup.train, split="train")
    wanted = setup.for_inputs and setup.questions(setup.for_inputs, keys=False)
    program = setup.program(trainset, wanted)
    trainset = [item.example for item in choose(trainset, limit=setup.limit).items]
    if setup.rationales:
        require_column(trainset, setup.rationales)
    if program.reasoning and (not setup.rationales or any(is_blank(each.get(setup.rationales)) for each in trainset)):
        setup.require_model()
    if setup.dry_run:
        forecast = setup.forecast(program, wanted, trainset, eyes_off=False)
        say(forecast)
        return
    setup.require_writable(setup.out, ".json")
    teleprompter = setup.teleprompter()
    failure = None
    try:
        compiled = setup.compiler(teleprompter)(program, trainset=trainset, for_inputs=wanted)
    except dspy.LMError as error:
        compiled, failure = getattr(error, "program", program), error
        if not (compiled.pool and compiled.pool.report.failed) or (compiled.pool.has_untried and not wanted):
            raise
    compiled.save(setup.out)
    for question in dict.fromkeys(compiled.pool.report.conflicting):
        say(f"Left out, because its copies have different keys: {question}")
    for question in compiled.pool.left_out():
        say(f"Left out, {question}")
    say(f"Compiling cost: {compiled.pool.report.usage}\nSpent just now: {teleprompter.spent}")
    say(f"Saved {len(compiled.pool):,} demos to {setup.out}")
    if failure:
        raise failure

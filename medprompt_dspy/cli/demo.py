"""The `demo` command."""

import click

import medprompt_dspy as mp
from medprompt_dspy.cli import options
from medprompt_dspy.cli.options import GroupedCommand
from medprompt_dspy.cli.setup import Setup, command, say

TINY_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
_TINY_MAX_TOKENS = 48
_DEMO_QUESTIONS = 3


@click.command(cls=GroupedCommand, main=["model_names", "effort"])
@options.model(TINY_MODEL)
@command
def demo(setup: Setup) -> None:
    """See the method at work on a few questions. It needs no key."""
    import dspy

    from medprompt_dspy.answers.options import Lettered
    from medprompt_dspy.calls.models import is_local
    from medprompt_dspy.cli.show import readable

    if len(setup.lms) > 1:
        raise click.UsageError("The demo takes one --model. Compare several with `medprompt eval`.")
    if is_local(setup.lms[0]):
        setup.force_answer, setup.max_tokens = True, setup.max_tokens or _TINY_MAX_TOKENS
        setup.choose_models()
    (lm,) = setup.lms
    train, test = mp.load_questions("samples", split="train"), mp.load_questions("samples")
    say(f"Compiling on {len(train)} model-written questions with {lm.model}.")
    say("The model reasons about each, unaided, and only what reaches the right answer becomes a demo.")
    with dspy.context(lm=lm):
        program = setup.teleprompter().compile(mp.Medprompt(k=3, embedder=setup.embedding_model()), trainset=train)
        for example in test[:_DEMO_QUESTIONS]:
            say(f"\n{example.question}\n{Lettered(example.options)}")
            say(f"{readable(program(**example.inputs()), example.options, details=True)}\nKey:    {example.answer}")
    if lm.model == TINY_MODEL:
        say("\nA model this small shows the mechanism and knows no medicine: expect chance.")
    if setup.force_answer:
        say("A forced ballot is a reply that stated no answer and was continued with the answer cue.")
    say("This is a research tool, not for clinical decisions.")

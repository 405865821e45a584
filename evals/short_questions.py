"""A real local model on short medical questions, with direct ballots: what the votes and the nearest demos add."""

from pathlib import Path

import click
import dspy

import medprompt_dspy as mp
from evals import recorded

SMALL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SUBJECTS = ("anatomy", "clinical_knowledge", "medical_genetics", "college_biology")
# Those with the most ballots come first, so that the others find their replies stored.
METHODS = {
    "soft vote": {"k": 0, "soft": True},
    "counted vote": {"k": 0},
    "soft stop": {"k": 0, "soft": True, "lead": 0.5},
    "one ballot": {"k": 0, "votes": 1},
    "nearest demos, soft vote": {"soft": True},
    "nearest demos, one ballot": {"votes": 1},
}


def short(examples: list[dspy.Example]) -> list[dspy.Example]:
    return [each for each in examples if len(each.question) < 250 and sum(map(len, each.options)) < 130]


def short_questions(data_dir: Path) -> list[dspy.Example]:
    return short([each for name in SUBJECTS for each in mp.load_questions(f"mmlu_{name}", data_dir=data_dir)])


@click.command(help=__doc__)
@recorded.data_dir
@click.option("--model", default=SMALL_MODEL)
@click.option("--out", type=Path, default="runs/short-questions")
def main(data_dir: Path, model: str, out: Path) -> None:
    dspy.configure(lm=mp.local_lm(model, dtype="bfloat16"))
    test = short_questions(data_dir)
    train = short(mp.load_questions("medmcqa", split="train", data_dir=data_dir))
    pool = mp.BootstrapVerifiedCoT().compile(mp.Medprompt(reasoning=False), trainset=train).pool
    results = {}
    for name, settings in METHODS.items():
        program = mp.Medprompt(reasoning=False, **settings)
        program.pool = pool
        results[name] = result = mp.evaluate(program, test, eyes_off=False, num_threads=4, out=out / name)
        summary = result.summary
        print(f"{name}: {result.estimate}, {summary.ballots / result.questions:.2f} ballots a question,")
        print(f"  {summary.forced_ballots} forced, {len(summary.near_copies)} near copies, {result.cost}", flush=True)
    comparison = mp.compare(results, baseline="one ballot")
    comparison.write(out / "comparison")
    print(comparison)
    print("Soft minus counted:", results["soft vote"].compare(results["counted vote"]))


if __name__ == "__main__":
    main()

"""The whole method on a real local model, beside one direct call and one reasoned call, through `medprompt eval`.

The sample and the settings were fixed before any of its questions was asked. Running it again resumes it.
"""

import json
import random
import resource
import subprocess
import sys
from pathlib import Path

import click

import medprompt_dspy as mp
from evals import recorded
from evals.short_questions import SMALL_MODEL, short_questions

TEST_QUESTIONS = 200
# The whole method comes before its first ballot alone, which then finds every reply stored.
STEPS = {
    "direct": ["--k", "0", "--votes", "1", "--no-reasoning"],
    "reasoned": ["--k", "0", "--votes", "1"],
    "medprompt": ["--votes", "5"],
    "demos": ["--votes", "1"],
}


def split(data_dir: Path, out: Path) -> tuple[Path, Path]:
    """A file of the test questions, and one of all the others, which are the pool."""
    questions = short_questions(data_dir)
    random.Random(0).shuffle(questions)
    out.mkdir(parents=True, exist_ok=True)
    files = {out / "test.jsonl": questions[:TEST_QUESTIONS], out / "pool.jsonl": questions[TEST_QUESTIONS:]}
    for path, examples in files.items():
        rows = ({name: example[name] for name in ("question", "options", "answer")} for example in examples)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return out / "test.jsonl", out / "pool.jsonl"


def medprompt(*arguments: object) -> float:
    """Run the command, and give the seconds of CPU time that it took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "medprompt_dspy", *map(str, arguments)], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@click.command(help=__doc__)
@recorded.data_dir
@click.option("--model", default=SMALL_MODEL)
@click.option("--effort", help="Give none for a model that thinks, such as HuggingFaceTB/SmolLM3-3B.")
@click.option("--k", default=3)
@click.option("--max-tokens", default=96)
@click.option("--out", type=Path, default="runs/ladder")
def main(data_dir: Path, model: str, effort: str | None, k: int, max_tokens: int, out: Path) -> None:
    test, pool = split(data_dir, out)
    settings = ["--model", f"local/{model}", "--force-answer", "--max-tokens", max_tokens, "--threads", 16]
    settings += ["--effort", effort] if effort else []
    compiling = medprompt("compile", pool, "--k", k, "--out", out / "program.json", *settings)
    print(f"compiling: {compiling:,.0f} s of CPU time", flush=True)
    for name, step in STEPS.items():
        demos = [] if "--k" in step else ["--program", out / "program.json"]
        seconds = medprompt("eval", test, *step, *demos, *settings, "--out", out / name)
        print(f"{name}: {seconds:,.0f} s of CPU time", flush=True)
    results = {name: mp.Evaluation.load(out / name) for name in ("direct", "reasoned", "demos", "medprompt")}
    comparison = mp.compare(results, baseline="direct")
    comparison.write(out / "comparison")
    print(comparison)


if __name__ == "__main__":
    main()

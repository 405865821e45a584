"""The paper's out-of-domain table, less the two NCLEX sets, which aren't public."""

import sys
from pathlib import Path
from typing import Any

import medprompt_dspy as mp
from evals import paper
from medprompt_dspy.questions.benchmarks import OTHER_SUBJECTS


@paper.script
def main(model: str, data_dir: str | None, out: Path, **run: Any) -> None:
    """Zero-shot against Medprompt on six MMLU subjects outside medicine."""
    errors = 0
    for subject in OTHER_SUBJECTS:
        program, test = paper.prepare(subject, model, data_dir)
        alone = mp.evaluate(mp.Medprompt(reasoning=False, k=0, votes=1), test, out=out / f"{subject}-zero-shot", **run)
        result = mp.evaluate(program, test, out=out / subject, **run)
        print(f"{subject:<26}{paper.describe(result)}; zero-shot {alone.accuracy:.1%}, so {result.compare(alone)}")
        errors += alone.errors + result.errors
    sys.exit(bool(errors))


if __name__ == "__main__":
    main()

"""The paper's out-of-domain table, less the two NCLEX sets, which aren't public."""

from pathlib import Path
from typing import Any

from evals import paper
from medprompt_dspy.questions.benchmarks import OTHER_SUBJECTS


@paper.script
def main(out: Path, embedder: Any, **run: Any) -> None:
    """Zero-shot against Medprompt on six MMLU subjects outside medicine."""
    paper.table(paper.program(embedder), OTHER_SUBJECTS, zero_shot=True, out=out / "out-of-domain", **run)


if __name__ == "__main__":
    main()

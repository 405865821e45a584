"""`Medprompt`: the three techniques, composed."""

from collections.abc import Iterable, Sequence
from typing import Any

import dspy

from medprompt_dspy.answers.kinds import Equal
from medprompt_dspy.answers.signature import MultipleChoice
from medprompt_dspy.prompts.predictor import Reasoner
from medprompt_dspy.retrieval.embedding import EmbedderLike
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.retrieval.pool import Pool
from medprompt_dspy.support.state import Setting
from medprompt_dspy.voting.plan import Consensus, Prefer
from medprompt_dspy.voting.shuffle_vote import ShuffleVote


class Medprompt(ShuffleVote):
    """`ShuffleVote(KNNDemos(a predictor that reasons first))`.

    Args:
        signature: Multiple choice by default; any signature works.
        reasoning: Whether the model reasons before it answers. If not, the demos are the labelled examples.
        k, embedder, fields: As in `KNNDemos`.
        votes, lead, models, weights, soft, shuffle, stop_early, prefer, seed, field, equal, consensus: As in
            `ShuffleVote`.

    Example:
        >>> program = mp.BootstrapVerifiedCoT().compile(mp.Medprompt(), trainset=train)
        >>> program(question="Which drug reverses heparin?", options=["Vitamin K", "Protamine"]).answer
        'B'
    """

    k = Setting[int]("module.k")
    fields = Setting[list[str] | None]("module.fields")
    pool = Setting[Pool]("module.pool")
    predictor = Setting[Reasoner]("module.module")
    reasoning = Setting[bool]("module.module.reasoning")

    def __init__(
        self,
        signature: str | type[dspy.Signature] = MultipleChoice,
        *,
        reasoning: bool = True,
        k: int = 5,
        embedder: EmbedderLike = None,
        fields: Sequence[str] | None = None,
        votes: int | None = None,
        lead: float | None = None,
        models: Sequence[dspy.BaseLM] | None = None,
        weights: Sequence[float] | None = None,
        soft: bool = False,
        shuffle: bool = True,
        stop_early: bool = True,
        prefer: Prefer = "cost",
        seed: int = 0,
        field: str | None = None,
        equal: Equal | None = None,
        consensus: Consensus = "majority",
    ) -> None:
        demos = KNNDemos(Reasoner(signature, reasoning=reasoning), k=k, embedder=embedder, fields=fields)
        super().__init__(
            demos,
            votes=votes,
            lead=lead,
            models=models,
            weights=weights,
            soft=soft,
            shuffle=shuffle,
            stop_early=stop_early,
            prefer=prefer,
            seed=seed,
            field=field,
            equal=equal,
            consensus=consensus,
            embedder=embedder,
        )

    def __repr__(self) -> str:
        panel = f"models={[lm.model for lm in self.models]}, " if self.models else ""
        settings = f"k={self.k}, votes={self.votes}, reasoning={self.reasoning}"
        return f"Medprompt({settings}, {panel}pool={len(self.pool):,} demos)"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "signature":
            raise AttributeError("Make a new Medprompt for another task, or set program.predictor.signature.")
        if name == "embedder":
            self.module.embedder = value
        super().__setattr__(name, value)

    def neighbours(self, **inputs: Any) -> list[dspy.Example]:
        """As in `KNNDemos`."""
        return self.module.neighbours(**inputs)

    def add_demos(self, examples: Iterable[dspy.Example], *, rationales: str = "reasoning") -> None:
        """As in `KNNDemos`."""
        self.module.add_demos(examples, rationales=rationales)

    def edit_demo(self, id: str, *, reasoning: str) -> None:
        """As in `KNNDemos`."""
        self.module.edit_demo(id, reasoning=reasoning)

    def remove_demos(self, *ids: str) -> None:
        """As in `KNNDemos`."""
        self.module.remove_demos(*ids)

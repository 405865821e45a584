"""The programs that an ablation compares, made from one Medprompt and its pool."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import dspy
import numpy as np

from medprompt_dspy.answers.identity import stem_key
from medprompt_dspy.answers.options import LETTERS, options_in, text_positions
from medprompt_dspy.bootstrap.candidates import example_of, key_of
from medprompt_dspy.bootstrap.teleprompter import BootstrapVerifiedCoT
from medprompt_dspy.calls.context import HIDDEN
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.retrieval.lookup import ranked
from medprompt_dspy.retrieval.pool import Pool
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.programs import copy_of
from medprompt_dspy.voting.fields import JudgedPrediction, judged

REASONING, NEAREST, VOTE, PANEL = "reasoning", "nearest neighbours", "shuffled vote", "vote of all models"
_SWEPT_BY_DEFAULT = (1, 3)


class Variant(NamedTuple):
    k: int
    reasoning: bool
    nearest: bool
    votes: int

    @property
    def name(self) -> str:
        name = f"{self.k}-{'nearest' if self.nearest else 'random'}" if self.k else "zero-shot"
        if self.reasoning:
            name += "-reasoning"
        return f"{name}-{self.votes}-votes" if self.votes > 1 else name


def random_directions(texts: list[str]) -> np.ndarray:
    """An embedder that knows nothing: its nearest neighbours are a seeded draw from the whole training set."""
    return np.stack([np.random.default_rng(int(digest(text), 16)).standard_normal(64) for text in texts])


class Variants:
    def __init__(self, program: Medprompt) -> None:
        self.program = program
        self._random = Embedding(random_directions)

    @cached_property
    def _labelled(self) -> Pool:
        """Every training question as its own demo, on the same vectors."""
        student = copy_of(self.program)
        student.reasoning = False
        teleprompter = BootstrapVerifiedCoT(seed=self.program.pool.recipe.get("seed", 0))
        pool = teleprompter.stock(student, trainset=map(example_of, self.program.pool.entries)).pool
        return replace(pool, vectors=self.program.pool.vectors, embedder=self.program.pool.embedder)

    def build(self, variant: Variant) -> Medprompt:
        program, pool = copy_of(self.program), self.program.pool
        program.k, program.votes, program.calibration = variant.k, variant.votes, None
        program.reasoning = variant.reasoning
        if variant.k and not variant.reasoning:
            pool = self._labelled
        if variant.k and not variant.nearest:
            pool = replace(pool, vectors=Pool().vectors, embedder={})
            program.module.embedding = self._random
        program.pool = pool if variant.k else Pool()
        return program

    def absorb(self, programs: Iterable[Medprompt]) -> None:
        """Keep the demos that the variants paid for."""
        for program in programs:
            if program.pool.on_demand:
                self.program.pool = self.program.pool.updated(program.pool.tried())


class NearestLabel(dspy.Module):
    """The control that calls no model: the label of the nearest training example, kept as a demo or not."""

    def __init__(self, program: Medprompt) -> None:
        super().__init__()
        self.retriever = lambda: program.module  # As an attribute, the module would be a part of this program.
        self.judged = judged(program.predictor.signature.output_fields, program.field, program.equal)

    def forward(self, **inputs: Any) -> dspy.Prediction:
        hidden = {stem_key(inputs), *HIDDEN.get()}
        knn = self.retriever()
        query = knn.embedding([knn.search_text(inputs)])[0]
        entries = (knn.pool.entries[row] for row, _ in ranked(knn.pool.vectors, query))
        nearest = next(entry for entry in entries if entry.status != "removed" and stem_key(entry.inputs) not in hidden)
        if options := options_in(inputs):
            # The options that read like the neighbour's answer, or failing that its letters.
            same = [LETTERS[place] for text in key_of(nearest) for place in text_positions(text, options)[:1]]
            label = nearest.labels["answer"]
            return dspy.Prediction(answer=(same if isinstance(label, list) else "".join(same)) or label)
        guess = JudgedPrediction({self.judged.field: nearest.labels[self.judged.field]})
        guess.how_judged = self.judged._replace(others=[])
        return guess


class Design:
    """The configurations to run. A technique that the program itself leaves out isn't tried."""

    def __init__(self, program: Medprompt, ks: Sequence[int] | None, votes: Sequence[int] | None) -> None:
        if not isinstance(program, Medprompt) or program.voting.tuned:
            raise ValueError("ablate needs an mp.Medprompt that hasn't been tuned.")
        if not program.k and any(ks or ()):
            raise ValueError("A program with k=0 has no pool, so k can't be swept.")
        if program.weights and not program.weights[0]:
            raise ValueError("The steps without a vote ask only the first model, so its weight must be above zero.")
        k, reasons = program.k, program.reasoning
        # Only a vote reaches a panel's other models, so its gain is theirs too.
        vote = PANEL if len(program.models) > 1 else VOTE
        uses = {REASONING: reasons, NEAREST: k > 0, vote: program.votes > 1}
        self.techniques = [technique for technique, is_used in uses.items() if is_used]
        mixes = (mix for size in range(4) for mix in combinations(self.techniques, size))
        self.subsets = {
            frozenset(mix): Variant(k, REASONING in mix, NEAREST in mix, program.votes if vote in mix else 1)
            for mix in mixes
        }
        self.ladder = {"zero-shot": Variant(0, False, False, 1)}
        if k:
            self.ladder["random few-shot"] = self.subsets[frozenset()]
        for step, technique in enumerate(self.techniques, 1):
            self.ladder[f"+ {technique}"] = self.subsets[frozenset(self.techniques[:step])]
        self.whole = self.subsets[frozenset(self.techniques)]
        ks, votes = _swept(ks, k), _swept(votes, program.votes)
        self.sweep = [Variant(demos, reasons, demos > 0, ballots) for demos in ks for ballots in votes]
        # The most votes first: fewer are then among the ballots already cast.
        variants = dict.fromkeys([*self.ladder.values(), *self.subsets.values(), *self.sweep])
        self.variants = sorted(variants, key=lambda variant: (-variant.votes, -variant.k))


def _swept(given: Sequence[int] | None, own: int) -> list[int]:
    return sorted({own, *([value for value in _SWEPT_BY_DEFAULT if value < own] if given is None else given)})

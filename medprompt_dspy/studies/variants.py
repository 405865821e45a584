"""The programs that an ablation compares, made from one Medprompt and its pool."""

from collections.abc import Callable, Iterable, Sequence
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
from medprompt_dspy.calls.prices import total
from medprompt_dspy.medprompt import Medprompt
from medprompt_dspy.retrieval.embedding import Embedding
from medprompt_dspy.retrieval.lookup import ranked
from medprompt_dspy.retrieval.pool import Pool
from medprompt_dspy.runs.forecast import Forecast
from medprompt_dspy.support.digests import digest
from medprompt_dspy.support.limits import MAX_K
from medprompt_dspy.support.programs import copy_of
from medprompt_dspy.voting.fields import JudgedPrediction, judged


class Variant(NamedTuple):
    k: int
    reasoning: bool
    nearest: bool
    votes: int

    @property
    def name(self) -> str:
        demos = f"{self.k}-{'nearest' if self.nearest else 'random'}" if self.k else "zero-shot"
        return "-".join([demos] + ["reasoning"] * self.reasoning + [f"{self.votes}-votes"] * (self.votes > 1))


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
        student.module.embedding = self._random
        examples = map(example_of, self.program.pool.entries)
        return (
            BootstrapVerifiedCoT(seed=self.program.pool.recipe.get("seed", 0), progress=False)
            .compile(student, trainset=examples)
            .pool
        )

    def build(self, variant: Variant) -> Medprompt:
        program, pool = copy_of(self.program), self.program.pool
        program.k, program.votes, program.calibration = variant.k, variant.votes, None
        program.reasoning = variant.reasoning
        if variant.k and not variant.reasoning:
            pool = replace(self._labelled, vectors=pool.vectors, embedder=pool.embedder)
        if variant.k and not variant.nearest:
            pool = replace(pool, vectors=self._labelled.vectors, embedder=self._labelled.embedder)
            program.module.embedding = self._random
        program.pool = pool if variant.k else Pool()
        return program

    def absorb(self, programs: Iterable[Medprompt]) -> None:
        """Keep the demos that the variants paid for."""
        for each in programs:
            if each.pool.on_demand:
                self.program.pool = self.program.pool.updated(each.pool.tried())


class NearestLabel(dspy.Module):
    """The control that calls no model: the label of the nearest training example, kept as a demo or not."""

    def __init__(self, program: Medprompt) -> None:
        super().__init__()
        knn = program.module
        self.pool = knn.pool
        self.embed = lambda inputs: knn.embedding([knn.search_text(inputs)])[0]
        self.judged = judged(program.predictor.signature.output_fields, program.field, program.equal)

    def forward(self, **inputs: Any) -> dspy.Prediction:
        hidden = {stem_key(inputs), *HIDDEN.get()}
        entries = (self.pool.entries[row] for row, _ in ranked(self.pool.vectors, self.embed(inputs)))
        nearest = next(each for each in entries if each.status != "removed" and stem_key(each.inputs) not in hidden)
        if options := options_in(inputs):
            # The options that read like the neighbour's answer, or failing that its letters.
            same = [LETTERS[place] for text in key_of(nearest) for place in text_positions(text, options)[:1]]
            label = nearest.labels["answer"]
            return dspy.Prediction(answer=(same if isinstance(label, list) else "".join(same)) or label)
        guess = JudgedPrediction({self.judged.field: nearest.labels[self.judged.field]})
        guess.how_judged = self.judged._replace(others=[])
        return guess


REASONING, NEAREST, VOTE, PANEL = "reasoning", "nearest neighbours", "shuffled vote", "vote of all models"
_SWEPT_BY_DEFAULT = (1, 3)


class Plan:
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
        self.techniques = [REASONING] * reasons + [NEAREST] * bool(k) + [vote] * (program.votes > 1)
        subsets = (each for size in range(4) for each in combinations(self.techniques, size))
        self.subsets = {
            frozenset(each): Variant(k, REASONING in each, NEAREST in each, program.votes if vote in each else 1)
            for each in subsets
        }
        self.ladder = {"zero-shot": Variant(0, False, False, 1)}
        if k:
            self.ladder["random few-shot"] = self.subsets[frozenset()]
        for step, technique in enumerate(self.techniques, 1):
            self.ladder[f"+ {technique}"] = self.subsets[frozenset(self.techniques[:step])]
        self.whole = self.subsets[frozenset(self.techniques)]
        ks, votes = _swept(ks, k), _swept(votes, program.votes)
        self.sweep = [Variant(each_k, reasons, bool(each_k), each) for each_k in ks for each in votes]
        # The most votes first: fewer are then among the ballots already cast.
        variants = dict.fromkeys([*self.ladder.values(), *self.subsets.values(), *self.sweep])
        self.variants = sorted(variants, key=lambda variant: (-variant.votes, -variant.k))

    def forecast(self, program: Medprompt, estimate: Callable[[Medprompt], Forecast]) -> Forecast:
        """Fewer votes reuse the ballots of more, and all share one pool, so each counts once."""
        answers = {}
        for variant in sorted(self.variants):
            each = copy_of(program)
            each.k, each.votes, each.reasoning = variant.k, variant.votes, variant.reasoning
            answers[variant._replace(votes=0)] = estimate(each)
        # Nearest and random demos are two draws from the pool, like one of twice the size.
        each = copy_of(program)
        each.k = min(MAX_K, program.k + max(variant.k for variant in self.variants))
        demos = estimate(each)
        return Forecast(
            compile=demos.compile,
            answer=total(each.answer for each in answers.values()),
            compile_high=demos.compile_high,
            answer_high=total(each.answer_high for each in answers.values()),
        )


def _swept(given: Sequence[int] | None, own: int) -> list[int]:
    return sorted({own, *([each for each in _SWEPT_BY_DEFAULT if each < own] if given is None else given)})

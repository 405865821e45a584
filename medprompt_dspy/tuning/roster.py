"""What can be tuned: the voters that a program and some models offer, and the program that casts a plan's ballots."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import dspy

from medprompt_dspy.answers.kinds import SEVERAL
from medprompt_dspy.answers.labels import spellings_in
from medprompt_dspy.answers.options import options_in
from medprompt_dspy.answers.signature import selects_all
from medprompt_dspy.bootstrap.on_demand import keep_writers
from medprompt_dspy.calls.models import route_of
from medprompt_dspy.calls.prices import price_of
from medprompt_dspy.metric import Metric
from medprompt_dspy.prompts.description import describe, models_of
from medprompt_dspy.prompts.predictor import Reasoner
from medprompt_dspy.retrieval.knn_demos import KNNDemos, pools_in
from medprompt_dspy.retrieval.pool import Pool
from medprompt_dspy.runs.jobs import Training
from medprompt_dspy.runs.names import models_apart, numbered
from medprompt_dspy.runs.samples import Sample, choose, validation_sample
from medprompt_dspy.support.programs import copy_of, find, innermost
from medprompt_dspy.voting.fields import judged
from medprompt_dspy.voting.plan import USUAL_VOTES, Models, Plan, Voter
from medprompt_dspy.voting.shuffle_vote import ShuffleVote

_FEWEST_QUESTIONS = 10
_LONGEST_ANSWER = 12  # Words. Longer answers are seldom written the same way twice.
_INSTEAD = "Score each model with mp.evaluate, and put the runs side by side with mp.compare."


class Roster:
    """`program` is a copy of the user's, on all the models. Its settings are the ceiling, and its pools are shared."""

    def __init__(
        self,
        program: ShuffleVote,
        models: Sequence[dspy.BaseLM] | None,
        trainset: Any = None,
        teacher: dspy.BaseLM | None = None,
        metric: Metric | None = None,
    ) -> None:
        if not isinstance(program, ShuffleVote):
            raise TypeError("tune needs a Medprompt or a ShuffleVote: put the vote around the whole program.")
        distinct = _distinct(models_of(program) if models is None else Models(models))
        self.program = copy_of(program)
        keep_writers(self.program)
        for module in self.program.modules:
            if len({id(predictor.lm) for predictor in module.predictors()}) > 1:
                raise ValueError("tune runs a whole module on one model, and this one's predictors have their own.")
            module.set_lm(None)
        self.program.models, self.program.weights, self.program.calibration = distinct, None, None
        # A ceiling isn't rounded to equal turns, as a panel's votes are.
        self.program.votes = max(program.votes, len(distinct)) if program.votes == USUAL_VOTES else program.votes
        self.models, self.names = distinct, _names(distinct)
        _require_prices([*distinct, teacher])
        _require_one_winner(self.program)
        if trainset is not None:
            self.program = Training(teacher=teacher).stocked(self.program, trainset, metric)
        elif not all(pool.entries for pool in pools_in(self.program)):
            raise ValueError("The program has no demos to try: pass a trainset, compile it first, or set k=0.")

    def validation(self, valset: Any, limit: int | None, seed: int, skip_pooled: bool) -> Sample:
        """The validation questions, in an order that doesn't depend on their file's."""
        fresh = [item.example for item in validation_sample(valset, self.program, skip_pooled=skip_pooled).items]
        sample = choose(fresh, limit=limit, sample_seed=seed, eyes_off=False)
        _require_countable(self.program, sample)
        if (count := len(sample.items)) < _FEWEST_QUESTIONS:
            raise ValueError(f"Tuning needs at least {_FEWEST_QUESTIONS} validation questions, not {count}.")
        return sample._replace(items=sorted(sample.items, key=lambda item: item.id))

    @property
    def candidates(self) -> dict[Voter, int]:
        """Each model with no demos, about half and all, and with and without reasoning; and its most ballots."""
        found = []
        for place, module in enumerate(self.program.modules):
            k = max((knn.k for knn in find(module, KNNDemos).values()), default=0)
            reasons = [step for step in module.predictors() if "reasoning" in step.signature.output_fields]
            # Only Medprompt's own predictor can be told not to reason.
            ways = {bool(reasons), not all(isinstance(step, Reasoner) for step in reasons)}
            found += [
                Voter(place, model, demos, reasoning)
                for model in range(len(self.models))
                for demos in sorted({0, k // 2, k})
                for reasoning in sorted(ways)
            ]
        return dict.fromkeys(found, self.program.votes)

    def program_for(self, plan: Plan) -> ShuffleVote:
        """An ordinary vote that holds only the models, demos and reasoning that the plan uses."""
        program, used = copy_of(self.program), list(dict.fromkeys(voter.model or 0 for voter in plan.voters))
        for place, module in enumerate(program.modules):
            own = [voter for voter in plan.voters if voter.module == place]
            for knn in find(module, KNNDemos).values():
                knn.k = min(knn.k, max((voter.most_demos or 0 for voter in own), default=0))
                knn.pool = knn.pool if knn.k else Pool()
            for predictor in find(module, Reasoner).values():
                predictor.reasoning &= any(voter.may_reason for voter in own)
        program.models, program.prefer = [self.models[model] for model in used], "cost"
        voters = tuple(voter._replace(model=used.index(voter.model or 0)) for voter in plan.voters)
        # Every ballot is bought soft, and a request that didn't ask for probabilities would be another request.
        program.voting.follow(replace(plan, voters=voters, soft=True, soft_labels=bool(spellings_in(program))))
        return program


def _distinct(models: Sequence[dspy.BaseLM | None]) -> list[dspy.BaseLM]:
    given = [lm for lm in models if lm is not None]
    if not given:
        raise ValueError("There is no model to tune: pass models=[dspy.LM(...)], or call dspy.configure(lm=...) first.")
    saved = Models(given).dump()
    keys = [(entry["settings"], route_of(lm).endpoint) for entry, lm in zip(saved, given, strict=True)]
    return list(dict(zip(keys, given, strict=True)).values())


def _names(models: Sequence[dspy.BaseLM]) -> list[str]:
    """Models that share a name are told apart by their settings, or failing that by a number."""
    return numbered(models_apart([describe(ShuffleVote(dspy.Predict("a -> b"), models=[lm])) for lm in models]))


def _require_prices(models: Iterable[dspy.BaseLM | None]) -> None:
    if unknown := sorted({lm.model for lm in models if lm and price_of(route_of(lm)) is None}):
        raise ValueError(
            f"Tuning weighs accuracy against cost, and the price of {', '.join(unknown)} isn't known. Give it with "
            f"mp.set_price({unknown[0]!r}, input=..., output=...), or with --price in the command."
        )


def _require_one_winner(program: ShuffleVote) -> None:
    if program.consensus != "majority":
        raise ValueError(f"tune counts whole answers, which consensus={program.consensus!r} doesn't. {_INSTEAD}")
    if any(selects_all(predictor.signature) for predictor in program.predictors()):
        raise ValueError(f"tune can't yet weigh select-all questions, where each option has its own vote. {_INSTEAD}")


def _require_countable(program: ShuffleVote, sample: Sample) -> None:
    examples = [item.example for item in sample.items]
    if options_in(sample.items[0].inputs):
        if any(isinstance(key := example.get("answer"), SEVERAL) and len(key) > 1 for example in examples):
            raise ValueError(
                f"tune can't yet weigh select-all questions, and some keys name several options. {_INSTEAD}"
            )
        return
    predictor = innermost(program.modules[0])
    outputs = (
        predictor.signature.output_fields if isinstance(predictor, dspy.Predict) else {program.field or "answer": 0}
    )
    field, others, *_ = judged(outputs, program.field)
    if any(name in examples[0] for name in others):
        raise ValueError(f"tune counts one output, and several have labels: name one, as in field={field!r}.")
    lengths = [len(example[field].split()) for example in examples if isinstance(example.get(field), str)]
    if not program.equal and median(lengths or [0]) > _LONGEST_ANSWER:
        raise ValueError(
            f"tune needs answers that can be counted, and the labels of {field!r} are free text. Pass the vote an "
            f"equal= that says when two are the same, or compare models another way. {_INSTEAD}"
        )

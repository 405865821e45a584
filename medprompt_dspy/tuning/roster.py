"""The voters that a program and some models offer, and the program that casts a plan's ballots."""

from collections.abc import Sequence
from dataclasses import replace

import dspy

from medprompt_dspy.bootstrap.on_demand import keep_writers
from medprompt_dspy.calls.models import route_of
from medprompt_dspy.prompts.description import describe, models_of
from medprompt_dspy.prompts.predictor import Reasoner
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.retrieval.pool import Pool
from medprompt_dspy.runs.names import models_apart
from medprompt_dspy.studies.compare import numbered
from medprompt_dspy.support.programs import copy_of, find
from medprompt_dspy.voting.plan import Models, Plan, Voter
from medprompt_dspy.voting.shuffle_vote import ShuffleVote


class Roster:
    """`program` is a copy of the user's, on all the models. Its settings are the ceiling, and its pools are shared."""

    def __init__(self, program: ShuffleVote, models: Sequence[dspy.BaseLM] | None) -> None:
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
        self.models, self.names = distinct, _names(distinct)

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
        program.voting.follow(replace(plan, voters=voters, soft=True))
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

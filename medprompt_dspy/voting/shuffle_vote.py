"""`ShuffleVote`: several ballots, with the options in different orders, and one winner."""

from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

import dspy

import medprompt_dspy as mp
from medprompt_dspy.answers.identity import copy_key, search_text
from medprompt_dspy.answers.kinds import Equal, stem_of
from medprompt_dspy.answers.options import check_question, options_in
from medprompt_dspy.answers.orders import Orders
from medprompt_dspy.calls.batch import Deferred
from medprompt_dspy.calls.context import ATTEMPT, LOOKUPS, ROLLOUT, RUN, Attempt, Transcript, note
from medprompt_dspy.calls.models import explain, facts_of, is_local, route_of
from medprompt_dspy.concurrency import ASYNC, SYNC, Mode, finish
from medprompt_dspy.errors import RefusedError
from medprompt_dspy.prompts.description import models_of
from medprompt_dspy.prompts.predictor import adopt
from medprompt_dspy.retrieval.embedding import EmbedderLike, Embedding
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.support.programs import Wrapper, innermost, question_in
from medprompt_dspy.support.state import Setting
from medprompt_dspy.voting.ballot import Ballot, Cast, cast, cast_once
from medprompt_dspy.voting.calibration import Calibration, plan_digest, require_unchanged
from medprompt_dspy.voting.consensus import chosen_by_model, nearest_the_others
from medprompt_dspy.voting.fields import require_free_names
from medprompt_dspy.voting.plan import Consensus, Lineup, Models, Prefer, Voter, Voting, lineup_of, paired
from medprompt_dspy.voting.prediction import VotePrediction, announce, require_an_answer
from medprompt_dspy.voting.tally import Tally

_MOST_ALTERNATIVES = 20  # OpenAI's limit.


class ShuffleVote(Wrapper):
    """Run `module` as ballots and return the winner.

    If the inputs have `options`, each ballot shows them in another order, and its answer is mapped back to the
    caller's letters. Otherwise ballots differ by sampling, and vote by value. `module` is copied, never changed.

    Args:
        module: A predictor or any DSPy program, or a list of them that vote in turn.
        votes: The most ballots to cast. By default five, or one for each voter if that is more.
        lead: Also stop once one answer is this much weight ahead, which can change the winner.
        models: Models that vote in turn, in place of the configured one. Put the cheapest first.
        weights: What each voter's ballots count for. By default one.
        soft: Spread a ballot's weight by the probabilities of its letter, where the model gives them.
        shuffle: Without it, every ballot keeps the caller's order.
        stop_early: Stop once no further ballot could change the winner.
        prefer: "cost" sends only the ballots sure to be needed. "speed" sends all at once.
        seed: Decides the orders, and is part of each ballot's cache key.
        field: The output voted on. By default `answer`, or else the last one.
        equal: Your own test of whether two values are the same vote.
        consensus: "majority"; "each" to vote on each label of a list by itself; or for free text, "embedding" (the
            answer nearest the others) or "model" (it chooses).
        embedder: For `consensus="embedding"`; as in `KNNDemos`.

    Example:
        >>> vote = mp.ShuffleVote(dspy.ChainOfThought(mp.MultipleChoice))
        >>> vote(question="Which drug reverses heparin?", options=["Vitamin K", "Protamine"]).votes
        {'B': 3}
    """

    votes = Setting[int]("voting.votes")
    lead = Setting[float | None]("voting.lead")
    weights = Setting[list[float] | None]("voting.weights")
    soft = Setting[bool]("voting.soft")
    shuffle = Setting[bool]("voting.shuffle")
    stop_early = Setting[bool]("voting.stop_early")
    prefer = Setting[Prefer]("voting.prefer")
    seed = Setting[int]("voting.seed")
    field = Setting[str | None]("voting.field")
    equal = Setting[Equal | None]("voting.equal")
    consensus = Setting[Consensus]("voting.consensus")
    calibration = Setting[Calibration | None]("voting.calibration")

    def __init__(
        self,
        module: dspy.Module | Sequence[dspy.Module],
        *,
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
        embedder: EmbedderLike = None,
    ) -> None:
        super().__init__()
        self.module = [adopt(each) for each in module] if isinstance(module, list | tuple) else adopt(module)
        if not self.modules:
            raise ValueError("A vote needs at least one module.")
        self.voting = Voting(
            votes=max(5, len(self.modules), len(Models(models))) if votes is None else votes,
            models=Models(models),
            weights=None if weights is None else list(weights),
            soft=soft,
            shuffle=shuffle,
            lead=lead,
            stop_early=stop_early,
            prefer=prefer,
            seed=seed,
            field=field,
            equal=equal,
            consensus=consensus,
            embedding=Embedding(embedder),
        )
        lineup_of(self.voting, self.voters)
        for predictor in map(innermost, self.modules):
            if isinstance(predictor, dspy.Predict):
                require_free_names(predictor.signature.output_fields)

    @property
    def modules(self) -> list[dspy.Module]:
        return self.module if isinstance(self.module, list) else [self.module]

    @property
    def models(self) -> Sequence[dspy.BaseLM]:
        return self.voting.models

    @models.setter
    def models(self, models: Sequence[dspy.BaseLM] | None) -> None:
        """A tuned plan goes with the models that it was tuned on, and so do weights that no longer fit."""
        voting, panel = self.voting, Models(models)
        if voting.voters or len(voting.weights or ()) == len(self.voters) != max(len(panel), len(self.modules)):
            voting.weights = None
        # The default number of votes gives every voter a turn.
        if voting.votes == max(5, len(self.voters)):
            voting.votes = max(voting.votes, len(panel))
        voting.models, voting.voters, voting.temperatures, voting.leads, voting.tuning = panel, None, None, None, None

    @property
    def embedder(self) -> EmbedderLike:
        return self.voting.embedding.embedder

    @embedder.setter
    def embedder(self, embedder: EmbedderLike) -> None:
        self.voting.embedding = Embedding(embedder)

    @property
    def voters(self) -> list[Voter]:
        return self.voting.voters or paired(len(self.modules), len(self.voting.models))

    @property
    def tuning(self) -> "mp.Tuning | None":
        """What `mp.tune` tried and chose. None if the program wasn't tuned, or has been changed since."""
        saved = self.voting.tuning
        # Its type shows charts, so it lives in a higher layer, which loads only now.
        return mp.Tuning.load(saved) if saved and saved.get("measured_on") == plan_digest(self) else None

    def forward(self, *positional: Any, **inputs: Any) -> VotePrediction:
        self._check(inputs, positional)
        return finish(self.vote(inputs, SYNC))

    async def aforward(self, *positional: Any, **inputs: Any) -> VotePrediction:
        await ASYNC.run(self._check, inputs, positional)
        return await self.vote(inputs, ASYNC)

    def __repr__(self) -> str:
        return f"ShuffleVote(votes={self.votes}, {self.module!r})"

    def _check(self, inputs: dict[str, Any], positional: tuple[Any, ...]) -> None:
        check_question(question_in(self, inputs, positional))
        if self.models and (inputs.get("lm") or {bool(each.lm) for each in self.predictors()} == {True}):
            raise ValueError("This vote has models= of its own, so it takes no other from lm= or set_lm.")
        if self.calibration:
            require_unchanged(self, self.calibration, inputs)

    async def _attempt(self, attempt: Attempt, inputs: dict[str, Any], mode: Mode) -> VotePrediction:
        """A single ballot. Each attempt takes the next order, and none is the one given, where the key may be first."""
        question, module = question_in(self, inputs), self.modules[attempt.turn % len(self.modules)]
        orders = orders_for(question, attempt.seed, first_as_given=False, shuffle=self.shuffle)
        order, repeats = orders[attempt.number] if options_in(question) else None, attempt.number >= orders.distinct
        # Stored replies are found by this key.
        rollout = ROLLOUT.get().then("lesson", attempt.seed, attempt.number, False, repeats_prompt=repeats)
        only = await cast_once(module, inputs, order, self.field, rollout, mode)
        note(tally := Tally(question, equal=self.equal))
        tally.add(only.ballot)
        require_an_answer([only])
        return announce(only.ballot.vote, tally, [only], question, self.voting)

    async def vote(self, inputs: dict[str, Any], mode: Mode) -> VotePrediction:
        if attempt := ATTEMPT.get():
            return await self._attempt(attempt, inputs, mode)
        question, voting, run = question_in(self, inputs), self.voting, RUN.get()
        options, orders = options_in(question), orders_for(question, voting.seed, shuffle=voting.shuffle)
        lineup, prefer = lineup_of(voting, self.voters), None if run and run.batch else voting.prefer
        alternatives = min(_MOST_ALTERNATIVES, len(options) + 4) if options and voting.soft else 0

        async def ballot(number: int) -> Cast:
            voter, turn, of, _ = lineup.seats[number]
            # A tuned voter's first ballot is the one that was measured, whether or not more follow.
            repeats = turn >= orders.distinct or (orders.distinct == 1 and of > 1 and not voting.voters)
            rollout = outer.then("ballot", voting.seed, turn, repeats_prompt=repeats)
            rollout = rollout._replace(reuses_prefix=of > 1 and prefer == "cost", alternatives=alternatives)
            # Only the first ballot streams.
            with dspy.context(**voter.settings(self.models), **({"send_stream": None} if number else {})):
                order = orders[turn] if options else None
                return await cast(self.modules[voter.module], inputs, order, voting.field, rollout, mode)

        outer, first = ROLLOUT.get(), lineup.seats[0]
        tally = Tally(question, equal=voting.equal, each_label=voting.consensus == "each")
        with dspy.context(**LOOKUPS.to({})):
            with dspy.context(**first.voter.settings(self.models)):
                may_warm = first.of > 1 and prefer == "cost"
                first_alone = may_warm and await mode.run(
                    warms_a_cache, self.modules[first.voter.module], question, inputs.get("lm")
                )
            casts = await hold_election(
                ballot, tally, lineup, mode, all_at_once=prefer == "speed", first_alone=first_alone
            )
        require_an_answer(casts)
        if options or len(tally.answers) == 1 or voting.consensus in ("majority", "each"):
            winner = tally.winner
        elif voting.consensus == "embedding":
            winner = await mode.run(nearest_the_others, tally, voting.embedding)
        else:
            winner = await chosen_by_model(
                tally, casts[tally.backer(tally.winner)[0]].transcript, question, voting.seed, mode
            )
        prediction = announce(winner, tally, casts, question, voting)
        if voting.calibration:
            prediction.confidence, prediction.abstained = voting.calibration.judge(tally.margin)
        return prediction


def orders_for(question: dict[str, Any], seed: int, *, first_as_given: bool = True, shuffle: bool = True) -> Orders:
    options = options_in(question) or ()
    return Orders(
        options, f"{seed}:{copy_key(question)}", first_as_given=first_as_given, stem=stem_of(question), shuffle=shuffle
    )


async def hold_election(
    ballot: Callable[[int], Coroutine[Any, Any, Cast]],
    tally: Tally,
    lineup: Lineup,
    mode: Mode,
    *,
    all_at_once: bool,
    first_alone: bool,
) -> list[Cast]:
    """Cast ballots until the rule stops, keeping in flight those that are sure to be needed, or all."""
    note(tally)
    casts, rule = list[Cast](), lineup.rule
    in_flight: dict[int, Any] = {}
    first_wave, votes = tally.needed(rule), len(rule.weights)

    def start(numbers: range) -> None:
        in_flight.update({number: mode.start(ballot(number)) for number in numbers if number not in in_flight})

    try:
        while needed := tally.needed(rule):
            now = len(casts)
            if now or not first_alone:
                start(range(now + 1, votes if all_at_once else now + needed))
            try:
                casts.append(await (mode.join(in_flight[now]) if now in in_flight else ballot(now)))
            except RefusedError as error:
                # A filter spoils only its ballot if another was readable, or another model may yet answer.
                if all(each.spoiled for each in tally.ballots) and not lineup.has_a_new_model_after(now):
                    raise
                refused = Ballot(None, explain(error), None, spoiled=True, model=error.model)
                casts.append(Cast(refused, {}, Transcript()))
            except Deferred as deferred:
                # A batch round can take a day, so the second one carries every ballot that could be needed.
                if now >= first_wave or deferred.is_retry:
                    start(range(now + 1, votes))
                raise
            tally.add(replace(casts[-1].ballot, weight=rule.weights[now]), lineup.seats[now].temperature)
    finally:
        if RUN.get() and mode is SYNC:
            # Ballots still in flight are paid for, so they belong in this question's cost.
            wait(in_flight.values())
        for handle in in_flight.values():
            mode.abandon(handle)
    return casts


def warms_a_cache(module: dspy.Module, inputs: dict[str, Any], lm: dspy.BaseLM | None) -> bool:
    """Whether the ballots share enough for a provider to cache, so that waiting for the first one pays."""
    inner, size = module, len(search_text(inputs).encode())
    if isinstance(inner, KNNDemos):
        size += sum(
            len(str(value).encode()) for demo in inner.look_up(inputs).demos_for("self") for value in demo.values()
        )
        inner = inner.module
    if not isinstance(inner, dspy.Predict):
        # What a program sends isn't known until it runs. A local model shares prefixes within a batch.
        return not all(map(is_local, models_of(inner)))
    size += len(inner.signature.instructions) + len(str(inner.demos))
    lm = lm or inner.lm or dspy.settings.lm
    # Dense text runs to three bytes a token.
    return isinstance(lm, dspy.BaseLM) and not is_local(lm) and size >= 3 * facts_of(route_of(lm)).shortest_cached

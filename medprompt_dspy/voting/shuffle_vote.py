"""`ShuffleVote`: several ballots, with the options in different orders, and one winner."""

from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from typing import Any, Self

import dspy

import medprompt_dspy as mp
from medprompt_dspy.answers.identity import copy_key, search_text
from medprompt_dspy.answers.kinds import Equal, stem_of
from medprompt_dspy.answers.labels import spellings_in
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
from medprompt_dspy.voting.fields import require_free_names
from medprompt_dspy.voting.plan import USUAL_VOTES, Consensus, Models, Plan, Prefer, Voter, Voting
from medprompt_dspy.voting.prediction import VotePrediction, announce, require_an_answer, winner_of
from medprompt_dspy.voting.split import Elected, split_vote, tallies_of
from medprompt_dspy.voting.tally import Tally

_MOST_ALTERNATIVES = 20  # OpenAI's limit.


class ShuffleVote(Wrapper):
    """Run `module` as ballots and return the winner.

    If the inputs have `options`, each ballot shows them in another order, and its answer is mapped back to the
    caller's letters. Otherwise ballots differ by sampling, and vote by value. `module` is copied, never changed.

    Args:
        module: A predictor or any DSPy program, or a list of them that vote in turn.
        votes: The most ballots to cast. By default five. Several models get equal turns, as near five in all as can be.
        lead: Also stop once one answer is this much weight ahead, which can change the winner. In a soft vote, a
            ballot with no usable probabilities builds no lead.
        models: Models that vote in turn, in place of the configured one. Put the cheapest first: a tie goes to the
            later one.
        weights: What each voter's ballots count for. By default one.
        soft: Spread a ballot's weight by the probabilities of its letter or label, where the model gives them. It casts
            its whole weight for a select-all question, in a vote inside another, or if the module reorders the options
            or changes the answer. The winner can be an answer that no ballot named.
        shuffle: Without it, every ballot keeps the caller's order.
        stop_early: Stop once no further ballot could change the winner.
        prefer: "cost" sends only the ballots sure to be needed. "speed" sends all at once.
        seed: Decides the orders, and is part of each ballot's cache key.
        field: The one output to vote on. By default it is `answer`. Failing that, each output but free text is voted
            on by itself, or with options the last one.
        equal: Your own test of whether two values of that output, or of the last, are the same vote.
        consensus: "majority"; "each" to vote on each label of a list and each field of an object by itself; or for
            free text, "embedding" (the answer nearest the others) or "model" (it chooses). With those two, the vote
            doesn't stop early by itself.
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
        self.module = list(map(adopt, module)) if isinstance(module, list | tuple) else adopt(module)
        if not self.modules:
            raise ValueError("A vote needs at least one module.")
        self.voting = Voting(
            votes=USUAL_VOTES if votes is None else votes,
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
        if votes is None:
            self.votes = self.voting.usual_votes(self.modules)
        self.voting.plan(self.modules)  # Settings that make no plan are refused now.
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
        if voting.tuned or len(voting.weights or ()) == len(self.voters) != max(len(panel), len(self.modules)):
            voting.weights = None
        had_usual_votes = not voting.tuned and voting.votes == voting.usual_votes(self.modules)
        voting.models, voting.tuned, voting.tuning = panel, None, None
        if had_usual_votes:
            voting.votes = voting.usual_votes(self.modules)

    @property
    def embedder(self) -> EmbedderLike:
        return self.voting.embedding.embedder

    @embedder.setter
    def embedder(self, embedder: EmbedderLike) -> None:
        self.voting.embedding = Embedding(embedder)

    @property
    def voters(self) -> list[Voter]:
        return self.voting.voters(len(self.modules))

    @property
    def plan(self) -> Plan:
        """Who casts each ballot, what it weighs, and when to stop."""
        return self.voting.plan(self.modules)

    @property
    def tuning(self) -> mp.Tuning | None:
        """What `mp.tune` tried and chose. None if the program wasn't tuned, or has been changed since."""
        saved = self.voting.tuning
        # Its type shows charts, so it lives in a higher layer, which loads only now.
        return mp.Tuning.load(saved) if saved and saved.get("measured_on") == plan_digest(self) else None

    def forward(self, *positional: Any, **inputs: Any) -> VotePrediction:
        self._check(inputs, positional)
        return finish(self._vote(inputs, SYNC))

    async def aforward(self, *positional: Any, **inputs: Any) -> VotePrediction:
        await ASYNC.run(self._check, inputs, positional)
        return await self._vote(inputs, ASYNC)

    def __repr__(self) -> str:
        return f"ShuffleVote(votes={self.votes}, {self.module!r})"

    def _check(self, inputs: dict[str, Any], positional: tuple[Any, ...]) -> None:
        check_question(question_in(self, inputs, positional))
        if self.models and (inputs.get("lm") or {bool(predictor.lm) for predictor in self.predictors()} == {True}):
            raise ValueError("This vote has models= of its own, so it takes no other from lm= or set_lm.")
        if self.calibration:
            require_unchanged(self, self.calibration, inputs)

    async def _vote(self, inputs: dict[str, Any], mode: Mode) -> VotePrediction:
        if attempt := ATTEMPT.get():
            return await self._attempt(attempt, inputs, mode)
        question = question_in(self, inputs)
        plan = self.plan
        note(tally := Tally(question, equal=self.equal, each_label=self.consensus == "each", ranks=plan.ranks))
        with dspy.context(**LOOKUPS.to({})):
            casts, split = await self._cast_until_decided(plan, tally, inputs, question, mode)
        require_an_answer(casts)
        winner = await winner_of(tally, casts, question, self.voting, mode)
        prediction = announce(winner, split, tally, casts, question, self.voting)
        if self.calibration:
            prediction.confidence, prediction.abstained = self.calibration.judge(tally.margin)
        return prediction

    async def _cast_until_decided(
        self, plan: Plan, tally: Tally, inputs: dict[str, Any], question: dict[str, Any], mode: Mode
    ) -> tuple[list[Cast], dict[str, Elected]]:
        """Cast, count and stop. The ballots that are sure to be needed, or for speed all, are sent ahead."""
        casts, split = list[Cast](), dict[str, Elected]()
        # Beside options, other outputs may speak of a ballot's own letters. A tuning measured one output.
        may_split = not (options_in(question) or self.voting.tuned or self.voting.keeps_first_rules)
        orders, first_wave = orders_for(question, self.seed, shuffle=self.shuffle), tally.needed(plan)
        first_alone = await self._first_goes_alone(plan, inputs, question, mode)
        with _InFlight(partial(self._cast, plan, inputs, options_in(question), orders, mode), mode) as ballots:
            while needed := tally.needed(plan):
                number = len(casts)
                if number or not first_alone:
                    ballots.send(range(number + 1, len(plan) if self._preference == "speed" else number + needed))
                try:
                    casts.append(await ballots.receive(number))
                except RefusedError as error:
                    # A filter spoils only its ballot if another was readable, or another model may yet answer.
                    if all(ballot.spoiled for ballot in tally.ballots) and not self._has_a_new_model_after(number):
                        raise
                    refused = Ballot(None, explain(error), None, spoiled=True, model=error.model)
                    casts.append(Cast(refused, {}, Transcript()))
                except Deferred as deferred:
                    # A batch round can take a day, so the second one carries every ballot that could be needed.
                    if number >= first_wave or deferred.is_retry:
                        ballots.send(range(number + 1, len(plan)))
                    raise
                tally.add(replace(casts[-1].ballot, weight=plan.weights[number]), plan.temperatures[number])
                note(tally.ballots[-1])
                if may_split:
                    split = split_vote(tally, casts, self.voting)
                    tally.fields = tallies_of(split)
        return casts, split

    async def _cast(
        self, plan: Plan, inputs: dict[str, Any], options: list[str] | None, orders: Orders, mode: Mode, number: int
    ) -> Cast:
        voter, turn = plan.voters[number], plan.turn(number)
        # A tuned voter's first ballot is the one that was measured, whether or not more follow.
        repeats = turn >= orders.distinct or (orders.distinct == 1 and plan.repeats(voter) and not self.voting.tuned)
        rollout = ROLLOUT.get().then("ballot", self.seed, turn, repeats_prompt=repeats)
        labels = spellings_in(self.modules[voter.module]) if plan.soft_labels and not options else []
        answers = len(options or labels) if plan.soft else 0
        rollout = rollout._replace(
            reuses_prefix=plan.repeats(voter) and self._preference == "cost",
            alternatives=min(_MOST_ALTERNATIVES, answers + 4) if answers else 0,
            labels="\n".join(labels).lower(),
        )
        settings = voter.settings(self.models)
        if number:
            settings["send_stream"] = None  # Only the first ballot streams.
        with dspy.context(**settings):
            order = orders[turn] if options else None
            return await cast(self.modules[voter.module], inputs, order, self.field, rollout, mode)

    async def _attempt(self, attempt: Attempt, inputs: dict[str, Any], mode: Mode) -> VotePrediction:
        """A single ballot. Each attempt takes the next order, and none is the one given, where the key may be first."""
        question, place = question_in(self, inputs), attempt.turn % len(self.modules)
        orders = orders_for(question, attempt.seed, first_as_given=False, shuffle=self.shuffle)
        order, repeats = orders[attempt.number] if options_in(question) else None, attempt.number >= orders.distinct
        # Stored replies are found by this key.
        rollout = ROLLOUT.get().then("lesson", attempt.seed, attempt.number, False, repeats_prompt=repeats)
        # A panel's demos are written by each module's first model, which a tuned plan doesn't hold back here.
        model = next((voter.model for voter in self.voters if voter.module == place), None)
        with dspy.context(**Voter(place, model).settings(self.models)):
            only = await cast_once(self.modules[place], inputs, order, self.field, rollout, mode)
        note(tally := Tally(question, equal=self.equal))
        tally.add(only.ballot)
        note(only.ballot)
        require_an_answer([only])
        return announce(only.ballot.vote, {}, tally, [only], question, self.voting)

    @property
    def _preference(self) -> Prefer | None:
        """Neither holds in a batch job, which has no prompt cache to warm and no speed to gain."""
        run = RUN.get()
        return None if run and run.batch else self.prefer

    async def _first_goes_alone(self, plan: Plan, inputs: dict[str, Any], question: dict[str, Any], mode: Mode) -> bool:
        voter = plan.voters[0]
        if not (plan.repeats(voter) and self._preference == "cost"):
            return False
        with dspy.context(**voter.settings(self.models)):
            return await mode.run(_warms_a_cache, self.modules[voter.module], question, inputs.get("lm"))

    def _has_a_new_model_after(self, number: int) -> bool:
        """A module may hold a model of its own, so a new one counts too."""
        voters = [(voter.module, voter.model) for voter in self.voters[: self.votes]]
        return not set(voters) <= set(voters[: number + 1])


class _InFlight:
    """The ballots that were sent ahead of the one being counted, by number."""

    def __init__(self, ballot: Callable[[int], Coroutine[Any, Any, Cast]], mode: Mode) -> None:
        self._ballot, self._mode = ballot, mode
        self._handles: dict[int, Any] = {}

    def send(self, numbers: range) -> None:
        for number in numbers:
            if number not in self._handles:
                self._handles[number] = self._mode.start(self._ballot(number))

    async def receive(self, number: int) -> Cast:
        return await (self._mode.join(self._handles[number]) if number in self._handles else self._ballot(number))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        if RUN.get() and self._mode is SYNC:
            # Ballots still in flight are paid for, so they belong in this question's cost.
            wait(self._handles.values())
        for handle in self._handles.values():
            self._mode.abandon(handle)


def orders_for(question: dict[str, Any], seed: int, *, first_as_given: bool = True, shuffle: bool = True) -> Orders:
    options = options_in(question) or ()
    return Orders(
        options, f"{seed}:{copy_key(question)}", first_as_given=first_as_given, stem=stem_of(question), shuffle=shuffle
    )


def _warms_a_cache(module: dspy.Module, inputs: dict[str, Any], lm: dspy.BaseLM | None) -> bool:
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

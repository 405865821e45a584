"""`BootstrapVerifiedCoT`: the compile stage of Medprompt."""

import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dspy
from dspy.teleprompt import Teleprompter

from medprompt_dspy.answers.identity import copy_key
from medprompt_dspy.answers.options import check_question, options_in
from medprompt_dspy.answers.signature import inputs_of
from medprompt_dspy.bootstrap.candidates import Candidates, gather, narrowed, require_label
from medprompt_dspy.bootstrap.on_demand import (
    Failures,
    Need,
    Query,
    Wanted,
    embed_pools,
    extend,
    require_demos,
    try_entries,
)
from medprompt_dspy.bootstrap.writer import DemoWriter, PoolWriter, for_attempts, turns_in
from medprompt_dspy.calls.batch import check_batchable
from medprompt_dspy.calls.context import ARCHIVE, ATTEMPT, UNOBSERVED, Attempt, Transcript
from medprompt_dspy.calls.gateway import paid_run, through_gateway
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.calls.replies import Archive, NewRequest
from medprompt_dspy.calls.run import Run
from medprompt_dspy.metric import Metric, correct
from medprompt_dspy.prompts.predictor import Reasoner
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.retrieval.lookup import Sent
from medprompt_dspy.retrieval.pool import Entry, Pool, given
from medprompt_dspy.support.limits import MAX_THREADS, MAX_VOTES, require_count
from medprompt_dspy.support.programs import copy_of, find, innermost
from medprompt_dspy.voting.shuffle_vote import ShuffleVote, orders_for


class BootstrapVerifiedCoT(Teleprompter):
    """Have the model reason about each training question, unaided, and keep what reaches the label as a demo.

    Args:
        metric: `metric(example, prediction, trace)`, true or above zero to keep. By default `correct`.
        attempts: The most option orders to try for a question.
        min_correct: How many of them must be right. Two or more filters out lucky guesses.
        num_threads: The most calls in flight. The pool doesn't depend on it.
        seed: Decides the orders.
        max_cost: Stop before spending more dollars than this, also on the demos that a run writes later.
        batch: Send the calls through OpenAI's Batch API, at half price.
        progress: Show a progress bar and the closing counts.

    Example:
        >>> program = mp.BootstrapVerifiedCoT(attempts=3, min_correct=2).compile(mp.Medprompt(), trainset=train)
        >>> program.pool.report.kept
    """

    def __init__(
        self,
        metric: Metric | None = None,
        *,
        attempts: int = 1,
        min_correct: int = 1,
        num_threads: int = 8,
        seed: int = 0,
        max_cost: float | None = None,
        batch: bool = False,
        progress: bool = True,
    ) -> None:
        require_count("attempts", attempts, 1, MAX_VOTES)
        require_count("min_correct, which can't exceed attempts,", min_correct, 1, attempts)
        require_count("num_threads", num_threads, 1, MAX_THREADS)
        self.metric, self.attempts, self.min_correct, self.seed = metric or correct, attempts, min_correct, seed
        self.num_threads, self.max_cost, self.batch, self.progress = num_threads, max_cost, batch, progress
        self.spent = Usage()

    def compile[M: dspy.Module](
        self,
        student: M,
        *,
        trainset: Iterable[dspy.Example],
        teacher: dspy.BaseLM | dspy.Module | None = None,
        for_inputs: Iterable[dspy.Example] | None = None,
        rationales: str | None = None,
    ) -> M:
        """Return a copy of `student` with the pool of every `KNNDemos` in it filled.

        With no metric or teacher, a single predictor whose outputs all have labels takes the examples themselves as
        its demos, at no call.

        Args:
            student: A program with at least one `KNNDemos`. What its pools already hold is not paid for again.
            trainset: Labelled examples.
            teacher: A stronger model or program to write the demos.
            for_inputs: Write only the demos that these inputs need. Their labels are not read.
            rationales: A column whose text is taken as the reasoning, at no call. The model writes only for its blanks.

        Raises:
            dspy.LMError: A question's call kept failing. The others were finished, and `error.program` holds them.
        """
        queries = None if for_inputs is None else [_query(example, student) for example in for_inputs]
        compiled, direct, writer = self._stocked(student, trainset, teacher, rationales, on_demand=queries is not None)
        retrievers, failures = find(compiled, KNNDemos), Failures()
        with paid_run(self.num_threads, self.max_cost, self.batch, self.progress) as run:
            if run.batch:
                check_batchable(writer.program, writer.models)
            try:
                for name, knn in retrievers.items():
                    failures |= self._fill(knn, run, embeds_first=name in direct or queries is not None)
                failures |= extend([Need(compiled, queries or ())], run)
                for error in failures.values():
                    error.add_note(f"{len(failures):,} training questions failed. Run it again to complete them.")
                    raise error
            except Exception as error:
                error.program = compiled  # type: ignore[attr-defined]
                raise
            finally:
                self.spent = run.spent
        for knn in retrievers.values():
            require_demos(knn, failures)
            if self.progress and (queries is None or queries):
                print(f"Demos: {knn.pool.report}.", file=sys.stderr)
        return compiled

    def stock[M: dspy.Module](
        self,
        student: M,
        *,
        trainset: Iterable[dspy.Example],
        teacher: dspy.BaseLM | dspy.Module | None = None,
        rationales: str | None = None,
    ) -> M:
        """The part of `compile` that costs nothing. A run embeds the pools, and writes the demos that it needs."""
        return self._stocked(student, trainset, teacher, rationales, on_demand=True)[0]

    def _stocked[M: dspy.Module](
        self, student: M, trainset: Iterable[dspy.Example], teacher: Any, rationales: str | None, *, on_demand: bool
    ) -> tuple[M, set[str], DemoWriter]:
        """A copy with new pools, the names of its `KNNDemos` that get the student's own inputs, and their writer."""
        compiled = copy_of(student)
        retrievers = find(compiled, KNNDemos)
        if not retrievers:
            raise ValueError("The student has no KNNDemos to fill: use mp.Medprompt(), or wrap it in mp.KNNDemos.")
        candidates = gather(trainset, compiled)
        _check_rationales(candidates, rationales, retrievers.values())
        shuffle = all(vote.shuffle for vote in find(compiled, ShuffleVote).values())
        for example in candidates.examples.values() if self.metric is correct else ():
            require_label(student, example)
        direct = {name for entry in candidates.entries[:1] for name in _gets_own_inputs(student, entry)}
        verifies = teacher is not None or self.metric is not correct
        writer = DemoWriter(
            student, teacher, self.metric, self.attempts, self.min_correct, self.seed, candidates.examples
        )
        for name, knn in retrievers.items():
            unaided = name in direct and _is_its_own_demo(knn, candidates.entries[0], verifies=verifies)
            found = self._unpaid_demos(
                knn, candidates, rationales, unaided=unaided, is_direct=name in direct, shuffle=shuffle
            )
            pool = Pool(
                embedded_fields=knn.fields,
                repeated=found.repeated,
                conflicting=found.conflicting,
                examples=found.examples,
                max_cost=self.max_cost,
            )
            if not unaided:
                pool = replace(pool, recipe=writer.recipe, on_demand=on_demand, writer=PoolWriter(writer, name))
            knn.pool = _with_entries(pool, found.entries, knn.pool)
        return compiled, direct, writer

    def _unpaid_demos(
        self, knn: KNNDemos, found: Candidates, column: str | None, *, unaided: bool, is_direct: bool, shuffle: bool
    ) -> Candidates:
        """The candidates, with the demos that no model need write."""
        if unaided:
            slot, signature = knn.lone_predictor()
            entries = [_labelled(entry, slot, signature, self.seed, shuffle=shuffle) for entry in found.entries]
            return found._replace(entries=entries)
        if column and _has_reasoning(knn):
            return found._replace(entries=_with_rationales(knn, found, column, is_direct=is_direct))
        return found

    def _fill(self, knn: KNNDemos, run: Run, *, embeds_first: bool) -> Failures:
        """A part that is asked something other than the example can be embedded only once that is known."""
        if embeds_first:
            embed_pools([knn], progress=self.progress)
        else:
            knn.embedding(["A failing embedder should fail before any call is paid for."])
        try:
            untried = [entry for entry in knn.pool.entries if entry.status == "untried" and not knn.pool.on_demand]
            return try_entries([Wanted(knn, untried, knn.pool.writer)], run)
        finally:
            if not embeds_first:
                embed_pools([knn], progress=self.progress)


def _query(example: dspy.Example, student: dspy.Module) -> Query:
    inputs = inputs_of(narrowed(example, student))
    check_question(inputs)
    return Query(inputs)


def _is_its_own_demo(knn: KNNDemos, entry: Entry, *, verifies: bool) -> bool:
    """Whether the label is all that a demo would hold."""
    predictor = innermost(knn)
    if isinstance(predictor, Reasoner):
        return not predictor.reasoning
    is_lone = isinstance(predictor, dspy.Predict)
    return is_lone and not verifies and predictor.signature.output_fields.keys() <= entry.labels.keys()


def _gets_own_inputs(student: dspy.Module, entry: Entry) -> set[str]:
    """The names of the `KNNDemos` that are handed an example's own inputs, found by a run that reaches no model."""
    probe, transcript = for_attempts(student), Transcript()
    retrievers = find(probe, KNNDemos)
    for knn in retrievers.values():
        knn.k = 0
    # An empty archive stops every call, whichever model it is for.
    nowhere = {"lm": dspy.settings.lm or dspy.LM("openai/none"), **ARCHIVE.to(Archive({}, is_closed=True))}
    for turn in range(turns_in(probe)):
        with (
            suppress(Exception, NewRequest),
            dspy.context(**UNOBSERVED, **ATTEMPT.to(Attempt(0, 0, turn))),
            transcript.recording(**nowhere, **through_gateway()),
        ):
            probe(**entry.inputs)
    reached = {id(sent.lookup.owner) for sent in transcript.of(Sent) if copy_key(sent.lookup.inputs) == entry.id}
    return {name for name, knn in retrievers.items() if id(knn) in reached}


def _labelled(entry: Entry, slot: str, signature: Any, seed: int, *, shuffle: bool) -> Entry:
    """The entry with the example itself as its demo, shuffled as a ballot would be."""
    order = (
        orders_for(entry.inputs, seed, first_as_given=False, shuffle=shuffle)[0] if options_in(entry.inputs) else None
    )
    return given(entry, slot, signature, None, order)


def _check_rationales(found: Candidates, column: str | None, retrievers: Iterable[KNNDemos]) -> None:
    columns = {name for example in found.examples.values() for name in example}
    reasons = any(map(_has_reasoning, retrievers))
    if column and column not in columns:
        raise ValueError(f"The training set has no column {column!r}, only {', '.join(sorted(columns))}.")
    if column and not reasons:
        raise ValueError("rationales needs a program that reasons.")
    if reasons and not column and "reasoning" in columns:
        warnings.warn(
            'The model writes its own reasoning. To use the training set\'s, pass rationales="reasoning".', stacklevel=4
        )


def _has_reasoning(knn: KNNDemos) -> bool:
    return any("reasoning" in predictor.signature.output_fields for predictor in knn.predictors())


def _with_rationales(knn: KNNDemos, found: Candidates, column: str, *, is_direct: bool) -> list[Entry]:
    """A rationale may name options by their letters, so its demo keeps the example's own order."""
    if not is_direct:
        raise ValueError(
            "rationales needs each KNNDemos to get the student's own inputs, and this student changes them."
        )
    slot, signature = knn.lone_predictor()
    return [given(entry, slot, signature, found.examples[entry.id].get(column)) for entry in found.entries]


def _with_entries(pool: Pool, entries: list[Entry], old_pool: Pool) -> Pool:
    """The new pool, with whatever of the old one still holds."""
    earlier, same_recipe = old_pool.tried(), bool(pool.recipe) and old_pool.recipe == pool.recipe
    entries = [_carried_over(entry, earlier.pop(entry.id, None), pool, same_recipe) for entry in entries]
    entries += [old for old in earlier.values() if old.source in ("user", "edited") or old.status == "removed"]
    return replace(pool, entries=tuple(entries))


def _carried_over(entry: Entry, old: Entry | None, pool: Pool, same_recipe: bool) -> Entry:
    """The user's own changes stand, and an earlier outcome does if the same recipe would give it again."""
    if old is None:
        return entry
    if old.status == "removed":
        return replace(entry, status="removed", demos={})
    if old.source == "user":
        return old
    if (old.inputs, old.labels) != (entry.inputs, entry.labels):
        return entry
    if old.source == "edited":
        return old
    is_the_models = old.source == entry.source == "model" and old.status not in ("refused", "failed")
    return old if same_recipe and is_the_models and pool.still_holds(old) else entry

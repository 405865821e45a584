"""Buying the ballots that the search wants, by running the very votes that a tuned program would."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from medprompt_dspy.answers.kinds import Distinct, Equal, kind_of, same_value
from medprompt_dspy.answers.options import LETTERS, options_in
from medprompt_dspy.bootstrap.on_demand import write_all
from medprompt_dspy.calls.context import Transcript
from medprompt_dspy.calls.gateway import spending_as
from medprompt_dspy.calls.models import Route, explain, route_of
from medprompt_dspy.calls.prices import Usage, price_of, total
from medprompt_dspy.calls.run import Run
from medprompt_dspy.dspy_compat import build_request
from medprompt_dspy.errors import RefusedError
from medprompt_dspy.metric import Metric, score_by
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.runs.jobs import Answer, Job
from medprompt_dspy.runs.runner import account_for_demos, complete, write_demos
from medprompt_dspy.runs.samples import NO_QUESTIONS, Item, Sample
from medprompt_dspy.support.programs import find
from medprompt_dspy.tuning.roster import Roster
from medprompt_dspy.tuning.screening import Purchase
from medprompt_dspy.tuning.table import Bought, Key
from medprompt_dspy.voting.ballot import Ballot, NoAnswerError
from medprompt_dspy.voting.fields import judged
from medprompt_dspy.voting.plan import Plan, Voter
from medprompt_dspy.voting.prediction import VotePrediction
from medprompt_dspy.voting.shuffle_vote import ShuffleVote
from medprompt_dspy.voting.tally import Tally

_LEAST_JUDGED = 0.01
_MOST_FAILING = 0.25  # Of a voter's questions in a round. More would say more about its server than about the voter.


class _Voted(NamedTuple):
    """One voter's ballots on one question. If none was readable, or a call failed, there is no prediction."""

    ballots: list[Ballot]
    prediction: VotePrediction | None
    failure: Exception | None


class Buyer:
    """Pays for all that a tuning needs: the pools' vectors at once, and then demos and ballots as they are wanted."""

    def __init__(self, roster: Roster, sample: Sample, metric: Metric, run: Run) -> None:
        self._roster, self._sample, self._metric, self._run = roster, sample, metric, run
        self._columns = [Columns(item, roster.program.equal) for item in sample.items]
        self._places = {item.id: place for place, item in enumerate(sample.items)}
        self._replies: dict[str, Usage] = {}
        self._prices: defaultdict[Voter, list[float]] = defaultdict(list)
        self._tariffs = [(route_of(lm), build_request(lm, "-").config.service_tier) for lm in roster.models]
        self._rounds = 0
        self.failures: dict[tuple[Voter, int], str] = {}  # By voter and question.
        self._for_demos = run.under(account_for_demos([roster.program]))  # It lasts over all the rounds.
        write_demos([Job(roster.program, NO_QUESTIONS)], self._for_demos)
        self._embedding, self._written_before = self._for_demos.spent, self._written

    @property
    def cost(self) -> Usage:
        """Of every reply so far, the metric's included, whether it was paid for now or had been stored."""
        return total(self._replies[key] for key in sorted(self._replies))

    @property
    def demo_cost(self) -> Usage:
        return self._embedding + (self._written - self._written_before)

    def key(self, question: int) -> Key:
        return self._columns[question].key

    def buy(self, wanted: list[Purchase]) -> list[list[Bought]]:
        """A vote casts a voter's ballots from the first. Those bought before are stored, and cost nothing again."""
        self._rounds += 1
        self._write_demos(wanted)
        voted = self._vote(wanted)
        self._note_failures(voted)
        bought = [
            [self._read(voter, number, question, voted[voter, question]) for question in questions]
            for voter, number, questions in wanted
        ]
        self._judge()
        # A ballot that failed adds nothing, and is priced as usual so that failing never looks like a saving.
        return [
            [ballot or Bought(-1, None, fmean(self._prices[want.voter] or [0])) for ballot in ballots]
            for want, ballots in zip(wanted, bought, strict=True)
        ]

    def ready_for_any_question(self, plan: Plan) -> ShuffleVote:
        """The plan's program. So far, its pools may hold only the demos that the validation questions needed."""
        used = [name for name, knn in find(self._roster.program_for(plan), KNNDemos).items() if knn.k]
        with spending_as(self._for_demos):
            write_all(self._roster.program, used, self._for_demos)
        tuned = self._roster.program_for(plan)
        for knn in find(tuned, KNNDemos).values():
            knn.pool = replace(knn.pool, on_demand=False)
        return tuned

    @property
    def _written(self) -> Usage:
        return total(knn.pool.report.usage for knn in find(self._roster.program, KNNDemos).values())

    def _job(self, plan: Plan, questions: Iterable[int], watch: Callable[[Answer], None] | None = None) -> Job:
        sample = self._sample._replace(items=[self._sample.items[question] for question in sorted(questions)])
        return Job(self._roster.program_for(plan), sample, label=f"Tuning, round {self._rounds}", watch=watch)

    def _write_demos(self, wanted: list[Purchase]) -> None:
        """Once for all voters, and only as deep as the one with the most demos looks."""
        asked = {question for want in wanted if want.voter.most_demos for question in want.questions}
        job = self._job(Plan.of([*dict.fromkeys(want.voter for want in wanted)]), asked)
        write_demos([job], self._for_demos)
        shared = find(self._roster.program, KNNDemos)
        for name, knn in find(job.program, KNNDemos).items():
            if knn.k:
                shared[name].pool = knn.pool

    def _vote(self, wanted: list[Purchase]) -> dict[tuple[Voter, int], _Voted]:
        """One job for each voter and number of ballots. The jobs have no metric, since it judges answers, not votes."""
        counts = {(voter, question): number + 1 for voter, number, asked in sorted(wanted) for question in asked}
        questions, voted = defaultdict(list), {}
        for (voter, question), count in counts.items():
            questions[voter, count].append(question)

        def keep(voter: Voter, answer: Answer) -> None:
            self._note_replies(answer.transcript)
            ballots = next((tally.ballots for tally in answer.transcript.of(Tally)), [])
            failure = None if isinstance(answer.error, NoAnswerError) else answer.error
            voted[voter, self._places[answer.record.id]] = _Voted(ballots, answer.prediction, failure)

        jobs = [
            self._job(Plan.of([voter] * count, stop_early=False), asked, partial(keep, voter))
            for (voter, count), asked in questions.items()
        ]
        list(complete(jobs, self._run, together=True))
        return {pair: voted[pair] for pair in counts}

    def _note_replies(self, transcript: Transcript) -> None:
        self._replies.update({reply.key: reply.usage for reply in transcript.replies})

    def _note_failures(self, voted: dict[tuple[Voter, int], _Voted]) -> None:
        errors = {pair: vote.failure for pair, vote in voted.items() if vote.failure}
        self.failures |= {pair: explain(error, *self._roster.models) for pair, error in errors.items()}
        errors = {pair: error for pair, error in errors.items() if not isinstance(error, RefusedError)}
        asked, failed = Counter(voter for voter, _ in voted), Counter(voter for voter, _ in errors)
        for (voter, _), error in errors.items():
            if failed[voter] > max(2, _MOST_FAILING * asked[voter]):
                error.add_note(
                    f"{self._roster.names[voter.model or 0]} failed on {failed[voter]:,} of {asked[voter]:,} "
                    "validation questions. Run it again to go on from here, or leave that model out."
                )
                raise error

    def _read(self, voter: Voter, number: int, question: int, voted: _Voted) -> Bought | None:
        if voted.failure:
            return None
        ballot = voted.ballots[number]
        self._prices[voter].append(dollars := _live_price(*self._tariffs[voter.model or 0], ballot.usage))
        return self._columns[question].read(ballot, dollars, voted.prediction)

    def _judge(self) -> None:
        def judge(columns: Columns) -> None:
            with (transcript := Transcript()).recording():
                columns.judge(self._metric)
            self._note_replies(transcript)

        waiting = [columns for columns in self._columns if columns.unjudged]
        self._run.expect(len(waiting))
        for _, error in self._run.map(judge, waiting, "Scoring"):
            if error:
                raise error


def _live_price(route: Route, tier: str | None, usage: Usage) -> float:
    """What a ballot costs outside a batch job, even if this one came from one."""
    if usage.dollars is None:
        raise ValueError(f"Tuning needs each call's cost, and the server of {route.name} doesn't report its tokens.")
    prompt = (usage.fresh_tokens + usage.cached_tokens) / max(usage.calls, 1)
    price = price_of(route, tier, prompt)
    return max(
        usage.dollars, price.of(usage.fresh_tokens, usage.cached_tokens, output=usage.output_tokens) if price else 0
    )


class Columns:
    """A column for each option, or without options, for each distinct answer in the order first seen."""

    def __init__(self, item: Item, equal: Equal | None) -> None:
        self._item, self._kind, self._options = item, kind_of(item.inputs, equal=equal), options_in(item.inputs)
        self._answers = Distinct(None if self._options else equal)
        for letter in LETTERS[: len(self._options or ())]:
            self._answers.place(letter)
        self._is_right: dict[int, bool] = {}
        self.unjudged: dict[int, VotePrediction] = {}  # Each with a prediction that the metric can be shown.

    def read(self, ballot: Ballot, dollars: float, prediction: VotePrediction | None) -> Bought:
        if ballot.spoiled or prediction is None:
            return Bought(-1, None, dollars)
        shares: defaultdict[int, float] = defaultdict(float)
        for answer, share in (ballot.probabilities or {}).items():
            shares[self._answers.place(answer)] += share
        marks = [shares[column] for column in range(len(self._answers))] if shares else None
        # Alone, a soft ballot elects its likeliest answer, which needn't be the one that was sampled.
        vote = int(np.argmax(marks)) if marks else self._answers.place(ballot.vote)
        label = self._item.example.get(judged(prediction).field)
        for column in {vote, *(column for column, share in shares.items() if self._may_be_right(column, share, label))}:
            if column not in self._is_right and (column == vote or column not in self.unjudged):
                self.unjudged[column] = prediction
        return Bought(vote, marks, dollars)

    def _may_be_right(self, column: int, share: float, label: Any) -> bool:
        """A metric may be paid for, so of many labels it is shown only those that have a chance."""
        return bool(self._options) or share >= _LEAST_JUDGED or same_value(self._answers[column], label)

    def judge(self, metric: Metric) -> None:
        for column, prediction in list(self.unjudged.items()):
            self._is_right[column] = score_by(metric, self._item.example, self._answering(column, prediction)) >= 1
            del self.unjudged[column]

    @property
    def key(self) -> Key:
        """Without options, one more column stands for the answers that nobody gave."""
        return Key(
            len(self._answers) + (not self._options), [column for column, right in self._is_right.items() if right]
        )

    def _answering(self, column: int, prediction: VotePrediction) -> VotePrediction:
        answer = self._answers[column]
        outputs = {judged(prediction).field: answer} | ({"choice": self._kind.meaning(answer)} if self._options else {})
        changed = VotePrediction(dict(prediction.items()) | outputs)
        changed.how_judged = prediction.how_judged
        return changed

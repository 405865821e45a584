"""Having a model write one training question's demos, and checking them against its label."""

from dataclasses import dataclass, replace
from typing import Any

import dspy

from medprompt_dspy.answers.identity import copy_key
from medprompt_dspy.answers.kinds import kind_for, kind_of
from medprompt_dspy.answers.options import options_in
from medprompt_dspy.answers.signature import inputs_of
from medprompt_dspy.bootstrap.candidates import key_of, meanings
from medprompt_dspy.calls.context import ATTEMPT, HIDDEN, ROLLOUT, Attempt, Rollout, Transcript
from medprompt_dspy.calls.prices import Usage
from medprompt_dspy.calls.replies import last_answer
from medprompt_dspy.errors import RefusedError
from medprompt_dspy.metric import Metric, correct, score_by
from medprompt_dspy.prompts.description import describe, describe_code, describe_models, models_of, runs_own_code
from medprompt_dspy.prompts.predictor import adopt
from medprompt_dspy.retrieval.knn_demos import KNNDemos
from medprompt_dspy.retrieval.lookup import Sent
from medprompt_dspy.retrieval.pool import Entry, Status, as_demo
from medprompt_dspy.support.digests import digest, jsonable, name_of
from medprompt_dspy.support.programs import find
from medprompt_dspy.voting.ballot import NoAnswerError
from medprompt_dspy.voting.shuffle_vote import ShuffleVote
from medprompt_dspy.voting.tally import Tally


def for_attempts(program: dspy.Module) -> dspy.Module:
    """A copy whose votes need neither their panel nor their calibration."""
    copied = adopt(program)
    for vote in find(copied, ShuffleVote).values():
        # A panel's demos are written by each module's first model.
        for voter in vote.voters:
            for predictor in find(vote.modules[voter.module], dspy.Predict).values():
                predictor.lm = predictor.lm or voter.settings(vote.models).get("lm")
        vote.calibration, vote.models = None, None
    return copied


def turns_in(program: dspy.Module) -> int:
    return max((len(vote.modules) for vote in find(program, ShuffleVote).values()), default=1)


def turn_of(knn: dspy.Module | None, program: dspy.Module) -> int:
    """The turn in which a part of the program runs."""
    modules = (pair for vote in find(program, ShuffleVote).values() for pair in enumerate(vote.modules))
    return max((turn for turn, module in modules if knn in find(module, dspy.Module).values()), default=0)


class DemoWriter:
    """Holds the program, models and adapter as they were at compile time, so later demos are made the same way."""

    def __init__(
        self,
        student: dspy.Module,
        teacher: dspy.BaseLM | dspy.Module | None,
        metric: Metric,
        attempts: int,
        min_correct: int,
        seed: int,
        examples: dict[str, dspy.Example],
    ) -> None:
        if not (
            teacher is None
            or isinstance(teacher, dspy.BaseLM)
            or (isinstance(teacher, dspy.Module) and teacher.predictors())
        ):
            raise TypeError(
                f"teacher must be a dspy.LM, or a DSPy program that has a predictor, not {type(teacher).__name__}."
            )
        self._metric, self._attempts, self._min_correct, self._seed = metric, attempts, min_correct, seed
        self._examples = examples
        program = teacher if isinstance(teacher, dspy.Module) else student
        # A program with no vote of its own is shuffled from outside.
        shuffles = not find(program, ShuffleVote) and any(options_in(example) for example in examples.values())
        self._outermost = for_attempts(ShuffleVote(program) if shuffles else program)
        self.program = self._outermost.module if shuffles else self._outermost
        self._settings = {
            "lm": teacher if isinstance(teacher, dspy.BaseLM) else dspy.settings.lm,
            "adapter": dspy.settings.adapter,
            **HIDDEN.to(frozenset()),
        }
        if isinstance(teacher, dspy.BaseLM):
            self.program.set_lm(teacher)
        for knn in find(self.program, KNNDemos).values():
            if not (isinstance(teacher, dspy.Module) and knn.pool):
                knn.k = 0
        self._signatures = {
            name: {slot: predictor.signature for slot, predictor in knn.own_predictors().items()}
            for name, knn in find(student, KNNDemos).items()
        }
        self._written: dict[tuple[str, int], tuple[str, dict[str, Entry]]] = {}
        self._turns = {name: turn_of(find(self.program, KNNDemos).get(name), self.program) for name in self._signatures}
        with dspy.context(**self._settings):
            described, models = describe(self.program), describe_models(self.program, to_hash=True)
            own_code = runs_own_code(self.program, metric)
            self.models = models_of(self.program)
        pools = [demos["pool_hash"] for demos in described["demos"] if demos["k"]]
        fields = [[list(signature.fields) for signature in slots.values()] for slots in self._signatures.values()]

        def recipe(code: dict[str, str]) -> dict[str, Any]:
            return {
                "model": ", ".join(sorted({str(model["name"]) for model in models})),
                "attempts": attempts,
                "min_correct": min_correct,
                "seed": seed,
                "hash": digest((models, described["prompts"], code, pools), fields, name_of(metric)),
            }

        self.format1_recipe = recipe(describe_code(self.program))
        self.recipe = recipe({}) | {"own_code": True} if own_code else self.format1_recipe

    def write(self, name: str, entry: Entry) -> Entry:
        """The outcome of `entry` for the `KNNDemos` called `name`. One run serves all, and the first to ask pays."""
        key = entry.id, self._turns[name]
        if key not in self._written:
            self._written[key] = name, self._outcomes(entry, self._turns[name])
        payer, outcomes = self._written[key]
        return outcomes[name] if name == payer else replace(outcomes[name], usage=Usage())

    def _outcomes(self, entry: Entry, turn: int) -> dict[str, Entry]:
        example = self._examples[entry.id]
        passed: list[Transcript] = []
        status: Status = "unreadable"
        usage = Usage()
        for number in range(self._attempts):
            transcript = Transcript()
            try:
                if self._passes(example, Attempt(self._seed, number, turn), transcript):
                    passed.append(transcript)
                status = "wrong"
            except NoAnswerError, dspy.AdapterParseError:
                transcript.note_reading(readable=False)
            except RefusedError, dspy.ContextWindowExceededError:
                status = "refused"
            usage, missing = usage + transcript.usage, self._min_correct - len(passed)
            if status == "refused" or not 0 < missing < self._attempts - number:
                break
        used = Transcript(transcript.events) if missing else passed[0]
        base = replace(entry, status=status, usage=usage, forced=any(reply.forced for reply in used.replies))
        if missing and (ballot := next((tally.ballots[0] for tally in used.of(Tally) if tally.ballots), None)):
            base = replace(base, reply=ballot.reply, order=ballot.order)
        elif missing and (reply := last_answer(used.replies)):
            base = replace(base, reply=reply.text)
        return {name: self._outcome(name, base, used) for name in self._signatures}

    def _passes(self, example: dspy.Example, attempt: Attempt, transcript: Transcript) -> bool:
        inputs, number = inputs_of(example), attempt.number
        rollout = Rollout(
            ("attempt", self._seed, number), repeats_prompt=number > 0 and not options_in(inputs), asked={}
        )
        with transcript.recording(**self._settings, **ATTEMPT.to(attempt), **ROLLOUT.to(rollout)):
            prediction = self._outermost(**inputs)
        transcript.note_reading(readable=True)
        try:
            with (judging := Transcript()).recording(**ATTEMPT.to(None)):
                return score_by(self._metric, example, prediction, transcript.trace) > 0
        finally:
            transcript.events += judging.replies  # They are part of what the demo cost.

    def _outcome(self, name: str, entry: Entry, transcript: Transcript) -> Entry:
        knn, signatures, trace = find(self.program, KNNDemos).get(name), self._signatures[name], transcript.trace
        if knn and knn.own_predictors().keys() == signatures.keys():
            slots = {id(predictor): slot for slot, predictor in knn.own_predictors().items()}
            steps = {slots[id(step[0])]: {**step[1], **dict(step[2].items())} for step in trace if id(step[0]) in slots}
            visits = [sent.lookup.inputs for sent in transcript.of(Sent) if sent.lookup.owner is knn]
            if visits and copy_key(visits[-1]) != copy_key(entry.inputs):
                # The student asked this part something of its own making, and that is what later inputs resemble.
                entry = replace(entry, inputs=jsonable(visits[-1]), labels={})
        else:
            steps = _from_another_program(signatures, entry, trace)
        demos = {slot: _demo(signatures[slot], values) for slot, values in steps.items()}
        if not demos or (self._metric is correct and any(_contradicts(entry, demo) for demo in demos.values())):
            return entry
        return replace(entry, status="kept", demos=demos)


@dataclass(frozen=True)
class PoolWriter:
    """Tries an entry for the pool of the `KNNDemos` that has this name."""

    author: DemoWriter
    name: str

    def __call__(self, entry: Entry) -> Entry:
        return self.author.write(self.name, entry)


def _from_another_program(signatures: dict[str, Any], entry: Entry, trace: list[Any]) -> dict[str, dict[str, Any]]:
    """Each of the student's predictors takes what a teacher of another shape knew when it last gave those outputs."""
    known, steps = dict(entry.inputs), {}
    for _, inputs, outputs in trace:
        known = {**known, **inputs, **dict(outputs.items())}
        for slot, signature in signatures.items():
            if signature.output_fields.keys() <= known.keys() and list(signature.output_fields)[-1] in outputs:
                steps[slot] = known
    if trace and not steps:
        wanted = sorted({name for signature in signatures.values() for name in signature.output_fields})
        raise ValueError(f"The teacher's predictors must write the student's outputs: {', '.join(wanted)}.")
    return steps


def _demo(signature: type[dspy.Signature], values: dict[str, Any]) -> dict[str, Any]:
    demo = jsonable(as_demo(signature, values))
    if options_in(demo) and (answer := kind_for(signature, demo).read(demo.get("answer"))) is not None:
        demo["answer"] = answer
    return demo


def _contradicts(entry: Entry, demo: dict[str, Any]) -> bool:
    """Whether one part of a program chose wrongly, though the whole was right."""
    options = options_in(demo)
    if not options or "answer" not in demo or "answer" not in entry.labels or not options_in(entry.inputs):
        return False
    chosen, right = kind_of(demo, demo["answer"]).read(demo["answer"]), key_of(entry)
    return set(right) <= set(options) and (chosen is None or meanings(demo, chosen) != right)

"""What the search replays is what a tuned program does."""

import dspy
import pytest

import medprompt_dspy as mp
from evals.loopback import Fault
from medprompt_dspy.calls.gateway import paid_run
from medprompt_dspy.tuning.ballots import Buyer
from medprompt_dspy.tuning.roster import Roster
from medprompt_dspy.tuning.screening import Purchase
from medprompt_dspy.tuning.table import tabulate
from medprompt_dspy.voting.plan import Plan, Voter
from tests.simulated import bank, compiled, medprompt
from tests.tuning.clinic import case_of, erratic, models_at, tune

PLAIN, SHOWN, REASONED = Voter(0, 0, 0, False), Voter(0, 1, 1, False), Voter(0, 0, 2, True)
PLANS = [
    Plan.of([PLAIN]),
    Plan.of([REASONED]),
    Plan.of((PLAIN, SHOWN), (0.6, 1.0), soft=True, temperatures=(2.0, 1.0), lead=(0.2, None)),
    Plan.of(
        (SHOWN, *[REASONED] * 3),
        (1.0, 0.45, 0.45, 0.45),
        soft=True,
        temperatures=(1.5, 3.0, 3.0, 3.0),
        lead=(0.7, 0.5, None, None),
    ),
    Plan.of([PLAIN] * 3, soft=True),
]


def sums(count, start=0):
    cases = range(start, start + count)
    return [dspy.Example(question=f"Case c{n} w{7 * n}?", answer=n).with_inputs("question") for n in cases]


def refusing(call):
    if "nano" in call.body["model"] and case_of(call) == 103:
        raise Fault(400, "The prompt was filtered.", "content_filter")
    return erratic(call)


@pytest.mark.parametrize(
    ("signature", "questions", "settings"),
    [
        (mp.MultipleChoice, bank, {}),
        (mp.MultipleChoice, bank, {"shuffle": False}),
        ("question -> answer: int", sums, {}),
    ],
)
def test_a_plan_run_live_casts_the_ballots_and_answers_of_its_replay(server, signature, questions, settings):
    models = models_at(server, refusing, cache=True, temperature=0)
    roster = Roster(compiled(medprompt(signature, k=2, votes=3, **settings), questions(12)), models)
    sample = roster.validation(questions(20, 100), None, 0, skip_pooled=False)
    counts, everything = {PLAIN: 3, SHOWN: 1, REASONED: 3}, list(range(len(sample.items)))
    with paid_run(4, None, False, False) as run:
        buyer = Buyer(roster, sample, mp.correct, run)
        first = buyer.buy([Purchase(voter, 0, everything) for voter in counts])
        bought = {voter: [ballot] for voter, ballot in zip(counts, first, strict=True)}
        later = [Purchase(voter, number, everything) for voter, count in counts.items() for number in range(1, count)]
        for want, ballot in zip(later, buyer.buy(later), strict=True):
            bought[want.voter].append(ballot)
    table = tabulate(bought, list(map(buyer.key, everything)))
    server.reset()
    for plan in PLANS:
        records = mp.evaluate(roster.program_for(plan), [item.example for item in sample.items], progress=False).records
        scores, costs = table.replay(plan)
        assert [record.score for record in records] == scores.tolist() and 0 < scores.mean() < 1
        for record, counted, cost in zip(records, table.outcome(plan).counted, costs, strict=True):
            if "c103" not in record.inputs["question"]:
                assert (len(record.ballots), record.usage.dollars) == (counted, pytest.approx(cost))
    assert {case_of(call) for call in server.calls} == {103}


def test_a_tuned_program_does_on_its_validation_questions_what_its_tuning_says(server):
    models, valset = models_at(server, erratic, cache=True), bank(60, 100)
    tuned = tune(medprompt(k=1, votes=3), valset, models=models, trainset=bank(8), cost_per_question=1)
    server.reset()
    result, plan = mp.evaluate(tuned, valset, progress=False), tuned.tuning.plan
    assert len(plan.steps) > 1 and not server.calls
    assert (result.accuracy, result.cost.dollars / 60) == pytest.approx((plan.fitted_accuracy, plan.cost))
    for place, step in enumerate(plan.steps):
        assert [each.ballots[place].model for each in result.records if each.ballots[place:]] == [step.model] * round(
            60 * step.reach
        )

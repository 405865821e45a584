from medprompt_dspy.tuning.table import Bought, Key, tabulate
from medprompt_dspy.voting.plan import Plan, Voter

A, B = Voter(model=0), Voter(model=1)


def test_answers_that_nobody_chose_share_a_column():
    table = tabulate({A: [[Bought(70, None, 1), Bought(5, None, 1)]]}, [Key(77, [70]), Key(77, [9])])
    assert table.answers.tolist() == [[1, 76], [1, 76]]
    assert table.right.tolist() == [[1, 0], [0, 1]]


def test_a_replay_pays_only_for_the_ballots_counted():
    cheap = [Bought(0, [0.9, 0.1], 1), Bought(0, [0.6, 0.4], 2), Bought(-1, None, 3)]
    table = tabulate({A: [cheap], B: [[Bought(1, None, 10)] * 3]}, [Key(2, [1])] * 3)
    scores, costs = table.replay(Plan.of((A, B), (1, 2), soft=True, lead=(0.5, None)))
    assert (scores.tolist(), costs.tolist()) == ([0, 1, 1], [1, 12, 13])

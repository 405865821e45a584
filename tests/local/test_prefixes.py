import torch

from medprompt_dspy.local.model import Prefixes

ROW_BYTES = 4 * (2 * 3 + 2 * 5 + 1 * 4 + 1 * 4)


def layers_of(tokens):
    """Two layers of unequal shapes, whose values depend on all the tokens so far."""
    so_far = torch.tensor(tokens).cumsum(0)[None, None, :, None] * 100.0
    shapes = [((2, 3), (2, 5)), ((1, 4), (1, 4))]
    return [tuple(so_far + torch.arange(h * w).view(1, h, 1, w) for h, w in layer) for layer in shapes]


def keep(prefixes, *prompts):
    for tokens in prompts:
        prefixes.keep(tokens, layers_of(tokens))


def test_the_longest_known_prefix_comes_back_as_it_was():
    prefixes = Prefixes()
    keep(prefixes, [1, 2, 3, 4], [1, 2, 5, 6], [1, 2])
    count, layers = prefixes.recall([1, 2, 5, 4])
    assert count == 3 and prefixes.recall([2, 3]) == (0, [])
    torch.testing.assert_close(layers, layers_of([1, 2, 5]))


def test_a_shared_prefix_is_held_once():
    prefixes, prompts = Prefixes(10 * ROW_BYTES), [[1, 2, 3, 4, 5, last] for last in range(5)]
    keep(prefixes, *prompts)
    assert [prefixes.recall(tokens)[0] for tokens in prompts] == [6] * 5


def test_over_the_limit_the_stalest_prompt_loses_its_end():
    prefixes = Prefixes(7 * ROW_BYTES)
    keep(prefixes, [1, 2, 3], [4, 5, 6], [1, 2, 3], [7, 8, 9])
    assert [prefixes.recall(tokens)[0] for tokens in ([1, 2, 3], [4, 5, 6], [7, 8, 9])] == [3, 1, 3]
    keep(prefixes, list(range(50)))
    assert prefixes.recall(list(range(50)))[0] == 7
    assert sum(row.untyped_storage().nbytes() for row in prefixes._rows.values()) == 7 * ROW_BYTES

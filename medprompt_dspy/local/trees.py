"""Reading sequences that share their beginnings, as a question's ballots do. A shared token is read and held once.

A tree holds the keys and values of related sequences, one slot for each token. A forward pass is one flat row of new
tokens with no padding, in which each attends to the slots on its own path.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from medprompt_dspy.local.scheduler import Read, Tokens

_ATTENTION = "medprompt_trees"
_MOST_NEW_TOKENS = 512  # In one pass. More would be no faster, and would take memory.
_MOST_IDLE_TREES = 8
_FEW_SLOTS = 256  # Attending past this many costs too little to avoid.
_COST_OF_A_COPY = 16  # Tokens that could be read in the same time.
_ROOT = -1


def can_grow_trees(network: Any) -> bool:
    """Whether a model's only memory is plain attention, which it lets another function compute."""
    layers = DynamicCache(config=network.config).layers
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    is_chunked = getattr(network.config.get_text_config(), "attention_chunk_size", None)
    return is_plain and not is_chunked and network.is_backend_compatible() and _attention_of(network) == "sdpa"


def _attention_of(network: Any) -> str:
    return network.config._attn_implementation  # noqa: SLF001


class Tree:
    def __init__(self) -> None:
        self.size = 0
        self.filled = 0  # The later slots belong to the pass under way.
        self.layers: dict[Any, list[torch.Tensor]] = {}  # Keys and values, shaped (heads, slots, width).
        self._children: dict[tuple[int, int], int] = {}

    def path_to(self, tokens: Tokens) -> list[int]:
        """The slots of as many of the first tokens as it has."""
        path, slot = [], _ROOT
        for token in tokens:
            if (slot := self._children.get((slot, token), _ROOT)) == _ROOT:
                break
            path.append(slot)
        return path

    def grow(self, path: list[int], tokens: Tokens) -> list[int]:
        """The path, continued by new slots for `tokens`."""
        path = list(path)
        for token in tokens:
            self._children.setdefault((path[-1] if path else _ROOT, token), self.size)
            path.append(self.size)
            self.size += 1
        return path

    def cutting(self, path: list[int], tokens: Tokens) -> Tree:
        """A new tree with a copy of one path, as far as that is filled."""
        slots, tree = [slot for slot in path if slot < self.filled], Tree()
        tree.grow([], tokens[: len(slots)])
        tree.filled = tree.size
        tree.layers = {layer: [held[:, slots] for held in pair] for layer, pair in self.layers.items()}
        return tree

    def is_crowded_for(self, path: list[int]) -> bool:
        return self.size - len(path) > max(len(path), _FEW_SLOTS)

    def make_room(self) -> None:
        """For the new slots, in one block. Many smaller ones would leave the heap full of holes that it never frees."""
        parts = [held for pair in self.layers.values() for held in pair]
        if not parts or parts[0].shape[1] >= self.size:
            return
        shapes = [torch.Size([len(held), _with_room(self.size), held.shape[2]]) for held in parts]
        sizes = [shape.numel() for shape in shapes]
        pieces = zip(parts[0].new_empty(sum(sizes)).split(sizes), shapes, strict=True)
        roomy = (piece.view(shape) for piece, shape in pieces)
        for pair in self.layers.values():
            for place, old in enumerate(pair):
                pair[place] = next(roomy)
                pair[place][:, : self.filled] = old[:, : self.filled]

    def store(self, layer: Any, *pair: torch.Tensor) -> Iterator[torch.Tensor]:
        """Fill the new slots, and give the keys and the values of all."""
        if layer not in self.layers:  # Its shape is known only once the model has run.
            self.layers[layer] = list(map(torch.empty_like, pair))
        for held, new in zip(self.layers[layer], pair, strict=True):
            held[:, self.filled : self.size] = new
            yield held[:, : self.size]

    @property
    def bytes_a_slot(self) -> int:
        return sum(held[:, 0].nbytes for pair in self.layers.values() for held in pair)


def _with_room(slots: int) -> int:
    return slots + max(slots // 4, 64)


class _Branch(NamedTuple):
    """The part of one sequence that a pass reads."""

    tree: Tree
    path: list[int]
    new: Tokens
    is_whole: bool

    @property
    def known(self) -> int:
        return len(self.path) - len(self.new)


class Forest:
    """Trees that aren't in use are kept while there is room. A sequence whose tree has gone is read again."""

    def __init__(self, network: Any, max_bytes: int) -> None:
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        network.set_attn_implementation(_ATTENTION)
        self._network, self.max_bytes = network, max_bytes
        self._bytes_a_slot = 0  # Known once something has been read.
        self.trees: list[Tree] = []  # The most recently used first.

    def forget(self) -> None:
        self.trees = []

    def read(self, sequences: Sequence[Tokens]) -> list[Read]:
        branches: list[_Branch] = []
        in_use: dict[Tree, list[int]] = defaultdict(list)
        room = _MOST_NEW_TOKENS
        for place, tokens in enumerate(sequences):
            if not room or (branches and self._bytes_of(in_use) > self.max_bytes):
                break
            branches.append(branch := self._branch(tokens, room))
            in_use[branch.tree].append(place)
            room -= len(branch.new)
        self.trees = [*in_use, *[tree for tree in self.trees if tree not in in_use][:_MOST_IDLE_TREES]]
        while len(self.trees) > len(in_use) and self._bytes_of(self.trees) > self.max_bytes:
            self.trees.pop()

        for tree in in_use:
            tree.make_room()
        order = [place for places in in_use.values() for place in places]
        rows = dict(zip(order, self._forward([branches[place] for place in order]), strict=True))
        for tree in in_use:
            tree.filled = tree.size
        self._bytes_a_slot = self._bytes_a_slot or self.trees[0].bytes_a_slot
        return [Read(rows[place] if branch.is_whole else None, branch.known) for place, branch in enumerate(branches)]

    def _bytes_of(self, trees: Any) -> int:
        return sum(_with_room(tree.size) for tree in trees) * self._bytes_a_slot

    def _branch(self, tokens: Tokens, room: int) -> _Branch:
        """The last token is always read, since the scores that follow it aren't kept."""
        before = tokens[:-1]

        def must_leave(tree: Tree, path: list[int]) -> bool:
            return len(path) < len(before) and tree.is_crowded_for(path)

        found = [(tree, tree.path_to(before)) for tree in self.trees or [Tree()]]
        tree, path = max(found, key=lambda place: len(place[1]) - _COST_OF_A_COPY * must_leave(*place))
        if must_leave(tree, path) or not self.trees:
            tree = tree.cutting(path, tokens)
            path = list(range(tree.size))
            self.trees.insert(0, tree)
        new = tokens[len(path) : len(path) + room]
        return _Branch(tree, tree.grow(path, new), new, len(path) + len(new) == len(tokens))

    def _forward(self, branches: list[_Branch]) -> torch.Tensor:
        device = self._network.device
        tokens = [token for branch in branches for token in branch.new]
        positions = [position for branch in branches for position in range(branch.known, len(branch.path))]
        ends = torch.tensor([len(branch.new) for branch in branches], device=device).cumsum(0) - 1
        output = self._network(
            torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            use_cache=False,
            logits_to_keep=ends,
            tree_pass=_Pass(branches),
        )
        return output.logits[0].float().log_softmax(-1).cpu()


class _Pass:
    """Which slots each new token may see. A tree's branches are next to each other."""

    def __init__(self, branches: list[_Branch]) -> None:
        self.branches: dict[Tree, list[_Branch]] = defaultdict(list)
        for branch in branches:
            self.branches[branch.tree].append(branch)
        self._masks: dict[tuple[Tree, int | None, int], torch.Tensor] = {}

    def mask(self, tree: Tree, window: int | None, copies: int, like: torch.Tensor) -> torch.Tensor:
        if (key := (tree, window, copies)) not in self._masks:
            rows = []
            for branch in self.branches[tree]:
                ahead = torch.arange(branch.known, len(branch.path))[:, None] - torch.arange(len(branch.path))
                seen = torch.zeros(len(branch.new), tree.size, dtype=torch.bool)
                seen[:, branch.path] = (ahead >= 0) & (ahead < (window or len(branch.path)))
                rows.append(seen)
            self._masks[key] = torch.where(torch.cat(rows * copies), 0.0, -torch.inf).to(like)
        return self._masks[key]


def _attend(
    layer: Any,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: None,
    *,
    tree_pass: _Pass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    heads, key_heads = queries.shape[1], keys.shape[1]
    outputs, start = [], 0
    for tree in tree_pass.branches:
        rows = slice(start, start := start + tree.size - tree.filled)
        all_keys, all_values = tree.store(layer, keys[0, :, rows], values[0, :, rows])
        # Heads that share their keys become more rows of one head, so that the keys are gone through once.
        asking = queries[:, :, rows].reshape(1, key_heads, -1, queries.shape[3])
        mask = tree_pass.mask(tree, sliding_window, heads // key_heads, queries)
        output = torch.nn.functional.scaled_dot_product_attention(
            asking, all_keys[None], all_values[None], mask, scale=scaling
        )
        outputs.append(output.reshape(1, heads, -1, values.shape[3]).transpose(1, 2))
    return torch.cat(outputs, dim=1), None

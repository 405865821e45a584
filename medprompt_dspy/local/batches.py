"""Reading with a model's own cache, for recurrent layers and others whose state can't be shared between sequences."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from medprompt_dspy.local.scheduler import Read, Tokens

_MOST_ROWS = 8


@dataclass(eq=False)
class _Batch:
    """Sequences that started together, padded on the left."""

    mask: torch.Tensor
    cache: Any = None


class Batches:
    """A sequence that is one token longer than in the last pass goes on in its batch. Any other is read anew."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._places: dict[tuple[int, ...], tuple[_Batch, int]] = {}

    def forget(self) -> None:
        self._places = {}

    def read(self, sequences: Sequence[Tokens]) -> list[Read]:
        keys = list(map(tuple, sequences[:_MOST_ROWS]))
        members: dict[_Batch | None, dict[tuple[int, ...], int]] = defaultdict(dict)
        for tokens in keys:
            batch, row = self._places.get(tokens[:-1], (None, 0))
            members[batch][tokens] = row
        self._places, reads = {}, {}
        for old, rows in members.items():
            batch, new = self._continued(old, rows) if old else self._started(list(rows))
            for row, (tokens, logprobs) in enumerate(zip(rows, self._forward(batch, new), strict=True)):
                self._places[tokens] = batch, row
                reads[tokens] = Read(logprobs, len(tokens) - 1 if old else 0)
        return [reads[tokens] for tokens in keys]

    def _started(self, sequences: list[tuple[int, ...]]) -> tuple[_Batch, torch.Tensor]:
        width = max(map(len, sequences))
        padded = torch.tensor([(-1,) * (width - len(tokens)) + tokens for tokens in sequences])
        return _Batch((padded >= 0).long().to(self._network.device)), padded.clamp(min=0)

    def _continued(self, batch: _Batch, rows: dict[tuple[int, ...], int]) -> tuple[_Batch, torch.Tensor]:
        if (kept := list(rows.values())) != list(range(len(batch.mask))):
            batch.cache.reorder_cache(torch.tensor(kept))
        batch.mask = torch.nn.functional.pad(batch.mask[kept], (0, 1), value=1)
        return batch, torch.tensor([tokens[-1:] for tokens in rows])

    def _forward(self, batch: _Batch, new: torch.Tensor) -> torch.Tensor:
        output = self._network(
            new.to(self._network.device),
            attention_mask=batch.mask,
            position_ids=(batch.mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :],
            cache=batch.cache,
            use_cache=True,
            logits_to_keep=1,
        )
        batch.cache = output.cache
        return output.logits[:, -1].float().log_softmax(-1).cpu()

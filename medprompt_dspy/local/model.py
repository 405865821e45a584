"""A chat model under `transformers`: its weights on their device, and its tokens."""

from functools import cached_property
from itertools import chain
from typing import Any

import psutil
import torch
import transformers

from medprompt_dspy.local.batches import Batches
from medprompt_dspy.local.loading import THOUGHT_MARKERS, WEIGHTS, folder_of, quiet_loading
from medprompt_dspy.local.precision import dtype_for, pack, sharpen
from medprompt_dspy.local.scheduler import Scheduler, Steps, Tokens
from medprompt_dspy.local.template import TRIAL_CHAT, ChatTemplate
from medprompt_dspy.local.trees import Forest, can_grow_trees

_SHARE_OF_FREE_MEMORY = 0.4  # For keys and values. Growing a tree and reading a prompt need room too.


class LocalModel:
    def __init__(self, template: ChatTemplate, dtype: str | None = None, device: str | None = None) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self.network = _load(template.name, dtype, _device(device))
        room = int(_SHARE_OF_FREE_MEMORY * _free_memory(self.network))
        self.scheduler = Scheduler(
            Forest(self.network, room) if can_grow_trees(self.network) else Batches(self.network)
        )
        self.context_length = getattr(self.network.config.get_text_config(), "max_position_embeddings", 2**20)
        stops = self.network.generation_config.eos_token_id
        self.stops = {*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id} - {None}
        self.end_of_turn = self.tokenizer.eos_token_id if self.tokenizer.eos_token else min(self.stops)
        # Without its markers, thinking would be read as the reply.
        markers, added = " ".join(chain(*THOUGHT_MARKERS.items())), self.tokenizer.added_tokens_decoder
        self._unwritten = {token for token, piece in added.items() if piece.special and piece.content not in markers}

    def encode(self, chat: list[dict[str, str]], effort: str | None = None) -> list[int]:
        return self._tokens(self.template.render(chat, effort))

    def thinks(self, effort: str | None) -> bool:
        if effort and self.template.can_think:
            return effort != "none"
        return bool(self.template.opening(effort)) or self._opens_thought

    @cached_property
    def _opens_thought(self) -> bool:
        """Whether it starts to think by itself, which no template shows."""
        added = self.tokenizer.get_added_vocab()
        openers = {added[piece] for piece in added if any(opener.startswith(piece) for opener in THOUGHT_MARKERS)}
        return bool(openers) and self.scheduler.run(_likeliest_after(self.encode(TRIAL_CHAT)))[0] in openers

    def encode_reply(self, text: str) -> list[int]:
        """As it is spelt after a line break. Some tokenizers put a space before a text that stands alone."""
        before, tokens = self._tokens("\n"), self._tokens(f"\n{text}")
        return tokens[len(before) :] if tokens[: len(before)] == before else self._tokens(text)

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self._unwritten])

    def spell(self, tokens: list[int]) -> list[str]:
        return [self.tokenizer.decode([token]) for token in tokens]

    @cached_property
    def opening_brackets(self) -> list[int]:
        """The tokens that start with "[", after any mark for a space."""
        return [token for piece, token in self.tokenizer.get_vocab().items() if piece.lstrip("Ġ▁ ").startswith("[")]


def _device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    usable = ["cpu", *([accelerator.type] if accelerator else [])]
    if name and name.partition(":")[0] not in usable:
        raise ValueError(f"this computer has no device {name!r}. Choose from: {', '.join(usable)}.")
    return torch.device(name or usable[-1])


def _load(name: str, dtype: str | None, device: torch.device) -> Any:
    folder = folder_of(name, WEIGHTS)
    dtype, packs = dtype_for(device, dtype, transformers.AutoConfig.from_pretrained(folder).dtype)
    with quiet_loading():
        network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()
    if packs:
        pack(network)
    else:
        sharpen(network.get_output_embeddings())
    return network


def _free_memory(network: Any) -> int:
    if network.device.type != "cpu":
        return torch.accelerator.get_memory_info(network.device)[0]
    # Weights that are mapped from their file count as free.
    return max(psutil.virtual_memory().available - network.get_memory_footprint(), 0)


def _likeliest_after(tokens: Tokens) -> Steps[int]:
    (logprobs,) = yield [tokens]
    return int(logprobs.argmax())

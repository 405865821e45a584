"""A chat model under `transformers`: its tokens, and one forward pass that skips what it has read before."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property
from hashlib import blake2b
from itertools import chain, takewhile
from typing import NamedTuple

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer

from medprompt_dspy.local.loading import quiet_loading
from medprompt_dspy.local.template import THOUGHT_MARKERS, TRIAL_CHAT, ChatTemplate, folder_of

_MAX_BYTES = 4 * 2**30
_MAX_TOKENS = 16_000

_Layers = list[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, shaped (batch, heads, tokens, width)."""


class Read(NamedTuple):
    logprobs: torch.Tensor  # Of the next token.
    layers: _Layers
    reused: int


class LocalModel:
    def __init__(self, name: str, dtype: str | None) -> None:
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        dtype = dtype or ("float32" if self.device.type == "cpu" else "auto")
        folder = folder_of(name, "model*.safetensors")
        with quiet_loading():
            self.network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.network.to(self.device).eval()
        if self.device.type == "cpu" and self.network.dtype != torch.float32:
            # Scores in half precision are so coarse that two letters can tie.
            head = deepcopy(self.network.get_output_embeddings()).float()
            head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            self.network.set_output_embeddings(head)
        self.template = ChatTemplate(folder)
        self.tokenizer = self.template.tokenizer
        self.context_length = getattr(self.network.config.get_text_config(), "max_position_embeddings", 2**20)
        stops = self.network.generation_config.eos_token_id
        self.stops = {*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id} - {None}
        # Without its markers, thinking would be read as the reply.
        markers, added = " ".join(chain(*THOUGHT_MARKERS.items())), self.tokenizer.added_tokens_decoder
        self._unwritten = {token for token, piece in added.items() if piece.special and piece.content not in markers}
        # Sliding windows and recurrent layers can't be cut back to a shared prefix.
        layers = DynamicCache(config=self.network.config).layers
        self.prefixes = Prefixes() if all(type(layer) is DynamicLayer for layer in layers) else None
        self.busy = threading.RLock()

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
        return bool(openers) and int(self.read(self.encode(TRIAL_CHAT)).logprobs.argmax()) in openers

    def encode_reply(self, text: str) -> list[int]:
        """As it is spelt after a line break. Some tokenizers put a space before a text that stands alone."""
        before, tokens = self._tokens("\n"), self._tokens(f"\n{text}")
        return tokens[len(before) :] if tokens[: len(before)] == before else self._tokens(text)

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self._unwritten])

    @cached_property
    def opening_brackets(self) -> list[int]:
        """The tokens that start with "[", after any mark for a space."""
        return [token for piece, token in self.tokenizer.get_vocab().items() if piece.lstrip("Ġ▁ ").startswith("[")]

    @torch.inference_mode()
    def read(self, tokens: list[int]) -> Read:
        with self.busy:
            reused, layers = self.prefixes.recall(tokens[:-1]) if self.prefixes else (0, [])
            fresh = torch.tensor([tokens[reused:]], device=self.device)
            output = self.network(
                fresh, cache=DynamicCache(layers) if reused else None, use_cache=True, logits_to_keep=1
            )
            if self.prefixes:
                layers = [(layer.keys, layer.values) for layer in output.cache.layers]
                self.prefixes.keep(tokens, layers)
        return Read(output.logits[0, -1].float().log_softmax(-1).cpu(), layers, reused)


class Prefixes:
    """Holds one row a token, so a prefix is held once however many prompts share it. The stalest rows go first."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self._rows: OrderedDict[bytes, torch.Tensor] = OrderedDict()
        self._shapes: list[tuple[int, int]] = []

    def recall(self, tokens: list[int]) -> tuple[int, _Layers]:
        """How many of the first tokens are known, and their keys and values."""
        rows = [self._rows[name] for name in takewhile(self._rows.__contains__, _names(tokens))]
        if not rows:
            return 0, []
        columns = torch.stack(rows).split([heads * width for heads, width in self._shapes], dim=1)
        pairs = zip(columns, self._shapes, strict=True)
        tensors = [column.unflatten(1, shape).transpose(0, 1)[None] for column, shape in pairs]
        return len(rows), list(zip(tensors[::2], tensors[1::2], strict=True))

    def keep(self, tokens: list[int], layers: _Layers) -> None:
        tensors = [tensor[0] for layer in layers for tensor in layer]
        self._shapes = [(tensor.shape[0], tensor.shape[2]) for tensor in tensors]
        room = min(_MAX_TOKENS, self.max_bytes // sum(tensor[:, 0].nbytes for tensor in tensors))
        names = list(_names(tokens[:room]))
        known = sum(name in self._rows for name in names)
        fresh = torch.cat([tensor[:, known : len(names)].transpose(0, 1).flatten(1) for tensor in tensors], dim=1)
        # A view would keep all of `fresh` alive.
        self._rows.update((name, row.clone()) for name, row in zip(names[known:], fresh, strict=True))
        # A row is useless without those before it, so a prompt is forgotten from its end.
        for name in reversed(names):
            self._rows.move_to_end(name)
        while len(self._rows) > room:
            self._rows.popitem(last=False)


def _names(tokens: list[int]) -> Iterator[bytes]:
    """A name for each token that stands for it and all before it."""
    so_far = blake2b(digest_size=16)
    for token in tokens:
        so_far.update(token.to_bytes(4))
        yield so_far.digest()

"""The fastest arithmetic that a device has, and the layers that go with it."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

_HALF = (torch.bfloat16, torch.float16)
_EXACT_SCORES = 256


def has_bfloat16() -> bool:
    """Whether this processor multiplies in bfloat16. Others imitate it, several times slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def dtype_for(device: torch.device, dtype: str | None, saved: torch.dtype | None) -> tuple[torch.dtype | str, bool]:
    """The type to load weights in that were `saved` in another, and whether `pack` should follow."""
    if device.type != "cpu":
        return dtype or "auto", False
    dtype = dtype or ("bfloat16" if has_bfloat16() and saved in _HALF else "float32")
    can_pack = saved in _HALF and torch.backends.quantized.engine in ("x86", "fbgemm")
    return ("auto", True) if can_pack and dtype == "float32" else (dtype, False)


def pack(network: nn.Module) -> None:
    """Make a network of 16-bit weights compute in float32, while its matrices keep their size."""
    layers = {name: layer for name, layer in network.named_modules() if type(layer) is nn.Linear}
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for name, packed in zip(layers, threads.map(PackedLinear, layers.values()), strict=True):
            network.set_submodule(name, packed)
    network.float()


class PackedLinear(nn.Module):
    """Writing a reply is bound by reading the weights, and this reads half as much, in the order that it needs."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = None if layer.bias is None else layer.bias.detach().float()
        self._packed = torch.ops.quantized.linear_prepack_fp16(layer.weight.detach().float(), self.bias)

    @property
    def weight(self) -> torch.Tensor:
        """A few kinds of model look inside their layers."""
        return torch.ops.quantized.linear_unpack_fp16(self._packed)[0]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)


def sharpen(head: nn.Linear) -> None:
    """Scores in 16 bits are so coarse that two letters can tie, so the highest are worked out again in float32."""

    def sharpened(_: nn.Module, inputs: tuple[Any, ...], scores: torch.Tensor) -> torch.Tensor:
        best = scores.topk(min(_EXACT_SCORES, scores.shape[-1]), sorted=False).indices
        exact = (head.weight[best].float() @ inputs[0].float()[..., None])[..., 0]
        return scores.float().scatter_(-1, best, exact if head.bias is None else exact + head.bias[best])

    if head.weight.dtype in _HALF:
        head.register_forward_hook(sharpened)

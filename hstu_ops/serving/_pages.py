"""The memory of a cache's pages, on the device or on the host."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hstu_ops._kernels.registry import runs_on_triton
from hstu_ops.modules._config import HSTUConfig
from hstu_ops.serving._quantized import SCALE_DTYPE

Allocate = Callable[[tuple[int, ...], torch.dtype | None], Tensor]

ALIGNED_WORDS = 4  # of int32. Triton compiles for whether an address is a multiple of 16.


class KeysAndValues(NamedTuple):
    """Those of all layers or of one, under the attention's names. Only int8 has scales, which lack the last dim."""

    k: Tensor
    v: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        return [each for each in self if each is not None]

    def of_layer(self, layer: int) -> "KeysAndValues":
        return KeysAndValues(*[each[layer] for each in self.tensors()])


class Pages:
    """k and v are `[layers, count, page_size, heads, dim]`, and views of kv if their dims are equal.

    In int8 their scales are views of `scales`, which is `[layers, count, 2, heads, page_size]`.
    """

    def __init__(
        self, config: HSTUConfig, count: int, page_size: int, dtype: torch.dtype | None, allocate: Allocate
    ) -> None:
        pages, page = (config.num_layers, count), (page_size, config.num_heads)
        self.kv: Tensor | None = None
        self.scales: Tensor | None = None
        with torch.inference_mode(False):  # or they could be written only in that mode
            if config.attention_dim == config.hidden_dim:
                self.kv = allocate((*pages, 2, *page, config.hidden_dim), dtype)
                self.k, self.v = self.kv[:, :, 0], self.kv[:, :, 1]
            else:
                self.k = allocate((*pages, *page, config.attention_dim), dtype)
                self.v = allocate((*pages, *page, config.hidden_dim), dtype)
            self.times = allocate((count, page_size), torch.int64)
            self.rows = KeysAndValues(self.k, self.v)
            if dtype is torch.int8:
                self.scales = allocate((*pages, 2, config.num_heads, page_size), SCALE_DTYPE)
                self.rows = KeysAndValues(self.k, self.v, self.scales[:, :, 0].mT, self.scales[:, :, 1].mT)

    def parts(self) -> tuple[Tensor, ...]:
        """All that is kept for a row, as `[layers or 1, count, page_size, ...]`."""
        return self.k, self.v, self.times[None], *self.rows.tensors()[2:]

    def wipe(self, ids: Tensor) -> None:
        ids = ids.long()
        for paged in self.parts():
            (paged.view(torch.uint8) if paged.itemsize == 1 else paged).index_fill_(1, ids, 0)  # it takes no float8


def zeros_on(device: torch.device | str | None) -> Allocate:
    return lambda shape, dtype: torch.zeros(shape, device=device, dtype=dtype)


def as_tensor(values: "array[int]") -> Tensor:
    """It shares their memory."""
    dtype = torch.int32 if values.itemsize == 4 else torch.int64
    return torch.frombuffer(values, dtype=dtype) if values else torch.zeros(0, dtype=dtype, device="cpu")


def from_host(values: "array[int]", device: torch.device) -> Tensor:
    """Without waiting for a CUDA device, whose driver has read the values when the copy returns."""
    return as_tensor(values).to(device, non_blocking=device.type == "cuda", copy=True)


def indices(values: Iterable[int], device: torch.device) -> Tensor:
    """In int32."""
    return from_host(array("i", values), device)


def indices_together(parts: Sequence[Iterable[int]], device: torch.device) -> list[Tensor]:
    """As `indices` of each, in one copy."""
    words, sizes = array("i"), list[int]()
    for part in parts:
        start = len(words)
        words.extend(part)
        sizes += len(words) - start, -len(words) % ALIGNED_WORDS
        words.extend([0] * sizes[-1])
    return list(from_host(words, device).unsafe_split_with_sizes(sizes)[::2])  # a tracer would follow a view's base


def uses_triton(kernel: str, tensor: Tensor) -> bool:
    is_float8 = tensor.itemsize == 1 and tensor.is_floating_point()
    return not (tensor.is_cpu or is_float8) and runs_on_triton(kernel, tensor.device, tensor.dtype)


def copy_pages(source: Pages, target: Pages, ids: Sequence[int], new_ids: Sequence[int], device: torch.device) -> None:
    """On the current stream of `device`. Pages on the host must be pinned."""
    if uses_triton("auto", target.k if source.k.is_cpu else source.k):
        from hstu_ops.serving import _page_kernels

        _page_kernels.copy_pages(source, target, indices([*ids, *new_ids], device))
        return
    for old, new in zip(source.parts(), target.parts(), strict=True):
        new[:, list(new_ids)] = old[:, list(ids)].to(new.device)

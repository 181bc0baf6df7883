"""Read and make torchrec's JaggedTensor, without importing torchrec; a nested tensor; a (values, offsets) pair."""

from typing import Any, Protocol, TypeAlias, cast

import torch
from torch import Tensor

from hstu_ops.modules._wrappers import searchable

_OTHER_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.uint32, torch.uint64)


class JaggedTensorLike(Protocol):
    """The part of `torchrec.JaggedTensor` that is used here."""

    def values(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...
    def lengths_or_none(self) -> Tensor | None: ...
    def offsets_or_none(self) -> Tensor | None: ...


Jagged: TypeAlias = JaggedTensorLike | tuple[Tensor, Tensor]


def is_plain(x: Any) -> bool:
    """Whether x is a tensor that has no offsets of its own."""
    return isinstance(x, Tensor) and not x.is_nested


def _widened(indices: Tensor) -> Tensor:
    return indices.long() if indices.dtype in _OTHER_INTEGERS else indices


def offsets_from(lengths: Tensor) -> Tensor:
    """Where each sequence starts, then where the last one ends."""
    lengths = _widened(lengths)  # lengths may fit a dtype that their sum does not
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))


def _nested_values(name: str, x: Any) -> Tensor:
    if x.layout != torch.jagged:
        raise TypeError(f"{name} is a nested tensor of layout {x.layout}; make it with layout=torch.jagged")
    if not torch.compiler.is_compiling() and not isinstance(x.shape[1], torch.SymInt):  # there all are ints
        raise ValueError(f"{name} must be [batch, ragged length, ...], got {list(x.shape)}; transpose it")
    if x.lengths() is not None:
        raise ValueError(f"{name} is a nested tensor with gaps between its sequences; pass {name}.contiguous()")
    return x.values()


def values_of(name: str, x: Any) -> Tensor:
    """A plain tensor itself, or the values of any other form."""
    if isinstance(x, Tensor):
        return _nested_values(name, x) if x.is_nested else x
    if isinstance(x, tuple) and len(x) == 2 and all(isinstance(item, Tensor) for item in x):
        return x[0]
    if hasattr(x, "keys"):
        raise TypeError(f"{name} holds several features ({type(x).__name__}); pass one, as in {name}['item']")
    if not hasattr(x, "offsets_or_none"):
        raise TypeError(f"{name} must be a JaggedTensor, a (values, offsets) pair or a tensor, got {type(x).__name__}")
    return x.values()


def unpack(name: str, x: Any) -> tuple[Tensor, Tensor]:
    """The values and offsets of any form but a plain tensor."""
    if is_plain(x):
        raise TypeError(f"{name} must be a JaggedTensor or a (values, offsets) pair, got a tensor without offsets")
    values = values_of(name, x)
    offsets = x[1] if isinstance(x, tuple) else cast(Any, x).offsets() if isinstance(x, Tensor) else x.offsets_or_none()
    if offsets is not None and offsets.numel() > 0:
        return values, _widened(offsets)
    # JaggedTensor.offsets() would need fbgemm's CUDA build, and JaggedTensor.empty() has not even the first offset.
    lengths = None if isinstance(x, (Tensor, tuple)) else x.lengths_or_none()
    return values, values.new_zeros(1, dtype=torch.int32) if lengths is None else offsets_from(lengths)


def weights_of(x: Any) -> Tensor | None:
    """A JaggedTensor's weights, in which an EmbeddingCollection can return the ids."""
    return None if isinstance(x, (Tensor, tuple)) else x.weights_or_none()


def _jagged_tensor(
    like: Any, values: Tensor, weights: Tensor | None, lengths: Tensor | None, offsets: Tensor | None
) -> Any:
    jagged_class = searchable(type(like)) if values.requires_grad else type(like)
    return jagged_class(values=values, weights=weights, lengths=lengths, offsets=offsets)


def pack(like: Any, values: Tensor, offsets: Tensor, weights: Tensor | None) -> Any:
    """New sequences in the form of `like`."""
    if isinstance(like, tuple):
        return values, offsets
    if isinstance(like, Tensor):
        return torch.nested.nested_tensor_from_jagged(values, offsets)
    return _jagged_tensor(like, values, weights, offsets.diff(), offsets)


def with_values(like: Any, values: Tensor) -> Any:
    """The sequences of `like`, in its form, with other values."""
    if is_plain(like):
        return values
    if isinstance(like, tuple):
        return values, like[1]
    if isinstance(like, Tensor):
        return pack(like, values, cast(Any, like).offsets(), None)
    return _jagged_tensor(like, values, like.weights_or_none(), like.lengths_or_none(), like.offsets_or_none())


def offsets_for(name: str, x: Any, seq_offsets: Tensor | None) -> Tensor:
    """The offsets of a module's input, which come with it or beside it."""
    if is_plain(x):
        if seq_offsets is None:
            raise TypeError(f"{name} is a plain tensor, so the keyword seq_offsets must say where its sequences lie")
        return seq_offsets
    _, offsets = unpack(name, x)
    if seq_offsets is not None:
        raise TypeError(f"{name} has its own offsets: leave seq_offsets out, or pass the values alone")
    return offsets

"""Read and make torchrec's JaggedTensor, or a plain (values, offsets) pair, without importing torchrec."""

from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor


class JaggedTensorLike(Protocol):
    """The part of `torchrec.JaggedTensor` that is used here."""

    def values(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...
    def lengths_or_none(self) -> Tensor | None: ...
    def offsets_or_none(self) -> Tensor | None: ...


Jagged: TypeAlias = JaggedTensorLike | tuple[Tensor, Tensor]


def offsets_from(lengths: Tensor) -> Tensor:
    """Where each sequence starts, then where the last one ends."""
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))


def values_of(name: str, x: Any) -> Tensor:
    """A tensor itself, or the values of a JaggedTensor or a pair."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, tuple) and len(x) == 2 and all(isinstance(item, Tensor) for item in x):
        return x[0]
    if hasattr(x, "keys"):
        raise TypeError(f"{name} holds several features ({type(x).__name__}); pass one, as in {name}['item']")
    if not hasattr(x, "offsets_or_none"):
        raise TypeError(f"{name} must be a JaggedTensor, a (values, offsets) pair or a tensor, got {type(x).__name__}")
    return x.values()


def unpack(name: str, x: Any) -> tuple[Tensor, Tensor]:
    """The values and offsets of a JaggedTensor or a pair."""
    if isinstance(x, Tensor):
        raise TypeError(f"{name} must be a JaggedTensor or a (values, offsets) pair, got a tensor without offsets")
    values = values_of(name, x)
    offsets = x[1] if isinstance(x, tuple) else x.offsets_or_none()
    if offsets is not None and offsets.numel() > 0:
        return values, offsets
    # JaggedTensor.offsets() would need fbgemm's CUDA build, and JaggedTensor.empty() has not even the first offset.
    lengths = None if isinstance(x, tuple) else x.lengths_or_none()
    return values, values.new_zeros(1, dtype=torch.int32) if lengths is None else offsets_from(lengths)


def weights_of(x: Any) -> Tensor | None:
    """A JaggedTensor's weights, in which an EmbeddingCollection can return the ids."""
    return None if isinstance(x, (Tensor, tuple)) else x.weights_or_none()


def pack(like: Any, values: Tensor, offsets: Tensor, weights: Tensor | None) -> Any:
    """New sequences in the form of `like`."""
    if isinstance(like, tuple):
        return values, offsets
    return type(like)(values=values, weights=weights, lengths=offsets.diff(), offsets=offsets)


def with_values(like: Any, values: Tensor) -> Any:
    """The sequences of `like`, in its form, with other values."""
    if isinstance(like, Tensor):
        return values
    if isinstance(like, tuple):
        return values, like[1]
    return type(like)(
        values=values, weights=like.weights_or_none(), lengths=like.lengths_or_none(), offsets=like.offsets_or_none()
    )


def offsets_for(name: str, x: Any, seq_offsets: Tensor | None) -> Tensor:
    """The offsets of a module's input, which come with it or beside it."""
    if isinstance(x, Tensor):
        if seq_offsets is None:
            raise TypeError(f"{name} is a plain tensor, so the keyword seq_offsets must say where its sequences lie")
        return seq_offsets
    _, offsets = unpack(name, x)
    if seq_offsets is not None:
        raise TypeError(f"{name} has its own offsets: leave seq_offsets out, or pass the values alone")
    return offsets

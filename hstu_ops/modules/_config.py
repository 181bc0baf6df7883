"""The shape, mask and bias of a stack, as frozen data."""

import dataclasses
import math
import os
import tomllib
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Self

from hstu_ops._kernels.rowwise.operands import GATINGS, SILU_PLACES

_POSITIVE = (
    "embedding_dim",
    "num_heads",
    "hidden_dim",
    "attention_dim",
    "max_seq_len",
    "num_layers",
    "target_group_size",
)
# A state dict holds max_seq_len, and alpha in billionths, as int64. The kernels index a row or a table in 32 bits.
# The mask's lengths have no limit: any that is longer than a sequence acts alike.
_SIZES = ("embedding_dim", "num_heads", "hidden_dim", "attention_dim", "position_bias_len", "time_bias_buckets")
_LARGEST = dict.fromkeys((*_SIZES, "num_layers"), 2**30) | {"max_seq_len": 2**63 - 1}
_LARGEST_ALPHA = 9.2e9
CHOICES = {"silu_on": SILU_PLACES, "gating": GATINGS}


def _as_float(name: str, value: Real) -> float:
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite, got an integer too large for a float") from None


@dataclass(frozen=True)
class HSTUConfig:
    """What an HSTU stack computes. The mask's fields mean what `hstu_mha`'s arguments of the same names do.

    Attributes:
        embedding_dim: Width of the rows that go in and come out.
        hidden_dim: Width of one head of u and v.
        attention_dim: Width of one head of q and k.
        max_seq_len: The divisor of the attention weights. It is part of a trained model, and cuts no sequence.
        attn_alpha: Multiplies `q . k`. None or 0 means `attention_dim ** -0.5`.
        use_group_norm: Normalise the attention's output per head, with one weight and one bias for each.
        position_bias_len: Learn a bias for each distance in rows below this. 0 is no position bias.
        time_bias_buckets: Learn a bias for this many logarithmic buckets of time. 0 is no time bias.
        bias_per_head: Give each head its own bias tables. Otherwise a layer's heads share them.
        silu_on: Which of the projection's outputs pass a SiLU: "u", "uvqk" or "none".
        gating: What the output projection takes, with `a` the attention's output. "concat" is `u`, `a` and
            `u * norm(a)` side by side, "concat_normed" has `norm(a)` in the middle, and "product" is `u * norm(a)`.
        input_norm_affine: Whether the norm of x has a weight and a bias. `output_norm_affine` is for that of `a`.
        norm_eps: Added to the variance in both norms.
        residual: Whether a layer adds its input to its output.
        truncate_after_layer: After this many layers, a stack cuts each history to its newest `truncated_history_len`
            rows. Contexts and targets stay. 0 is no cut.
    """

    embedding_dim: int
    num_heads: int
    hidden_dim: int
    attention_dim: int
    max_seq_len: int
    num_layers: int = 1
    output_dropout_ratio: float = 0.3
    causal: bool = True
    max_attn_len: int = 0
    attn_alpha: float | None = None
    use_group_norm: bool = False
    contextual_seq_len: int = 0
    min_full_attn_seq_len: int = 0
    global_prefix_len: int = 0
    target_group_size: int = 1
    position_bias_len: int = 0
    time_bias_buckets: int = 0
    bias_per_head: bool = False
    silu_on: str = "u"
    gating: str = "concat"
    uvqk_bias: bool = True
    output_bias: bool = False
    input_norm_affine: bool = True
    output_norm_affine: bool = True
    norm_eps: float = 1e-6
    residual: bool = True
    truncate_after_layer: int = 0
    truncated_history_len: int = 0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is bool:
                if not isinstance(value, bool):
                    raise TypeError(f"{name} must be true or false, got {value!r}")
            elif field.type is str:
                if not isinstance(value, str) or value not in CHOICES[name]:
                    error = ValueError if isinstance(value, str) else TypeError
                    raise error(f"{name} must be one of {CHOICES[name]}, got {value!r}")
            elif field.type is int:
                if isinstance(value, bool) or not isinstance(value, Integral):
                    raise TypeError(f"{name} must be an integer, got {value!r}")
                if int(value) < (least := int(name in _POSITIVE)):
                    raise ValueError(f"{name} must be at least {least}, got {value}")
                if int(value) > _LARGEST.get(name, math.inf):
                    raise ValueError(f"{name} must be at most {_LARGEST[name]}, got {value}")
                object.__setattr__(self, name, int(value))  # a NumPy scalar would reach the compiler as a tensor
            elif value is not None or field.type is float:
                if isinstance(value, bool) or not isinstance(value, Real):
                    raise TypeError(f"{name} must be a number, got {value!r}")
                object.__setattr__(self, name, _as_float(name, value))
        if not 0 <= self.output_dropout_ratio < 1:
            raise ValueError(f"output_dropout_ratio must be in [0, 1), got {self.output_dropout_ratio}")
        if not 1e-30 <= self.norm_eps <= 1e30:  # the norms add it in fp32, and a padding row has no variance
            raise ValueError(f"norm_eps must be between 1e-30 and 1e30, got {self.norm_eps}")
        layers, history = self.truncate_after_layer, self.truncated_history_len
        if bool(layers) != bool(history) or layers >= self.num_layers:
            raise ValueError(
                f"truncate_after_layer must be below num_layers, {self.num_layers}, and be set together with "
                f"truncated_history_len, got {layers} and {history}"
            )
        if not abs(self.alpha) <= _LARGEST_ALPHA:
            raise ValueError(f"attn_alpha must be finite and within +-{_LARGEST_ALPHA:g}, got {self.attn_alpha}")

    @property
    def alpha(self) -> float:
        """The factor on `q . k`."""
        return self.attn_alpha or float(self.attention_dim**-0.5)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML file whose top-level keys are the fields. A mistake raises ValueError with the file's name."""
        fields = dataclasses.fields(cls)
        names = [field.name for field in fields]
        try:
            values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
            if unknown := [key for key in values if key not in names]:
                raise ValueError(f"unknown keys {unknown}; the keys are {names}, at the top level")
            if missing := [f.name for f in fields if f.default is dataclasses.MISSING and f.name not in values]:
                raise ValueError(f"missing keys {missing}")
            return cls(**values)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None

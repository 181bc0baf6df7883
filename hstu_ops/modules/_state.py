"""What a state dict holds beside the weights."""

import math
import struct
from typing import Any

import torch
from torch import Tensor

from hstu_ops._private_apis.pytorch import is_absent_extra_state
from hstu_ops.modules._config import CHOICES, HSTUConfig

FORMAT_VERSION = 2

# Version 1 is an int64 vector: the version, these fields, and alpha in billionths. With any of them changed, weights
# of the same shapes would compute something else. The mask is left out, since models are tuned with other windows.
# It is one integer tensor so that safetensors, distributed checkpoints and casts of the weights all leave it intact.
_FIELDS = ("max_seq_len", "num_heads", "hidden_dim", "attention_dim")
_ALPHA_UNITS = 10**9
# Version 2 adds these. A config that leaves them at their defaults still writes version 1, since a distributed
# checkpoint loads only into a record of the length that it saved.
_SWITCHES = (
    "silu_on",
    "gating",
    "uvqk_bias",
    "output_bias",
    "input_norm_affine",
    "output_norm_affine",
    "norm_eps",
    "residual",
)


def _switch_code(name: str, value: Any) -> int:
    """A switch's value as an int64, which is 0 for its default."""
    return _as_integer(name, value) ^ _as_integer(name, getattr(HSTUConfig, name))


def _as_integer(name: str, value: Any) -> int:
    if name in CHOICES:
        return CHOICES[name].index(value)
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)


def _switch_value(name: str, code: int) -> Any:
    default = getattr(HSTUConfig, name)
    number = code ^ _as_integer(name, default)
    if name in CHOICES:
        return dict(enumerate(CHOICES[name])).get(number, number)
    return struct.unpack("d", struct.pack("q", number))[0] if isinstance(default, float) else bool(number)


def make_record(config: HSTUConfig) -> Tensor:
    """What the weights of this config are saved with."""
    values = [*(getattr(config, name) for name in _FIELDS), round(config.alpha * _ALPHA_UNITS)]
    codes = [_switch_code(name, getattr(config, name)) for name in _SWITCHES]
    return torch.tensor([2, *values, *codes] if any(codes) else [1, *values], dtype=torch.int64, device="cpu")


def check_record(record: object, config: HSTUConfig) -> None:
    """Raise unless weights saved with `record` mean the same under `config`.

    It raises because DistributedModelParallel throws away the errors that `load_state_dict` merely collects.
    """
    if is_absent_extra_state(record):
        return
    if not isinstance(record, Tensor) or record.dtype != torch.int64 or record.dim() != 1 or len(record) == 0:
        raise ValueError(f"attention._extra_state must be the int64 vector that was saved, uncast; got {record!r}")
    version, *values = record.tolist()
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(f"the state dict has format version {version}, and this hstu_ops reads 1 to {FORMAT_VERSION}")
    if len(record) != (length := len(_FIELDS) + 2 + (version - 1) * len(_SWITCHES)):
        raise ValueError(
            f"attention._extra_state of format version {version} has {length} values, got {record.tolist()}"
        )
    alpha, *codes = values[len(_FIELDS) :]
    recorded = dict(zip(_FIELDS, values, strict=False))
    for name, code in zip(_SWITCHES, codes or [0] * len(_SWITCHES), strict=True):
        recorded[name] = _switch_value(name, code)
    changes = [(name, value, getattr(config, name)) for name, value in recorded.items()]
    changes = [change for change in changes if change[1] != change[2]]
    if not math.isclose(alpha, config.alpha * _ALPHA_UNITS, rel_tol=1e-6, abs_tol=1):
        changes.append(("attn_alpha", alpha / _ALPHA_UNITS, config.alpha))
    if changes:
        saved, ours = (", ".join(f"{change[0]}={change[side]!r}" for change in changes) for side in (1, 2))
        raise ValueError(
            f"the state dict was saved with {saved}, but this module has {ours}, so its outputs would differ. Build "
            "it with the saved values, or drop the keys that end in '_extra_state' and load with strict=False"
        )

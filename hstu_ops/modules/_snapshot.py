"""Saved snapshots and exported programs name `CacheSnapshot` by this module."""

import torch

from hstu_ops.serving._snapshot import CacheSnapshot

torch.serialization.add_safe_globals([(CacheSnapshot, f"{__name__}.CacheSnapshot")])

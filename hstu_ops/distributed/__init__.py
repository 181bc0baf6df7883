"""Batches of equal work for the ranks of a `torch.distributed` job."""

from hstu_ops.distributed._balance import balance
from hstu_ops.distributed._exchange import BalancedExchange

__all__ = ["BalancedExchange", "balance"]

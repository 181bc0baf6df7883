"""What each of four gloo ranks does in groups of two, three and four. test_exchange.py judges the results."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from hstu_ops.distributed import BalancedExchange
from ut.support.data_parallel_ranks import JaggedTensor
from ut.support.ranks import join

GROUPS = {2: [1, 3], 3: [0, 2, 3], 4: [0, 1, 2, 3]}
SIZE = 5


class Jagged(JaggedTensor):
    def lengths(self):
        return self.parts[2]


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor
    dense: dict
    events: Jagged
    task: str = "clicks"


def lengths_of(rank):
    """The second rank has no rows."""
    lengths = torch.randint(40, (SIZE,), generator=torch.Generator().manual_seed(rank))
    return (lengths * (rank != 1) * (rank + 1)).int()


def batch_of(ids, lengths):
    """Every value follows from its sample's id."""
    rows = torch.cat([1000 * each + torch.arange(length) for each, length in zip(ids, lengths, strict=True)])
    dense = {
        "odd": ids % 2 == 1,
        "wide": (ids * torch.tensor([[1], [2]])).bfloat16().T,
        "none": torch.zeros(len(ids), 0),
    }
    return Batch(ids, dense, Jagged(torch.stack([rows, -rows], 1), rows / 2, lengths))


def as_plain(batch):
    return {"ids": batch.ids, **batch.dense, "events": batch.events.parts[:3]}


def error_of(call):
    try:
        call()
    except (TypeError, ValueError) as error:
        return str(error)


def run_group(group):
    rank = dist.get_rank(group)
    lengths, is_last = lengths_of(rank), rank == dist.get_world_size(group) - 1
    own, exchange = batch_of(SIZE * rank + torch.arange(SIZE), lengths), BalancedExchange(lengths, group=group)
    faults = {
        "size": lambda: BalancedExchange(lengths[is_last:], group=group),
        "negative": lambda: BalancedExchange(lengths - 1000 * is_last, group=group),
        "rows": lambda: exchange.send({"labels": own.ids[is_last:]}),
        "dtype": lambda: exchange.send(own.ids.float() if is_last else own.ids),
        "keys": lambda: exchange.send({"b" if is_last else "a": own.ids}),
        "scalar": lambda: exchange.send(replace(own, task=rank)),
        "list": lambda: exchange.send(own.ids.tolist()),
        "object": lambda: exchange.send({"ids": own.ids.numpy() if is_last else own.ids}),
        "lengths": lambda: exchange.send(Jagged(own.events.values(), lengths=lengths + is_last)),
        "gradient": lambda: exchange.send(torch.ones(SIZE, requires_grad=is_last)),
    }
    errors = {name: error_of(call) for name, call in faults.items()}

    moved, x = exchange.send(own), torch.ones(SIZE, requires_grad=True)
    (exchange.restore(exchange.send(x) * moved.ids) * 3).sum().backward()
    nothing = BalancedExchange([], group=group).send(torch.zeros(0, 3))
    results = {"parts": exchange.parts, "errors": errors, "gradient": x.grad, "nothing": nothing}
    return results | {"moved": as_plain(moved), "restored": as_plain(exchange.restore(moved))}


def run_rank(rank, folder):
    groups = {size: dist.new_group(members) for size, members in GROUPS.items()}
    return {size: run_group(group) for size, group in groups.items() if rank in GROUPS[size]}


if __name__ == "__main__":
    join(run_rank)

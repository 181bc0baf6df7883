"""A small ranking model, and what each of two gloo ranks does with it. test_torchrec_sharded.py judges the results."""

from dataclasses import dataclass

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.streamable import Pipelineable

from hstu_ops import HSTUConfig, HSTUStack, join_sequences, take_last, take_targets
from hstu_ops.distributed import BalancedExchange
from ut.support.data_parallel_ranks import Job, run_job
from ut.support.ranks import WORLD, join

ITEMS, LEARNING_RATE = 40, 0.05
JOBS = [Job("ddp"), Job("ddp", compiled=True), Job("fsdp2"), Job("fsdp2_stack"), Job("fsdp1")]
CPU = torch.device("cpu")
CONFIG = HSTUConfig(16, 2, 4, 6, 8, num_layers=2, output_dropout_ratio=0.0, contextual_seq_len=1, position_bias_len=4)
SHARDINGS = {"table": table_wise(rank=1), "row": row_wise(), "column": column_wise(ranks=[0, 1])}
# For each rank, the lengths of three users' context, history and candidates.
STEPS = {
    "full": [[1, 1, 1, 5, 0, 7, 2, 1, 3], [1, 1, 1, 3, 9, 1, 1, 2, 2]],
    "one_rank_empty": [[1, 1, 1, 4, 2, 6, 1, 2, 1], [0] * 9],
}


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device, non_blocking=non_blocking))

    def record_stream(self, stream):
        self.features.record_stream(stream)


def make_batch(step, rank):
    lengths = torch.tensor(STEPS[step][rank])
    ids = torch.randint(ITEMS, (int(lengths.sum()),), generator=torch.Generator().manual_seed(rank))
    return Batch(KeyedJaggedTensor.from_lengths_sync(["context", "history", "candidates"], ids, lengths))


class Ranker(nn.Module):
    def __init__(self, device, config=CONFIG):
        super().__init__()
        features = ["context", "history", "candidates"]
        table = EmbeddingConfig(name="item", num_embeddings=ITEMS, embedding_dim=16, feature_names=features)
        self.tables = EmbeddingCollection([table], device=torch.device(device))
        self.stack = HSTUStack(config, device=device)

    def forward(self, batch):
        embedded = self.tables(batch.features)
        candidates = embedded["candidates"]
        x, num_targets = join_sequences(embedded["history"], candidates, context=embedded["context"])
        y = self.stack(x, num_targets=num_targets)
        targets = take_targets(y, num_targets, candidates.values().shape[0])
        loss = (targets.values().sin().sum() + take_last(y).square().sum()) / 16
        return loss, loss.detach()


def shard(sharding):
    model, sharder = Ranker("meta"), EmbeddingCollectionSharder()
    apply_optimizer_in_backward(torch.optim.SGD, model.tables.parameters(), {"lr": LEARNING_RATE})
    plan = construct_module_sharding_plan(
        model.tables, {"item": SHARDINGS[sharding]}, sharder, local_size=WORLD, world_size=WORLD, device_type="cpu"
    )
    return DistributedModelParallel(model, device=CPU, plan=ShardingPlan({"tables": plan}), sharders=[sharder])


def load(model, folder, **options):
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder, **options)
    missing, unexpected = model.load_state_dict(state)
    assert not missing and not unexpected


def exchange_for(batch):
    return BalancedExchange(batch.features.lengths().view(3, -1).sum(0), CONFIG)


def every_class(batch):
    """With values that follow from the ids."""
    ids, history = batch.features, batch.features["history"]
    weighted = KeyedJaggedTensor(ids.keys(), ids.values(), ids.values() / 2, offsets=ids.offsets())
    dense = KeyedTensor(["a", "b"], [1, 2], ids.lengths().view(3, -1).T.float())
    return weighted, JaggedTensor(history.values(), offsets=history.offsets()), dense


def as_tensors(weighted, history, dense):
    return weighted.values(), weighted.weights(), weighted.lengths(), history.values(), history.offsets(), dense["b"]


def run_rank(rank, folder):
    results = {}
    for sharding in SHARDINGS:
        model = shard(sharding)
        results[sharding, "initial"] = {name: value.clone() for name, value in model.module.stack.state_dict().items()}
        for step in STEPS:
            load(model, folder / "start")
            model.zero_grad()
            loss, _ = model(make_batch(step, rank))
            loss.backward()
            grads = {name: parameter.grad.clone() for name, parameter in model.module.stack.named_parameters()}
            results[sharding, step] = loss.detach(), grads
            dcp.save(model.state_dict(), checkpoint_id=folder / f"{sharding}-{step}")

    for saved, loaded in ("row", "column"), ("column", "table"), ("table", "row"):
        model = shard(loaded)
        load(model, folder / f"{saved}-full")
        results[saved, "resharded"] = model(make_batch("full", rank))[1]

    model = shard("row")
    try:
        load(model, folder / "longer")
    except ValueError as error:
        results["longer"] = str(error)

    load(model, folder / "start")
    optimizer = torch.optim.SGD(model.module.stack.parameters(), lr=LEARNING_RATE)
    pipeline = TrainPipelineSparseDist(model, optimizer, CPU)
    batches = iter([make_batch(step, rank) for step in [*STEPS, *STEPS]])
    results["pipeline"] = [pipeline.progress(batches) for _ in range(2 * len(STEPS))]
    results["pipelined_modules"] = len(pipeline._pipelined_modules)

    load(model := shard("row"), folder / "start")
    optimizer = torch.optim.SGD(model.module.stack.parameters(), lr=LEARNING_RATE)
    pipeline = TrainPipelineSparseDist(model, optimizer, CPU)
    batches = (exchange_for(batch).send(batch) for batch in (make_batch(step, rank) for step in [*STEPS, *STEPS]))
    results["balanced_pipeline"] = [pipeline.progress(batches) for _ in range(2 * len(STEPS))]

    batch = make_batch("one_rank_empty", rank)
    exchange = exchange_for(batch)
    moved = exchange.send(every_class(batch))
    results["moved"] = as_tensors(*moved), as_tensors(*every_class(exchange.send(batch)))
    results["restored"] = as_tensors(*exchange.restore(moved)), as_tensors(*every_class(batch))
    return results | {str(job): run_job(job, rank, JaggedTensor) for job in JOBS}


if __name__ == "__main__":
    join(run_rank)

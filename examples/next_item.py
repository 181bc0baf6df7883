"""Train a next-item recommender on torchrec and HSTU. It runs alone, or sharded under torchrun."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from examples.ratings import History, read_ratings, synthetic_ratings
from hstu_ops import HSTUConfig, HSTUStack, take_last

try:
    from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
    from torchrec.distributed import DistributedModelParallel
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
except (ImportError, OSError, AttributeError, RuntimeError) as error:  # fbgemm built for another torch raises any
    raise ImportError(
        f"torchrec does not import beside torch {torch.__version__}. It needs Linux and releases that match: torch 2.8 "
        "takes torchrec and fbgemm-gpu 1.3, and so on up to 2.14 and 1.9. Without a GPU, fbgemm-gpu-cpu must replace "
        "fbgemm-gpu. docs/example.md has the commands."
    ) from error

TOP = 10
TEMPERATURE = 0.05
LAYOUT_OPTIONS = ("user_column", "item_column", "time_column", "separator", "time_format")
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Batch(NamedTuple):
    """One rank's users. Each event but a user's last is a row, labelled with the event after it."""

    features: KeyedJaggedTensor
    positions: Tensor
    times: Tensor
    next_times: Tensor
    next_items: Tensor


def make_batch(histories: list[History], size: int, num_items: int, max_len: int, device: torch.device) -> Batch:
    """Every rank must bring `size` sequences, so empty ones fill the batch."""
    nothing = torch.zeros(0, dtype=torch.int64)
    filled = histories + [History(nothing, nothing)] * (size - len(histories))
    items, times = [h.items[-max_len - 1 :] for h in filled], [h.times[-max_len - 1 :] for h in filled]
    lengths = [len(ids[1:]) for ids in items]
    # The whole catalog is looked up as a second feature, so that scoring works wherever the table's shards lie.
    features = KeyedJaggedTensor.from_lengths_sync(
        keys=["history", "catalog"],
        values=torch.cat([*(ids[:-1] for ids in items), torch.arange(num_items)]),
        lengths=torch.tensor([*lengths, num_items, *[0] * (size - 1)]),
    )
    columns = map(torch.arange, lengths), (t[:-1] for t in times), (t[1:] for t in times), (ids[1:] for ids in items)
    return Batch(features.to(device), *(torch.cat(list(column)).to(device) for column in columns))


class Recommender(nn.Module):
    """Scores every item by its cosine with the stack's output."""

    def __init__(self, config: HSTUConfig, num_items: int, kernel: str, table_device: torch.device) -> None:
        super().__init__()
        width = config.embedding_dim
        table = EmbeddingConfig(
            name="item",
            num_embeddings=num_items,
            embedding_dim=-(-width // 4) * 4,  # fbgemm's sharded tables need a multiple of 4
            feature_names=["history", "catalog"],
        )
        self.items = EmbeddingCollection([table], device=table_device)
        self.positions = nn.Parameter(torch.randn(config.max_seq_len, width) * width**-0.5)
        self.dropout = nn.Dropout(config.output_dropout_ratio)
        self.stack = HSTUStack(config, kernel=kernel, recompute=False)

    def forward(self, batch: Batch, last_only: bool = False) -> Tensor:
        width, embedded = self.positions.shape[1], self.items(batch.features)
        history, catalog = embedded["history"], embedded["catalog"].values()[:, :width]
        x = self.dropout(history.values()[:, :width] * width**0.5 + F.embedding(batch.positions, self.positions))
        offsets = F.pad(history.lengths().cumsum(0), (1, 0))
        # As in the paper, a row's query carries the time at which its recommendation is asked for.
        y = self.stack(x, seq_offsets=offsets, timestamps=batch.times, query_timestamps=batch.next_times)
        users = take_last((y, offsets)) if last_only else y
        return F.normalize(users, dim=1) @ F.normalize(catalog, dim=1).T / TEMPERATURE


def shares(histories: list[History], size: int) -> Iterator[tuple[list[History], list[History]]]:
    """Each step's users on all ranks, and this rank's share of them."""
    for start in range(0, len(histories), size * WORLD):
        everyone = histories[start : start + size * WORLD]
        yield everyone, everyone[RANK::WORLD]


@torch.no_grad()
def evaluate(
    score: Callable[[list[History]], Tensor], histories: list[History], size: int, device: torch.device
) -> tuple[float, float]:
    """HR@10 and NDCG@10 of each user's last item, ranked among all items but the user's earlier ones."""
    sums = torch.zeros(2, device=device)
    for _, mine in shares(histories, size):
        for scores, (items, _) in zip(score(mine).float().cpu(), mine, strict=False):
            scores = scores.index_fill(0, items[items != items[-1]], -torch.inf)
            hits = scores.topk(min(TOP, len(scores))).indices == items[-1]
            sums += torch.stack([hits.sum(), (hits / torch.arange(2, len(hits) + 2).log2()).sum()]).to(device)
    if dist.is_initialized():
        dist.all_reduce(sums)
    hit_rate, ndcg = (sums / len(histories)).tolist()
    return hit_rate, ndcg


def run(args: argparse.Namespace, config: HSTUConfig, histories: list[History], device: torch.device) -> None:
    """Train on all but each user's last event, then rank that one."""
    torch.manual_seed(args.seed)
    num_items = 1 + max(int(h.items.max()) for h in histories)
    training = [History(h.items[:-1], h.times[:-1]) for h in histories]
    local = Recommender(config, num_items, args.kernel, torch.device("meta") if dist.is_initialized() else device)
    apply_optimizer_in_backward(torch.optim.Adagrad, local.items.parameters(), {"lr": args.table_lr})
    model = DistributedModelParallel(local, device=device) if dist.is_initialized() else local.to(device)
    optimizer = torch.optim.AdamW([local.positions, *local.stack.parameters()], lr=args.lr)
    shuffler = torch.Generator().manual_seed(args.seed)  # the same order on every rank
    torch.manual_seed(args.seed * WORLD + RANK + 1)  # but other dropout

    def predict(users: list[History], last_only: bool) -> tuple[Tensor, Tensor]:
        batch = make_batch(users, args.batch_size, num_items, config.max_seq_len, device)
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16):
            return model(batch, last_only).float(), batch.next_items

    for _ in (progress := trange(args.epochs, desc="training", unit="epoch", disable=RANK > 0)):
        order, losses = torch.randperm(len(training), generator=shuffler).tolist(), []
        for everyone, mine in shares([training[user] for user in order], args.batch_size):
            rows_per_rank = sum(min(len(h.items) - 1, config.max_seq_len) for h in everyone) / WORLD
            loss = F.cross_entropy(*predict(mine, last_only=False), reduction="sum") / rows_per_rank
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        progress.set_postfix(loss=f"{torch.stack(losses).mean():.4f}", refresh=False)

    model.eval()
    popularity = torch.cat([h.items for h in training]).bincount(minlength=num_items)
    results = {
        "most popular": evaluate(lambda users: popularity.expand(len(users), -1), histories, args.batch_size, device),
        "HSTU": evaluate(lambda users: predict(users, last_only=True)[0], histories, args.batch_size, device),
    }
    if RANK == 0:
        print(f"{len(histories)} users, {num_items} items, {sum(len(h.items) for h in histories)} events, on {device}")
        print(f"{'':12}   HR@{TOP}  NDCG@{TOP}")
        for name, (hit_rate, ndcg) in results.items():
            print(f"{name:12}  {hit_rate:.4f}   {ndcg:.4f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    configs = Path(__file__).parents[1] / "configs"
    parser.add_argument("ratings", nargs="?", type=Path, help="a ratings file; without one, synthetic data")
    parser.add_argument("--config", type=Path, default=configs / "ml-1m.toml", help="the stack's shape")
    parser.add_argument("--epochs", type=int, help="passes over the users; None is 30, or 10 on synthetic data")
    parser.add_argument("--batch-size", type=int, default=128, help="users in a step, on each rank")
    parser.add_argument("--lr", type=float, default=3e-3, help="AdamW's learning rate, for the dense weights")
    parser.add_argument("--table-lr", type=float, default=0.05, help="Adagrad's learning rate, for the item table")
    parser.add_argument("--no-bias", action="store_true", help="leave out the relative position and time bias")
    parser.add_argument("--kernel", default="auto", choices=["auto", "pytorch", "triton", "hopper"], help="backend")
    parser.add_argument("--bf16", action="store_true", help="train under bf16 autocast")
    parser.add_argument("--seed", type=int, default=0, help="for the weights, the order of users and dropout")
    layout = parser.add_argument_group("layout", "for a ratings file whose first line does not say enough")
    for role in ("user", "item", "time"):
        layout.add_argument(f"--{role}-column", metavar="COLUMN", help="a name in the header, or a number from 1")
    layout.add_argument("--separator", type=lambda text: text.replace(r"\t", "\t"), help="what parts the fields")
    layout.add_argument("--time-format", metavar="FORMAT", help="as for strptime, where dates are not ISO 8601")
    args = parser.parse_args(argv)
    if args.epochs is None:
        args.epochs = 30 if args.ratings else 10
    if args.epochs < 0 or args.batch_size < 1:
        parser.error("--epochs must be at least 0, and --batch-size at least 1")
    try:
        config = HSTUConfig.from_toml(args.config)
        given = {name: getattr(args, name) for name in LAYOUT_OPTIONS}
        histories = read_ratings(args.ratings, **given) if args.ratings else synthetic_ratings()
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    except ModuleNotFoundError as error:
        parser.exit(1, f"error: reading a ratings file needs {error.name}: pip install {error.name}\n")
    if not config.causal or config.contextual_seq_len > 1:
        parser.error(f"{args.config}: rows would see the items they predict; use causal = true and no context")
    if args.no_bias:
        config = dataclasses.replace(config, position_bias_len=0, time_bias_buckets=0)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    run(args, config, histories, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

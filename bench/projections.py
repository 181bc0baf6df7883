"""Time one layer with FP8 projections beside the same in bf16, and give the errors of both against fp64."""

import argparse
import dataclasses
import functools

import torch
from torch import Tensor

from bench.layer import CONTENDERS, Batch, Entry, make_batch, step
from bench.machine import describe_machine, usable_device
from bench.timing import Call, peak_bytes, time_calls, wall_us
from bench.workloads import DEFAULT_PATH, Workload, load_workloads
from hstu_ops import HSTUConfig

FP8_TOLERANCE = 0.12
_CHECKED_SEQUENCES = 8
_HOST_MS = 10
_CALLS_IN_A_ROW = 3


def _layer(config: HSTUConfig, like: Tensor, contender: str = "ours", **options: object) -> Entry:
    """Every call gives the same weights, which bf16 holds exactly."""
    torch.manual_seed(0)
    entry = CONTENDERS[contender](config, **options)
    entry.module.bfloat16().to(like)
    return entry


def errors(config: HSTUConfig, workload: Workload, device: torch.device) -> dict[str, list[float]]:
    """In bf16 and in FP8, without dropout. Those of y and dx are of what the layer adds to them."""

    def results(batch: Batch, **options: object) -> dict[str, Tensor]:
        entry = _layer(dataclasses.replace(config, residual=False), batch.x, **options)
        y, leaves = entry.forward(entry.module.eval(), batch), {"x": batch.x, **dict(entry.module.named_parameters())}
        grads = zip(leaves, torch.autograd.grad(y, list(leaves.values()), batch.dy), strict=True)
        return {"y": y.detach()} | {f"gradient of {name.removeprefix('layers.0.')}": grad for name, grad in grads}

    batch = make_batch(dataclasses.replace(workload, batch=min(workload.batch, _CHECKED_SEQUENCES)), config, device)
    exact = results(batch._replace(x=batch.x.double(), dy=batch.dy.double()), kernel="pytorch")
    both = [results(batch, fp8_projections=in_fp8) for in_fp8 in (False, True)]
    return {name: [float((each[name] - right).norm() / right.norm()) for each in both] for name, right in exact.items()}


def _calls(config: HSTUConfig, batch: Batch, job: str) -> dict[bool, Call]:
    calls: dict[bool, Call] = {}
    for in_fp8 in False, True:
        entry = _layer(config, batch.x, "ours+keep" if job == "both+keep" else "ours", fp8_projections=in_fp8)
        if job == "forward":
            calls[in_fp8] = functools.partial(torch.no_grad()(entry.forward), entry.module, batch)
        else:
            calls[in_fp8] = functools.partial(step, entry, entry.module, batch)
    return calls


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--batches", type=int, nargs="+", default=[256, 64, 32, 16, 4], help="numbers of sequences")
    parser.add_argument("--max-len", type=int, default=2048, help="the most rows of a sequence")
    parser.add_argument("--repeats", type=int, default=15, help="timings to take the median of")
    parser.add_argument("--device", default="cuda", help="where to run")
    args = parser.parse_args(argv)
    if min(args.repeats, args.max_len, *args.batches) < 1:
        parser.error("--batches, --max-len and --repeats must be at least 1")
    device = usable_device(parser, args.device)
    workload = dataclasses.replace(
        load_workloads(DEFAULT_PATH)["jagged-2k"], batch=args.batches[0], max_len=args.max_len
    )
    config = HSTUConfig.from_toml(DEFAULT_PATH.with_name("dlrm-v3.toml"))
    config = dataclasses.replace(config, num_layers=1, max_seq_len=args.max_len)

    print(describe_machine(device), f"{'relative error':36}{'bf16':>8}{'FP8':>8}", sep="\n")
    for name, (plain, in_fp8) in errors(config, workload, device).items():
        print(f"{name:36}{plain:8.4f}{in_fp8:8.4f}")
        if not in_fp8 < FP8_TOLERANCE:
            parser.exit(1, "error: the results are wrong\n")
    pair = f"{'bf16':>8}{'FP8':>8}{'gain':>6}"
    print(f"{'':18}{'device, ms':>22}{'eager, ms':>22}{'peak MiB':>14}\n{'rows':>7} {'passes':10}{pair}{pair}")
    for sequences in args.batches:
        batch = make_batch(dataclasses.replace(workload, batch=sequences), config, device)
        for job in "forward", "both", "both+keep":
            calls = _calls(config, batch, job)
            on_device = list(time_calls(calls, device, repeats=args.repeats, lead_ms=_HOST_MS).values())
            eager = [us / 1e3 for us in wall_us(calls, device, args.repeats, _CALLS_IN_A_ROW).values()]
            times = "".join(
                f" {plain:7.3f} {in_fp8:7.3f} {plain / in_fp8:5.2f}" for plain, in_fp8 in (on_device, eager)
            )
            peaks = "".join(f"{(peak_bytes(call, device) or 0) >> 20:7}" for call in calls.values())
            print(f"{len(batch.x):7} {job:10}{times}{peaks}", flush=True)


if __name__ == "__main__":
    main()

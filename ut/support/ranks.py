"""Gloo ranks, each a process that runs one module of this folder."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ut.support.paths import ROOT

WORLD = 2
_WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def launch(module, folder, on_gpu=False, world=WORLD):
    """Run `python -m module` as each rank, and wait for all."""
    (folder / "rendezvous").unlink(missing_ok=True)  # of an attempt that failed
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({} if on_gpu else _WITHOUT_GPU)
    commands = [[sys.executable, "-m", module, str(rank), str(world), folder] for rank in range(world)]
    processes = [subprocess.Popen(command, cwd=ROOT, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * world
    finally:
        for process in processes:
            process.kill()


def results_in(folder, device="cpu", world=WORLD):
    return [torch.load(folder / f"rank{rank}.pt", device) for rank in range(world)]


def join(run_rank):
    """A rank's main: keep what `run_rank(rank, folder)` returns."""
    rank, world, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    store = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world, timeout=timedelta(seconds=120))
    torch.save(run_rank(rank, folder), folder / f"rank{rank}.pt")
    dist.destroy_process_group()

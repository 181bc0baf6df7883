"""Tile sizes: from tuned.json for the GPUs that `python -m bench.tune` has measured, else a default that fits."""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from hstu_ops._kernels.runtime.target import Target


class Config(NamedTuple):
    block_m: int  # rows that a program holds
    block_n: int  # rows that it streams at a time
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, to fit more programs on an SM


TUNED: dict[str, list[int]] = json.loads(files(__package__).joinpath("tuned.json").read_text("utf-8"))


def table_key(target: Target, backward: bool, itemsize: int, width: int, tma: bool) -> str:
    """`width` is the larger head dim, rounded up to a power of two."""
    loads = "tma" if tma else "pointers"
    return f"sm_{target.capability} {'backward' if backward else 'forward'} {8 * itemsize}-bit {width} {loads}"


@cache
def config_for(target: Target, backward: bool, itemsize: int, width: int, tma: bool) -> Config:
    tuned = TUNED.get(table_key(target, backward, itemsize, width, tma))
    return Config(*tuned) if tuned else _default(target, backward, itemsize, width)


@cache
def scoring_config_for(target: Target, backward: bool, itemsize: int, width: int, dense: bool) -> Config:
    """For calls with terms on the score, which need registers, so blocks are short. Only sm_90's were measured."""
    if target.capability == 90 and itemsize == 2 and width <= 128:
        return Config(64, 32, 4, 3, None if backward and width == 128 else 168)
    block_m, block_n, warps, stages, _ = _default(target, backward, itemsize, width)
    # Dense terms pass through shared memory, and an fp32 backward is slow to compile.
    cramped = (dense and 0 < target.shared_bytes < 128 << 10) or (backward and itemsize == 4)
    return Config(block_m, min(block_n, 16 if cramped else 32), warps, stages)


def _default(target: Target, backward: bool, itemsize: int, width: int) -> Config:
    if target.vendor == "interpreter":
        return Config(64, 32, 4, 1)
    # fp32 matmuls are unrolled into scalar code, which large tiles would spill and take minutes to compile.
    block_m, block_n = (64, 64) if itemsize == 2 else (32, 32)
    if backward and width > 128:
        block_m, block_n = block_m // 2, block_n // 2
    stages = 2 if target.vendor == "cuda" else 1
    # A quarter of the shared memory is left for the compiler's scratch.
    while ((2 if backward else 1) * block_m + 2 * stages * block_n) * width * itemsize > target.shared_bytes * 3 // 4:
        if block_n > 16:
            block_n //= 2
        elif block_m > 16:
            block_m //= 2
        else:
            stages = 1
            break
    return Config(block_m, block_n, 8 if itemsize == 4 and width > 64 else 4, stages)

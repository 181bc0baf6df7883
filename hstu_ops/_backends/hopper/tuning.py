"""How each head width uses the 227 KiB of shared memory. `python -m bench.tune --kernel hopper` times the choices."""

from typing import NamedTuple


class Config(NamedTuple):
    """The last fields of `Settings`."""

    step: int
    held_slots: int
    stream_slots: int
    in_registers: bool
    overlap: bool


# By (backward, width). The backward streams and holds through the same descriptors, so its step is 64.
TUNED = {
    (False, 64): Config(128, 3, 8, True, True),
    (False, 128): Config(64, 3, 8, True, True),
    (False, 256): Config(64, 1, 5, False, True),
    (True, 64): Config(64, 6, 16, True, True),
    (True, 128): Config(64, 4, 6, True, True),
    (True, 256): Config(64, 2, 3, False, True),
}

"""Repeat a forward's launches for other tensors of the same kind, in a fraction of the host time."""

import threading

import torch
from torch import Tensor

from hstu_ops._call import SCHEDULE_FIELDS, Call, schedule_shape
from hstu_ops._kernels.runtime.descriptor import is_describable
from hstu_ops._kernels.runtime.launcher import Launch, recording
from hstu_ops._kernels.schedule.table import programs_for

from .driver import PackedLaunch, cuda
from .launch import forward


class Replay:
    """The caller vouches that all but addresses, row and sequence counts and max_seq_len is as in the recording."""

    def __init__(self, launches: list[Launch], out: Tensor) -> None:
        *self._build, self._attend = map(PackedLaunch, launches)
        self._head_shape, self._dtype, self._device = tuple(out.shape[1:]), out.dtype, out.device
        self._index = out.get_device()
        self._lock = threading.Lock()

    def __call__(
        self, max_seq_len: int, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, targets: Tensor | None,
        table: Tensor | None, rows: int, sequences: int,
    ) -> Tensor | None:  # fmt: skip
        """Return None where the recording does not apply, or the driver refuses: the full path then says why."""
        q_at, k_at, v_at, offsets_at = q.data_ptr(), k.data_ptr(), v.data_ptr(), offsets.data_ptr()
        targets_at = 0 if targets is None else targets.data_ptr()
        if (q_at | k_at | v_at | offsets_at | targets_at) % 16 or torch._C._cuda_getDevice() != self._index:
            return None
        if table is None:
            table = counter = torch.empty(*schedule_shape(rows, sequences), dtype=torch.int32, device=self._device)
        else:
            counter = table.new_zeros(SCHEDULE_FIELDS)
        table_at = table.data_ptr()
        if table_at % 16:
            return None
        out = torch.empty(rows, *self._head_shape, dtype=self._dtype, device=self._device)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        attend, point = self._attend, cuda().cuTensorMapReplaceAddress
        with self._lock:
            error = 0
            for build in self._build:
                given = build.arguments
                given["table"].value, given["offsets"].value, given["batch"].value = table_at, offsets_at, sequences
                given["query_rows"].value = given["key_rows"].value = rows
                if targets is not None:
                    given["num_targets"].value = targets_at
                build.config.programs = programs_for(sequences)
                error = build.run(stream)
            given, maps = attend.arguments, attend.maps
            given["table"].value, given["counter"].value = table_at, counter.data_ptr()
            given["constant_scale"].value = 1.0 / max_seq_len
            error = error or point(maps["q"], q_at) or point(maps["k"], k_at) or point(maps["v"], v_at)
            error = error or point(maps["out_or_dout"], out.data_ptr()) or attend.run(stream)
        return None if error else out


def record_forward(call: Call) -> tuple[Tensor, Replay | None]:
    """Run a forward that has no tensors but q, k, v, offsets, targets and a schedule. Copied inputs allow no replay."""
    with recording() as launches:
        out = forward(call)
    return out, Replay(launches, out) if all(map(is_describable, (call.q, call.k, call.v))) else None

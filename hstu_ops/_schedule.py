"""A schedule that the layers of a stack share, and the checks that it is this batch's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hstu_ops import _checks
from hstu_ops._private_apis.pytorch import version_of

_SOURCES = ("seq_offsets", "num_targets", "contextual_seq_len")
_UNCOUNTED = -1  # the version of inference tensors, whose changes PyTorch does not count


class Schedule(NamedTuple):
    """The kernels' tile table for one batch, and what it was built from. Made by `build_schedule`."""

    table: Tensor
    seq_offsets: Tensor
    rows: int
    num_targets: Tensor | None
    contextual_seq_len: int | Tensor
    version: int | None  # changes in place to the three above so far; None if it is used where it was built


def _version(*sources: object) -> int:
    version = 0
    for source in sources:
        if isinstance(source, Tensor):
            if source.is_inference():
                return _UNCOUNTED
            version += version_of(source)
    return version


def _is_same(built_from: Any, given: Any) -> bool:
    if not isinstance(built_from, Tensor) or not isinstance(given, Tensor):
        return not isinstance(built_from, Tensor) and not isinstance(given, Tensor) and built_from == given
    # Checkpointing hands a function detached aliases of its inputs.
    return built_from is given or (
        not torch.compiler.is_compiling()
        and built_from.dtype == given.dtype
        and built_from.device == given.device
        and built_from.is_set_to(given)
    )


def fields_of_schedule(schedule: Schedule, arguments: dict[str, Any], rows: int) -> dict[str, Any]:
    """What the schedule adds to a call of these arguments. Nothing if it may be stale unseen: the call builds one."""
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must come from build_schedule, got {type(schedule).__name__}")
    if torch.jit.is_tracing():  # which would record the rows as a constant
        return {}
    if schedule.rows != rows:
        raise ValueError(f"schedule must be built for q's {rows} rows, got one for {schedule.rows}")
    for name in _SOURCES:
        built_from, given = getattr(schedule, name), arguments[name]
        if built_from is not given and not _is_same(built_from, given):
            raise ValueError(f"schedule must be built from this call's {name}, got one built from another")
    if schedule.version is not None:
        if torch.compiler.is_dynamo_compiling() or schedule.version == _UNCOUNTED:
            return {}
        if _version(*[getattr(schedule, name) for name in _SOURCES]) != schedule.version:
            raise ValueError(
                "schedule is stale: seq_offsets, num_targets or contextual_seq_len was changed in place after "
                "build_schedule; build it again"
            )
        if schedule.table.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
            return {}  # a replay may find other offsets
    return {"schedule": schedule.table}


def schedule_for_layers(
    seq_offsets: Tensor, rows: int, num_targets: Tensor | None, contextual_seq_len: int | Tensor
) -> Schedule:
    """A schedule for a caller that changes none of these tensors while it uses it."""
    if type(seq_offsets) is not Tensor or num_targets is not None:
        _checks.check_are_tensors({"seq_offsets": seq_offsets})
        _checks.check_are_tensors({"num_targets": num_targets}, optional=True)
    if torch.jit.is_tracing():
        return Schedule(seq_offsets, seq_offsets, rows, num_targets, contextual_seq_len, None)
    rows = rows if type(rows) is int else _checks.as_integer("rows", rows)
    if isinstance(contextual_seq_len, Tensor):
        context, context_lens = 0, contextual_seq_len
    else:
        context, context_lens = _checks.as_length("contextual_seq_len", contextual_seq_len), None
    table = torch.ops.hstu_ops.build_schedule.default(seq_offsets, rows, num_targets, context, context_lens)
    return Schedule(table, seq_offsets, rows, num_targets, contextual_seq_len, None)


@torch.fx.wrap
def _build_schedule(
    seq_offsets: Tensor, rows: int, num_targets: Tensor | None, contextual_seq_len: int | Tensor
) -> Schedule:
    schedule = schedule_for_layers(seq_offsets, rows, num_targets, contextual_seq_len)
    if torch.compiler.is_dynamo_compiling():
        return schedule
    return schedule._replace(version=_version(*[getattr(schedule, name) for name in _SOURCES]))


def build_schedule(
    seq_offsets: Tensor, rows: int, num_targets: Tensor | None = None, contextual_seq_len: int | Tensor = 0
) -> Schedule:
    """Build the kernels' tile table once, for all the layers that attend over one batch.

    Pass the result to `hstu_mha` as `schedule`, with these same tensors and a q of `rows` rows.
    """
    return _build_schedule(seq_offsets, rows, num_targets, contextual_seq_len)

"""Turn a call's `Score` into the one operand that the kernels take, and collect the tables' gradients afterwards."""

from typing import Any, NamedTuple

from torch import Tensor

from hstu_ops._call import Call, Grads, Score
from hstu_ops._kernels.schedule.table import table_for

from . import position, time
from .dense import Dense, describe_dense
from .dropout import DRAWS, Dropout
from .position import Position, PositionGrad
from .time import Time, TimeGrad


class Terms(NamedTuple):
    """A part that is empty is compiled out. It cannot be None: Triton 3.6 fails to test a tuple that holds one."""

    position: Position | tuple[()] = ()
    time: Time | tuple[()] = ()
    bias: Dense | tuple[()] = ()
    mask: Dense | tuple[()] = ()
    dropout: Dropout | tuple[()] = ()
    position_grad: PositionGrad | tuple[()] = ()
    time_grad: TimeGrad | tuple[()] = ()
    bias_grad: Dense | tuple[()] = ()


def dense_terms(score: Score) -> list[Tensor]:
    return [x for x in (score.attn_bias, score.attn_mask) if x is not None]


def needs_ordered_bias_gradient(call: Call) -> bool:
    """Whether sequences or heads share an `attn_bias`, in a call whose additions to its gradient must not race."""
    bias = call.score.attn_bias if call.score is not None and call.deterministic else None
    return bias is not None and (bias.shape[0] < call.batch.seq_offsets.shape[0] - 1 or bias.shape[1] < call.q.shape[1])


def schedule_for(call: Call) -> Tensor:
    """A schedule built earlier does not know that no sequence may be longer than a dense term."""
    sizes = [x.shape[3] for x in dense_terms(call.score)] if call.score else []
    return table_for(call, min(sizes)) if sizes else table_for(call)


def prepare_terms(call: Call, score: Score, schedule: Tensor, step: int, grads: Grads | None) -> Terms:
    """`grads` is None in the forward pass."""
    parts: dict[str, Any] = {"bias": describe_dense(score.attn_bias), "mask": describe_dense(score.attn_mask)}
    if score.position_bias is not None:
        parts["position"] = position.prepare(score.position_bias, call.q.shape[1])
    if score.time_bias is not None:
        parts["time"] = time.prepare(call, schedule, step, grads is not None)
    if score.dropout_pr > 0:
        assert score.dropout_seed is not None
        parts["dropout"] = Dropout(score.dropout_seed.contiguous(), float(round(score.dropout_pr * DRAWS)))
    if grads is not None:
        parts["bias_grad"] = describe_dense(grads.attn_bias)
        if grads.position_bias is not None:
            parts["position_grad"] = position.new_grad(parts["position"], call.deterministic)
        if grads.time_bias is not None:
            parts["time_grad"] = time.new_grad(call)
    return Terms(**parts)


def collect_gradients(terms: Terms, schedule: Tensor, grads: Grads) -> None:
    heads = grads.dq.shape[1]
    if terms.position_grad and grads.position_bias is not None:
        position.collect(terms.position_grad, heads, schedule, grads.position_bias)
    if terms.time_grad and grads.time_bias is not None:
        time.collect(terms.time_grad, heads, schedule, grads.time_bias)

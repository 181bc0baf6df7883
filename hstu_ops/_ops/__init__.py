"""The torch.library ops: schemas, implementations, fakes, autograd and autocast.

All are opaque to the compiler, and called as `torch.ops.hstu_ops.<name>`. ARGUMENTS stands for the fields of
`Arguments`, by position or by keyword. Exported programs store these schemas, so they only grow at the end.

`mha(ARGUMENTS) -> out`
    Differentiable. It checks its tensors itself, so a compiled or exported program checks them too.

`mha_backward(dout, bias_grads, ARGUMENTS) -> (dq, dk, dv, dposition_bias, dtime_bias, dattn_bias)`
    `bias_grads` is three bools: which of the last three are wanted. The others come back with no elements.

`mha_backward_into(buffer, columns, dout, bias_grads, ARGUMENTS) -> (dposition_bias, dtime_bias, dattn_bias)`
    For q, k and v sliced from one projection. `buffer` is `[rows, width]`, of q's dtype, with a last stride of 1,
    and may be uninitialised. `columns` holds the first columns of dq, dk and dv in it. Every row of those three
    slices is written, and nothing else. torch.compile makes no copy if the buffer is allocated in the same graph
    and its other columns are written first: Inductor turns a later slice assignment into a copy of the whole.

        duvqk = torch.empty_like(uvqk)
        duvqk[:, :v_column] = du
        dposition, dtime, _ = torch.ops.hstu_ops.mha_backward_into(
            duvqk, [q_column, k_column, v_column], dout, [True, True, False],
            max_seq_len, alpha, q, k, v, seq_offsets, num_targets, table, position_bias=position, ...
        )

    `hstu_ops._functional.op_arguments` turns the arguments of `hstu_mha` into ARGUMENTS, as a tuple that
    `Arguments(*...)` names; `schedule_table` and `kernel_name` there convert just a `Schedule` or a kernel.

`build_schedule(seq_offsets, rows, num_targets, contextual_seq_len, context_lens) -> table`
"""

from .arguments import SCHEMA, Arguments
from .autograd import refuse_tangents

__all__ = ["SCHEMA", "Arguments", "refuse_tangents"]

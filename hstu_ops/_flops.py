"""FLOP formulas of the ops, for `torch.utils.flop_counter` and the compiler's choice of what to recompute.

As for PyTorch's own attention, every pair inside a sequence counts, whatever the mask hides.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hstu_ops._ops import Arguments

_COUNTER = "torch.utils.flop_counter"


def _pairs(a: Arguments) -> int:
    """Query-key pairs over all heads. Offsets that hold no values are taken to split the rows evenly."""
    rows, heads, _ = a.q.shape
    sequences = max(a.seq_offsets.shape[0] - 1, 1)
    if type(a.seq_offsets) is not Tensor or a.seq_offsets.is_meta:
        key_rows = a.k.shape[0] if a.page_ids is None else a.page_ids.shape[0] * a.k.shape[1]
        return heads * rows * key_rows // sequences
    lengths = a.seq_offsets.long().diff()
    if a.delta_offsets is not None:
        return heads * int((a.delta_offsets.diff() * lengths).sum())
    return heads * int((lengths * (rows // sequences if a.is_delta else lengths)).sum())


def _forward_flops(*args: Any, out_val: object = None, **keywords: Any) -> int:
    a = Arguments(*args, **keywords)
    return 2 * _pairs(a) * (a.q.shape[2] + a.v.shape[-1])


def _backward_flops(dout: Tensor, bias_grads: object, *args: Any, out_val: object = None, **keywords: Any) -> int:
    """The scores again, dq and dk; the weights' gradient and dv."""
    a = Arguments(*args, **keywords)
    return 2 * _pairs(a) * (3 * a.q.shape[2] + 2 * a.v.shape[2])


def _backward_into_flops(buffer: Tensor, columns: object, *args: Any, **keywords: Any) -> int:
    return _backward_flops(*args, **keywords)


def _register(counter: ModuleType) -> None:
    ops = torch.ops.hstu_ops
    counter.register_flop_formula(ops.mha, get_raw=True)(_forward_flops)
    counter.register_flop_formula(ops.mha_backward, get_raw=True)(_backward_flops)
    counter.register_flop_formula(ops.mha_backward_into, get_raw=True)(_backward_into_flops)


class _RegisterOnImport:
    """An import hook that registers the formulas right after the counter's module has run."""

    _is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _COUNTER or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _COUNTER:
                _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_flop_formulas() -> None:
    """The counter's module imports Triton, so this waits until someone else imports it."""
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())

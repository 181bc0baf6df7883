"""Turns other projects' state dicts into ours, and refuses one that does not fit before any weight changes."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hstu_ops._kernels.rowwise.operands import gated_parts
from hstu_ops._private_apis.pytorch import is_loading_strictly
from hstu_ops.modules import _state
from hstu_ops.modules._config import HSTUConfig

_RECORD = "attention._extra_state"
_TABLES = ("attention.position_bias", "attention.time_bias")
# A layer of a stack, of a list, or alone.
_LAYER_KEY = re.compile(r"((?:(?:_stu_layers\.|_attention_layers\.|layers\.)?(\d+)\.)?)(.*)", re.DOTALL)
_Size = tuple[int, tuple[str, ...]]  # of one dimension, and the fields that set it


class _MisfitError(ValueError, RuntimeError):
    """A ValueError, as for a record of another config, and a RuntimeError, as from `load_state_dict`."""


def _refused(misfits: list[str]) -> _MisfitError:
    return _MisfitError("\n\t".join(["the state dict does not fit the config, so it was not loaded:", *misfits]))


class _Source(NamedTuple):
    """Which of our parameters a tensor holds, and how."""

    name: str
    is_transposed: bool = False
    is_by_head: bool = False  # u, v, q and k of the first head, then of the second
    lacks_heads: bool = False  # a table without our first dimension


class _Format(NamedTuple):
    title: str
    marker: str  # a key that no other format has
    sources: Mapping[str, _Source]
    # The values that each field may have. Weights of the same shapes would compute something else with others.
    fixed: Callable[[HSTUConfig], dict[str, tuple[Any, ...]]]
    ignored: tuple[str, ...] = ()


def _fixed_by_stu(config: HSTUConfig) -> dict[str, tuple[Any, ...]]:
    return {"silu_on": ("u",), "gating": ("concat",), "norm_eps": (1e-6,), "residual": (True,)}


def _fixed_by_paper(config: HSTUConfig) -> dict[str, tuple[Any, ...]]:
    fixed: dict[str, tuple[Any, ...]] = {"silu_on": ("uvqk", "none"), "gating": ("product", "concat_normed")}
    fixed |= {"attn_alpha": (1.0,), "use_group_norm": (False,), "residual": (True,)}
    # It divides by the length that it pads to, which its position table shows.
    return fixed | ({"max_seq_len": (config.position_bias_len,)} if config.position_bias_len else {})


def _fixed_by_nvidia(config: HSTUConfig) -> dict[str, tuple[Any, ...]]:
    fixed: dict[str, tuple[Any, ...]] = {"silu_on": ("uvqk",), "gating": ("product",), "use_group_norm": (False,)}
    return fixed | {"attention_dim": (config.hidden_dim,), "attn_alpha": (config.hidden_dim**-0.5,)}


_STU = _Format(
    "an STULayer",
    "_uvqk_weight",
    {
        "_input_norm_weight": _Source("projection.norm_weight"),
        "_input_norm_bias": _Source("projection.norm_bias"),
        "_uvqk_weight": _Source("projection.weight"),
        "_uvqk_beta": _Source("projection.bias"),
        "_output_norm_weight": _Source("output.norm_weight"),
        "_output_norm_bias": _Source("output.norm_bias"),
        "_output_weight": _Source("output.weight"),
    },
    _fixed_by_stu,
)
_PAPER = _Format(
    "the paper's layer",
    "_uvqk",
    {
        "_uvqk": _Source("projection.weight"),
        "_o.weight": _Source("output.weight", is_transposed=True),
        "_o.bias": _Source("output.bias"),
        "_rel_attn_bias._pos_w": _Source("attention.position_bias", lacks_heads=True),
        "_rel_attn_bias._w": _Source("attention.position_bias", lacks_heads=True),
        "_rel_attn_bias._ts_w": _Source("attention.time_bias", lacks_heads=True),
    },
    _fixed_by_paper,
)
_NVIDIA_INPUT_NORM = {
    "_input_layernorm_weight": _Source("projection.norm_weight"),
    "_input_layernorm_bias": _Source("projection.norm_bias"),
}
_NVIDIA_FUSED = _Format(
    "recsys-examples' fused layer",
    "_linear_uvqk_weight",
    {
        **_NVIDIA_INPUT_NORM,
        "_linear_uvqk_weight": _Source("projection.weight"),
        "_linear_uvqk_bias": _Source("projection.bias"),
        "_output_layernorm_weight": _Source("output.norm_weight"),
        "_output_layernorm_bias": _Source("output.norm_bias"),
        "_linear_proj_weight": _Source("output.weight"),
    },
    _fixed_by_nvidia,
)
_NVIDIA_NATIVE = _Format(
    "recsys-examples' native layer",
    "_linear_uvqk.weight",
    {
        **_NVIDIA_INPUT_NORM,
        "_linear_uvqk.weight": _Source("projection.weight", is_transposed=True, is_by_head=True),
        "_linear_uvqk.bias": _Source("projection.bias", is_by_head=True),
        "_output_ln_dropout_mul.weight": _Source("output.norm_weight"),
        "_output_ln_dropout_mul.bias": _Source("output.norm_bias"),
        "_linear_proj.weight": _Source("output.weight", is_transposed=True),
    },
    _fixed_by_nvidia,
    ignored=("_linear_uvqk._extra_state", "_linear_proj._extra_state"),  # Transformer Engine's fp8 scales
)
_FORMATS = (_STU, _PAPER, _NVIDIA_FUSED, _NVIDIA_NATIVE)
_SWITCH_OF = {
    "projection.norm_weight": "input_norm_affine",
    "projection.norm_bias": "input_norm_affine",
    "projection.weight": None,
    "projection.bias": "uvqk_bias",
    "output.norm_weight": "output_norm_affine",
    "output.norm_bias": "output_norm_affine",
    "output.weight": None,
    "output.bias": "output_bias",
    "attention.position_bias": "position_bias_len",
    "attention.time_bias": "time_bias_buckets",
}
_OURS = _Format("our layer", _RECORD, {name: _Source(name) for name in _SWITCH_OF}, lambda config: {}, (_RECORD,))


class _Saved(NamedTuple):
    """One layer of a state dict."""

    format: _Format
    prefix: str
    values: dict[str, Any]  # by the rest of the key


def _shapes(config: HSTUConfig) -> dict[str, list[_Size]]:
    """Of the parameters that a layer of this config has."""
    heads, u_width = config.num_heads, config.num_heads * config.hidden_dim
    width: _Size = config.embedding_dim, ("embedding_dim",)
    uvqk: _Size = 2 * (u_width + heads * config.attention_dim), ("num_heads", "hidden_dim", "attention_dim")
    norm: _Size = heads if config.use_group_norm else u_width, ("use_group_norm", "num_heads", "hidden_dim")
    gated: _Size = gated_parts(config.gating) * u_width, ("gating", "num_heads", "hidden_dim")
    tables: _Size = heads if config.bias_per_head else 1, ("bias_per_head", "num_heads")
    shapes: dict[str, list[_Size]] = {
        "projection.norm_weight": [width],
        "projection.norm_bias": [width],
        "projection.weight": [width, uvqk],
        "projection.bias": [uvqk],
        "output.norm_weight": [norm],
        "output.norm_bias": [norm],
        "output.weight": [gated, width],
        "output.bias": [width],
        "attention.position_bias": [tables, (2 * config.position_bias_len - 1, ("position_bias_len",))],
        "attention.time_bias": [tables, (config.time_bias_buckets, ("time_bias_buckets",))],
    }
    return {name: shapes[name] for name, switch in _SWITCH_OF.items() if switch is None or getattr(config, switch)}


def _find_layers(state: Mapping[str, Any], prefix: str) -> dict[int, _Saved]:
    """Those of other projects, by index."""
    groups: dict[tuple[int, str], dict[str, Any]] = {}
    for key, value in state.items():
        if key.startswith(prefix) and (match := _LAYER_KEY.fullmatch(key[len(prefix) :])):
            groups.setdefault((int(match[2] or 0), prefix + match[1]), {})[match[3]] = value
    found: dict[int, _Saved] = {}
    for (index, start), values in groups.items():
        marked = [each for each in _FORMATS if each.marker in values]
        if formats := marked or [each for each in _FORMATS if values.keys() & each.sources]:
            found.setdefault(index, _Saved(formats[0], start, values))
    return found


def _values_of(config: HSTUConfig, *fields: str) -> str:
    return ", ".join(f"{field}={getattr(config, field)!r}" for field in fields)


def _cause(name: str, config: HSTUConfig) -> str:
    """Why a layer has this parameter, or lacks it."""
    return f"the config has {_values_of(config, switch)}" if (switch := _SWITCH_OF[name]) else "every layer has it"


def _misfits(saved: _Saved, config: HSTUConfig, strict: bool) -> Iterator[str]:
    """All that keeps one layer from loading. Without `strict`, parameters may be left as they are, or left out."""
    form, shapes = saved.format, _shapes(config)
    if form is _NVIDIA_NATIVE and "_output_layernorm_weight" in saved.values:
        yield (
            f"{saved.prefix}{form.marker} is of recsys-examples' debug layer or its inference layer, which order its "
            "rows differently under the same keys: load the checkpoint of the fused or the native layer"
        )
        return
    if form is _OURS and _RECORD in saved.values:
        try:
            _state.check_record(saved.values[_RECORD], config)
        except ValueError as error:
            yield f"{saved.prefix}{_RECORD}: {error}"
            return
    given = {key: form.sources[key] for key in saved.values if key in form.sources}
    for key, source in given.items():
        if source.name in shapes:
            yield from _size_mismatch(saved.prefix + key, saved.values[key], source, shapes[source.name], config)
        elif strict or (form is not _OURS and source.name not in _TABLES):
            yield f"Unexpected key {saved.prefix}{key}: {_cause(source.name, config)}"
    # Wrappers, pruning and parametrizations rename our keys, and then PyTorch must judge what is missing.
    if strict and (form is not _OURS or saved.values.keys() <= {*given, _RECORD}):
        keys = {source.name: key for key, source in reversed(list(form.sources.items()))}
        for name in (name for name in shapes if name not in {source.name for source in given.values()}):
            yield f"Missing key {saved.prefix}{keys.get(name, name)}: {_cause(name, config)}"
    for field, allowed in form.fixed(config).items():
        value = config.alpha if field == "attn_alpha" else getattr(config, field)
        if not any(value == each or (type(each) is float and abs(value - each) <= 1e-6 * each) for each in allowed):
            yield (
                f"{saved.prefix}{form.marker} is of {form.title}, which has {field}={' or '.join(map(repr, allowed))}, "
                f"but the config has {_values_of(config, field)}"
            )


def _size_mismatch(key: str, value: Any, source: _Source, sizes: list[_Size], config: HSTUConfig) -> Iterator[str]:
    if not torch.overrides.is_tensor_like(value):
        yield f"{key} must be a tensor, got {type(value).__name__}"
        return
    shape = [1] * source.lacks_heads + list(value.shape)
    sizes = sizes[::-1] if source.is_transposed else sizes
    if shape != (needed := [size for size, _ in sizes]):
        wrong = [fields for index, (size, fields) in enumerate(sizes) if shape[index : index + 1] != [size]]
        fields = dict.fromkeys(field for each in wrong or [each for _, each in sizes] for field in each)
        name = key if key.endswith(source.name) else f"{key} ({source.name})"
        yield f"size mismatch for {name}: it is {shape}, but with {_values_of(config, *fields)} it must be {needed}"


def _converted(tensor: Tensor, source: _Source, config: HSTUConfig) -> Tensor:
    if source == _Source(source.name):
        return tensor
    tensor = tensor.detach().T if source.is_transposed else tensor.detach()
    if source.is_by_head:
        tensor = tensor.unflatten(-1, (config.num_heads, 4, -1)).transpose(-3, -2).flatten(-3)
    return (tensor[None] if source.lacks_heads else tensor).contiguous()


def _own_layers(state: Mapping[str, Any], layers: Iterable[str], needs_record: bool) -> dict[int, _Saved]:
    found = {}
    for index, start in enumerate(layers):
        values = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
        if values and (not needs_record or isinstance(values.get(_RECORD), Tensor)):
            found[index] = _Saved(_OURS, start, values)
    return found


def _refusal(
    module: nn.Module, state: Mapping[str, Any], prefix: str, layers: Mapping[str, Any], foreign: dict[int, _Saved]
) -> list[str]:
    """The misfits of the first layer that has any, or else those of the whole."""
    # `set_model_state_dict` adds the module's own tensors to those given, but not their records.
    strict, saved = is_loading_strictly(), _own_layers(state, layers, needs_record=bool(foreign)) | foreign
    count = f"the module has num_layers={len(layers)}"
    for index, (start, layer) in enumerate(layers.items()):
        if (config := _config_of(layer)) is None:
            continue
        if index in saved and (misfits := list(_misfits(saved[index], config, strict))):
            return misfits
        if strict and saved and index not in saved:
            return [f"Missing key {start}projection.weight: {count}"]
    if not strict:
        return []
    beyond = (f"{prefix}layers.{len(layers)}.", *(each.prefix for index, each in saved.items() if index >= len(layers)))
    if extra := [key for key in state if key.startswith(beyond)]:
        return [f"Unexpected key {extra[0]}: {count}"]
    if not foreign:
        return []
    taken = {each.prefix + key for each in foreign.values() for key in (*each.format.sources, *each.format.ignored)}
    names = {key: key.removeprefix(prefix).partition(".")[0] for key in state if key.startswith(prefix)}
    strays = [key for key, name in names.items() if key not in taken and not hasattr(module, name)]
    return [f"Unexpected key {key}: no field of the config gives it a place" for key in strays]


def _config_of(layer: nn.Module) -> HSTUConfig | None:
    """None for a module of the user's, in a layer's place."""
    config = getattr(layer, "config", None)
    return config if isinstance(config, HSTUConfig) else None


def _sharded_parameters(layer: Any) -> dict[str, Any]:
    """Its DTensors, under FSDP2."""
    parameters = {name: value for name, value in layer.named_parameters() if hasattr(value, "placements")}
    return {name: value for key, value in parameters.items() for name in _SWITCH_OF if key.endswith(name)}


def _on_first_rank(flag: bool, parameter: Any) -> bool:
    """The first rank's flag, among the ranks that share the DTensor `parameter`. Each of them must call this."""
    from torch.distributed.tensor import distribute_tensor

    return bool(distribute_tensor(torch.tensor([int(flag)]), parameter.device_mesh).to_local().item())


def _scatter(whole: Tensor | None, parameter: Any) -> Tensor | None:
    """The first rank's tensor, if it has one, sharded like the DTensor `parameter`. Every rank must call this."""
    from torch.distributed.tensor import distribute_tensor

    if not _on_first_rank(whole is not None and not hasattr(whole, "placements"), parameter):
        return whole
    source = torch.empty(parameter.shape) if whole is None else whole.detach()
    return distribute_tensor(source.to(parameter.dtype), parameter.device_mesh, parameter.placements)


def prepare_state(module: nn.Module, state: dict[str, Any], prefix: str, layers: Mapping[str, nn.Module]) -> None:
    """Give the layers under `prefix` our keys, in place, or raise. `layers` has each layer by its own keys' prefix.

    It raises because DistributedModelParallel throws away the errors that `load_state_dict` merely collects.
    """
    # `set_model_state_dict` shards, and sends to the other ranks, only the tensors whose keys it knows.
    sharded = {
        start: {} if isinstance(state.get(start + _RECORD), Tensor) else _sharded_parameters(layer)
        for start, layer in layers.items()
    }
    foreign = _find_layers(state, prefix)
    misfits = _refusal(module, state, prefix, layers, foreign)
    witness = next((each for parameters in sharded.values() for each in parameters.values()), None)
    if witness is not None and _on_first_rank(bool(misfits), witness) and not misfits:
        misfits = ["the first rank's error says why"]
    if misfits:
        raise _refused(misfits)

    for index, (start, layer) in enumerate(layers.items()):
        if (config := _config_of(layer)) is None:
            continue
        tensors = _take(state, foreign[index], config) if index in foreign else {}
        for name, parameter in sharded[start].items():
            if (shard := _scatter(tensors.get(name), parameter)) is not None:
                tensors[name] = shard
        if tensors:
            state.update({start + name: tensor for name, tensor in tensors.items()})
            state[start + _RECORD] = _state.make_record(config)  # other projects record nothing to check


def _take(state: dict[str, Any], saved: _Saved, config: HSTUConfig) -> dict[str, Tensor]:
    """Remove a layer's tensors from the state, and return them as ours."""
    for key in saved.format.ignored:
        state.pop(saved.prefix + key, None)
    names = _shapes(config)
    return {
        source.name: _converted(state.pop(saved.prefix + key), source, config)
        for key, source in saved.format.sources.items()
        if key in saved.values and source.name in names
    }


def check_stu_state(
    state: Mapping[str, Any], prefix: str, configs: Mapping[str, HSTUConfig], stu_list: Iterable[nn.Module]
) -> None:
    """The same refusal for `compat`, whose keys stay. `configs` has each `STULayer`'s by its keys' prefix."""
    strict, stacked = is_loading_strictly(), list(stu_list)
    for start, config in configs.items():
        values = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
        # Wrappers and pruning rename the keys, and then PyTorch must judge what is missing.
        is_plain = bool(values) and values.keys() <= _STU.sources.keys()
        if misfits := list(_misfits(_Saved(_STU, start, values), config, strict and is_plain)):
            raise _refused(misfits)
    if not strict or not stacked:
        return
    start, count = f"{prefix}_stu_layers.", f"stu_list has {len(stacked)} layers"
    keys = {key.removeprefix(start).partition(".")[0]: key for key in state if key.startswith(start)}
    for index, module in enumerate(stacked):
        if keys.pop(str(index), None) is None and any(True for _ in module.parameters()):
            raise _refused([f"Missing key {start}{index}.{_STU.marker}: {count}"])
    if keys:
        raise _refused([f"Unexpected key {key}: {count}" for key in keys.values()])

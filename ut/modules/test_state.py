"""Configs and state dicts: ours, and those of generative-recommenders."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from hstu_ops import HSTUConfig, HSTUStack
from ut.support.backends import DEVICE
from ut.support.layer_reference import LAYER_KERNELS, SMALL, assert_close, make_batch, make_stack
from ut.support.paths import FIXTURES, ROOT

CONFIGS = ROOT / "configs"
SHAPE = "embedding_dim = 20\nnum_heads = 2\nhidden_dim = 6\nattention_dim = 8\nmax_seq_len = 4\n"


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_an_stu_stack_loads_and_gives_its_outputs(kernel, name):
    """The fixture holds random weights and what STUStack, at commit db1bf8f on its PyTorch kernels, made of them."""
    case = torch.load(FIXTURES / "stu_stack.pt", map_location=DEVICE)[name]
    model = torch.nn.ModuleDict({"encoder": HSTUStack(HSTUConfig(**case["config"]), kernel=kernel, device=DEVICE)})
    state = {f"encoder.{key}": value for key, value in case["state"].items()}
    model.load_state_dict(state)
    assert all("_stu_layers" in key for key in state)  # the caller's dict is left alone
    y = model.eval().encoder(case["x"], case["num_targets"], seq_offsets=case["seq_offsets"])
    assert_close({"y": y.detach()}, {"y": case["y"]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 1}, r"Unexpected key.*_stu_layers\.1\."),
        ({"num_layers": 3}, r"Missing key.*layers\.2\."),
        ({"use_group_norm": True}, "size mismatch.*output.norm_weight"),
    ],
)
def test_an_stu_stack_of_another_shape_is_refused(changes, message):
    case = torch.load(FIXTURES / "stu_stack.pt")["layer_norm"]
    with pytest.raises(RuntimeError, match=message):
        HSTUStack(HSTUConfig(**case["config"] | changes)).load_state_dict(case["state"])


def test_set_model_state_dict_takes_a_state_without_our_record():
    case, options = torch.load(FIXTURES / "stu_stack.pt")["layer_norm"], StateDictOptions(full_state_dict=True)
    first, second = (HSTUStack(HSTUConfig(**case["config"])).eval() for _ in range(2))
    set_model_state_dict(first, case["state"], options=options)
    set_model_state_dict(second, dict(first.named_parameters()), options=options)
    for stack in first, second:
        y = stack(case["x"], case["num_targets"], seq_offsets=case["seq_offsets"])
        assert_close({"y": y.detach()}, {"y": case["y"]})
    with pytest.raises(ValueError, match="saved with max_seq_len"):
        other = HSTUStack(dataclasses.replace(first.config, max_seq_len=999))
        set_model_state_dict(other, first.state_dict(), options=options)


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
def test_a_config_at_its_limits_runs_and_is_saved(kernel):
    limits = {"max_seq_len": 2**63 - 1, "attn_alpha": -9.2e9, "max_attn_len": 10**30, "contextual_seq_len": 10**30}
    stack = make_stack(kernel=kernel, output_dropout_ratio=1 - 1e-9, **limits)
    stack.load_state_dict(stack.state_dict())
    assert stack(**make_batch([5])).isfinite().all()


def test_a_version_1_state_dict_still_loads():
    """Never write this fixture again: a new format gets a new file."""
    saved = torch.load(FIXTURES / "stack_v1.pt")
    stack = HSTUStack(HSTUConfig(10, 2, 4, 6, 16, num_layers=2, position_bias_len=4, time_bias_buckets=8)).eval()
    stack.load_state_dict(saved["state"])
    assert_close({"y": stack(**saved["inputs"]).detach()}, {"y": saved["y"]})
    torch.testing.assert_close(stack.state_dict(), saved["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_seq_len": 5}, "saved with max_seq_len=4, but this module has max_seq_len=5"),
        ({"num_heads": 1, "hidden_dim": 12, "attention_dim": 16}, "saved with num_heads=2, hidden_dim=6"),
        ({"attn_alpha": 1.0}, r"saved with attn_alpha=0\.3535"),
    ],
)
def test_weights_that_would_mean_something_else_are_refused_untouched(changes, message):
    state, stack = HSTUStack(SMALL).state_dict(), HSTUStack(dataclasses.replace(SMALL, **changes))
    weight = stack.layers[0].output.weight
    before = weight.clone()
    with pytest.raises(ValueError, match=message):
        stack.load_state_dict(state, strict=False)
    assert torch.equal(weight, before)
    stack.load_state_dict({key: value for key, value in state.items() if "_extra_state" not in key}, strict=False)
    assert torch.equal(weight, state["layers.0.output.weight"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda record: record + 1, "format version 2"), (torch.Tensor.half, "uncast"), (lambda r: r[:3], "6 values")],
)
def test_an_unreadable_record_is_named(damage, message):
    stack, key = HSTUStack(SMALL), "layers.0.attention._extra_state"
    state = stack.state_dict()
    with pytest.raises(ValueError, match=message):
        stack.load_state_dict(state | {key: damage(state[key])})


def test_another_mask_and_dtype_may_load():
    saved = HSTUStack(SMALL, dtype=torch.bfloat16)
    stack = HSTUStack(dataclasses.replace(SMALL, max_attn_len=2, output_dropout_ratio=0.1), device="meta")
    stack.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(stack.layers[0].projection.weight, saved.layers[0].projection.weight)


@pytest.mark.parametrize(("name", "width", "layers"), [("ml-1m", 50, 2), ("ml-20m", 256, 4), ("dlrm-v3", 512, 5)])
def test_the_shipped_configs(name, width, layers):
    config = HSTUConfig.from_toml(CONFIGS / f"{name}.toml")
    assert (config.embedding_dim, config.num_heads * config.hidden_dim, config.num_layers) == (width, width, layers)


def test_a_config_saved_on_windows(tmp_path):
    path = tmp_path / "model.toml"
    path.write_text(SHAPE + "output_dropout_ratio = 0\n", encoding="utf-8-sig", newline="\r\n")
    assert HSTUConfig.from_toml(path) == SMALL


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SHAPE + "num_layer = 2", r"unknown keys \['num_layer'\]"),
        ("[model]\n" + SHAPE, r"unknown keys \['model'\].* at the top level"),
        ("embedding_dim = 20", r"missing keys \['num_heads'"),
        (SHAPE + "num_layers = 0", "num_layers must be at least 1, got 0"),
        (SHAPE + "max_attn_len = -1", "max_attn_len must be at least 0"),
        (SHAPE + "num_layers = 2.5", "num_layers must be an integer, got 2.5"),
        (SHAPE + 'causal = "false"', "causal must be true or false"),
        (SHAPE + 'attn_alpha = "0.1"', "attn_alpha must be a number"),
        (SHAPE + "attn_alpha = nan", "attn_alpha must be finite"),
        (SHAPE + "attn_alpha = -1e12", r"attn_alpha must be finite and within \+-9.2e\+09"),
        pytest.param(SHAPE + f"attn_alpha = {10**400}", "attn_alpha must be finite", id="huge_integer"),
        (SHAPE.replace("= 4", f"= {2**63}"), "max_seq_len must be at most"),
        (SHAPE + f"position_bias_len = {2**62}", "position_bias_len must be at most"),
        (SHAPE + "output_dropout_ratio = 1", r"output_dropout_ratio must be in \[0, 1\)"),
        (SHAPE + "num_layers: 2", ".*line 6"),
    ],
)
def test_a_mistake_in_a_config_is_named(tmp_path, text, message):
    path = tmp_path / "model.toml"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"model.toml: {message}"):
        HSTUConfig.from_toml(path)


def test_a_config_is_frozen_and_holds_python_numbers():
    config = dataclasses.replace(SMALL, max_seq_len=np.int64(4), attn_alpha=np.float32(0.5))
    assert (type(config.max_seq_len), type(config.attn_alpha)) == (int, float)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.max_seq_len = 5

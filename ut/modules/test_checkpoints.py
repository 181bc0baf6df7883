"""Other projects' state dicts give their outputs and gradients, and one that does not fit changes nothing."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.nn.utils import parametrizations, prune

from hstu_ops import HSTUConfig, HSTULayer, HSTUStack
from ut.support.backends import DEVICE
from ut.support.layer_reference import LAYER_KERNELS, assert_close, make_stack
from ut.support.paths import ROOT
from ut.support.published import load_case

MODELS = ["paper", "stu", "nvidia_native"]
VARIANTS = ["paper_concat_ua", "stu_masked", "torcheasyrec", "torcheasyrec_sla", "nvidia_fused", "nvidia_native_bare"]


def stack_for(case, kernel="pytorch", **changes):
    return HSTUStack(HSTUConfig(**case["config"] | changes), kernel=kernel, device=DEVICE).eval()


def without_container(state):
    return {key.partition(".")[2]: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("name", "kernel"),
    [(name, kernel) for name in MODELS for kernel in LAYER_KERNELS] + [(name, "pytorch") for name in VARIANTS],
)
def test_it_gives_the_outputs_and_gradients_of_the_models_own_code(name, kernel):
    case = load_case(name)
    stack, grads, given = stack_for(case, kernel), stack_for(case), copy.deepcopy(case["state"])
    stack.load_state_dict(given)
    torch.testing.assert_close(given, case["state"], rtol=0, atol=0)
    y = stack(**case["inputs"])
    y.backward(case["dy"])
    grads.load_state_dict(case["grads"])  # which lays them out as our parameters
    results = {"y": y.detach(), "dx": case["inputs"]["x"].grad} | {k: v.grad for k, v in stack.named_parameters()}
    assert_close(results, {"y": case["y"], "dx": case["dx"]} | {k: v.detach() for k, v in grads.named_parameters()})


@pytest.mark.parametrize("name", MODELS)
def test_a_stack_a_list_and_a_single_layer_load_alike(name):
    case = load_case(name)
    whole, listed = stack_for(case), without_container(case["state"])
    whole.load_state_dict(case["state"])
    first = without_container({key: value for key, value in listed.items() if key.startswith("0.")})
    layers = nn.ModuleList(HSTULayer(whole.config, device=DEVICE) for _ in range(2))
    for module, state, expected in [
        (stack_for(case), listed, whole),
        (layers, listed, whole.layers),
        (HSTULayer(whole.config, device=DEVICE), first, whole.layers[0]),
        (stack_for(case, num_layers=1), first, nn.ModuleDict({"layers": whole.layers[:1]})),
    ]:
        module.load_state_dict(state)
        torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)

    assigned, distributed, layer = HSTUStack(whole.config, device="meta"), stack_for(case), layers[1]
    assigned.load_state_dict(case["state"], assign=True)
    set_model_state_dict(distributed, case["state"], options=StateDictOptions(full_state_dict=True))
    set_model_state_dict(layer, first, options=StateDictOptions(full_state_dict=True))
    for module, expected in (assigned, whole), (distributed, whole), (layer, whole.layers[0]):
        torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0, check_stride=True)


def assert_refused_untouched(stack, state, message, **options):
    model = nn.ModuleDict({"encoder": stack})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message) as refusal:
        model.load_state_dict({f"encoder.{key}": value for key, value in state.items()}, **options)
    assert isinstance(refusal.value, RuntimeError)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("paper", {"embedding_dim": 16}, "_uvqk"),
        ("paper", {"attention_dim": 4}, "_uvqk"),
        ("paper", {"position_bias_len": 9}, "_rel_attn_bias._pos_w"),
        ("paper", {"time_bias_buckets": 128}, "_rel_attn_bias._ts_w"),
        ("paper", {"bias_per_head": True}, "_rel_attn_bias._ts_w"),
        ("paper", {"output_bias": False}, "_o.bias"),
        ("paper", {"gating": "concat_normed"}, "_o.weight"),
        ("paper", {"max_seq_len": 14}, "_uvqk"),
        ("paper", {"attn_alpha": None}, "_uvqk"),
        ("paper", {"silu_on": "u"}, "_uvqk"),
        ("paper", {"use_group_norm": True}, "_uvqk"),
        ("paper_concat_ua", {"gating": "concat"}, "_uvqk"),
        ("stu", {"use_group_norm": True}, "_output_norm_weight"),
        ("stu", {"uvqk_bias": False}, "_uvqk_beta"),
        ("stu", {"input_norm_affine": False}, "_input_norm_weight"),
        ("stu", {"norm_eps": 1e-5}, "_uvqk_weight"),
        ("stu", {"residual": False}, "_uvqk_weight"),
        ("nvidia_fused", {"silu_on": "u"}, "_linear_uvqk_weight"),
        ("nvidia_fused", {"attn_alpha": 1.0}, "_linear_uvqk_weight"),
        ("nvidia_native", {"num_heads": 3}, "_linear_uvqk.weight"),
    ],
)
def test_a_misfit_is_refused_by_key_and_field(name, changes, key, strict):
    case, ((field, value),) = load_case(name), changes.items()
    message = rf"encoder\._\w+_layers\.0\.{key}\b.* {field}={value!r}"
    assert_refused_untouched(stack_for(case, **changes), case["state"], message, strict=strict)


@pytest.mark.parametrize("as_ours", [False, True])
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("stu", {"num_layers": 1}, r"Unexpected key .*layers\.1\..*num_layers=1"),
        ("stu", {"num_layers": 3}, r"Missing key .*layers\.2\..*num_layers=3"),
        ("stu", {"time_bias_buckets": 8}, r"Missing key .*0\.attention\.time_bias.*time_bias_buckets=8"),
        ("paper", {"time_bias_buckets": 0}, r"Unexpected key .*(_ts_w|time_bias).*time_bias_buckets=0"),
    ],
)
def test_other_layers_and_tables_load_only_without_strict(name, changes, message, as_ours):
    case = load_case(name)
    whole, stack = stack_for(case), stack_for(case, **changes)
    whole.load_state_dict(case["state"])
    state = whole.state_dict() if as_ours else case["state"]
    assert_refused_untouched(stack, state, message)
    assert any(stack.load_state_dict(state, strict=False))
    assert torch.equal(stack.layers[0].output.weight, whole.layers[0].output.weight)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("paper", "_attention_layers.1._o.bias", None, r"Missing key .*1\._o\.bias.*output_bias=True"),
        ("paper", "_attention_layers.1._o.bias", 3, r"1\._o\.bias must be a tensor"),
        ("paper", "_attention_layers.1._o.weight", torch.ones(12), r"size mismatch for .*1\._o\.weight.*gating="),
        ("paper", "_attention_layers.1._gate", torch.ones(1), r"Unexpected key .*1\._gate"),
        ("nvidia_native", "_attention_layers.1._output_layernorm_weight", torch.ones(16), "debug layer or its infer"),
    ],
)
def test_a_fault_in_the_last_layer_leaves_the_first_alone(name, key, value, message):
    case = load_case(name)
    state = {key: value for key, value in (case["state"] | {key: value}).items() if value is not None}
    assert_refused_untouched(stack_for(case), state, message)


def test_so_does_one_in_our_own_state():
    stack, state = make_stack(num_layers=2), HSTUStack(make_stack(num_layers=2).config).state_dict()
    record, weight = "layers.1.attention._extra_state", "layers.1.output.weight"
    assert_refused_untouched(stack, state | {weight: state[weight][:, :5]}, rf"{weight}.*embedding_dim=20")
    other = make_stack(num_layers=2, max_seq_len=9).state_dict()[record]
    assert_refused_untouched(stack, state | {record: other}, rf"{record}.*max_seq_len=9")


def test_changed_layers_still_load_their_own_state():
    def changed():
        stack = HSTUStack(make_stack(num_layers=5, position_bias_len=3).config)
        prune.random_unstructured(stack.layers[0].attention, "position_bias", 0.5)
        parametrizations.weight_norm(stack.layers[1].output)
        stack.layers[2] = checkpoint_wrapper(stack.layers[2])
        stack.layers[3] = nn.Identity()
        stack.layers[4] = HSTULayer(dataclasses.replace(stack.config, hidden_dim=3))
        return stack

    saved, stack = changed().state_dict(), changed()
    stack.load_state_dict(saved)
    torch.testing.assert_close(stack.state_dict(), saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "width", "heads", "dim", "layers", "dropout", "length"),
    [
        ("ml-1m", 50, 1, 50, 2, 0.2, 211),
        ("ml-1m-large", 50, 2, 25, 8, 0.2, 211),
        ("ml-20m", 256, 4, 64, 4, 0.2, 211),
        ("ml-20m-large", 256, 8, 32, 16, 0.2, 211),
        ("books", 64, 4, 16, 4, 0.5, 61),
        ("books-large", 64, 8, 8, 16, 0.5, 61),
    ],
)
def test_the_papers_configs_are_its_layer_at_its_sizes(name, width, heads, dim, layers, dropout, length):
    sizes = {"embedding_dim": width, "num_heads": heads, "hidden_dim": dim, "attention_dim": dim, "num_layers": layers}
    sizes |= {"output_dropout_ratio": dropout, "max_seq_len": length, "position_bias_len": length}
    config = HSTUConfig.from_toml(ROOT / "configs" / "paper" / f"{name}.toml")
    assert config == HSTUConfig(**load_case("paper")["config"] | sizes)

"""The switches of the published models, and a divisor for each call."""

import dataclasses

import pytest
import torch

from hstu_ops import HSTULayer, PagedKVCache
from ut.support.backends import DEVICE
from ut.support.layer_reference import LAYER_KERNELS, SMALL, assert_close, expect, make_batch, make_stack, run, serve

pytestmark = pytest.mark.filterwarnings("error:hstu_ops")
NO_AFFINE = {"input_norm_affine": False, "output_norm_affine": False}
PAPER = {"silu_on": "uvqk", "gating": "product", "uvqk_bias": False, "output_bias": True, **NO_AFFINE}
VARIANTS = {
    "paper": PAPER,
    "recsys-examples": {"silu_on": "uvqk", "gating": "product", "norm_eps": 0.1, "residual": False},
    "concat_ua": {"silu_on": "none", "gating": "concat_normed", "use_group_norm": True, "output_bias": True},
    "bare": {"uvqk_bias": False, "use_group_norm": True, "residual": False, **NO_AFFINE},
}
SWITCHES = [*PAPER.items(), ("silu_on", "none"), ("gating", "concat_normed"), ("norm_eps", 0.1), ("residual", False)]


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_matches_the_specification_and_serves(variant, kernel):
    stack, batch = make_stack(kernel=kernel, recompute=variant != "paper", **VARIANTS[variant]), make_batch()
    assert_close(run(stack, batch), expect(stack, batch))
    assert_close(*serve(stack))


@pytest.mark.parametrize(("name", "value"), SWITCHES)
def test_a_switch_alone_trains_serves_and_is_recorded(name, value):
    stack, batch = make_stack(kernel="pytorch", num_layers=2, **{name: value}), make_batch()
    assert_close(run(stack, batch), expect(stack, batch))
    assert_close(*serve(stack))
    default = make_stack(num_layers=2)
    make_stack(stack.config).load_state_dict(stack.state_dict())
    for saved, loading in (stack, default), (default, stack):
        with pytest.raises(ValueError, match=f"saved with {name}={getattr(saved.config, name)!r}, but"):
            loading.load_state_dict(saved.state_dict())


def test_absent_parameters_do_not_exist():
    layer = HSTULayer(dataclasses.replace(SMALL, **PAPER))
    shapes = {name: tuple(each.shape) for name, each in layer.named_parameters()}
    assert shapes == {"projection.weight": (20, 56), "output.weight": (12, 20), "output.bias": (20,)}


@pytest.mark.parametrize("change", [{"silu_on": "v"}, {"gating": 1}, {"norm_eps": 0}, {"norm_eps": float("nan")}])
def test_a_bad_switch_is_named(change):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(change))} must be"):
        dataclasses.replace(SMALL, **change)


def divisors(rows):
    scales = torch.linspace(0.05, 0.4, rows, device=DEVICE)
    return {"divisor": {"max_seq_len": 11}, "scale": {"attn_scale": scales[2]}, "rows": {"attn_scale": scales}}


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
@pytest.mark.parametrize("kind", divisors(3))
def test_a_call_gives_its_own_divisor(kind, kernel):
    stack, batch = make_stack(kernel=kernel), make_batch() | divisors(23)[kind]
    assert_close(run(stack, batch), expect(stack, batch))


@pytest.mark.parametrize("kind", divisors(3))
def test_serving_takes_a_divisor(kind):
    assert_close(*serve(make_stack(kernel="pytorch", num_layers=2), **divisors(8)[kind]))


@pytest.mark.parametrize(
    ("first", "second"), [("divisor", None), (None, "scale"), ("scale", "other"), ("rows", "divisor")]
)
def test_a_cache_of_several_layers_refuses_another_divisor(first, second):
    keywords = divisors(4) | {None: {}, "other": {"attn_scale": torch.tensor(0.5, device=DEVICE)}}
    stack = make_stack(kernel="pytorch", num_layers=2)
    cache, rows = PagedKVCache(stack.config, 4, 4, device=DEVICE), make_batch([4])
    del rows["num_targets"]
    stack.prefill(cache, [0], **rows, **keywords[first])
    with pytest.raises(ValueError, match=r"the cache was filled with .*(max_seq_len|attn_scale)"):
        stack.append(cache, [0], **rows, **keywords[second])
    assert cache.lengths([0]) == [4]
    if DEVICE.type == "cpu":
        with pytest.raises(ValueError, match="another max_seq_len or attn_scale"):
            stack.score_candidates(cache.snapshot([0]), **rows, **keywords[second])
    else:
        assert stack.score_candidates(cache.snapshot([0]), **rows, **keywords[second]).isnan().all()

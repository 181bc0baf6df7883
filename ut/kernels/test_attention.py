"""Output and gradients equal the fp64 reference, on batches that hypothesis draws."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ut.support.backends import ON_GPU, PORTABLE, PYTORCH, on_backends, on_variants
from ut.support.strategies import any_variant, cases
from ut.support.tolerance import check
from ut.support.variants import VARIANTS


@pytest.mark.tma
@pytest.mark.compiles
@on_variants(VARIANTS)
@given(data=st.data())
def test_shared_variants(backend, variant, data):
    check(backend, data.draw(cases(variant)))


@pytest.mark.slow
@on_backends([PYTORCH] if ON_GPU else [PYTORCH, *PORTABLE])  # on a GPU each example would compile new kernels
@settings(max_examples=4 * settings.default.max_examples)
@given(data=st.data())
def test_any_dims_strides_and_options(backend, data):
    variants = any_variant([torch.float32, torch.float16, torch.bfloat16]).map(backend.adapt)
    check(backend, data.draw(variants.flatmap(lambda variant: cases(variant, longest=70))))

"""Narrow heads on the Triton kernels, which ptxas gets wrong on Hopper unless `Variant.widths` pads them."""

import contextlib
import itertools

import pytest

from support.calls import build
from support.cases import BF16, FP32, Case
from support.oracle import Oracle
from support.targets import LSE_GRAD, Target
from support.tf32 import allowing_tf32, rounding_products


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [*itertools.product((16, 32, 64), repeat=2), (128, 32), (16, 128)], ids=str)
@pytest.mark.parametrize("products", ["terms", "tf32", "bfloat16"])
def test_narrow_heads_of_two_sizes(products, dims):
    dtype = BF16 if products == "bfloat16" else FP32
    call = build(Case(batch=1, heads=1, causal=True, dim=dims[0], v_dim=dims[1], dtype=dtype), "cuda")
    with allowing_tf32(products == "tf32"):
        results = Target("cuda", "triton").run(call, LSE_GRAD)
    with rounding_products() if products == "tf32" else contextlib.nullcontext():
        Oracle(call).check(results)

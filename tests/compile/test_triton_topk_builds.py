"""The top-k kernels compile within each card's shared memory and registers, to what their speed rests on."""

import re

import pytest
import torch

from undivided.core import devices

pytest.importorskip("triton")

from undivided.backends.triton import compiler, precompile
from undivided.backends.triton.topk import tiles
from undivided.backends.triton.variants import Variant

LATENT = {"dim": 576, "dim_v": 512}
SCORING = {"scaled": True, "softcap": True, "alibi": True}


def variant(architecture, dim=128, dim_v=128, dtype=torch.bfloat16, **options):
    return Variant(devices.ARCHITECTURES[architecture], dtype, dim, dim_v, **options)


# For each kind, the cards on which it has the least room.
CONFIGS = {
    "forward-sm_80-latent": tiles.forward(variant("sm_80", **LATENT, v_in_k=True), 64),
    "forward-sm_86-latent-apart": tiles.forward(variant("sm_86", **LATENT), 64),
    "forward-sm_89-fp8_pages": tiles.forward(variant("sm_89", fp8=True, paged=True, **SCORING), 16),
    "forward-sm_90-narrow": tiles.forward(variant("sm_90", 24, 24), 128),
    "backward-sm_80-latent-apart": tiles.backward(variant("sm_80", **LATENT), 64, sums_dv=True),
    "backward-sm_86-latent": tiles.backward(variant("sm_86", **LATENT, v_in_k=True), 64, sums_dv=False),
    "backward-sm_89-float32": tiles.backward(variant("sm_89", dtype=torch.float32), 16, sums_dv=True),
    "backward-sm_90-scores": tiles.backward(variant("sm_90", **SCORING), 128, sums_dv=True),
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=list(CONFIGS))
def test_kernels_fit_and_gather_asynchronously(config):
    report, compiled = precompile.precompile(config), compiler.build(config)
    assert report.shared_bytes <= devices.typical(config.variant.capability).shared_bytes
    assert report.spill_bytes <= 128
    assert not report.faults
    assert compiled.metadata.num_stages == config.tiles.stages
    ptx = compiled.asm["ptx"]
    assert re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx)
    assert "mma.sync" in ptx
    assert "wgmma" not in ptx


def test_a_warp_adds_to_adjacent_words_of_one_key():
    text = compiler.build(CONFIGS["backward-sm_86-latent"]).asm["ttgir"]
    layouts = set(re.findall(r"tt\.atomic_rmw .*-> tensor<\w+, (#\w+)>", text))
    assert layouts
    for layout in layouts:
        assert f"{layout} = #ttg.blocked<{{sizePerThread = [1, 1], threadsPerWarp = [1, 32]," in text

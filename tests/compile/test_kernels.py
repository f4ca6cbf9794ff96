"""Every kind of Hopper kernel compiles, without harmful spills or serialised products. Needs NVRTC, but no GPU."""

import itertools
from dataclasses import replace

import pytest
import torch

from undivided import jit
from undivided.backends.hopper import configs, precompile, reports, shared_memory
from undivided.backends.hopper.source import source
from undivided.jit import compiler

pytestmark = pytest.mark.skipif(jit.compiler_obstacle() is not None, reason="needs NVRTC")

PLAIN = {"dtype": "bf16"} | dict.fromkeys(("packed", "softcap", "alibi", "sinks", "dropout", "prescale"), False)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNDIVIDED_CACHE_DIR", str(tmp_path))


def one_of_each_kind():
    """Of forward kernels with options that differ only in their tiles, the largest. `make matrix` compiles them all."""
    chosen = {}
    for config in sorted(precompile.every_config(), key=lambda c: (getattr(c, "block_q", 0), getattr(c, "block_k", 0))):
        kind = config
        if isinstance(config, configs.Forward) and config != replace(config, **PLAIN):
            kind = replace(config, block_q=0, block_k=0, q_buffers=0, stages=0)
        chosen[kind] = config
    return list(chosen.values())


@pytest.mark.parametrize("config", one_of_each_kind(), ids=lambda config: source(config).name)
def test_compiles_cleanly(config):
    report = precompile.precompile(config)
    assert (report.faults, report.warnings) == ((), ())
    assert report.spill_bytes <= precompile.harmless_local_bytes(config)
    assert report.shared_bytes <= shared_memory.LIMIT


def test_watchdog_build_compiles():
    for config in dict.fromkeys(precompile.training_configs(32, 32, deterministic=True)):
        assert precompile.precompile(replace(config, watchdog=True)).registers > 0


@pytest.mark.parametrize(("dim", "option"), [(64, {"alibi_slopes": True}), (128, {"dropout": 0.1})], ids=str)
def test_a_fused_backward_without_background_warps_compiles_cleanly(dim, option):
    kernels = precompile.training_configs(dim, dim, cu_seqlens_q=True, **option)
    (config,) = (config for config in kernels if isinstance(config, configs.Backward))
    assert (config.fused, config.queue_depth) == (True, 0)
    test_compiles_cleanly(config)


def test_a_buffer_of_another_size_than_declared_does_not_compile(monkeypatch):
    declared = shared_memory._bias_block
    monkeypatch.setattr(shared_memory, "_bias_block", lambda *given: declared(*given)._replace(size=1024))
    config = configs.Forward(dim=64, dim_v=64, block_k=64, bias_bits=16, prescale=True)
    with pytest.raises(RuntimeError, match="is wrong about bias"):
        compiler.build(source(config))


def test_local_memory_and_a_serialised_product_are_reported():
    code = source(next(precompile.training_configs(32, 32)))
    main = """
#include "config.cuh"
#include "common/ptx.cuh"
extern "C" __global__ void KERNEL(float* out, u32 a, int n) {
  float sums[64] = {};
  for (int i = 0; i < n; ++i) {
    mma_begin();
    mma<0, 0>(sums, a, a, true);
    sums[0] *= out[i];  // while the product is still running
    mma<0, 0>(sums, a, a, true);
    mma_commit();
    asm volatile("wgmma.wait_group.sync.aligned 0;");
  }
  volatile float local[64];
  local[n] = sums[1];
  *out = local[a];
}"""
    _, log = compiler.build_verbosely(code._replace(main=main))
    report = reports.report(log, 0)
    assert "serialized" in report.faults[0]
    assert report.warnings == ("keeps 256 bytes in local memory",)


@pytest.mark.parametrize("features", [{}, *precompile.TRAINING], ids=str)
def test_every_pair_of_head_sizes_has_kernels_that_fit(features):
    for sizes in itertools.product([*range(16, 257, 16), 272, 384, 448, 512], repeat=2):
        kernels = list(precompile.training_configs(*sizes, **features))
        assert max(map(shared_memory.size, kernels)) <= shared_memory.LIMIT
        # An ordered pass is the whole backward of other sizes.
        passes = [config for config in kernels if isinstance(config, configs.Backward) and not config.ordered]
        gradients = [(c.fused or (c.want_dqk and not c.by_keys), c.want_dqk and c.by_keys, c.want_dv) for c in passes]
        assert [sum(writers) for writers in zip(*gradients, strict=True)] == [1, 1, 1], sizes


@pytest.mark.parametrize("features", precompile.SERVING, ids=str)
def test_every_pair_of_head_sizes_has_a_serving_kernel_that_fits(features):
    dims, dims_v = (range(16, 1 + (256 if "kv_dtype" in features else most), 16) for most in (576, 512))
    for sizes in itertools.product(dims, dims_v):
        assert shared_memory.size(next(precompile.serving_configs(*sizes, **features))) <= shared_memory.LIMIT


@pytest.mark.parametrize("features", [{}, {"dropout": 0.1}, {"softcap": 30.0, "alibi_slopes": True}], ids=str)
def test_the_patches_of_a_bias_gradient_are_whole_stores(features):
    for sizes in itertools.product(range(64, 513, 64), repeat=2):
        *_, config = precompile.training_configs(*sizes, bias_dtype=torch.bfloat16, **features)
        assert (config.dbias_bits, config.block % 32) == (16, 0), sizes


def test_the_fused_backward_with_a_bias_has_room_for_its_background_warps():
    """It fills shared memory to within a few bytes, so a larger board would quietly cost it them."""
    kernels = precompile.training_configs(128, 128, bias_dtype=torch.bfloat16)
    assert any(getattr(config, "queue_depth", 0) for config in kernels)

"""Every kind of Hopper kernel compiles, without spills or serialised products. Needs NVRTC, but no GPU."""

import itertools
import re
from dataclasses import replace

import pytest
import torch

from undivided.backends.hopper import appends, backward_tiles, configs, forward_tiles, kinds
from undivided.backends.hopper.source import source
from undivided.problem import Options

compiler = pytest.importorskip("undivided.jit.compiler")

HEAD_SIZES = [(d, d) for d in (8, 64, 96, 128, 160, 192, 256)] + [(192, 128), (64, 256), (256, 64)]
SCORE_OPTIONS = {"softcap": 30.0, "alibi": True, "sinks": True, "dropout": 0.1}
FEATURES = [
    {"dtype": torch.float16, "right": 0},
    {"packed": True},
    {"deterministic": True},
    {"scale": -1.0},
    {"masked": True},
    {"bias_bits": 16},
    {"bias_bits": 32},
    *({name: value} for name, value in SCORE_OPTIONS.items()),
    {"masked": True, "bias_bits": 16},
    {"packed": True, **SCORE_OPTIONS},
    {"masked": True, "bias_bits": 32, **SCORE_OPTIONS},
]
SERVING = [
    {},
    {"queries": 300, "group": 7, "page": 16, "packed": True, "softcap": 30.0, "alibi": True, "sinks": True},
    {"fp8_cache": True, "page": 1},
    {"fp8_cache": True, "page": 24, "masked": True, "bias_bits": 32},
]


def kind_of(dim, dim_v, **features):
    options = Options(**{"scale": 0.1} | {name: features.pop(name) for name in Options._fields if name in features})
    return kinds.Kind(**{"dtype": torch.bfloat16, "dim": dim, "dim_v": dim_v} | features), options


def serving_kernels_of(dim, dim_v, queries=1, group=4, page=0, **features):
    config = forward_tiles.choose(*kind_of(dim, dim_v, **features), forward_tiles.Sizes(queries, 8192, 8, group, page))
    return [config, forward_tiles.merge_splits(config)] if config.split else [config]


def kernels_of(dim, dim_v, **features):
    kind, options = kind_of(dim, dim_v, **features)
    yield from (forward_tiles.choose(kind, options, forward_tiles.Sizes(length, length)) for length in (256, 8192))
    yield from backward_tiles.passes(kind, options)
    yield from (backward_tiles.query_rows(kind, finish) for finish in (False, True))
    if kind.bias_bits:
        yield backward_tiles.bias_gradient(kind, options, kind.bias_bits)


def all_kernels():
    for sizes in HEAD_SIZES:
        yield from kernels_of(*sizes)
    for dim, features in itertools.product((64, 128), FEATURES):
        yield from kernels_of(dim, dim, **features)
    for features in ({"packed": True}, FEATURES[-1]):
        yield from kernels_of(256, 256, **features)
    for dim, features in itertools.product((64, 128, 256), SERVING):
        yield from serving_kernels_of(dim, dim, **features)
    for dim, dim_v in ((48, 48), (128, 128), (192, 128), (256, 256)):
        yield from serving_kernels_of(dim, dim_v, queries=8192, fp8_cache=True, fp8_q=True, sinks=dim == 48)
        yield configs.Fp8Values(dim=0, dim_v=dim_v, keys=224 if dim_v <= 128 else 128)
    for shares, page in ((True, 64), (False, 0)):
        yield from serving_kernels_of(576, 512, group=16, page=page, v_in_k=shares)
    for flag in (False, True):
        yield configs.MaskPack(aligned=flag)
        yield configs.MaskPlan(sort=flag)
        yield from (appends.AppendConfig(dtype=dtype, quantize=flag) for dtype in ("bf16", "f16"))


def report(config):
    code = source(config)
    # From 12.9, NVRTC keeps a cache of its own, and a hit there has no report.
    fresh = ("--no-cache",) if compiler.version() >= (12, 9) else ()
    cubin, log = compiler.build(code._replace(options=(*code.options, "--ptxas-options=-v", *fresh)))
    assert cubin.startswith(b"\x7fELF")
    return log


@pytest.mark.parametrize("config", dict.fromkeys(all_kernels()), ids=lambda config: source(config).name)
def test_compiles_cleanly(config):
    log = report(config)
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == ["0"] * 3, log
    assert "Potential Performance Loss" not in log
    assert "warning" not in log


def test_watchdog_build_compiles():
    for config in kernels_of(32, 32, deterministic=True):
        assert "Compiling entry function" in report(replace(config, watchdog=True))


@pytest.mark.parametrize("features", [{}, *FEATURES], ids=str)
def test_every_pair_of_head_sizes_has_kernels_that_fit(features):
    for sizes in itertools.product(range(16, 257, 16), repeat=2):
        kernels = list(kernels_of(*sizes, **features))
        assert max(config.shared_bytes for config in kernels) <= configs.SHARED_LIMIT
        passes = [config for config in kernels if isinstance(config, configs.Backward)]
        gradients = [(c.fused or (c.want_dx and not c.by_keys), c.want_dx and c.by_keys, c.want_dv) for c in passes]
        assert [sum(writers) for writers in zip(*gradients, strict=True)] == [1, 1, 1], sizes


@pytest.mark.parametrize("features", SERVING, ids=str)
def test_every_pair_of_head_sizes_has_a_serving_kernel_that_fits(features):
    dims, dims_v = (range(16, 1 + (256 if "fp8_cache" in features else most), 16) for most in (576, 512))
    for sizes in itertools.product(dims, dims_v):
        assert serving_kernels_of(*sizes, **features)[0].shared_bytes <= configs.SHARED_LIMIT

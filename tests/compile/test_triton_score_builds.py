"""Triton kernels with score functions compile, fit and stay pipelined."""

import re

import pytest
import torch

import undivided as ud
from support.score_functions import FUNCTIONS, MORE_FUNCTIONS
from undivided.core import devices
from undivided.core.spec import ScoreFunction, ScoreTensor

pytest.importorskip("triton")

from undivided.backends.triton import compiler, launch, tiles
from undivided.backends.triton.configs import Config, Tiles
from undivided.backends.triton.kernels.constants import Constants
from undivided.backends.triton.variants import Variant


@ud.scores.function
def gated(score, b, h, p, j, decay, log_slopes):
    return 20 * torch.tanh(score / 20) + decay[b, h, p] - decay[b, h, j] - log_slopes[h].exp() * (p - j).abs()


def learned(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


SCORES = {
    "relative": ud.scores.relative(learned(2, 9, dtype=torch.bfloat16), 4),
    "gated": gated(learned(1, 2, 9), learned(2)),
}


def variant_of(architecture, score, dim=128, dtype=torch.bfloat16, **options):
    function = ScoreFunction(
        score._program, tuple(ScoreTensor(x.dtype, x.ndim, x.requires_grad) for x in score._tensors)
    )
    return Variant(devices.ARCHITECTURES[architecture], dtype, dim, dim, scaled=True, score=function, **options)


@pytest.mark.parametrize(
    ("architecture", "name", "kernel"),
    [
        ("sm_80", "relative", 0),
        ("sm_80", "gated", 2),
        ("sm_90", "gated", 0),
        ("sm_90", "relative", 1),
    ],
)
def test_typical_functions_fit_with_all_their_stages(architecture, name, kernel):
    variant = variant_of(architecture, SCORES[name], return_max=True)
    config = (tiles.forward(variant, tiles.ANY_ROWS)._replace(one_head=True), *tiles.backward(variant, ""))[kernel]
    compiled = compiler.build(config)
    assert compiled.metadata.shared <= devices.typical(architecture).shared_bytes
    assert compiled.metadata.num_stages == config.tiles.stages
    assert not [*launch.faults(config, compiled)]
    ptx = compiled.asm["ptx"]
    assert re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx)
    assert bool(re.search(r"(atom|red)\.global\S*\.add\.f32", ptx)) == (kernel == 1)
    assert ("max.NaN.f32" in ptx) == (kernel == 0)
    # Without a rounding mode, ptxas would be free to fuse these in one kernel and not in another.
    assert not re.search(r"\s(mul|add|sub)\.f32", ptx)


def test_our_own_primitives_compile():
    names = "integers", "division", "logic", "casts", "bounds", "powers", "rounding", "buckets", "wide integers"
    functions = [(FUNCTIONS | MORE_FUNCTIONS)[name] for name in names]
    everything = ud.scores.function(lambda *given: sum(function(*given) for function in functions))
    variant = variant_of("sm_80", everything(torch.ones(3, 5), torch.ones(5, dtype=torch.int8)), 16)
    config = Config("forward", variant, Tiles(16, 16, 8, 1))
    assert not [*launch.faults(config, compiler.build(config))]


def test_functions_have_cache_keys_of_their_own():
    def key(factor):
        score = ud.scores.function(lambda score, b, h, p, j: score * factor)()
        return repr(Constants(tiles.forward(variant_of("sm_80", score), tiles.ANY_ROWS)))

    assert key(2.0) == key(2.0) != key(3.0)

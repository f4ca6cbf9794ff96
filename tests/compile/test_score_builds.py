"""Hopper's kernels compile with score functions, and get smaller tiles where those take too many registers."""

import itertools
import re

import pytest
import torch

import undivided as ud
from support.score_functions import FUNCTIONS, MORE_FUNCTIONS
from undivided import jit
from undivided.backends.hopper import backward_tiles, forward_tiles, launch, precompile, score_code, shared_memory
from undivided.backends.hopper.size_classes import THREE_GROUPS, SizeClass
from undivided.backends.hopper.source import source
from undivided.core.problem import Options
from undivided.core.spec import ScoreTensor, Spec
from undivided.jit import compiler

pytestmark = pytest.mark.skipif(jit.compiler_obstacle() is not None, reason="needs NVRTC")
LEARNED = torch.ones(2, 9, requires_grad=True)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNDIVIDED_CACHE_DIR", str(tmp_path))


def spec_of(score, dim=128):
    return Spec(
        device=torch.device("meta"),
        dtype=torch.bfloat16,
        kv_dtype=torch.bfloat16,
        dim=dim,
        dim_v=dim,
        options=Options(0.1, needs_grad=True, score=score._program, return_max=True),
        score_tensors=tuple(ScoreTensor(x.dtype, x.ndim, x.requires_grad) for x in score._tensors),
    )


@pytest.mark.parametrize(
    "score",
    [ud.scores.relative(LEARNED, 4), ud.scores.function(lambda score, b, h, p, j: 30 * torch.tanh(score / 30))()],
    ids=["relative", "tanh"],
)
def test_usual_functions_keep_the_single_pass(score):
    spec = spec_of(score)
    (backward,) = launch.first_with_room(backward_tiles.choices(spec))
    assert backward.fused
    report = precompile.precompile(forward_tiles.choose(spec, SizeClass()))
    assert (report.faults, report.warnings) == ((), ())


def test_a_function_that_spills_gets_the_next_choice(monkeypatch):
    choices = forward_tiles.choices(spec_of(ud.scores.relative(LEARNED, 4), 64), SizeClass(height=THREE_GROUPS))
    assert [(x.block_q, x.block_k) for (x,) in choices] == [(192, 128), (128, 128), (128, 64), (128, 32)]
    monkeypatch.setattr(launch, "compile_soon", lambda _: None)
    for spills, chosen in (((0, 0, 0, 0), 0), ((99, 8, 0, 0), 1), ((999, 200, 60, 70), 2)):
        monkeypatch.setattr(launch, "_spilled", dict(zip((x for (x,) in choices), spills, strict=True)).get)
        assert launch.first_with_room(choices) == choices[chosen]


@pytest.mark.parametrize("name", FUNCTIONS | MORE_FUNCTIONS)
def test_every_operation_has_code_that_compiles(name):
    """For one score, since a whole kernel takes seconds."""
    spec = spec_of(ud.scores.function((FUNCTIONS | MORE_FUNCTIONS)[name])(LEARNED, torch.ones(9, dtype=torch.int32)))
    main = """
#include "config.cuh"
#include "scores/function.cuh"
extern "C" __global__ void KERNEL(float* out, ScoreCode::Operands in) {
  in.key = ScoreCode::hoisted<KEY>(in.at);
  *out = ScoreCode::result(in) + ScoreCode::of_input(in, *out);
}"""
    _, log = compiler.build(source(backward_tiles.passes(spec)[0])._replace(main=main))
    assert "warning" not in log


def test_nothing_of_the_users_reaches_the_source():
    def secret_name(secret_score, b, h, p, j, secret_table):
        return secret_score * 0.123456 + secret_table[h, j]

    text = score_code.code(spec_of(ud.scores.function(secret_name)(LEARNED)).score, True).text
    assert not re.search(r"secret|123456", text)


@ud.scores.function
def demanding(score, b, h, p, j, x):
    """It shares as many values as any may, and its gradients read the score."""
    of_columns = sum(x[n, p] * x[n, j] for n in range(6))
    return torch.tanh(score * x[0, j - p]) * x[1, j - p] + of_columns + x[2, j - p]


@pytest.mark.parametrize("features", [{}, *precompile.TRAINING, *precompile.SERVING], ids=str)
def test_every_pair_of_head_sizes_has_kernels_that_fit(features):
    score, is_serving = demanding(LEARNED), features in precompile.SERVING and features
    fields = features | {"score": score._program, "score_tensors": spec_of(score).score_tensors}
    for sizes in itertools.product((16, 64, 128, 192, 256, 384, 512), repeat=2):
        if is_serving and "mask" in features and max(sizes) > 256:
            continue
        kernels = (precompile.serving_configs if is_serving else precompile.training_configs)(*sizes, **fields)
        assert max(map(shared_memory.size, kernels)) <= shared_memory.LIMIT

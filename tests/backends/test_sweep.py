"""Random calls against the oracle: about 5,000 on the GPU with `-m sweep`, and a few small ones on the CPU always.

SWEEP_SEED draws other kinds and calls. SWEEP_CALL runs only that call of each kind.
"""

import math
import os
import re
from collections import Counter
from dataclasses import fields
from unittest import mock

import pytest
import torch

from support import sweep
from support.cache_cases import CacheCase
from support.caches import Stored
from support.calls import Call, arrange
from support.cases import EDGES, FP8, STRIDES
from support.checking import Prepared
from support.drawn_masks import FORMS, DrawnMasks
from support.oracle import Oracle, assert_identical
from support.score_functions import NAMED
from support.targets import LSE, TARGETS, Target, in_hopper_scope
from support.topk_cases import StoredWithLists, TopkCase
from undivided.backends.hopper import backward_schedules

SEED = int(os.environ.get("SWEEP_SEED", "0"))
KINDS = sweep.kinds(SEED)
HOPPER, TRITON, BLOCKWISE = Target("cuda", "hopper"), Target("cuda", "triton"), Target("cpu", "blockwise")
DRAWN, CHOSEN = [kind for kind in KINDS if not kind.name], [kind for kind in KINDS if kind.name]
CHOSEN_FOR_TRITON = ("score-additive", "score-tree", "return_max-paged", "indices-blocks", "indices-paged", "blocks-64")
SMALL = sweep.Limits(longest=140, scores=2**15, crowded_scores=2**15, elements=2**17)
LONGEST_LINE = 700


def calls_of(kind, target):
    """Compiling takes most of the time, and the chosen kinds have their options to themselves."""
    return range((26 if target == HOPPER else 18) + 32 * bool(kind.name))


def pytest_generate_tests(metafunc):
    """`-m gpu` alone leaves the sweep out."""
    if metafunc.function is test_sweep:
        # The Triton kernels take longest to compile, so they start first.
        for_triton = [kind for kind in CHOSEN if kind.name in CHOSEN_FOR_TRITON] + DRAWN[1::7]
        pairs = [(TRITON, kind._replace(uniform=True)) for kind in for_triton]
        pairs = [pair for pair in pairs if TRITON in TARGETS] + [(HOPPER, kind) for kind in CHOSEN + DRAWN]
        pairs = pairs if "sweep" in metafunc.config.getoption("markexpr") else []
        tests = [
            pytest.param(*p, id=f"{p[0].backend}-{p[1]}", marks=[pytest.mark.gpu, pytest.mark.sweep]) for p in pairs
        ]
        metafunc.parametrize(("target", "kind"), tests)


def check(trial, target):
    case = trial.case
    if not trial.lists:
        prepared = (Stored if isinstance(case, CacheCase) else Prepared)(case, target.device)
    elif isinstance(case, CacheCase):
        prepared = StoredWithLists(trial.lists, target.device)
    else:
        trial.lists.check(target)
        return
    given, meant = prepared.call.options, {}
    if case.mask:
        given["mask"], meant["mask"] = DrawnMasks(case, given["mask"], trial.mask_block).make(trial.mask_form)
    for name in ("mask", "bias"):
        if isinstance(given.get(name), torch.Tensor) and given[name].dim() >= 3:
            given[name] = meant[name] = arrange(given[name], case.q_strides)
    if isinstance(prepared, Stored):
        prepared.options |= meant
        prepared.check(target)
    else:
        prepared.oracle = Oracle(prepared.call._replace(options=given | meant))
        prepared.check(target, trial.mode)
    if trial.out:
        check_out(prepared.call, trial.out, target)


def check_out(call, strides, target):
    expected = target.run(call, LSE)
    out = arrange(torch.full_like(expected["out"], torch.nan, memory_format=torch.contiguous_format), strides)
    assert_identical(expected, target.run_into(call, out))
    whole = out if out._base is None else out._base
    assert (~whole.isnan()).sum() == out.numel(), "something beside `out` was written"


def failures(kind, numbers, target, limits):
    for number in numbers:
        trial = sweep.trial(kind, number, limits)
        # At these lengths most large calls take two passes, so every other one is kept to the single pass.
        cached_bytes = math.inf if number % 2 else backward_schedules._CACHED_SUM_BYTES
        try:
            with mock.patch.object(backward_schedules, "_CACHED_SUM_BYTES", cached_bytes):
                check(trial, target)
        except Exception as error:
            yield f"SWEEP_CALL={number}: {str(trial)[:LONGEST_LINE]}\n{type(error).__name__}: {error}"
            if re.search("CUDA error|CUDA_ERROR", str(error)):
                return  # the context is lost, and every later call would only say so again
        # Many workers use one card.
        if target.device == "cuda" and torch.cuda.memory_reserved() > 2**31:
            torch.cuda.empty_cache()


def test_sweep(target, kind, request):
    numbers = [int(os.environ["SWEEP_CALL"])] if "SWEEP_CALL" in os.environ else calls_of(kind, target)
    if found := list(failures(kind, numbers, target, sweep.Limits())):
        replay = f"SWEEP_SEED={SEED} SWEEP_CALL=... pytest -m sweep '{request.node.nodeid}'"
        pytest.fail(
            "\n".join([f"{len(found)} of {len(numbers)} calls failed. Replay: {replay}", *found]), pytrace=False
        )


@pytest.mark.parametrize("kind", DRAWN[::3] + CHOSEN, ids=str)
def test_a_small_call(kind):
    assert not list(failures(kind, [kind.index], BLOCKWISE, SMALL))


def test_every_failure_of_a_kind_is_reported(monkeypatch):
    run = Target.run
    monkeypatch.setattr(Target, "run", lambda *arguments: {name: x + 1 for name, x in run(*arguments).items()})
    found = list(failures(KINDS[0], [3, 5], BLOCKWISE, SMALL))
    assert [text.partition(":")[0] for text in found] == ["SWEEP_CALL=3", "SWEEP_CALL=5"]
    assert all("Case(" in text and "AssertionError: out" in text for text in found)


@pytest.fixture(scope="module")
def trials():
    return [sweep.trial(kind, number, sweep.Limits()) for kind in sweep.kinds(0) for number in calls_of(kind, HOPPER)]


def test_the_sweep_covers_every_option_and_edge(trials):
    cases = [trial.case for trial in trials]
    assert len(set(cases)) >= 4000
    used = Counter(f.name for case in cases for f in fields(case) if getattr(case, f.name) != f.default)
    rare = {f.name for f in fields(CacheCase) if used[f.name] < 20}
    assert rare == {"left_padded_queries", "gpu_only", "ours_only"}
    forms = {word for trial in trials for word in (trial.mask_form or "").split()}
    assert forms == {"noise", "tiles", "blocks", "&", "|", *FORMS}
    assert {case.score for case in cases} == {None, "relative", *NAMED}
    assert {trial.out for trial in trials} > {name for name in STRIDES if not name.startswith("same")}
    lists = [trial.lists for trial in trials if trial.lists]
    assert all(sum(getattr(x, f.name) != f.default for x in lists) >= 20 for f in fields(TopkCase))

    trained = [trial.case for trial in trials if trial.mode.gradients and trial.case.packed_q is None]
    assert {case.seq_q for case in trained} & {case.seq_k for case in trained} >= {1, *EDGES}
    assert len({case.bias.rjust(4, "1")[-4:] for case in trained if case.bias}) == 16
    key_tiles = [case.heads * -(-case.seq_k // 128) * torch.tensor(case.batch).prod() for case in trained]
    assert sum(tiles >= 300 and min(c.seq_q, c.seq_k) > 256 for tiles, c in zip(key_tiles, trained, strict=True)) >= 50


def test_the_hopper_kernels_have_promised_every_call(trials):
    """Or a refusal would skip the rest of the kind."""
    for case, mode, *_, lists, _ in trials:
        if lists and lists.v_in_k:
            continue  # only with indices do they give gradients at that head size
        sizes = {"q": case.dim, "k": case.dim, "v": case.v_dim}
        tensors = [torch.empty(n, dtype=FP8 if x in getattr(case, "fp8", "") else case.dtype) for x, n in sizes.items()]
        assert in_hopper_scope(Call(*tensors, {name: 0 for name in ("mask", "bias") if getattr(case, name)}), mode)

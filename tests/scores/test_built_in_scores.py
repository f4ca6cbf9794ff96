"""Softcap, the bias and ALiBi give what their programs give when those are passed as `score=`."""

from dataclasses import replace

import pytest
import torch

from support.cache_cases import cached
from support.caches import Stored
from support.calls import build
from support.cases import FP64, Case, packed
from support.oracle import Oracle
from support.targets import GENERAL, LSE, LSE_GRAD, Target, on
from undivided.core import built_in_scores
from undivided.scores import Score

on_the_cpu = on([Target("cpu", "math"), Target("cpu", "blockwise")])
SMALL = {"heads": 4, "kv_heads": 2, "dim": 8, "dtype": FP64}
OPTIONS = {"softcap": {"softcap": 1.7}, "alibi": {"alibi": "bh"}, "shared_alibi": {"alibi": "h"}}
CASES = {
    "lengths": Case(seq_q=9, seq_k=13, q_lengths=(9, 4), kv_lengths=(7, 13), kv_starts=(2, 0), sinks=True, **SMALL),
    "offsets": Case(seq_q=9, seq_k=13, q_offset=(-3, 20), mask="b1qk", **SMALL),
    "batch_axes": Case(batch=(2, 3), seq_q=5, seq_k=7, causal=True, **SMALL),
    "packed": packed((5, 0, 9), (7, 3, 4), spare=(2, 1), **SMALL),
    "packed-tree": packed((5, 0, 4), (9, 3, 4), tree="b", **SMALL),
}


def with_program(call):
    """The call with its one option of the three as a `score`."""
    options = dict(call.options)
    if "softcap" in options:
        score = Score(built_in_scores.softcap(options.pop("softcap")), ())
    elif "alibi_slopes" in options:
        score = Score(built_in_scores.ALIBI, (options.pop("alibi_slopes").view(-1, call.q.shape[-2]),))
    else:
        bias = options.pop("bias")
        bias = bias[(None,) * (call.q.dim() - bias.dim())]
        if bias.shape[:-3].numel() > 1:
            bias = bias.expand(*call.q.shape[:-3], -1, -1, -1)
        score = Score(built_in_scores.BIAS, (bias.flatten(0, -4).requires_grad_(),))
    return call._replace(options=options | {"score": score})


def run_program(target, call, mode):
    """Its results, under the names and in the shapes of those of the option."""
    results = target.run(with_program(call), mode)
    if "dscore_0" in results:
        flat = results.pop("dscore_0")
        whole = flat.unflatten(0, call.q.shape[:-3]) if len(flat) > 1 else flat
        results["dbias"] = whole.sum_to_size(call.options["bias"].shape)
    return results


def assert_alike(target, call, mode):
    torch.testing.assert_close(run_program(target, call, mode), target.run(call, mode), rtol=1e-12, atol=1e-12)


@on_the_cpu
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", CASES)
def test_softcap_and_alibi(target, name, option):
    assert_alike(target, build(replace(CASES[name], **OPTIONS[option]), "cpu"), LSE_GRAD)


@on_the_cpu
@pytest.mark.parametrize("option", OPTIONS)
def test_softcap_and_alibi_on_a_tree_over_pages(target, option):
    case = cached([30, 9], 4, seq_q=6, tree="b", window=(12, 0), **SMALL, **OPTIONS[option])
    assert_alike(target, Stored(case, "cpu").call, LSE)


@on_the_cpu
@pytest.mark.parametrize(
    ("batch", "axes"),
    [
        *((2, axes) for axes in ("bhqk", "1hqk", "b1qk", "bh1k", "bhq1", "qk", "k")),
        *(((2, 3), axes) for axes in ("bbhqk", "b1h1k", "1b1qk", "hqk")),
    ],
    ids=str,
)
def test_bias(target, batch, axes):
    """Without an offset, a query's position is its row."""
    case = Case(batch, seq_q=9, seq_k=13, q_offset=0, window=(5, 6), bias=axes, **SMALL)
    assert_alike(target, build(case, "cpu"), LSE_GRAD)


@on_the_cpu
def test_the_bias_goes_by_rows_and_slots_under_a_tree(target):
    """One that is finite only on the diagonal of the nodes leaves each its own value."""
    call = Stored(cached([9], capacity=9, seq_q=6, tree="b", **SMALL | {"kv_heads": 4}), "cpu").call
    assert call.options["tree_mask"].sum(-1).flatten().tolist() != [1, 2, 3, 4, 5, 6]
    bias = torch.eye(9, dtype=FP64)[3:].log()
    out = target.run(call._replace(options=call.options | {"bias": bias}), LSE)["out"]
    torch.testing.assert_close(out, call.v[:, 3:])


@on([GENERAL])
@pytest.mark.parametrize("option", [{"softcap": 4.0}, {"alibi": "bh"}, {"bias": "1hqk"}], ids=lambda x: next(iter(x)))
def test_the_tuned_code_and_the_generated_code_meet_one_oracle(target, option):
    call = build(Case(causal=True, q_offset=0, **option), target.device)
    oracle = Oracle(call)
    oracle.check(target.run(call, LSE_GRAD))
    oracle.check(run_program(target, call, LSE_GRAD))

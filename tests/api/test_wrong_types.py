"""Each argument of each public function, given something of the wrong kind, gets an error of ours."""

import traceback
import warnings

import numpy as np
import pytest
import torch

import undivided as ud
from undivided import distributed, masks
from undivided.distributed._ranks import Ranks

ONES = torch.ones


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def qkv(*leading):
    return {name: ONES(*leading, 2, 8) for name in "qkv"}


def per_score(seq_k):
    return {"mask": ONES(2, 2, 4, seq_k, dtype=torch.bool), "bias": ONES(2, 2, 4, seq_k)}


MASK = masks.prefix(ints(1))
SCORING = {"causal": True, "window": (3, 0), "scale": 1.0, "softcap": 3.0, "sinks": ONES(2)}
SCORING |= {"deterministic": False, "backend": "blockwise"}
SHARED = SCORING | {"q_offset": ints(0, 0), "alibi_slopes": ONES(2), "dropout": 0.0, "return_lse": False}
LENGTHS = {"q_lengths": ints(4, 4), "kv_lengths": ints(4, 4), "kv_starts": ints(0, 0)}
PACKED = {"cu_seqlens_q": ints(0, 4, 8), "kv_lengths": ints(4, 4), "max_seqlen_q": 4, "max_seqlen_k": 4}
CACHES = {"k_cache": ONES(2, 8, 2, 8), "v_cache": ONES(2, 8, 2, 8)}
STEP = {"cache_lengths": ints(0, 1), "block_table": ints([0], [1]), "kv_starts": ints(0, 0)}
FP8 = {name: x.to(torch.float8_e4m3fn) for name, x in qkv(2, 4).items()}
ALONE = {"group": Ranks(0, 1)}

CALLS = {
    "attention": (ud.attention, qkv(2, 4) | SHARED | LENGTHS | per_score(4) | {"layout": "bshd"}),
    "explain": (ud.explain, qkv(2, 4) | SHARED | LENGTHS | per_score(4) | {"layout": "bshd"}),
    "later": (
        ud.attention,
        qkv(1, 1) | {"indices": ints([[[0]]]), "index_block": 1, "return_max": True, "score": None},
    ),
    "function": (ud.scores.function, {"fn": lambda score, *_: score}),
    "a function's tensor": (lambda x: ud.scores.function(lambda score, *_: score)(x, ONES(1)), {"x": ONES(2, 2)}),
    "relative": (ud.scores.relative, {"table": ONES(2, 2), "zero": 1}),
    "fp8": (ud.attention, FP8 | {"descale": (None, None, ONES(2, 2))}),
    "packed": (ud.attention_varlen, qkv(8) | SHARED | PACKED | {"cu_seqlens_k": ints(0, 4, 8)}),
    "paged": (ud.attention_varlen, qkv(2, 4) | PACKED | {"q": ONES(8, 2, 8), "block_table": ints([0], [1])}),
    "cached": (ud.attention_with_cache, qkv(2, 4) | SHARED | CACHES | STEP | per_score(8)),
    "write_cache": (ud.write_cache, CACHES | {"slots": ints(0, 1), "k": ONES(2, 2, 8), "v": ONES(2, 2, 8)}),
    "merge stacks": (ud.merge, {"outs": ONES(2, 1, 4, 2, 8), "lses": ONES(2, 1, 2, 4), "layout": "bshd"}),
    "merge lists": (ud.merge, {"outs": [ONES(1, 4, 2, 8)] * 2, "lses": [ONES(1, 2, 4)] * 2}),
    "quantize_fp8": (ud.quantize_fp8, {"x": ONES(1, 4, 2, 8), "kv_heads": 2, "per_sequence": True, "layout": "bshd"}),
    "use_backends": (lambda name: ud.use_backends("math", name), {"name": "math"}),
    "intervals": (masks.intervals, {"starts": ints([[[1]]]), "ends": ints([[[2]]])}),
    "documents": (masks.documents, {"ids": ints([0, 1])}),
    "prefix": (masks.prefix, {"lengths": ints(1)}),
    "neighborhood": (masks.neighborhood, {"shape": (4, 4), "kernel": (2, 2)}),
    "blocks": (masks.blocks, {"selection": ONES(3, 3).bool(), "size": (4, 2)}),
    "from_dense": (masks.from_dense, {"tensor": ONES(3, 3).bool()}),
    "from_function": (
        masks.from_function,
        {"fn": lambda b, h, i, j: i > j, "seq_q": 3, "seq_k": 3, "batch": 1, "heads": 1, "device": "cpu"},
    ),
    "a rule's result": (lambda seen: masks.from_function(lambda *_: seen, 3, 3), {"seen": ONES(1, 3).bool()}),
    "to": (MASK.to, {"device": "cpu", "non_blocking": False}),
    "to_dense": (MASK.to_dense, {"seq_q": 3, "seq_k": 3}),
    "distributed": (distributed.attention, qkv(1, 4) | SCORING | ALONE | {"strategy": "auto", "mask": MASK}),
    "shard": (distributed.shard, ALONE | {"x": ONES(2, 4)}),
    "unshard": (distributed.unshard, ALONE | {"x": ONES(2, 4)}),
}
# Some of these suit some arguments.
OTHERS = None, "x", -1, 10**400, 1.5, [1, 2], {}, object(), np.ones(2), torch.tensor(1.0)


def other_layouts(good):
    if isinstance(good, (list, tuple)) and torch.is_tensor(good[-1]):
        return [type(good)([*good[:-1], x]) for x in other_layouts(good[-1])]
    if not torch.is_tensor(good) or good.dtype == torch.float8_e4m3fn:
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these are prototypes
        tensors = [good.to_sparse(), torch.nested.nested_tensor(list(good))]
        return [*tensors, good.to_sparse_csr()] if good.ndim > 1 else tensors


@pytest.mark.parametrize(("function", "given"), CALLS.values(), ids=CALLS)
def test_sparse_and_nested_tensors(function, given):
    function(**given)  # which leaves a shortcut
    for name, good in given.items():
        for bad in other_layouts(good):
            with pytest.raises(TypeError, match="must be a plain tensor, got"):
                function(**given | {name: bad})


@pytest.mark.parametrize(("function", "given"), CALLS.values(), ids=CALLS)
def test_other_values(function, given):
    errors = []
    for name in given.keys() - {"group"}:
        for bad in OTHERS:
            try:
                function(**given | {name: bad})
            except (TypeError, ValueError) as error:
                errors.append((name, bad, traceback.extract_tb(error.__traceback__)[-1]))
    assert errors
    assert [each for each in errors if "undivided" not in each[2].filename or "raise " not in each[2].line] == []

"""The sweep's calls. A kind fixes whatever picks a Hopper kernel, so that its many calls share a few compiles."""

import random
from dataclasses import asdict, fields, replace
from typing import NamedTuple

import torch

from support.cache_cases import CacheCase
from support.cases import BF16, FP16, FP32, HEAD_SIZES, STRIDES, Case
from support.drawn_masks import BITS, BLOCK_FORMS, draw_form
from support.strategies import RUN_TIME_FEATURES, length, with_features
from support.targets import GRAD, LSE, LSE_GRAD, OUT, Mode
from support.topk_cases import TopkCase

# How many of the kinds belong to each family. The first two have gradients.
FAMILIES = {"train": 50, "train_packed": 20, "infer": 8, "infer_packed": 4, "cache": 12, "paged": 12, "paged_packed": 8}
FAMILIES |= {"latent": 4, "fp8_q": 5, "fp8_packed": 2}
_WITHOUT_CACHE = ("train", "train_packed", "infer", "infer_packed")

# One more kind each, with options whose kernels are too many to leave to chance. All else is drawn as in its family.
CHOSEN = {
    "score-relative": ("train", {"score": "relative"}),
    "score-additive": ("train", {"score": "additive"}),
    "score-frozen": ("train", {"score": "capped", "deterministic": True}),
    "score-packed": ("train_packed", {"score": "gated"}),
    "score-infer": ("infer", {"score": "gated", "return_max": True}),
    "score-paged": ("paged", {"score": "relative"}),
    "score-tree": ("paged_packed", {"score": "additive", "tree": "b"}),
    "return_max-train": ("train", {"return_max": True}),
    "return_max-paged": ("paged_packed", {"return_max": True}),
    "return_max-fp8_q": ("fp8_q", {"return_max": True}),
    "indices-tokens": ("train", {"index_block": 1}),
    "indices-blocks": ("train", {"index_block": 64}),
    "indices-packed": ("train_packed", {"index_block": 24, "return_max": True}),
    "indices-latent": ("train", {"index_block": 1, "heads": 32, "dim": 576, "v_dim": 512}),
    "indices-paged": ("paged", {"index_block": 1}),
    "indices-paged_blocks": ("paged_packed", {"index_block": 64}),
    "indices-paged_latent": ("latent", {"index_block": 1, "return_max": True}),
    "blocks-64": ("train", {"mask_block": (64, 64)}),
    "blocks-uneven": ("train", {"mask_block": (40, 24)}),
    "blocks-cache": ("cache", {"mask_block": (8, 128)}),
}
_NOT_WITH_INDICES = frozenset({"mask", "bias", "alibi", "dropout", "deterministic"})

# The share of the kinds, or of one kind's calls, that have a feature.
_KIND_SHARES = {"mask": 0.35, "bias": 0.35, "softcap": 0.25, "alibi": 0.25, "sinks": 0.25, "dropout": 0.25}
_KIND_SHARES |= {"nonpositive_scale": 0.12}
_CALL_SHARES = dict.fromkeys(RUN_TIME_FEATURES, 0.22) | {"causal": 0.5, "window": 0.3, "strides": 0.3, "scores": 0.1}
_OUT_SHARE = 0.25  # of the calls without gradients
_CROWDED_EVERY = 5  # calls
_TILE = 128


class Limits(NamedTuple):
    """The oracle keeps about a dozen float64 tensors of all the scores."""

    longest: int = 1500
    scores: int = 2**23
    crowded_scores: int = 2**25
    elements: int = 2**23  # of q, or of k


class Kind(NamedTuple):
    family: str
    index: int
    seed: int
    case: Case  # with the dtypes and head sizes, and as many heads as there are in a group
    features: frozenset[str]
    uniform: bool = False  # also fixes the exact head sizes and how a mask is kept, which pick a Triton kernel
    name: str = ""  # in `CHOSEN`
    index_block: int | None = None  # if it has indices
    mask_block: tuple[int, int] | None = None  # if its masks are of blocks

    def __str__(self):
        return self.name or f"{self.family}{self.index:02}"


class Trial(NamedTuple):
    case: Case
    mode: Mode
    mask_form: str | None
    mask_block: tuple[int, int] | None
    lists: TopkCase | None  # of the same case
    out: str | None  # the strides of an `out` to pass

    def __str__(self):
        words = [f"{name} {x}" for name in ("mask_form", "mask_block", "out") if (x := getattr(self, name))]
        return ", ".join([self.mode.name, *words, _written(self.lists or self.case)])


def _written(x):
    """A case without its defaults."""
    if not isinstance(x, Case | TopkCase):
        return repr(x)
    changed = {f.name: value for f in fields(x) if (value := getattr(x, f.name)) != f.default}
    return f"{type(x).__name__}({', '.join(f'{name}={_written(value)}' for name, value in changed.items())})"


def kinds(seed):
    drawn = [_kind(family, index, seed) for family, count in FAMILIES.items() for index in range(count)]
    return drawn + [_chosen_kind(name, index, seed) for index, name in enumerate(CHOSEN, max(FAMILIES.values()) + 1)]


def _chosen(rng, shares):
    return {name for name, share in shares.items() if rng.random() < share}


def _kind(family, index, seed):
    rng = random.Random(f"{seed} {family} {index}")
    # The kernels without options are the ones that most calls run.
    features = _chosen(rng, _KIND_SHARES) if index % 3 else set()
    features |= _chosen(rng, {"deterministic": 0.3}) | ({"packed"} if "packed" in family else set())
    any_sizes = 16 * rng.randint(1, 16), 16 * rng.randint(1, 16)
    dim, v_dim = rng.choice([(64, 64), (128, 128), (128, 128), any_sizes, *rng.sample(HEAD_SIZES, 2), (80, 80)])
    case = Case(heads=rng.choice([1, 2, 4, 7, 8, 32]), dim=dim + dim % 16, v_dim=v_dim + v_dim % 16)
    case = replace(case, dtype=rng.choice([BF16, BF16, FP16]))
    if "bias" in features:
        case = replace(case, bias_dtype=rng.choice([None, None, FP32]))
    if "softcap" in features and rng.random() < 0.2:
        case, features = replace(case, softcap=5000.0), features - {"softcap"}  # too wide for the usual kernel
    if family == "latent" or (family, index) == ("infer", 1):
        dim, v_dim = rng.choice([(320, 320), (512, 264), (576, 512)]) if index else (576, 512)
        case, features = replace(case, dim=dim, v_dim=v_dim), features - {"mask", "bias"}
    if family.startswith("train") and index % 8 == 2:  # a pair of CTAs takes these
        dim, v_dim = rng.choice([(512, 512), (512, 512), (336, 272), (64, 448)])
        case = replace(case, dim=dim, v_dim=v_dim)
    if family not in _WITHOUT_CACHE:
        paged = "paged" in family or (family == "latent" and index != 1)
        fp8 = rng.choice(["", "", "kv", "kv" if index % 2 else "qkv"]) if family != "latent" else "kv" * (index == 0)
        fp8 = {"fp8_q": "qkv", "fp8_packed": ("qkv", "kv")[index % 2]}.get(family, fp8)
        page_size = rng.choice([1, 3, 16, 16, 24, 64, 256]) if paged else None
        case = CacheCase(**asdict(case), page_size=page_size, fp8=fp8, latent=family == "latent")
        case = replace(case, cache=family != "fp8_q", dtype=BF16 if "q" in fp8 else case.dtype)
        case = replace(case, tree=("b", "any")[index % 8 // 4] if case.cache and index % 4 == 2 else None)
        features -= {"dropout"}  # `caches.Stored` regroups the sequences, and so cannot follow the pattern
    return Kind(family, index, seed, case, frozenset(features))


def _chosen_kind(name, index, seed):
    family, options = CHOSEN[name]
    kind = _kind(family, index, seed)
    blocks = {key: options[key] for key in options.keys() & {"index_block", "mask_block"}}
    case, features = replace(kind.case, **{key: x for key, x in options.items() if key not in blocks}), kind.features
    if case.score:
        features -= {"deterministic"}  # which would keep its tensors from learning
    if "mask_block" in blocks:
        features |= {"mask"}
    if "index_block" in blocks:
        case, features = replace(case, tree=None), features - _NOT_WITH_INDICES
    return kind._replace(case=case, features=features, name=name, **blocks)


def trial(kind, number, limits):
    """It depends on no other call of the kind."""
    rng = random.Random(f"{kind.seed} {kind} {number}")
    features, crowded = kind.features | _chosen(rng, _CALL_SHARES), number % _CROWDED_EVERY == _CROWDED_EVERY - 1
    if crowded:
        features -= {"scores"}  # whose patterns would grow huge along packed tokens
    if _trains_one_latent(kind):
        features -= {"layout"}  # which `TopkCase` does not give a view
    case = _sized(rng, kind, limits, crowded)
    if isinstance(case, CacheCase):
        case = _cached(rng, case, features)
    else:
        # A Hopper kernel's head sizes are multiples of 16.
        narrower = [8 * (kind.index % 2) if kind.uniform else rng.choice([0, 0, 8]) for _ in "kv"]
        case = with_features(rng, replace(case, dim=case.dim - narrower[0], v_dim=case.v_dim - narrower[1]), features)
    mode = rng.choice([GRAD, LSE_GRAD] if kind.family.startswith("train") else [OUT, LSE])
    if kind.mask_block:
        form = "blocks" if kind.uniform else rng.choice(BLOCK_FORMS)
    elif kind.uniform:
        form = rng.choice(BITS if kind.index % 2 else ["prefix"])
    else:
        form = draw_form(rng, case.seq_q == case.seq_k)
    out = rng.choice(["contiguous", *(name for name in STRIDES if not name.startswith("same"))])
    out = out if rng.random() < _OUT_SHARE and not mode.gradients else None
    return Trial(case, mode, case.mask and form, kind.mask_block, kind.index_block and _lists(rng, kind, case), out)


def _trains_one_latent(kind):
    return kind.family.startswith("train") and kind.case.dim > 512


def _lists(rng, kind, case):
    """Some are longer than the keys have entries."""
    keys = max(case.kv_lengths or case.packed_k or case.packed_q or [case.seq_k])
    return TopkCase(
        case,
        count=length(rng, keys // kind.index_block + 3),
        block=kind.index_block,
        shared=rng.random() < 0.3,
        dtype=rng.choice([torch.int32, torch.int64]),
        empty=rng.choice(["anywhere", "anywhere", "last", "first", "none"]),
        strides=rng.choice(["contiguous", "contiguous", "entries_outside", "every_second", "same_for_queries"]),
        v_in_k="view" * _trains_one_latent(kind),
    )


def _sized(rng, kind, limits, crowded):
    """A plain batch. A crowded one has several tiles for each SM, as far as the limits allow."""
    case, trains = kind.case, kind.family.startswith("train")
    page = getattr(case, "page_size", None) or 1
    while True:
        # Without gradients or with indices, a tile packs the heads of a group, so the group picks the kernel.
        group = rng.choice([1, 1, 1, 2, 3, 4, 8]) if trains and not kind.index_block else case.heads
        kv_heads = rng.choice([1, 2, 3, 5] if crowded else [1, 1, 2, 3])
        seq_q, seq_k = length(rng, limits.longest), length(rng, limits.longest)
        if crowded and rng.random() < 0.7:  # several tiles each way, which leaves room for enough sequences
            seq_q, seq_k = (min(rng.randint(limits.longest // 6, limits.longest) for _ in range(2)) for _ in "qk")
        if not trains and kind.family != "fp8_q" and rng.random() < 0.6:
            seq_q, seq_k = rng.choice([1, 1, 2, length(rng, 65)]), rng.choice([seq_k, rng.randint(1, limits.longest)])
        elif rng.random() < 0.5:
            seq_k = seq_q
        heads, seq_k = group * kv_heads, seq_k + -seq_k % page
        elements = max(heads * seq_q, kv_heads * seq_k) * max(case.dim, case.v_dim)
        scores = limits.crowded_scores if crowded else limits.scores
        room = min(scores // (heads * seq_q * seq_k), limits.elements // elements)
        if crowded:
            tiles = min(heads * -(-seq_q // _TILE), kv_heads * -(-seq_k // _TILE))
            batch = rng.randint(300, 700) * (1 + ("packed" in kind.features)) // tiles + 1
        else:
            batch = rng.randint(1, 7 if "packed" in kind.features else 4)
        if room:
            return replace(case, batch=min(batch, room), seq_q=seq_q, seq_k=seq_k, heads=heads, kv_heads=kv_heads)


def _cached(rng, plain, features):
    """Keeps to what the calls take and `caches.Stored` can lay out."""
    features = features - {"q_lengths", "batch_axes"} - ({"layout"} if plain.cache else set())
    if plain.fp8:
        features -= {"scores"}  # which would overflow
    if plain.cache or "packed" in features:
        features |= {"kv_lengths"}
    case = with_features(rng, plain, features)
    lengths = case.kv_lengths or (plain.seq_k,) * plain.batch
    changes = {"seq_k": plain.seq_k, "packed_k": None, "upstream_strides": "contiguous"}
    changes |= {name: "contiguous" for name in ("q_strides", "kv_strides") if getattr(case, name).startswith("same")}
    if isinstance(case.q_offset, int):
        changes["q_offset"] = (case.q_offset,) * case.batch
    if case.fp8:
        changes["descale"] = rng.choice(["bh", "bh", "1h", "b1", "", None])
    if case.packed_q is not None:
        lengths = case.packed_k or case.packed_q
        changes["seq_q"] = case.seq_q or 3  # tokens past the last offset
        changes["max_seqlen_slack"] = case.max_seqlen_slack if case.page_size else None
    elif case.cache:
        # A page that no query reaches is not in the table, so nothing can be appended to it or shared from it.
        moved = case.q_offset is not None or case.causal == "top_left"
        if not (case.page_size and moved) and rng.random() < 0.5:
            append = changes["append"] = min(rng.choice([1, case.seq_q]), case.seq_k)
            lengths = tuple(max(n, append) for n in lengths)
            if case.kv_starts:
                changes["kv_starts"] = tuple(min(s, n - append) for s, n in zip(case.kv_starts, lengths, strict=True))
        if case.page_size and not (moved or case.window or case.kv_starts):
            changes["shared_pages"] = rng.random() < 0.5
    return replace(case, kv_lengths=lengths, **changes)

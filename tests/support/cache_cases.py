"""The table of cases with caches, pages and FP8, none of which has gradients. `caches.Stored` makes the tensors.

A name holds each feature that the case needs: `decode` (a contiguous cache in q's dtype), `paged`, `fp8_cache`,
`latent`, `fp8_q` and `tree`.
"""

import random
from dataclasses import dataclass, replace

from support.cases import FP16, FP32, FP64, Case


@dataclass(frozen=True)
class CacheCase(Case):
    """`kv_lengths` are those after the append, and `seq_k` is the capacity of one sequence.

    The call is `attention_varlen` with `packed_q`, else `attention_with_cache` with `cache`, else `attention`.
    """

    cache: bool = True
    append: int = 0
    page_size: int | None = None
    shared_pages: bool = False  # all sequences begin alike, and share those pages
    latent: bool = False  # V is a view of K
    fp8: str = ""  # "kv" or "qkv"
    descale: str | None = "bh"  # the axes of FP8's factors, as in "1h"; "" for scalars


def cached(lengths, page_size=None, capacity=None, queries=None, **fields):
    capacity = max(lengths) + 37 if capacity is None else capacity
    capacity += -capacity % (page_size or 1)
    fields = {"seq_q": 1, "heads": 8, "kv_heads": 2, "dim": 128, "causal": True} | fields
    if queries is not None:
        fields |= {"packed_q": tuple(queries), "seq_q": 3}  # tokens past the last offset
    return CacheCase(batch=len(lengths), kv_lengths=tuple(lengths), seq_k=capacity, page_size=page_size, **fields)


def uneven(count, longest, seed=0):
    """Mostly short, some empty, and one of them `longest`."""
    rng = random.Random(seed)
    lengths = [int(min(longest, 2000) ** rng.random()) - 1 for _ in range(count)]
    lengths[count // 3] = longest
    return lengths


LENGTHS = (700, 0, 1, 129, 64, 1281)
FILLED = (700, 20, 21, 129, 64, 1281)  # room for an append
STARTS = (130, 0, 1, 128, 3, 1000)
MIXED = {"queries": (1, 150, 0, 1, 64, 5, 1, 3), "lengths": (900, 150, 77, 1, 333, 1281, 0, 2)}
LATENT = {"dim": 576, "v_dim": 512, "kv_heads": 1, "heads": 16, "latent": True, "scale": 192**-0.5}
EVERYTHING = {"window": (300, 0), "softcap": 4.0, "alibi": "bh", "sinks": True}


def _any_cache(page_size, **shared):
    """What every kind of cache has to do. These differ in run-time values only."""

    def case(lengths, **fields):
        return cached(lengths, page_size, **shared | fields)

    yield "plain", case(LENGTHS)
    yield "one_sequence", case([1000], capacity=1000)
    yield "all_empty", case([0, 0])
    yield "append", case(FILLED, append=1)
    yield "append-to_empty_and_to_full", case([5, 128], capacity=128, seq_q=5, append=5)
    yield "more_queries_than_keys", case(LENGTHS, seq_q=4)
    yield "not_causal", case(FILLED, seq_q=3, append=2, causal=False)
    yield "window", case(FILLED, seq_q=2, append=2, window=(100, 0))
    yield "window-q_offset", case(LENGTHS, seq_q=3, causal=False, window=(70, 9), q_offset=(300, 0, 0, -5, 500, 1270))
    yield "kv_starts", case(LENGTHS, kv_starts=STARTS)
    yield "prefill", case([150, 700], seq_q=150, append=150)
    yield "deterministic", case(LENGTHS, deterministic=True)
    yield "rising", case([700, 1300], scores="rising", seq_q=5)
    large = {"gpu_only": True, "heads": 4, "kv_heads": 1}
    yield "long", case([40000], **large)
    yield "long-uneven", case([3, 30001, 0, 9000], seq_q=2, **large)
    yield "long-window", case([20000, 3000], window=(4095, 0), **large)
    yield "300_sequences", case(uneven(300, 33000 if page_size else 300), **large)


def _groups(page_size, pairs, **shared):
    """A tile holds the queries of all the heads of a KV head."""
    for seq_q, group in pairs:
        kv_heads = 1 if group == 32 or "latent" in shared else 2
        fields = shared | {"seq_q": seq_q, "heads": group * kv_heads, "kv_heads": kv_heads}
        yield f"{seq_q}_queries-group_{group}", cached(LENGTHS, page_size, **fields)


def _options(page_size):
    def case(**fields):
        return cached(LENGTHS, page_size, seq_q=3, **fields)

    yield "everything", case(kv_starts=STARTS, **EVERYTHING)
    yield "mask", case(mask="bhqk")
    yield "mask-per_key", case(mask="b11k")
    yield "bias", case(bias="1hqk")
    yield "fp16-d64", case(dtype=FP16, dim=64)
    for dtype in (FP32, FP64):
        yield (
            str(dtype).removeprefix("torch."),
            case(dtype=dtype, dim=13, v_dim=7, mask="qk", bias="bh1k", **EVERYTHING),
        )
    for strides in ("heads_outside", "fused_before_heads", "wider", "unaligned"):
        yield strides, cached(FILLED, page_size, append=1, q_strides=strides, kv_strides=strides)


def _balanced(page_size):
    """Keys are split whatever the queries, and grouped heads share a tile whatever hides keys."""

    def case(lengths, **fields):
        return cached(lengths, page_size, gpu_only=True, **fields)

    for seq_q in (17, 64, 97, 300):
        yield f"split-{seq_q}_queries", case([9000], seq_q=seq_q, sinks=seq_q == 97, scores="spikes")
    yield "split-window", case([9000, 300], seq_q=97, window=(3000, 0), alibi="h")
    yield "split-last_wave", case([2100] * 17, heads=16, kv_heads=8)
    yield "split-one_kv_head", case([40000], heads=64, kv_heads=1, seq_q=2)
    yield "tiny_tiles", case([100, 0, 300, 17] * 40, heads=16, kv_heads=8, window=(127, 0))
    for seq_q, group in ((1, 4), (12, 7), (40, 2), (128, 3), (130, 4)):
        heads = {"seq_q": seq_q, "heads": 2 * group}
        yield f"split-mask-{seq_q}_queries-group_{group}", case([5000, 2500], mask="b1qk", **heads)
        yield f"split-bias-{seq_q}_queries-group_{group}", case([5000, 2500], bias="bhqk", **heads)
    yield "split-mask-of_each_head", case([5000, 2500], mask="1hqk", seq_q=3)
    yield "split-mask-of_keys", case([70000], mask="b11k", kv_starts=(300,), heads=4, kv_heads=1)


def _decode():
    yield from _any_cache(None)
    yield from _groups(None, [(seq_q, group) for seq_q in (1, 2, 5, 9, 16, 20) for group in (1, 4, 7, 8, 32)])
    yield from _options(None)
    yield "softcap", cached(LENGTHS, softcap=1.5)
    yield "softcap-large", cached([700, 1300], seq_q=5, softcap=5000.0, scores="rising", dtype=FP16)
    yield "alibi", cached(LENGTHS, seq_q=2, alibi="h")
    yield "sinks", cached(LENGTHS, sinks=True)
    yield "d256", cached(LENGTHS, dim=256)
    yield "huge", cached([700, 1300], seq_q=5, scores="huge")
    yield "through_attention", cached([1300] * 3, capacity=1300, cache=False)
    yield from _balanced(None)


def _paged():
    yield from _any_cache(16)
    yield from _groups(16, [(1, 1), (1, 7), (1, 32), (5, 7), (9, 8), (20, 4), (20, 32)])
    yield from _options(16)
    for size in (1, 3, 16, 24, 64, 256):
        yield f"size_{size}", cached(FILLED, size, seq_q=2, append=2)
        yield f"size_{size}-shared", cached(FILLED, size, append=1, shared_pages=True)
        yield f"size_{size}-window", cached(LENGTHS, size, window=(130, 0))
        yield f"size_{size}-mixed", cached(page_size=size, **MIXED)
    yield from _balanced(16)
    for dim, v_dim in ((40, 40), (192, 128), (96, 192), (256, 256)):
        yield f"size_1-d{dim}-{v_dim}", cached(LENGTHS, 1, seq_q=20, dim=dim, v_dim=v_dim)
    beside = {"queries": (1,) * 40 + (700,) + (2, 0) * 20, "lengths": (1500, 900) * 20 + (1100,) + (700,) * 40}
    yield "mixed-two_queues", cached(page_size=16, **beside, heads=32, kv_heads=8, dim=64, gpu_only=True)
    beside = beside | {"lengths": (30000, *beside["lengths"][1:])}
    yield "mixed-two_queues-split", cached(page_size=16, **beside, heads=32, kv_heads=8, dim=64, gpu_only=True)
    yield "mixed-1100_sequences", cached([70] * 1099 + [20000], 16, queries=[1] * 1100, dim=64, gpu_only=True)
    yield "mixed-bounded", cached(page_size=16, max_seqlen_slack=0, shared_pages=True, **MIXED)
    yield "mixed-everything", cached(page_size=16, **MIXED, **EVERYTHING)
    yield "mixed-kv_starts", cached(page_size=16, kv_starts=(130, 7, 0, 1, 300, 1000, 0, 1), **MIXED)
    yield "mixed-top_left", cached(page_size=16, causal="top_left", **MIXED)
    yield "mixed-deterministic", cached(page_size=16, deterministic=True, **MIXED)
    yield "mixed-single_queries", cached(LENGTHS, 16, queries=[1] * 6, max_seqlen_slack=0)
    queries = random.Random(1).choices((0, 1, 1, 1, 1, 2, 7, 20, 130), k=200)
    yield "mixed-200_sequences", cached(uneven(200, 12000), 16, queries=queries, heads=4, kv_heads=1, gpu_only=True)


def _fp8_cache():
    yield from _any_cache(None, fp8="kv")
    yield from _groups(None, [(1, 1), (5, 7), (20, 32)], fp8="kv")
    for axes in (None, "", "1h", "b1"):
        yield f"descale_{'scalar' if axes == '' else axes}", cached(FILLED, fp8="kv", descale=axes, append=1)
    yield "everything", cached(LENGTHS, seq_q=3, fp8="kv", **EVERYTHING)
    yield "fp16", cached(FILLED, fp8="kv", dtype=FP16, append=1)
    yield "through_attention", cached([300] * 2, capacity=300, seq_q=200, fp8="kv", cache=False)
    yield "packed", cached(fp8="kv", **MIXED)
    for size in (1, 16, 24):
        yield f"paged-size_{size}", cached(FILLED, size, fp8="kv", append=1, window=(500, 0))
    for size in (1, 16):
        yield f"paged-mixed-size_{size}", cached(page_size=size, fp8="kv", **MIXED)
        for dim in (80, 256):
            yield f"paged-size_{size}-d{dim}", cached(LENGTHS, size, seq_q=40, fp8="kv", dim=dim)
    yield "mask-bias", cached(LENGTHS, seq_q=40, fp8="kv", mask="b1qk", bias="1hqk")
    yield "split-97_queries", cached([9000], 16, seq_q=97, fp8="kv", gpu_only=True)


def _latent():
    yield "plain", cached(LENGTHS, **LATENT)
    yield "append", cached(FILLED, seq_q=2, append=2, **LATENT)
    yield "window", cached(LENGTHS, window=(100, 0), kv_starts=STARTS, **LATENT)
    yield "deterministic", cached(LENGTHS, deterministic=True, **LATENT)
    yield "long", cached([9000, 70], gpu_only=True, **LATENT)
    yield "128_heads", cached([300, 65], seq_q=2, **LATENT | {"heads": 128})
    for size in (1, 16, 64):
        yield f"paged-size_{size}", cached(FILLED, size, append=1, **LATENT)
    yield "paged-100_sequences", cached(uneven(100, 400), 64, gpu_only=True, **LATENT)
    yield "paged-mixed", cached((700, 20, 0, 129), 64, queries=(1, 20, 0, 2), **LATENT)
    yield "fp8_cache", cached(FILLED, append=1, fp8="kv", **LATENT)
    for size in (1, 64):
        yield f"fp8_cache-paged-size_{size}", cached(FILLED, size, seq_q=5, fp8="kv", kv_starts=STARTS, **LATENT)
    yield "fp8_cache-values_apart", cached(LENGTHS, fp8="kv", **LATENT | {"latent": False})
    yield "fp8_q-paged", cached(LENGTHS, 64, fp8="qkv", **LATENT)
    yield "everything", cached(LENGTHS, seq_q=3, **LATENT | EVERYTHING)
    yield "rising", cached([700, 1300], seq_q=5, scores="rising", **LATENT)
    yield "huge", cached([700, 1300], seq_q=5, scores="huge", **LATENT)
    yield "long-128_heads", cached([20000], 64, seq_q=2, gpu_only=True, **LATENT | {"heads": 128})


def _fp8_q():
    dense = cached([330] * 2, capacity=330, seq_q=200, heads=4, fp8="qkv", cache=False, causal=False)
    yield "plain", dense
    yield "causal", replace(dense, causal=True)
    yield "window", replace(dense, window=(100, 20))
    yield "lengths", replace(dense, kv_lengths=(129, 0), kv_starts=(5, 0))
    yield "bhsd", replace(dense, layout="bhsd", q_strides="heads_outside", kv_strides="heads_outside")
    yield "everything", replace(dense, **EVERYTHING)
    for axes in (None, "", "1h"):
        yield f"descale_{'scalar' if axes == '' else axes}", replace(dense, descale=axes)
    for dim in (48, 64, 256):
        yield f"d{dim}", replace(dense, dim=dim, causal=True)
    yield "sinks", replace(dense, sinks=True)
    # Around the number of blocks after which the Hopper kernel moves its sums to full precision.
    carried = replace(dense, batch=6, kv_lengths=(4224, 4225, 7392, 7393, 15000, 90), seq_k=15000, seq_q=400, heads=8)
    for dim, scores in ((128, "spikes"), (256, "random")):
        yield f"carried-d{dim}", replace(carried, dim=dim, scores=scores, gpu_only=True)
    yield "packed", cached(fp8="qkv", **MIXED)
    yield "long", replace(dense, batch=1, kv_lengths=(30000,), seq_k=30000, heads=2, kv_heads=1, gpu_only=True)
    yield "many_tiles", replace(dense, batch=20, kv_lengths=(330,) * 20, seq_q=330, heads=8, causal=True, gpu_only=True)
    yield "one_query", cached(FILLED, fp8="qkv", append=1)
    for size in (1, 16):
        yield f"paged-mixed-size_{size}", cached(page_size=size, fp8="qkv", **MIXED)
    yield "paged-d48", cached(LENGTHS, 3, seq_q=40, fp8="qkv", dim=48)
    yield "paged-split", cached([9000], 16, seq_q=97, fp8="qkv", gpu_only=True)


def _tree():
    def case(page_size=None, lengths=FILLED, **fields):
        return cached(lengths, page_size, **{"seq_q": 7, "tree": "b", "dim": 64} | fields)

    mixed = {"queries": (1, 66, 0, 5, 3), "lengths": (300, 66, 77, 130, 2), "heads": 4}
    yield "append", case(append=7)
    yield "shared-not_causal", case(tree="1", causal=False)
    yield "more_queries_than_keys", case(lengths=LENGTHS, window=(2, 0), alibi="h")
    yield "everything", case(kv_starts=STARTS, mask="bhqk", bias="1hqk", **EVERYTHING)
    yield "several_tiles", case(lengths=(700, 150), seq_q=150, window=(20, 0), alibi="h")
    yield "paged-append-window", case(16, append=7, window=(2, 0), alibi="bh")
    yield "paged-any-everything", case(3, tree="any", q_offset=(690, 0, 9, 122, 70, 500), **EVERYTHING)
    yield "paged-mixed", case(16, **mixed, deterministic=True)
    yield "paged-mixed-everything", case(1, **mixed, **EVERYTHING | {"window": (30, 0)})
    yield "paged-mixed-any-everything", case(16, **mixed, tree="any", causal=False, window=(3, 1), alibi="h")
    yield "fp8_cache-paged", case(16, fp8="kv", append=7)
    yield "fp8_q-packed", case(fp8="qkv", **mixed)
    yield "latent", case(64, lengths=(300, 7), **LATENT)
    yield "long", case(16, lengths=(32768, 40), seq_q=32, heads=4, kv_heads=1, gpu_only=True)
    yield "long-window", case(16, lengths=(9000, 400), seq_q=150, window=(2000, 0), alibi="h", gpu_only=True)
    yield "latent-fp8_cache", case(64, lengths=(1300, 7), fp8="kv", **LATENT)


_GROUPS = {"decode": _decode, "paged": _paged, "fp8_cache": _fp8_cache, "latent": _latent, "fp8_q": _fp8_q}
_GROUPS |= {"tree": _tree}
CACHE_CASES = [(f"{feature}-{name}", case) for feature, group in _GROUPS.items() for name, case in group()]

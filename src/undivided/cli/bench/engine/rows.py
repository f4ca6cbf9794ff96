"""The rows of the `engine` suites and of `cliffs`. A triple is (sequences, queries in each, keys in each)."""

import random
from typing import Any

from undivided.cli.bench.engine.cases import EngineCase, Requests

Triple = tuple[int, int, int]


def _step(*requests: Triple, **fields: Any) -> EngineCase:
    return EngineCase(tuple(Requests(*triple) for triple in requests), **fields)


def _latent(requests: Triple, heads: int, fp8: str = "") -> EngineCase:
    return _step(requests, heads=heads, kv_heads=1, dim=576, dim_v=512, latent=True, page=64, fp8=fp8)


def _uneven(sequences: int, queries: int, shortest: int, longest: int) -> list[Triple]:
    """Lengths that are evenly spaced on a log scale, shuffled."""
    lengths = [round(shortest * (longest / shortest) ** (i / (sequences - 1))) for i in range(sequences)]
    return [(1, queries, keys) for keys in random.Random(0).sample(lengths, sequences)]


PREFILL = (4, 2048, 6000)
CHUNKS_AND_DECODES = (2, 512, 8192), (100, 1, 1500)

STEPS = [
    *(_step((batch, 1, keys)) for batch, keys in ((1, 2048), (8, 1000), (1, 32768), (32, 2000), (128, 4000))),
    *(_step((32, 1, 8000), heads=64, dim=64, dim_v=64, window=window) for window in (0, 128)),
    _step((16, 1, 8000), heads=16, kv_heads=4, dim=256, dim_v=256),
]
MIXED = [
    _step((1, 2048, 2048), (64, 1, 3000)),
    _step(*CHUNKS_AND_DECODES),
    _step((1, 96, 32768), (8, 1, 4000)),
    _step(PREFILL),
]
DRAFTS = [
    *(_step((1, queries, 32768)) for queries in (4, 16, 32, 64)),
    _step((1, 32, 32768), heads=64, kv_heads=4),
    _step((8, 8, 8192)),
    _step((1, 16, 32768), tree=True),
    _step((8, 32, 8192), tree=True),
]
IN_FP8 = [
    _step(*requests, fp8=fp8)
    for requests in ([PREFILL], CHUNKS_AND_DECODES, [(32, 1, 8000)])
    for fp8 in ("cache", "all")
]
SMALL_PAGES = [_step(requests, page=page) for requests in ((32, 1, 4000), PREFILL) for page in (1, 4)]
LATENT = [
    _latent((64, 1, 4096), heads=16),
    _latent((64, 1, 4096), heads=128),
    _latent((64, 2, 4096), heads=128),
    _latent((1, 2, 65536), heads=128),
    _latent((64, 1, 4096), heads=16, fp8="cache"),
    _latent((64, 1, 4096), heads=128, fp8="cache"),
]

# Every limit is several times the cost of a launch, which would otherwise pass for a cliff.
ONE_LONG = (1, 1, 131072), (127, 1, 500)
CHUNK_AND_DECODES = (1, 512, 8192), (64, 1, 2000)
CLIFFS = [
    # Queries, on both sides of the heights of tiles
    *(_step((1, queries, 32768)) for queries in (1, 2, 4, 8, 16, 17, 32, 64, 65, 128, 256, 512)),
    *(_step((16, queries, 4096)) for queries in (1, 4, 16, 17, 32, 64, 128, 512)),
    # Batches
    *(_step((batch, 1, keys)) for batch, keys in ((3, 20000), (17, 4000), (133, 500), (512, 128), (1100, 300))),
    *(_step(*_uneven(64, queries, 100, 16000)) for queries in (1, 4)),
    _step(*ONE_LONG),
    _step((1100, 1, 100), (1, 1, 65536)),
    _step((8, 5, 4000), (24, 1, 4000)),
    _step((1, 512, 512), (64, 1, 2000)),
    _step(*CHUNK_AND_DECODES),
    _step((32, 1, 1000), (1, 64, 65536)),
    _step((200, 1, 500), (1, 128, 32768)),
    # Groups of 1, 7, 8, 16 and 64 heads, over caches of one size
    *(
        _step((64 // kv_heads, queries, 8192), heads=heads, kv_heads=kv_heads)
        for heads, kv_heads in ((32, 32), (28, 4), (64, 8), (64, 4), (64, 1))
        for queries in (1, 4, 32)
    ),
    # Head sizes
    *(
        _step(requests, dim=dim, dim_v=dim_v)
        for dim, dim_v in ((64, 64), (96, 96), (192, 128), (256, 256))
        for requests in ((16, 1, 4096), (2, 32, 32768), (2, 512, 8192))
    ),
    # Windows
    _step((256, 1, 1024), window=128),
    _step((32, 1, 8192), window=1024),
    _step((8, 1, 32768), window=4096),
    _step((32, 8, 8192), window=1024),
    _step((8, 512, 8192), window=1024),
    _step(*CHUNK_AND_DECODES, window=1024),
    # A contiguous cache: alone, with a padding mask and with a bias
    _step((16, 1, 4096), page=0),
    *(_step(*_uneven(16, queries, 2048, 8192), page=0, padding=True) for queries in (1, 4, 16)),
    _step((1, 1, 32768), (1, 1, 20000), page=0, padding=True),
    *(_step(requests, page=0, bias=True) for requests in ((16, 1, 4096), (16, 8, 4096), (1, 1, 32768))),
    # Trees, small pages, FP8 caches and latent attention
    *(_step(requests, tree=True) for requests in ((16, 8, 4096), (4, 64, 8192))),
    *(_step(requests, page=1) for requests in ((16, 1, 4096), (2, 32, 32768), (2, 512, 8192))),
    *(_step(requests, fp8="cache") for requests in ((32, 1, 4096), (2, 32, 32768), (2, 512, 8192))),
    *(_latent(requests, heads) for requests, heads in (((4, 1, 65536), 16), ((32, 4, 4096), 16), ((8, 4, 8192), 128))),
    # Determinism
    *(_step((1, queries, 32768), deterministic=True) for queries in (1, 4, 16)),
    *(_step(*requests, deterministic=True) for requests in ([(16, 1, 4096)], ONE_LONG, CHUNK_AND_DECODES)),
]

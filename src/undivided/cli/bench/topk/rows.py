"""The rows of the `topk` suites, and the stated rates that stand in for their peers, in FLOP/s."""

from undivided.cli.bench.topk.cases import ELEMENT_BYTES, TopKCase

TOKENS = [TopKCase(4096, keys, heads, 1, 576, 512, 2048) for keys in (8192, 65536) for heads in (64, 128)]
TOKENS_BACKWARD = [TopKCase(4096, 16384, heads, 1, 576, 512, 2048, backward=True) for heads in (64, 128)]
BLOCKS = [
    TopKCase(8192, 65536, 64, 4, 128, 128, 16, block, backward) for backward in (False, True) for block in (64, 128)
]
DECODE = [
    TopKCase(queries, 16384, 128, 1, 576, 512, 2048, batch=batch, page=64)
    for batch in (128, 8, 1)
    for queries in (1, 2)
]
ORDINARY = [
    TopKCase(4096, 16384, heads, kv_heads, dim, dim, chosen, backward=backward)
    for backward in (False, True)
    for heads, kv_heads, dim, chosen in ((16, 2, 256, 2051), (32, 8, 128, 2048))
]

BYTES_PER_SECOND = 3000e9


def published(case: TopKCase) -> float:
    """On an H800, from their READMEs: FlashMLA's sparse prefill, and the backward of TileLang's DeepSeek example."""
    return 100e12 if case.backward else 640e12


def memory_limit(case: TopKCase) -> float:
    """Of a query that loads its own keys and values: each element then has two operations for each head of a group."""
    return BYTES_PER_SECOND / ELEMENT_BYTES * 2 * case.heads / case.kv_heads

"""The one Hypothesis strategy: any case, with a few features at a time so that fused kernels accept a good share."""

import math

from hypothesis import strategies as st

from cases import BF16, EDGES, FP16, FP32, FP64, SCORES, STRIDES, Case

KERNEL_FEATURES = (
    "packed",
    "causal",
    "window",
    "q_offset",
    "q_lengths",
    "kv_lengths",
    "kv_starts",
    "scale",
    "scores",
    "strides",
    "layout",
    "batch_axes",
    "deterministic",
)
ALL_FEATURES = (*KERNEL_FEATURES, "mask", "bias", "softcap", "alibi", "sinks", "dropout")

# (dtype, head size, V's head size). On a GPU each one costs a compile, so these are among those of the table.
GPU_KINDS = ((BF16, 64, 64), (BF16, 128, 128), (FP16, 64, 64), (BF16, 192, 128), (BF16, 256, 256))
CPU_KINDS = ((FP32, 16, 16), (FP64, 5, 3), (BF16, 32, 32), (FP16, 8, 24), (FP64, 8, 8))

LENGTHS = st.one_of(st.integers(1, 20), st.sampled_from(EDGES), st.integers(1, 600))


@st.composite
def cases(draw, kinds, features, lengths=LENGTHS, most_features=6):
    chosen = draw(st.sets(st.sampled_from(features), max_size=most_features))
    dtype, dim, v_dim = draw(st.sampled_from(kinds))
    kv_heads = draw(st.integers(1, 2))
    fields = {"dtype": dtype, "dim": dim, "v_dim": v_dim, "kv_heads": kv_heads, "seed": draw(st.integers(0, 999))}
    fields["heads"] = kv_heads * draw(st.integers(1, 3))

    if "packed" in chosen:
        chosen -= {"q_lengths", "kv_starts", "layout", "mask", "bias"}
        sizes_q = draw(st.lists(st.just(0) | lengths, min_size=1, max_size=4).map(tuple))
        sizes_k = draw(st.none() | st.tuples(*[st.just(0) | lengths for _ in sizes_q]))
        spare = draw(st.sampled_from([(1, 1), (0, 0), (9, 70)] if sum(sizes_q) * sum(sizes_k or [1]) else [(1, 1)]))
        fields |= {"packed_q": sizes_q, "packed_k": sizes_k, "seq_q": spare[0], "seq_k": spare[1]}
        fields["max_seqlen_slack"] = draw(st.sampled_from([0, None, 100]))
        batch, sizes_k = (len(sizes_q),), sizes_k or sizes_q
    else:
        batch = draw(st.sampled_from([(2, 2), (1, 3), (3, 1)] if "batch_axes" in chosen else [(1,), (2,), (3,)]))
        seq_q = draw(lengths)
        seq_k = draw(st.just(seq_q) | lengths)
        fields |= {"batch": batch, "seq_q": seq_q, "seq_k": seq_k}
        sizes_q, sizes_k = (seq_q,) * math.prod(batch), (seq_k,) * math.prod(batch)

    def up_to(sizes):
        return st.tuples(*[st.just(size) | st.integers(0, size) for size in sizes])

    longest = max(*sizes_q, *sizes_k)
    side, offset = st.none() | st.integers(0, longest + 1), st.integers(-longest - 1, longest + 1)
    axes = st.tuples(*[st.sampled_from([axis, "1"]) for axis in "b" * len(batch) + "hqk"]).map("".join)
    values = {
        "causal": st.sampled_from([True, "top_left"]),
        "window": st.tuples(side, side),
        "q_offset": offset | st.tuples(*[offset for _ in sizes_q]),
        "q_lengths": up_to(sizes_q),
        "kv_lengths": up_to(sizes_k),
        "kv_starts": st.tuples(*[st.integers(0, size) for size in sizes_k]),
        "scale": st.sampled_from([0.3, 0.0, -0.125]),
        "scores": st.sampled_from([name for name in SCORES if name != "huge"]),  # beside which a bias is rounded away
        "layout": st.just("bhsd"),
        "deterministic": st.just(True),
        "mask": axes,
        "bias": axes,
        "softcap": st.sampled_from([0.5, 30.0]),
        "alibi": st.sampled_from(["h", "bh"]),
        "sinks": st.just(True),
        "dropout": st.sampled_from([0.1, 0.75]),
    }
    fields |= {name: draw(strategy) for name, strategy in values.items() if name in chosen}
    if "strides" in chosen:
        strides = st.sampled_from(("contiguous", *STRIDES))
        fields |= {name: draw(strides) for name in ("q_strides", "kv_strides", "upstream_strides")}
    return Case(**fields)

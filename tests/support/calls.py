"""A call's tensors, and how a case becomes one."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from support import score_functions
from support.cases import BF16, FP8


class Call(NamedTuple):
    """q, k, v and `d_out` are (batch..., seq, heads, dim) whatever the layout, or (tokens, heads, dim) if packed."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: dict
    d_out: Tensor | None = None  # all ones by default
    d_lse: Tensor | None = None  # zeros by default
    new: tuple[Tensor, Tensor] | None = None  # to append, if k and v are caches

    @property
    def packed(self):
        return "cu_seqlens_q" in self.options

    @property
    def out_dtype(self):
        return BF16 if self.q.dtype == FP8 else self.q.dtype

    def differentiable_inputs(self):
        named = {"q": self.q, "k": self.k, "v": self.v}
        of_score = enumerate(self.options["score"]._tensors if "score" in self.options else ())
        named |= {name: self.options[name] for name in ("bias", "sinks") if name in self.options}
        return named | {f"score_{index}": x for index, x in of_score if x.requires_grad}

    def options_with(self, leaves):
        """With those in the place of its `differentiable_inputs`, and with q, k and v."""
        options = self.options | leaves
        if score := options.get("score"):
            tensors = tuple(options.pop(f"score_{index}", x) for index, x in enumerate(score._tensors))
            options["score"] = type(score)(score._program, tensors)
        return options


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(lengths, device):
    return integers([0, *itertools.accumulate(lengths)], device)


def arrange(x, strides):
    """A view of x's shape with the given kind of strides. NaN fills the gaps. The "same" kinds repeat one slice."""
    *batch, seq, heads, dim = x.shape

    def within(*shape):
        return x.new_full(shape, torch.nan)

    views = {
        "contiguous": lambda: x,
        "heads_outside": lambda: within(*batch, heads, seq, dim).transpose(-2, -3).copy_(x),
        "seq_outside": lambda: within(seq, *batch, heads, dim).movedim(0, -3).copy_(x),
        "fused_before_heads": lambda: within(*batch, seq, 3, heads, dim)[..., 1, :, :].copy_(x),
        "fused_after_heads": lambda: within(*batch, seq, heads, 3, dim)[..., 1, :].copy_(x),
        "wider": lambda: within(*batch, seq + 3, heads + 1, dim + 16)[..., 1:-2, 1:, 8:-8].copy_(x),
        "odd_row_pitch": lambda: within(*batch, seq, heads, dim + 1)[..., :dim].copy_(x),
        "every_second_channel": lambda: within(*batch, seq, heads, 2 * dim)[..., ::2].copy_(x),
        "channels_outside": lambda: within(*batch, dim, heads, seq).transpose(-1, -3).copy_(x),
        "unaligned": lambda: within(x.numel() + 1)[1:].view(x.shape).copy_(x),
        "same_for_heads": lambda: x[..., :1, :].expand(x.shape),
        "same_for_batch": lambda: x[:1].expand(x.shape),
        "same_for_tokens": lambda: x[..., :1, :, :].expand(x.shape),
        "same_everywhere": lambda: x.flatten()[0].expand(x.shape),
    }
    return views[strides]()


def pattern(name, keys, dtype):
    """One score for each key."""
    j = torch.arange(keys, dtype=torch.float64)
    patterns = {
        "rising": j / 2,  # each tile dwarfs all before it
        "creeping": j / 32,  # too slowly for a kernel that rescales lazily to do so in every tile
        "falling": -j / 2,
        "cliffs": 300 - j // 128 * 100,  # by more than the range of fp32
        "crossing": 1200 - j // 128 * 100,  # where a kernel begins to treat scores as huge
        "spikes": torch.where(j % 197 == 150, j / 8, j.sin()),
        "negative": j.sin() - 200,
        "huge": (2.0**12 if dtype == torch.float16 else 2.0**30) * (1 - j % 3 / 4),  # many keys tie for the maximum
    }
    return patterns[name]


def padding(case):
    """Which queries and which keys lie outside every sequence, as (batch..., seq) or (tokens,)."""
    if case.packed_q is not None:
        sizes = case.packed_k or case.packed_q
        spans = zip(map(torch.arange, sizes), case.kv_starts or [0] * len(sizes), case.kv_lengths or sizes, strict=True)
        unused = [(index < start) | (index >= length) for index, start, length in spans]
        queries = torch.arange(sum(case.packed_q) + case.seq_q) >= sum(case.packed_q)
        return queries, torch.cat([*unused, torch.ones(case.seq_k, dtype=torch.bool)])

    batch = case.batch if isinstance(case.batch, tuple) else (case.batch,)

    def outside(size, starts, lengths):
        index, count = torch.arange(size), math.prod(batch)
        starts, lengths = (torch.tensor(x).view(*batch, 1) for x in (starts or [0] * count, lengths or [size] * count))
        return (index < starts) | (index >= lengths)

    query_starts = case.kv_starts if case.left_padded_queries else None
    return outside(case.seq_q, query_starts, case.q_lengths), outside(case.seq_k, case.kv_starts, case.kv_lengths)


def build(case, device):
    """Drawn on the CPU, so that a failure on a GPU can be studied without one. All padding holds NaN."""
    generator = torch.Generator().manual_seed(case.seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    q_padding, k_padding = padding(case)
    kv_heads, v_dim = case.kv_heads or case.heads, case.v_dim or case.dim
    q, d_out = normal(*q_padding.shape, case.heads, case.dim), normal(*q_padding.shape, case.heads, v_dim)
    k, v = normal(*k_padding.shape, kv_heads, case.dim), normal(*k_padding.shape, kv_heads, v_dim)
    d_lse = normal(*q_padding.shape, case.heads).mT.to(device, torch.promote_types(case.dtype, torch.float32))
    options = options_of(case, device, normal)
    if case.scores != "random":
        # The products are exact in every dtype, or plain PyTorch's error, and so the tolerance, would be vast.
        # Neighbouring rows get different multiples, so that only some rows of a warp meet a new maximum.
        multiples = torch.tensor([1, 0.5, 1, 0.25, 1] if case.scores == "negative" else [1, 0.5, -1, 0, 1])
        q.zero_()[..., 0] = multiples[torch.arange(q.shape[-3]) % len(multiples), None]
        k[..., 0] = pattern(case.scores, k.shape[-3], case.dtype)[:, None]
        options["scale"] = 1.0

    def finish(x, unused, strides):
        x = x.to(device, case.dtype)
        if strides == "same_for_heads" or not strides.startswith("same"):  # the others would repeat the padding
            x.masked_fill_(unused.to(device)[..., None, None], torch.nan)
        return arrange(x, strides)

    q, d_out = finish(q, q_padding, case.q_strides), finish(d_out, q_padding, case.upstream_strides)
    k, v = finish(k, k_padding, case.kv_strides), finish(v, k_padding, case.kv_strides)
    if case.upstream_strides == "contiguous":
        d_lse = d_lse.contiguous()
    elif case.upstream_strides.startswith("same"):
        d_lse = d_lse[..., :1].expand(d_lse.shape)
    return Call(q, k, v, options, d_out, d_lse)


def ancestors(parents):
    """A `tree_mask`. A root's parent is -1, and any other comes before its child."""
    mask = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            mask[node] |= mask[parent]
    return mask


def _tree_mask(case, normal):
    def draw(nodes):
        if case.tree == "any":
            return normal(nodes, nodes) > normal(nodes, 1) * 2  # some rows are full and some empty
        return ancestors((torch.arange(nodes) - 1 - normal(nodes).abs() * 3).ceil().int().tolist())

    if case.packed_q is None:
        return torch.stack([draw(case.seq_q) for _ in range(1 if case.tree == "1" else case.batch)])
    mask = normal(sum(case.packed_q) + case.seq_q, max(case.packed_q) + 2) > 0  # in the entries that are ignored
    for start, nodes in zip(itertools.accumulate((0, *case.packed_q)), case.packed_q, strict=False):
        mask[start : start + nodes, :nodes] = draw(nodes)
    return mask


def options_of(case, device, normal):
    """Only those that the case sets."""
    names = ("causal", "window", "scale", "softcap", "dropout", "deterministic", "layout", "q_offset", "return_max")
    options = {name: getattr(case, name) for name in names if getattr(case, name) != getattr(type(case), name)}
    if case.packed_q is None:
        batch = case.batch if isinstance(case.batch, tuple) else (case.batch,)
    else:
        batch = (len(case.packed_q),)
        options["cu_seqlens_q"] = offsets(case.packed_q, device)
        if case.packed_k is not None:
            options["cu_seqlens_k"] = offsets(case.packed_k, device)
        if case.max_seqlen_slack is not None:
            options["max_seqlen_q"] = max(case.packed_q) + case.max_seqlen_slack
            options["max_seqlen_k"] = max(case.packed_k or case.packed_q) + case.max_seqlen_slack
    for name in ("q_lengths", "kv_lengths", "kv_starts", "q_offset"):
        if isinstance(values := getattr(case, name), tuple):
            options[name] = integers(values, device).view(batch)

    def shape(axes, full=(*batch, case.heads, case.seq_q, case.seq_k)):
        return [1 if axis == "1" else size for axis, size in zip(axes, full[-len(axes) :], strict=True)]

    if case.mask:
        options["mask"] = (normal(*shape(case.mask)) > -0.5).to(device)
    if case.bias:
        options["bias"] = normal(*shape(case.bias)).to(device, case.bias_dtype or case.dtype)
    if case.alibi:
        options["alibi_slopes"] = (normal(*(batch if case.alibi == "bh" else ()), case.heads).abs() / 16).to(device)
    if case.tree:
        options["tree_mask"] = _tree_mask(case, normal).to(device)
    if case.sinks:
        options["sinks"] = (normal(case.heads) + 3).to(device, torch.promote_types(case.dtype, torch.float32))
    if case.score:
        keys = case.seq_k if case.packed_q is None else max(case.kv_lengths or case.packed_k or case.packed_q)

        def draw(*sizes):
            return normal(*sizes).to(device).requires_grad_(not case.deterministic)

        options["score"] = score_functions.named(case.score, math.prod(batch), case.heads, keys, draw)
    return options

"""Lays a `CacheCase` out in a cache, and holds a back end to the same tokens in ordinary padded batches."""

import itertools

import torch
from torch.nn.utils.rnn import pad_sequence

from support import calls
from support.calls import Call, arrange, integers, offsets
from support.cases import FP8
from support.oracle import Oracle, assert_identical
from support.targets import LSE, OUT

_SPREAD = 16  # FP8 values are this much larger than the real ones


class Stored:
    """`call` is what the API gets. NaN fills every slot that it may not read, and rubbish the unused page numbers."""

    def __init__(self, case, device):
        self.case, self.device = case, device
        self._generator = torch.Generator().manual_seed(case.seed)
        self._lengths = torch.tensor(case.kv_lengths)
        self._queries = torch.tensor(case.packed_q or [case.seq_q] * case.batch)
        self._origins = self._lengths.cumsum(0) - self._lengths
        # For each key of all the sequences, end to end.
        self._sequence = torch.repeat_interleave(self._lengths)
        self._place = torch.arange(len(self._sequence)) - self._origins[self._sequence]

        self.options = calls.options_of(case, device, self._normal)
        self._draw()
        self.call = self._packed_call() if case.packed_q and not case.page_size else self._cache_call()

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def _draw(self):
        """`q`, `k` and `v` as (tokens, heads, dim). `k` and `v` end with a token of NaN."""
        case, keys = self.case, len(self._sequence)
        q = self._normal(int(self._queries.sum()), case.heads, case.dim)
        k = self._normal(keys + 1, case.kv_heads, case.dim)
        v = k[..., : case.v_dim] if case.latent else self._normal(keys + 1, case.kv_heads, case.v_dim or case.dim)
        if case.scores != "random":
            q.zero_()[..., 0] = torch.tensor([1, 0.5, -1, 0, 1])[torch.arange(len(q)) % 5, None]
            k[:-1, :, 0] = calls.pattern(case.scores, case.seq_k, case.dtype)[self._place, None].float()
            self.options["scale"] = 1.0
        if case.shared_pages:
            shared = self._place < (self._shared_pages() * case.page_size)[self._sequence]
            source = self._origins[self._lengths.argmax()] + self._place[shared]
            k[:-1][shared], v[:-1][shared] = k[source], v[source]
        k[-1] = v[-1] = torch.nan

        tensors, factors = {"q": q, "k": k, "v": v}, dict.fromkeys("qkv")
        if case.fp8 and case.descale is not None:
            shape = [{"b": case.batch, "h": case.kv_heads, "1": 1}[axis] for axis in case.descale]
            for name in case.fp8:
                tensors[name] = (tensors[name] * _SPREAD).clamp(-448, 448)
                factors[name] = ((torch.rand(shape, generator=self._generator) + 0.5) / _SPREAD).to(self.device)
            self.options["descale"] = factors["q"], factors["k"], factors["k" if case.latent else "v"]
        self.q, self.k, self.v = (
            x.to(self.device).to(FP8 if n in case.fp8 else case.dtype) for n, x in tensors.items()
        )

    def _shared_pages(self):
        """How many pages each sequence has in common with the longest."""
        full = (self._lengths - self.case.append) // self.case.page_size
        return full.clamp(max=int(full.max()) // 2)

    def _query_argument(self):
        case = self.case
        if case.packed_q is None:
            return arrange(self.q.unflatten(0, (case.batch, case.seq_q)), case.q_strides)
        q = self.q.new_full((len(self.q) + case.seq_q, *self.q.shape[1:]), torch.nan)
        q[: len(self.q)] = self.q
        return q

    def _packed_call(self):
        options = self.options | {"cu_seqlens_k": offsets(self.case.kv_lengths, self.device)}
        del options["kv_lengths"]
        return Call(self._query_argument(), self.k, self.v, options)

    def _cache_call(self):
        case, options = self.case, dict(self.options)
        kept = self._place >= torch.tensor(case.kv_starts or [0] * case.batch)[self._sequence]
        if case.page_size:
            table, count = self._table()
            page, slot = table[self._sequence, self._place // case.page_size], self._place % case.page_size
            kept &= (page > 0) & (page < count - 1)
            tokens = torch.full((count, case.page_size), -1)
            options["block_table"] = table.to(self.device, torch.int32)
        else:
            page, slot, tokens = self._sequence, self._place, torch.full((case.batch, case.seq_k), -1)
        tokens[page[kept], slot[kept]] = torch.arange(len(kept))[kept]
        self._caches_after = self._take(self.k, tokens), self._take(self.v, tokens)

        new = None
        if case.append:
            last = (self._origins + self._lengths - case.append)[:, None] + torch.arange(case.append)
            tokens[page[last], slot[last]] = -1
            new = self._real(self._take(self.k, last), 1), self._real(self._take(self.v, last), 2)
        k = arrange(self._take(self.k, tokens), case.kv_strides)
        v = k[..., : case.v_dim] if case.latent else arrange(self._take(self.v, tokens), case.kv_strides)

        if "max_seqlen_k" in options:
            options["max_seqlen_k"] = max(case.kv_lengths) + case.max_seqlen_slack
        if case.packed_q is None and case.cache:
            options["cache_lengths"] = options.pop("kv_lengths") - case.append
        elif case.packed_q is None and min(case.kv_lengths) == case.seq_k:
            del options["kv_lengths"]
        return Call(self._query_argument(), k, v, options, new=new)

    def _table(self):
        """The shuffled table and the number of pages, of which the first and the last are unused."""
        case, size = self.case, self.case.page_size
        begins = torch.arange(0, case.seq_k, size)
        first, stop = self._reach()
        used = (first[:, None] < begins + size) & (begins < stop[:, None])
        count = int(used.sum()) + 2
        rubbish = torch.tensor([-1, 2**31 - 1, 0, count, -(2**31), count - 1])
        table = rubbish[torch.randint(len(rubbish), used.shape, generator=self._generator)]
        table[used] = torch.randperm(count - 2, generator=self._generator) + 1
        if case.shared_pages:
            table = table.where(begins // size >= self._shared_pages()[:, None], table[self._lengths.argmax()])
        return table, count

    def _reach(self):
        """For each sequence, the first key that a query sees and the one after the last."""
        case, spans = self.case, []
        left, right = case.window or (None, None)
        right = 0 if case.causal else right
        for index, (length, queries) in enumerate(zip(case.kv_lengths, self._queries.tolist(), strict=True)):
            top = case.q_offset[index] if case.q_offset else 0 if case.causal == "top_left" else length - queries
            first = 0 if left is None else top - left
            stop = length if right is None or case.tree else min(length, top + queries + right)
            if case.tree and left is not None and queries:
                first = min(first + int(self._tree(index)[:, :queries].sum(1).min()) - 1, length - queries)
            first = max(first, case.kv_starts[index] if case.kv_starts else 0)
            spans.append((first, stop) if queries and first < stop else (0, 0))
        return torch.tensor(spans).T

    def _tree(self, index):
        """The rows of one sequence."""
        mask = self.options["tree_mask"]
        if mask.ndim == 3:
            return mask[index % len(mask)]
        return mask[int(self._queries[:index].sum()) :][: self._queries[index]]

    def _take(self, x, tokens):
        return x.view(torch.uint8)[tokens.to(self.device)].view(x.dtype)

    def _real(self, x, which):
        """What rounds to exactly these FP8 values."""
        if x.dtype == FP8 and "descale" in self.options:
            x = x.float() * torch.atleast_2d(self.options["descale"][which])[:, None, :, None]
        return x.to(self.case.dtype)

    def check(self, target):
        results = target.run(self.call, LSE)
        self.check_results(results, target)
        if target.ours:
            assert_identical(target.run(self.call, OUT), results)

    def check_results(self, results, target):
        case, out = self.case, results["out"]
        assert out.shape == (*self.call.q.shape[:-1], self.v.shape[-1])
        if case.append:
            for actual, expected in zip(self.call[1:3], self._caches_after, strict=True):
                torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)
        by_token = {name: x if name == "out" else x.mT for name, x in results.items()}
        if case.packed_q is None:
            by_token = {name: x.flatten(0, 1) for name, x in by_token.items()}
        else:
            assert not out[len(self.q) :].any(), "the output is not exactly 0 past the last offset"

        fp8_weights = "q" in case.fp8 and target.backend == "hopper"
        for members in self._batches():
            rows = self._rows(members, spare=len(self.q))
            part = {name: x[rows] if name == "out" else x[rows].mT for name, x in by_token.items()}
            try:
                with torch.no_grad():
                    Oracle(self._padded_call(members), fp8_weights).check(part, in_runs=target.ours)
            except AssertionError as error:
                raise AssertionError(f"in the batch of sequences {members}: {error}") from None

    def _batches(self):
        """Sequences of similar lengths, since one padded batch of very uneven ones would not fit in memory."""

        def size(index):
            return max(self.case.kv_lengths[index], 127).bit_length() // 2, int(self._queries[index]) > 20

        members = sorted(self._queries.nonzero().flatten().tolist(), key=size)
        return [tuple(group) for _, group in itertools.groupby(members, size)]

    def _rows(self, members, spare):
        """The query token in each row of a padded batch."""
        counts, origins = (x[members, None] for x in (self._queries, self._queries.cumsum(0) - self._queries))
        row = torch.arange(int(counts.max()))
        return (origins + row).where(row < counts, spare).to(self.device)

    def _padded_call(self, members):
        case, chosen = self.case, integers(members, self.device)
        lengths = self._lengths[members, None]
        key = torch.arange(max(int(lengths.max()), 1))
        tokens = (self._origins[members, None] + key).where(key < lengths, -1)

        def own(x):
            return x if x is None or x.dim() == 0 or len(x) == 1 else x[chosen]

        options = {name: x for name, x in self.options.items() if "seqlen" not in name}
        options["q_lengths"] = self._queries.to(self.device)
        for name in options.keys() & {"q_lengths", "kv_lengths", "kv_starts", "q_offset"}:
            options[name] = own(options[name])
        for name in options.keys() & {"mask", "bias"}:
            options[name] = own(options[name][(None,) * (4 - options[name].dim())])[..., : len(key)]
        if case.tree:
            options["tree_mask"] = pad_sequence([self._tree(index) for index in members], batch_first=True)
        if case.alibi == "bh":
            options["alibi_slopes"] = own(options["alibi_slopes"])
        if score := options.get("score"):
            options["score"] = type(score)(score._program, tuple(own(x) if x.dim() == 3 else x for x in score._tensors))
        if "descale" in options:
            options["descale"] = [own(x) for x in options["descale"]]
        q = self._take(self.q, self._rows(members, spare=0))
        return Call(q, self._take(self.k, tokens), self._take(self.v, tokens), options)

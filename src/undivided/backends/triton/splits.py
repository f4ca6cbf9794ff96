"""Cuts long keys into chunks for a few queries, and gives the chunks a workspace for their results."""

from torch import Tensor

from undivided.backends.common.plans import Machine
from undivided.backends.common.splits import FIXED_CHUNK_KEYS, MOST_FIXED_CHUNKS, MOST_FIXED_QUERIES
from undivided.backends.triton.arguments import Splits
from undivided.backends.triton.configs import Config
from undivided.backends.triton.tiles import MOST_CHUNKS
from undivided.core.problem import Sizes
from undivided.core.spec import Spec

_LEAST_CHUNK_KEYS = 256
_PROGRAMS_PER_SM = 2
# One long sequence must not hold up a batch that fills the GPU, so that is split too, within limits.
_LONG_CHUNK_KEYS = 2048
_MOST_PROGRAMS_PER_SM = 32
_MOST_DRAFTS = 128  # a tree with more nodes is taken for a prompt


class SplitWriter:
    def __init__(self, spec: Spec, machine: Machine, splits: Splits, width_v: int) -> None:
        self._machine, self._splits, self._width_v = machine, splits, width_v
        self._is_allowed, self._is_fixed = not spec.options.needs_grad, spec.options.deterministic
        self._has_uneven_queries = spec.packed or "q_lengths" in spec.given
        self._has_uneven_keys = spec.packed or "kv_lengths" in spec.given
        self._has_trees = spec.tree

    def resize(self, sizes: Sizes, config: Config, pack_gqa: int, longest: int) -> None:
        """For sequences of at most `longest` queries. `merging_programs` is 0 if nothing is split."""
        splits, (rows, block, _, _) = self._splits, config.tiles
        queries = self._most_queries(sizes, longest, longest * pack_gqa > rows)
        tiles = -(-queries * pack_gqa // rows)
        per_chunk = sizes.sequences * sizes.heads // pack_gqa * tiles
        least, chunks = self._cut(sizes, queries, tiles, per_chunk, rows) if queries else (block, 1)
        chunks = min(chunks, -(-sizes.seq_k // least), MOST_CHUNKS)
        if chunks < 2:
            chunks, queries, tiles, least, splits.outs, splits.stats = 1, 0, 1, block, 0, 0
        splits.chunks, splits.queries, splits.tiles, splits.least_blocks = chunks, queries, tiles, least // block
        self.added_programs = per_chunk * (chunks - 1)
        self.merging_programs = sizes.sequences * queries * sizes.heads
        self._slots = self.merging_programs * chunks

    def allocate(self) -> Tensor:
        workspace = self._machine.floats(self._slots * (self._width_v + 2))
        self._splits.outs = start = workspace.data_ptr()
        self._splits.stats = start + 4 * self._slots * self._width_v
        return workspace

    def _most_queries(self, sizes: Sizes, longest: int, has_several_tiles: bool) -> int:
        """Of a sequence that may be split."""
        if not self._is_allowed:
            return 0
        if self._is_fixed:
            may_be_few = self._has_uneven_queries or longest <= MOST_FIXED_QUERIES
            return min(sizes.seq_q, MOST_FIXED_QUERIES) if may_be_few else 0
        if self._has_trees and longest <= _MOST_DRAFTS:
            return longest
        return min(longest, MOST_FIXED_QUERIES) if self._has_uneven_queries and has_several_tiles else longest

    def _cut(self, sizes: Sizes, queries: int, tiles: int, per_chunk: int, rows: int) -> tuple[int, int]:
        """The fewest keys in a chunk, and the most chunks."""
        sms = self._machine.sms
        if self._is_fixed:
            return FIXED_CHUNK_KEYS, MOST_FIXED_CHUNKS
        if sizes.sequences * queries * sizes.heads <= sizes.seq_k:  # merging a row takes about as long as a key does
            if (chunks := _PROGRAMS_PER_SM * sms // per_chunk) > 1:
                return _LEAST_CHUNK_KEYS, chunks
            if tiles == 1 and self._has_uneven_keys:
                return _LONG_CHUNK_KEYS, _MOST_PROGRAMS_PER_SM * sms // per_chunk // -(-rows // 64)
        return _LEAST_CHUNK_KEYS, 1

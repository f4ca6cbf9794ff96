"""The workspace in which the chunks of split keys leave their results: `Splits` in splits.cuh."""

import struct

from torch import Tensor

from undivided.backends.hopper.calls import Call
from undivided.backends.hopper.configs import Forward, round_up
from undivided.backends.hopper.forward_tiles import LEAST_CHUNK_KEYS

_JOBS_PER_CTA = 4
# Under `deterministic`, a sequence's chunks follow from its own length.
_FIXED_CHUNK_KEYS = 1024
_MOST_FIXED_CHUNKS = 16
_MOST_FIXED_QUERIES = 4  # since every sequence then needs slots of its own


class Splits:
    def __init__(self, call: Call, config: Forward) -> None:
        problem = call.problem
        _, seq_q, heads, _ = problem.q.shape
        self._fixed = problem.options.deterministic
        self._least_blocks = -(-(_FIXED_CHUNK_KEYS if self._fixed else LEAST_CHUNK_KEYS) // config.block_k)
        chunks = -(-problem.seq_k() // (self._least_blocks * config.block_k))
        if self._fixed:
            chunks = min(chunks, _MOST_FIXED_CHUNKS)
        queries = min(seq_q, config.tile_span, _MOST_FIXED_QUERIES if self._fixed else seq_q)
        may_split = chunks > 1 and (seq_q == queries or problem.packed or problem.q_lengths is not None)
        self.most_jobs = may_split * call.sequences * heads // config.pack * chunks
        # Otherwise a chunk is as long as it takes for each CTA to get its jobs. A sequence is only split if it is
        # longer than that, so rounding up at most doubles them.
        slots = self.most_jobs if self._fixed else min(self.most_jobs, 2 * _JOBS_PER_CTA * call.sms + heads)
        self._row = config.dim_v + 4
        self._shape = slots, queries, config.pack
        self._records = round_up(2 * call.sequences, 4)
        self.floats = self._records + slots * queries * config.pack * self._row

    def packed(self, workspace: Tensor) -> bytes:
        _, queries, pack = self._shape
        row = 2 * self._row  # in 16-bit elements
        partials = workspace.data_ptr() + 4 * self._records, queries * pack * row, pack * row, row, row - 8
        policy = self._least_blocks, self._fixed * _MOST_FIXED_CHUNKS, _JOBS_PER_CTA, queries
        return struct.pack("P4qP4i", *partials, workspace.data_ptr(), *policy)

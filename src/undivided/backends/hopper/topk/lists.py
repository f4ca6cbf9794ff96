"""Launches compact.cu, which turns a call's `indices` into the table that the main kernels follow."""

import functools
import math
from collections.abc import Iterator

from torch import Tensor

from undivided.backends.common import topk
from undivided.backends.common.batches import Batch
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import launch
from undivided.backends.hopper.arguments import ListBounds, ListTable, Pages
from undivided.backends.hopper.configs import round_up
from undivided.backends.hopper.topk.arguments import CompactArguments
from undivided.backends.hopper.topk.configs import Compact
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import CACHES, INDICES, LENGTHS, PACKED, PLAIN, Spec
from undivided.jit import structs

_FEATURES = PLAIN | LENGTHS | PACKED | CACHES | INDICES | {"softcap", "sinks", "deterministic", "return_max"}
_LONGEST_PIECE = 64
_PIECES_OF_A_WARP = 256  # that it has in flight
_BOUNDS_WORDS = structs.size(ListBounds) // 4


def refusals(spec: Spec) -> Iterator[str]:
    return topk.refusals(spec, _FEATURES)


def size_refusals(problem: Problem, sizes: Sizes) -> Iterator[str]:
    assert problem.indices is not None
    rows, queries = sizes.kv_batch * sizes.kv_rows * sizes.kv_heads, sizes.batch * sizes.seq_q
    keys = problem.indices.shape[-1] * round_up(
        topk.span(problem, sizes), math.gcd(problem.options.index_block, _LONGEST_PIECE)
    )
    if max(rows, queries * sizes.heads, keys) > 2**29:
        yield "takes indices for at most 2^29 rows of q, as many of k, and as many keys in a list"


def piece(spec: Spec, sizes: Sizes) -> int:
    """Keys that lie side by side, whatever the indices and the pages."""
    return math.gcd(spec.options.index_block, sizes.kv_rows if spec.paged else 0, _LONGEST_PIECE)


def width(spec: Spec, problem: Problem, sizes: Sizes) -> int:
    """Pieces in a row of the table."""
    assert problem.indices is not None
    return 2 + problem.indices.shape[-1] * -(-topk.span(problem, sizes) // piece(spec, sizes))


def kernel(spec: Spec, pieces: int) -> Compact:
    warps = 1 if pieces <= 2 + _PIECES_OF_A_WARP else 8
    return Compact(dim=0, dim_v=0, packed=spec.packed, piece=int(spec.paged), warps=warps)


class ListWriter:
    """Fills a main kernel's `table`. That kernel's `batch` is complete before each call.

    Its `seq_k` becomes the keys in a row of the table, by which the planner judges the length of a tile.
    """

    def __init__(
        self, spec: Spec, machine: Machine, table: ListTable, batch: Batch, pages: Pages | None = None
    ) -> None:
        self._spec, self._machine, self._table, self._batch, self._pages = spec, machine, table, batch, pages
        self._arguments = structs.new(CompactArguments)
        self._lists = self._arguments.lists
        self._bound = functools.cache(lambda config: launch.bound(config, machine, self._arguments))

    def resize(self, problem: Problem, sizes: Sizes) -> None:
        assert problem.indices is not None
        spec, table, heads = self._spec, self._table, problem.indices.shape[-2]
        topk.lay_out(self._lists, problem, sizes)
        table.piece, table.width, table.kv_rows = piece(spec, sizes), width(spec, problem, sizes), sizes.kv_rows
        table.queries, table.has_heads = sizes.batch * sizes.seq_q, heads > 1
        self.shape = heads, table.queries * table.width
        self._count, self._seq_k, self._batch.seq_k = heads * table.queries, sizes.seq_k, table.width * table.piece
        self._launch = self._bound(kernel(spec, table.width))

    def __call__(self, problem: Problem) -> Tensor:
        """Returns the workspace, which ends with the pieces and must stay alive until the main launch."""
        assert problem.indices is not None
        arguments, table, count = self._arguments, self._table, self._count
        workspace = self._machine.floats(count * (_BOUNDS_WORDS + table.width))
        table.bounds = start = workspace.data_ptr()
        table.pieces, self._lists.words = start + 4 * count * _BOUNDS_WORDS, problem.indices.data_ptr()
        arguments.table, arguments.batch = table, self._batch
        arguments.batch.seq_k = self._seq_k
        if self._pages is not None:
            arguments.pages = self._pages
        self._launch(count, self._machine.stream)
        return workspace

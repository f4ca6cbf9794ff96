"""The kernels' configs. One is at once a kernel's compile-time constants, its cache key and its name."""

import functools
import os
from dataclasses import dataclass, field
from typing import ClassVar

from undivided.backends.hopper import score_code
from undivided.core.spec import ScoreFunction

GROUP_ROWS = 64  # rows of one warpgroup's product
WARP_ROWS = 16
WARPGROUP = 128
# Of a score function's values, that a warp shares for each column and each diagonal.
_MOST_COLUMN_WORDS, _MOST_DIAGONAL_WORDS = 6, 3


def round_up(x: int, step: int) -> int:
    return -(-x // step) * step


@dataclass(frozen=True, kw_only=True)
class Config:
    file: ClassVar[str]

    mask_key_block: int = 1  # keys for each word of a mask's bits
    dtype: str = "bf16"
    paired: bool = False  # two CTAs take each tile, and the head sizes are those of their halves
    # Makes a wait that would never end trap.
    watchdog: bool = field(default_factory=lambda: os.environ.get("UNDIVIDED_WATCHDOG") == "1")

    @property
    def threads(self) -> int:
        return 256

    @property
    def widths(self) -> set[int]:
        """Of the kernel's products."""
        return set()

    @property
    def operand_types(self) -> tuple[str, str]:
        """Of the products whose left operand is in shared memory, and of those whose is in registers."""
        return self.dtype, self.dtype

    @property
    def derived(self) -> dict[str, int]:
        """Further constants, which follow from the fields."""
        return {}


@dataclass(frozen=True, kw_only=True)
class MaskBits(Config):
    file = "helpers/mask_bits.cu"

    aligned: bool

    @property
    def threads(self) -> int:
        return 128


@dataclass(frozen=True, kw_only=True)
class MaskPlan(Config):
    file = "helpers/mask_plan.cu"

    classify: bool
    sort: bool

    @property
    def threads(self) -> int:
        return 1024


@dataclass(frozen=True, kw_only=True)
class SumParts(Config):
    file = "helpers/sum_parts.cu"


@dataclass(frozen=True, kw_only=True)
class Append(Config):
    file = "helpers/append.cu"

    quantize: bool


@dataclass(frozen=True, kw_only=True)
class PrePost(Config):
    file = "helpers/pre_post.cu"

    dim: int
    dim_v: int
    postprocess: bool


@dataclass(frozen=True, kw_only=True)
class Attention(Config):
    """What the forward and backward kernels share. Causal, windows and lengths need no kernel of their own."""

    dim: int  # the head sizes, rounded up to the depth of a product; TMA fills the rest with zeros
    dim_v: int
    packed: bool = False
    masked: bool = False
    bias_bits: int = 0
    softcap: bool = False
    precise_tanh: bool = False
    alibi: bool = False
    sinks: bool = False
    dropout: bool = False
    prescale: bool = False
    score: ScoreFunction | None = None
    stages: int = 2
    bias_stages: int = 1
    # For the forward alone.
    fp8_cache: bool = False  # V is widened, and so is K without `fp8_qk`
    fp8_qk: bool = False
    fp8_mma: bool = False  # both products are in FP8
    piece: int = 0  # rows of a paged cache that one copy moves
    pack_gqa: int = 1  # query heads that share a warpgroup's rows
    split: bool = False
    tree: bool = False
    tree_depths: bool = False
    return_max: bool = False
    indexed: bool = False  # a tile is one query, and its keys are those of a list

    def blocks(self, tiles: int, sms: int) -> int:
        """Of a persistent launch."""
        return 2 * min(tiles, sms // 2) if self.paired else min(tiles, sms)

    @property
    def row_bytes(self) -> int:
        """Of K and V."""
        return 2 * (self.dim + self.dim_v) * (1 + self.paired)


@dataclass(frozen=True, kw_only=True)
class MainLoop(Attention):
    """What the general kernels know of a score function."""

    by_keys: bool = False
    ordered: bool = False  # tiles of keys add to dQ in turn

    @property
    def needs_ds(self) -> bool:
        return False

    @property
    def has_plain_scores(self) -> bool:
        """A mask aside."""
        return not any((self.bias_bits, self.softcap, self.alibi, self.dropout, self.prescale, self.score))

    @property
    def score_code(self) -> score_code.Code:
        return score_code.code(self.score, self.score is not None and self.needs_ds)

    @property
    def shared_words(self) -> tuple[int, int]:
        """For each column and each diagonal. A warp's rows must be neighbours in one head."""
        words = self.score_code.words
        of_column, of_diagonal = words["query" if self.by_keys else "key"], words["distance"]
        if self.pack_gqa > 1 or self.tree:
            return 0, 0
        return of_column * (of_column <= _MOST_COLUMN_WORDS), of_diagonal * (of_diagonal <= _MOST_DIAGONAL_WORDS)

    @property
    def shared_rows(self) -> int:
        """That share those words: a warp's, or the tile's if a producer works them out."""
        return WARP_ROWS

    @property
    def derived(self) -> dict[str, int]:
        words = dict(zip(("column_words", "diagonal_words"), self.shared_words, strict=True))
        return words | {"shared_rows": self.shared_rows, "producer_shares": self.shared_rows > WARP_ROWS}


@dataclass(frozen=True, kw_only=True)
class Fp8Values(Attention):
    file = "helpers/fp8_values.cu"

    keys: int

    @property
    def threads(self) -> int:
        return 2 * self.keys


@dataclass(frozen=True, kw_only=True)
class TreeDepths(Attention):
    file = "helpers/tree_depths.cu"

    slices: int = 4  # CTAs for each sequence


@dataclass(frozen=True, kw_only=True)
class Forward(MainLoop):
    file = "forward/forward.cu"

    block_q: int = 128
    block_k: int
    q_buffers: int = 2
    v_in_k: bool = False
    gathers: bool = False
    fp8_stages: int = 1
    reads_once: bool = False  # a KV head usually has a single tile, so its keys come from memory and not from L2

    @property
    def halves(self) -> int:
        return 2 if self.dim_v > 256 else 1

    @property
    def depth(self) -> int:
        """Of Q and K, in elements of 16 bits."""
        return self.dim // 2 if self.fp8_mma or self.fp8_qk else self.dim

    @property
    def group_span(self) -> int:
        """Queries in a warpgroup's rows."""
        return 1 if self.indexed else GROUP_ROWS // self.pack_gqa

    @functools.cached_property
    def tile_span(self) -> int:
        """Queries in a tile."""
        return self.block_q // GROUP_ROWS * self.group_span

    @functools.cached_property
    def staged(self) -> bool:
        is_whole = self.pack_gqa == 1 and self.halves == 1 and not (self.split or self.paired or self.indexed)
        return self.q_buffers == 2 and is_whole and not self.bias_bits

    @property
    def shared_rows(self) -> int:
        """The warp that streams K can only announce the words together with a block that it loads itself."""
        is_passed_on = self.gathers or self.fp8_cache
        return self.block_q if any(self.shared_words) and not is_passed_on else WARP_ROWS

    @property
    def rounded_sums(self) -> bool:
        """With larger heads the tensor cores have no time to spare."""
        return self.fp8_mma and self.dim_v <= 128

    @property
    def early_scores(self) -> int:
        """So many of a thread's are made to be exponentiated beside its own PV. Other kernels would lose by it."""
        is_usual = self.block_q == 2 * GROUP_ROWS and 96 < self.dim_v <= 128 and not (self.return_max or self.tree)
        is_dense = self.staged and not (self.fp8_cache or self.fp8_mma or self.piece)
        gains = is_dense and self.block_k == 128 if self.masked else is_dense or self.fp8_qk
        return 16 * (is_usual and self.has_plain_scores and gains)

    @property
    def widest_pv(self) -> int:
        """ptxas takes no instruction that needs more registers than a thread has at the launch."""
        return 128 if self.threads > 3 * WARPGROUP and self.dim_v // self.halves > 192 else 256

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.block_q // GROUP_ROWS * self.halves + (self.gathers or self.fp8_cache))

    @property
    def widths(self) -> set[int]:
        columns = self.dim_v // self.halves
        of_pv = {min(columns, self.widest_pv), columns % self.widest_pv} - {0}
        return {self.block_k, *of_pv} | ({8} if self.rounded_sums else set())

    @property
    def operand_types(self) -> tuple[str, str]:
        of_pv = "e4m3" if self.fp8_mma else "f16" if self.fp8_cache and not self.v_in_k else self.dtype
        return "e4m3" if self.fp8_mma or self.fp8_qk else self.dtype, of_pv

    @property
    def derived(self) -> dict[str, int]:
        own = {name: getattr(self, name) for name in ("halves", "staged", "rounded_sums", "early_scores", "widest_pv")}
        return super().derived | own | {"listed": self.masked}


@dataclass(frozen=True, kw_only=True)
class Backward(MainLoop):
    """One pass; backward.cu says what the flags mean."""

    file = "backward/backward.cu"
    tile_rows: ClassVar[int] = 2 * GROUP_ROWS

    want_dqk: bool = False
    want_dv: bool = False
    dbias_bits: int = 0
    fused: bool = False
    block: int
    qk_buffers: int = 1
    queue_depth: int = 0  # KiB of loads that each warp in the background has in flight

    @property
    def want_dbias(self) -> bool:
        return self.dbias_bits > 0

    @property
    def needs_ds(self) -> bool:
        return self.want_dqk or self.want_dbias

    @property
    def has_fourth_group(self) -> bool:
        return self.ordered or self.queue_depth > 0

    @property
    def threads(self) -> int:
        return (3 + self.has_fourth_group) * WARPGROUP

    @property
    def folds_slope(self) -> bool:
        """This and the next are the policies of score_gradient.cuh."""
        code = self.score_code
        return self.needs_ds and not (code.has_constant_slope or code.has_gradients or self.dropout or not self.score)

    @property
    def keeps_inputs(self) -> bool:
        return self.score_code.derivatives_read_score and not self.folds_slope

    @property
    def registers(self) -> int:
        """How many a consumer thread needs for results at its busiest."""
        gradients = self.want_dqk * self.dim + self.want_dv * self.dim_v + self.want_dbias * self.block
        keeps_tanh = self.want_dqk and self.softcap and (self.prescale or self.alibi or self.dropout)
        return (gradients + self.block * (1 + self.needs_ds + keeps_tanh + self.keeps_inputs)) // 2

    @property
    def held_channels(self) -> int:
        """Of K, in registers, which spares shared memory's bandwidth. At larger head sizes it gains nothing."""
        return min(self.dim, 32) * (self.fused and self.overlaps_dp)

    @property
    def overlaps_dp(self) -> bool:
        """Exponentials are made to run beside the product for dP. Elsewhere that gains nothing, or spills."""
        is_plain = self.has_plain_scores and not (self.masked or self.paired)
        return self.needs_ds and is_plain and self.fused == (self.dim <= 64)

    @property
    def widths(self) -> set[int]:
        return {self.block, self.dim, self.dim_v, 64}

    @property
    def derived(self) -> dict[str, int]:
        # 24 are too few for the statistics of a wide block, and for the bias gradient's planner. Beside a fourth
        # warpgroup there are no more to be had.
        thrifty = self.want_dqk and self.registers >= 192 and self.block <= 96
        return super().derived | {
            "want_dbias": self.want_dbias,
            "folds_slope": self.folds_slope,
            "keeps_inputs": self.keeps_inputs,
            "held_channels": self.held_channels,
            "overlaps_dp": self.overlaps_dp,
            "listed": self.masked and not self.want_dbias,
            "producer_registers": 24 if thrifty or self.has_fourth_group else 40,
        }

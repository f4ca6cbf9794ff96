"""The configs of the kernels in kernels/topk/."""

from dataclasses import dataclass
from typing import ClassVar

from undivided.backends.hopper.configs import WARPGROUP, Attention

PANEL = 64  # channels
_MOST_OWN_PANELS = 3


def panels(dim: int) -> int:
    return -(-dim // PANEL)


@dataclass(frozen=True, kw_only=True)
class Compact(Attention):
    file = "topk/compact.cu"

    warps: int

    @property
    def threads(self) -> int:
        return 32 * self.warps


@dataclass(frozen=True, kw_only=True)
class TopkBackward(Attention):
    """topk_backward.cu says what the flags mean."""

    file = "topk/topk_backward.cu"
    chunk: ClassVar[int] = 256  # entries of the sorted table that a CTA takes

    by_keys: bool = False
    tile_rows: int  # that may be in use
    block: int
    v_in_k: bool = False
    joins_dv: bool = False

    @property
    def workers(self) -> int:
        return -(-(panels(self.dim) + self.by_keys * panels(self.dim_v)) // _MOST_OWN_PANELS)

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.workers)

    @property
    def widths(self) -> set[int]:
        return {self.block, PANEL}

    @property
    def derived(self) -> dict[str, int]:
        ctas_per_sm = 2 if self.dim <= 128 and self.workers == 1 and self.block <= 32 else 1
        return {"chunk": self.chunk, "workers": self.workers, "ctas_per_sm": ctas_per_sm, "scorer_registers": 80}

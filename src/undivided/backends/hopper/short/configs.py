"""The short kernels' configs. A CTA's number of warps is a run-time value, so one kernel serves every length."""

from dataclasses import dataclass

from undivided.backends.hopper.configs import Attention, Config

WARP, WARP_ROWS = 32, 16

_SCHEDULERS, _SCHEDULER_REGISTERS = 4, 512  # of an SM, and for each lane of one
_PADDING = 16  # bytes of a row in shared memory


@dataclass(frozen=True, kw_only=True)
class Short(Attention):
    booleans: bool = False  # the mask is a tensor

    @property
    def least_registers(self) -> int:
        raise NotImplementedError

    @property
    def tile_row_bytes(self) -> int:
        """Of shared memory for each row of a tile, besides the bias."""
        raise NotImplementedError

    @property
    def warps_per_sm(self) -> int:
        options = self.masked, self.bias_bits, self.softcap, self.alibi, self.dropout, self.packed
        return _SCHEDULERS * max(_SCHEDULER_REGISTERS // (self.least_registers + 8 * sum(map(bool, options))), 2)

    @property
    def derived(self) -> dict[str, int]:
        return {"registers": min(_SCHEDULERS * _SCHEDULER_REGISTERS // self.warps_per_sm // 8 * 8, 255)}

    def shared_bytes(self, warps: int) -> int:
        rows = warps * WARP_ROWS
        return rows * (self.tile_row_bytes + (self.bias_bits and rows * self.bias_bits // 8 + _PADDING))


@dataclass(frozen=True, kw_only=True)
class ShortForward(Short):
    file = "short/short_forward.cu"

    @property
    def least_registers(self) -> int:
        return 64 + self.dim_v // 2

    @property
    def tile_row_bytes(self) -> int:
        return 2 * (self.dim + self.dim_v + max(self.dim, self.dim_v)) + 3 * _PADDING


@dataclass(frozen=True, kw_only=True)
class BiasTotal(Config):
    file = "short/bias_total.cu"

    bias_bits: int


@dataclass(frozen=True, kw_only=True)
class ShortBackward(Short):
    file = "short/short_backward.cu"

    dbias: bool = False
    sums_dbias: bool = False  # sequences or heads share the bias

    @property
    def total(self) -> BiasTotal:
        """The kernel that follows with `sums_dbias`."""
        return BiasTotal(dtype=self.dtype, bias_bits=self.bias_bits)

    @property
    def kernels(self) -> list[Config]:
        return [self, self.total] if self.sums_dbias else [self]

    @property
    def least_registers(self) -> int:
        return 64 + 3 * (self.dim + self.dim_v) // 4

    @property
    def tile_row_bytes(self) -> int:
        statistics = 16
        return 2 * (2 * (self.dim + self.dim_v) + max(self.dim, self.dim_v)) + 5 * _PADDING + statistics

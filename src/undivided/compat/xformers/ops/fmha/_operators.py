"""What `op` takes. There is one operator each way, whose back end Undivided chooses."""

import math

import torch
from torch import Tensor

from undivided.compat.xformers.ops.fmha import _inputs
from undivided.compat.xformers.ops.fmha._inputs import Inputs

__all__ = ["BwOp", "FwOp"]  # the module is public as `fmha.cutlass` and the like


class AttentionOpBase:
    NAME: str
    SUPPORTED_DTYPES = frozenset((torch.float16, torch.bfloat16, torch.float32))
    SUPPORTED_MAX_K = math.inf
    SUPPORTED_ATTN_BIAS_TYPES = (type(None), Tensor, *_inputs.BIAS_CLASSES)

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        try:
            _inputs.check(d)
        except (NotImplementedError, TypeError, ValueError) as error:
            return [str(error)]
        return []

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)


class FwOp(AttentionOpBase):
    NAME = "undividedF"


class BwOp(AttentionOpBase):
    NAME = "undividedB"


AttentionOp = tuple[type[FwOp] | None, type[BwOp] | None]


def check(op: object, wanted: type[AttentionOpBase]) -> None:
    if op is not None and op is not wanted:
        raise ValueError(
            f"op must be a {wanted.__name__} of undivided.compat.xformers, or None, got {op!r}; "
            "undivided.use_backends chooses the kernel"
        )


def check_pair(op: object) -> None:
    if not isinstance(op, (tuple, list)) or len(op) != 2:
        raise ValueError(f"op must be a pair (FwOp, BwOp), or None, got {op!r}")
    check(op[0], FwOp)
    check(op[1], BwOp)

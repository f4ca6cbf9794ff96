"""PyTorch's `flex_attention`, which here needs no `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

import undivided as ud
from undivided.core import checks, programs
from undivided.scores import Score, tracing

__all__ = ["flex_attention"]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """As `torch.nn.attention.flex_attention.flex_attention`, on (batch, heads, seq, dim).

    The tensors that `score_mod` closes over get gradients. `kernel_options` tunes PyTorch's own kernels and changes no
    result, so it has nothing to do here.
    """
    checks.plain_tensors(("query", "key", "value"), query, key, value)
    if not query.ndim == key.ndim == value.ndim == 4:
        got = checks.shapes(query, key, value)
        raise ValueError(f"query, key and value must each have shape (batch, heads, seq, dim), got {got}")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        got = f"{query.shape[1]} and {key.shape[1]}"
        raise ValueError(f"query and key must have the same number of heads unless enable_gqa=True, got {got}")
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask or None, got {type(block_mask).__name__}")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse must be False with return_aux; pass AuxRequest(lse=True)")
    if block_mask is not None and key.shape[0] == value.shape[0] == 1:  # as for a paged cache
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))

    wanted = AuxRequest(lse=return_lse) if return_aux is None else return_aux
    score = None if score_mod is None else _score(score_mod, query.device)
    results = ud.attention(
        query,
        key,
        value,
        layout="bhsd",
        score=score,
        q_offset=None if score is None else 0,  # q_idx is the row
        mask=block_mask,
        scale=scale,
        return_lse=bool(wanted.lse),
        return_max=bool(wanted.max_scores),
    )
    if return_aux is None:
        return results
    out, *others = results if wanted.lse or wanted.max_scores else (results,)
    return out, AuxOutput(lse=others[0] if wanted.lse else None, max_scores=others[-1] if wanted.max_scores else None)


@torch.compiler.disable
def _score(score_mod: Callable[..., Tensor], device: torch.device) -> Score | None:
    """None if it returns the score as it is. Each call traces it, to see what it closes over by now."""
    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function or None, got {type(score_mod).__name__}")
    program, tensors = tracing.of_closure("score_mod", score_mod, device, is_score=True)
    is_identity = len(programs.steps_of(program)) == 1 and programs.reads(program, 0)
    return None if is_identity else Score(program, tracing.moved(tensors, device))

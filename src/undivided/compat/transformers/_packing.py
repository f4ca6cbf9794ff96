"""The documents of a packed batch that transformers has not found, as a further part of the plan.

It looks for documents in the position ids only without a cache and without an attention_mask. Only the layers hear of
offsets, which spare them that look. So the first layer plans the documents, and the others reuse that.
"""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from undivided.compat.transformers._plan import Chunks, Part, Plan, hidden_from, seen_by

# What keeps them apart, and a function for each key's place in its document, or -1 to count from the row's start.
Documents = tuple[Part, Callable[[], Tensor]]


def checked_offsets(of_q: object, of_k: object) -> tuple[Tensor, Tensor]:
    if not isinstance(of_q, Tensor) or not isinstance(of_k, Tensor):
        got = f"{type(of_q).__name__} and {type(of_k).__name__}"
        raise TypeError(f"cu_seq_lens_q and cu_seq_lens_k must both be tensors or both None, got {got}")
    return of_q, of_k


def by_offsets(plan: Plan, offsets_q: Tensor, offsets_k: Tensor) -> Plan:
    """Keeps apart the sequences that begin at these offsets, which count through the whole batch."""
    return _once(plan, _between_offsets, offsets_q, offsets_k)


def by_positions(plan: Plan, position_ids: object) -> Plan:
    """Begins a document wherever a row comes back to its least position, as transformers' FlashAttention path does."""
    if plan.queries is None:
        return plan
    if plan.queries.position_ids is not None:
        position_ids = plan.queries.position_ids
    if not isinstance(position_ids, Tensor):
        return plan
    if not torch.compiler.is_compiling() and (known := plan.packing) is not None and known[0][0] is position_ids:
        return known[1] or plan  # all layers but the first
    (batch, _, seq_q, _), shape = plan.shape, position_ids.shape
    if len(shape) != 2 or shape[1] != seq_q or (shape[0] != 1 and shape[0] != batch):
        return plan
    return _once(plan, _between_restarts, position_ids)


def _once(plan: Plan, find: Callable[..., Documents | None], *tensors: Tensor) -> Plan:
    compiling = torch.compiler.is_compiling()  # a checkpointed region may change nothing outside it
    if not compiling and plan.packing is not None and [*map(id, plan.packing[0])] == [*map(id, tensors)]:
        return plan.packing[1] or plan
    documents = find(plan, *tensors)
    packed = None if documents is None else _with_documents(plan, *documents)
    if not compiling:
        plan.packing = tensors, packed
    return plan if packed is None else packed


def _with_documents(plan: Plan, apart: Part, places: Callable[[], Tensor]) -> Plan:
    parts = [part.within_documents(places()) if isinstance(part, Chunks) else part for part in plan.parts]
    return Plan(plan.shape, plan.device, plan.window, plan.positions, [*parts, apart], origin=plan.origin)


def _between_offsets(plan: Plan, offsets_q: Tensor, offsets_k: Tensor) -> Documents:
    batch, _, seq_q, seq_k = plan.shape
    rows = torch.arange(batch, device=plan.device)[:, None]
    keys = rows * seq_k + torch.arange(seq_k, device=plan.device)
    following = torch.searchsorted(offsets_k.to(keys).contiguous(), keys, right=True)
    bounds = torch.cat([offsets_q, offsets_q[-1:]]).to(keys)  # keys past the last offset get no queries

    def places() -> Tensor:
        starts = offsets_k.to(keys)[following - 1]
        return (keys - starts).where(starts > rows * seq_k, -1)

    return seen_by(bounds[following - 1] - rows * seq_q, bounds[following] - rows * seq_q, seq_q), places


def _may_restart(position_ids: Tensor) -> bool:
    """Spares the usual batch, whose positions only rise, the dozen kernels of a closer look."""
    positions = position_ids.cpu().numpy()
    return bool((positions[:, 1:] <= positions[:, :-1]).any())


def _between_restarts(plan: Plan, position_ids: Tensor) -> Documents | None:
    """None if each row is one document, which takes one synchronisation to learn, or two if a position ever falls."""
    assert plan.queries is not None
    _, _, seq_q, seq_k = plan.shape
    offset, keys, _, is_encoder = plan.queries
    if is_encoder if is_tracing(position_ids) else not _may_restart(position_ids):
        return None
    positions = position_ids.to(plan.device)
    offset = offset.to(plan.device) if isinstance(offset, Tensor) else offset
    real = torch.ones_like(positions, dtype=torch.bool)
    if keys is not None:  # the position of padding is arbitrary
        queries = torch.arange(seq_q, device=plan.device) + offset
        real = F.pad(keys.to(plan.device), (0, 1))[:, queries.clamp(max=seq_k)]
    least = positions.where(real, positions.amax()).amin(-1, keepdim=True)
    restarts = (positions == least) & real & (real.cumsum(-1) > 1)
    if not is_tracing(restarts) and not restarts.any():
        return None
    if is_encoder:  # its positions may restart within a document, as for a pair of sentences
        warnings.warn(
            "position_ids restart within a row, which this model takes for one document beside an attention_mask or a "
            "cache. If they are packed documents, pass neither, or pass cu_seq_lens_q and cu_seq_lens_k",
            stacklevel=1,
        )
        return None
    documents = restarts.cumsum(-1)
    as_queries = torch.arange(seq_k, device=plan.device) - offset
    own = as_queries.clamp(0, seq_q - 1)  # cached keys join the first
    stop = torch.searchsorted(documents, documents, right=True)[:, own]

    def places() -> Tensor:
        return positions[:, own].where((documents[:, -1:] > 0) & (as_queries >= 0), -1)

    if plan.window[1] != 0:
        return seen_by(torch.searchsorted(documents, documents)[:, own], stop, seq_q), places
    stop = stop[..., None]
    return hidden_from(stop, torch.full_like(stop, seq_q)), places  # earlier queries are hidden already

"""What all layers of a group need to know about one step of the engine."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Step:
    """The tensors are the model runner's own, which it refills before it replays a CUDA graph. So none may be a copy.

    vLLM's wrappers of a back end subclass this, list its fields, add attributes and replace `slot_mapping`.
    """

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    max_query_len: int  # in a capture, the most of any replay
    causal: bool


def describe(common: Any) -> Step:
    """From vLLM's `CommonAttentionMetadata`."""
    if isinstance(common.causal, Tensor):
        raise NotImplementedError(
            "UNDIVIDED takes one value of causal for a batch, got one for each request; "
            "choose another attention back end"
        )
    if common.mm_req_doc_ranges and any(common.mm_req_doc_ranges.values()):
        raise NotImplementedError(
            "UNDIVIDED cannot let the tokens of an image see each other (mm_req_doc_ranges); "
            "choose another attention back end"
        )
    return Step(
        query_start_loc=common.query_start_loc,
        seq_lens=common.seq_lens,
        block_table=common.block_table_tensor,
        slot_mapping=common.slot_mapping,
        max_query_len=int(common.max_query_len),  # one of NumPy's would take no shortcut
        causal=common.causal,
    )

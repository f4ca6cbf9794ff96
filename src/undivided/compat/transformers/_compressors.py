"""For DeepSeek V4, whose layers append compressed keys to a window's, and extend the additive mask to them.

What they append to the mask is 0 or -inf, so the result is as good as boolean if it began as our plan. The layer's
keywords carry that news to the attention function, which could not tell without a read from the device.
"""

import functools
from typing import Any

from undivided.compat.transformers import _packing
from undivided.compat.transformers._plan import Plan

_WINDOW = "sliding_attention"  # later releases give a layer several masks, by name


@functools.cache
def mark_masks(kind: Any) -> None:
    """Does nothing unless this class of module is that model's attention."""
    if kind.__name__ != "DeepseekV4Attention":
        return
    forward = kind.forward

    @functools.wraps(forward)
    def marking_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("attention_mask")
        plan = given.get(_WINDOW) if isinstance(given, dict) else given
        if isinstance(plan, Plan) and self.compressor is not None:
            offsets = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
            if offsets[0] is not None or offsets[1] is not None:  # they do not count the compressed keys
                plan = _packing.by_offsets(plan, *_packing.checked_offsets(*offsets))
            dense = plan.tensor()  # earlier releases extend only a real tensor
            kwargs["attention_mask"] = {**given, _WINDOW: dense} if isinstance(given, dict) else dense
            kwargs["mask_is_complete"] = True
        return forward(self, *args, **kwargs)

    kind.forward = marking_forward

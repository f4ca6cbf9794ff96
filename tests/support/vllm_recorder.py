"""Writes down what the engine passes to the back end, in the form that `vllm_calls` reads."""

import inspect

from support.vllm_calls import describe, fields
from undivided.compat.vllm._latent import Absorbed, Projected
from undivided.compat.vllm._layer import Layer


def record(monkeypatch):
    """A list that gains the calls of all layers."""
    calls, options = [], {}

    def before(owner, method, note):
        original = getattr(owner, method)

        def spy(*args, **kwargs):
            bound = inspect.signature(original).bind(*args, **kwargs)
            bound.apply_defaults()
            if (call := note(**bound.arguments)) is not None:
                calls.append({"method": method} | call)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, method, spy)

    def construct(self, sinks, **others):
        options[self] = others | {"sinks": describe(sinks)}

    def forward(self, layer, attn_metadata, output_scale, output_block_scale, **tensors):
        if attn_metadata is None:
            return None
        return {
            "name": layer.layer_name,
            "options": options[self],
            "layer": fields(layer, "_k_scale", "_v_scale"),
            "step": fields(attn_metadata, *vars(attn_metadata)),
        } | {name: describe(x) for name, x in tensors.items()}

    def absorbed(self, q, kv_c_and_k_pe_cache, attn_metadata, layer):
        return {
            "name": layer.layer_name,
            "options": fields(self, "scale", "kv_lora_rank"),
            "layer": fields(layer, "_k_scale"),
            "step": {
                "causal": attn_metadata.causal,
                "decode": fields(attn_metadata.decode, *vars(attn_metadata.decode)),
            },
            "q": [describe(part) for part in q],
            "kv_cache": describe(kv_c_and_k_pe_cache),
        }

    def new_tokens(self, return_softmax_lse, output_scale, **tensors):
        step = fields(self._prefill_metadata, "query_start_loc", "max_query_len")
        call = {"options": fields(self, "scale"), "step": step, "return_softmax_lse": return_softmax_lse}
        return call | {name: describe(x) for name, x in tensors.items()}

    def context(self, chunk, **tensors):
        step = fields(chunk, "query_start_loc", "cu_seq_lens", "max_query_len", "max_seq_len")
        return {"options": fields(self, "scale"), "step": step} | {name: describe(x) for name, x in tensors.items()}

    before(Layer, "__init__", construct)
    before(Layer, "forward", forward)
    before(Absorbed, "forward_mqa", absorbed)
    before(Projected, "run_prefill_new_tokens", new_tokens)
    before(Projected, "run_prefill_context_chunk", context)
    return calls

"""The entry point, which vLLM runs in each of its processes. It only adds names: a class is imported once it is chosen."""

# Not inside `register`: a release of vLLM that lacks these logs a plugin that fails to import, but dies of one that raises.
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


def register() -> None:
    if "UNDIVIDED" in AttentionBackendEnum.__members__:
        return
    register_backend("UNDIVIDED", "undivided.compat.vllm._backend.UndividedBackend")
    register_backend("UNDIVIDED_MLA", "undivided.compat.vllm._latent_backend.UndividedMLABackend")
    register_mla_prefill_backend("UNDIVIDED", "undivided.compat.vllm._latent_backend.UndividedMLAPrefillBackend")

"""The entry point, which vLLM runs in each of its processes. It adds names: a class is imported once it is chosen."""

import warnings
from enum import Enum

_PACKAGE = "undivided.compat.vllm"


def register() -> None:
    """Must not raise: vLLM would not start, whichever back end it was asked for."""
    try:
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        takes_names = False
    else:
        takes_names = hasattr(AttentionBackendEnum, "register") and hasattr(MLAPrefillBackendEnum, "register")
    if not takes_names:
        warnings.warn("this vLLM takes no new names of back ends, so UNDIVIDED is missing; use vLLM 0.33", stacklevel=2)
        return
    for names, add, name, path in (
        (AttentionBackendEnum, register_backend, "UNDIVIDED", "_backend.UndividedBackend"),
        (AttentionBackendEnum, register_backend, "UNDIVIDED_MLA", "_latent_backend.UndividedMLABackend"),
        (MLAPrefillBackendEnum, register_mla_prefill_backend, "UNDIVIDED", "_latent_backend.UndividedPrefillBackend"),
    ):
        if name not in names.__members__:
            add(name, f"{_PACKAGE}.{path}")
            _register_when_unpickled(names[name])


def _register_when_unpickled(member: Enum) -> None:
    """A process that vLLM spawns, as `vllm serve` does, unpickles its configuration before it loads any plugin."""
    vars(member)["__reduce_ex__"] = lambda protocol: (_registered, (type(member), member.name))


def _registered(names: type[Enum], name: str) -> Enum:
    register()
    return names[name]

"""The entry point, where vLLM is missing or too old. tests/engines runs it under the real one."""

import sys
from enum import Enum
from types import SimpleNamespace

import pytest

from undivided.compat.vllm._plugin import register

REGISTRY = "vllm.v1.attention.backends.registry"
PREFILL_REGISTRY = "vllm.v1.attention.backends.mla.prefill.registry"


def test_a_release_without_the_registries_gets_a_warning_and_starts(monkeypatch):
    monkeypatch.setitem(sys.modules, PREFILL_REGISTRY, None)
    with pytest.warns(UserWarning, match="UNDIVIDED is missing"):
        register()


def test_a_release_with_fixed_names_gets_a_warning_and_is_left_alone(monkeypatch):
    names, added = Enum("Names", ["CUSTOM"]), []
    for module, enum, function in (
        (REGISTRY, "AttentionBackendEnum", "register_backend"),
        (PREFILL_REGISTRY, "MLAPrefillBackendEnum", "register_mla_prefill_backend"),
    ):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{enum: names, function: lambda *a: added.append(a)}))
    with pytest.warns(UserWarning, match="UNDIVIDED is missing"):
        register()
    assert not added

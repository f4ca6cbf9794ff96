import contextlib
import dataclasses
import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

from support.fake_gpu import hopper_kernels
from support.known_faults import KNOWN_FAULTS, is_where_observed
from undivided.api import shortcuts
from undivided.backends import triton as triton_backend
from undivided.core import devices

# The same examples on every run, unless HYPOTHESIS_PROFILE=explore asks for many new ones.
_UNTIMED = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck), print_blob=True)
settings.register_profile("repeatable", _UNTIMED, derandomize=True, max_examples=100)
settings.register_profile("explore", _UNTIMED, derandomize=False, max_examples=3000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "repeatable"))

_TOO_LARGE_TO_INTERPRET = (
    "test_counts_beyond_16_bits",
    "test_deterministic_mode_neither_hangs_nor_varies",
    "test_fp8_sums_keep_small_terms",
)

pytest.register_assert_rewrite("support.checking", "support.plain_attention", "support.targets")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


@pytest.fixture(autouse=os.environ.get("TRITON_INTERPRET") == "1")
def _triton_interpreter(monkeypatch):
    """Makes Triton's interpreter several times as fast, and like a GPU in its products and its quiet inf and NaN."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    # It patches the modules of the language that a function can see, in every call. Once for each launch will do.
    patch_language, sees_all = interpreter._patch_lang, SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    monkeypatch.setattr(interpreter, "_patch_lang", lambda _: patch_language(sees_all))
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", lambda self, *a, **k: self.rewrite()(*a, **k))
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor, *scope):
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: self.handle.data.item()  # Triton 3.6 uses int(), which NumPy 2.4 rejects

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)

    def matmul(a, b, dtype):
        """Adds every element's terms in one order. OpenBLAS's order for AVX2 depends on the element's place."""
        return np.einsum("...ik,...kj->...ij", np.ascontiguousarray(a, dtype), np.ascontiguousarray(b, dtype))

    monkeypatch.setattr(np, "matmul", matmul)
    with np.errstate(all="ignore"):
        yield


def pytest_addoption(parser):
    older = ("sm_80", "sm_86", "sm_89")
    parser.addoption("--triton-arch", choices=older, help="run this card's Triton kernels here, through their PTX")
    parser.addoption("--racecheck", action="store_true", help="build the kernels of test_few_ctas.py for that tool")


def pytest_configure(config):
    if architecture := config.getoption("--triton-arch"):
        triton_backend.target = lambda _: devices.ARCHITECTURES[architecture]


def pytest_collection_modifyitems(items):
    for item in items:
        if fault := KNOWN_FAULTS.get(item.name):
            expected = pytest.mark.xfail(reason=fault, raises=AssertionError)
            item.add_marker(expected if is_where_observed() else pytest.mark.skip(reason=f"may fail: {fault}"))
        if "cpu-triton" in item.name and item.originalname in _TOO_LARGE_TO_INTERPRET:
            item.add_marker(pytest.mark.skip(reason="too large for Triton's interpreter"))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _no_shortcuts_from_other_tests():
    """They would lead past whatever this test puts in the place of a back end or a card."""
    shortcuts.forget()


@pytest.fixture(autouse=True)
def _kernels_of_the_target(request):
    target = getattr(request.node, "callspec", SimpleNamespace(params={})).params.get("target")
    with hopper_kernels(target.kernels) if getattr(target, "kernels", "") else contextlib.nullcontext():
        yield


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_gpu_but_hopper(request):
    if request.node.get_closest_marker("gpu") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Many workers use one card, so none may keep the memory of its largest test."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 2**31:
        torch.cuda.empty_cache()

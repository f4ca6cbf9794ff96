import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from known_faults import KNOWN_FAULTS

# The same examples on every run, unless HYPOTHESIS_PROFILE=explore asks for many new ones.
_UNTIMED = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck), print_blob=True)
settings.register_profile("repeatable", _UNTIMED, derandomize=True, max_examples=100)
settings.register_profile("explore", _UNTIMED, derandomize=False, max_examples=3000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "repeatable"))

pytest.register_assert_rewrite("checking", "targets")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_collection_modifyitems(items):
    for item in items:
        if fault := KNOWN_FAULTS.get(item.name):
            item.add_marker(pytest.mark.xfail(reason=fault, raises=AssertionError, strict=False))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Many workers use one card, so none may keep the memory of its largest test."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 2**31:
        torch.cuda.empty_cache()

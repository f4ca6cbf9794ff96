"""Kernels that have not run on a GPU are never the automatic choice."""

import pytest
import torch

import undivided as ud
from undivided.api.arguments import problems
from undivided.api.arguments.shared import Shared
from undivided.backends import dispatch
from undivided.core import devices

OPTIONS = {
    "score": lambda: {"score": ud.scores.relative(torch.empty(2, 9), 4)},
    "return_max": lambda: {"return_max": True},
    "indices": lambda: {"indices": torch.empty(1, 128, 1, 4, dtype=torch.int32)},
    "blocks": lambda: {"mask": ud.masks.blocks(torch.empty(2, 2, dtype=torch.bool), 64)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_they_run_only_on_request(name):
    with devices.imagine(devices.typical("sm_90")) as device, device:
        q = torch.empty(1, 128, 2, 64, dtype=torch.bfloat16)
        assert ud.explain(q, q, q, **OPTIONS[name]()).backend == "blockwise"
        with ud.use_backends("hopper", "triton", "blockwise"):
            assert ud.explain(q, q, q, **OPTIONS[name]()).backend != "blockwise"


def test_the_warning_says_how_to_ask(monkeypatch):
    monkeypatch.setattr(dispatch, "_reported", set())
    monkeypatch.setattr(dispatch, "_takers", {})
    with devices.imagine(devices.typical("sm_90")) as device:
        q = torch.empty(1, 128, 2, 64, dtype=torch.bfloat16, device=device)
        with pytest.warns(UserWarning, match='have not been tried on a GPU, and need backend="hopper"'):
            dispatch.choose(problems.dense(q, q, q, Shared(return_max=True)), "")

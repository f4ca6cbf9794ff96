"""Kernels that have not run on a GPU are never the automatic choice."""

import pytest
import torch

import undivided as ud
from undivided.api.arguments import problems
from undivided.api.arguments.shared import Shared
from undivided.backends import dispatch
from undivided.core import devices

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("option", "dim", "cache_dtype", "is_tried"),
    [
        ("score", 128, torch.bfloat16, True),
        ("score", 128, FP8, False),
        ("score", 512, torch.bfloat16, False),
        ("return_max", 512, torch.bfloat16, True),
        ("return_max", 128, FP8, False),
    ],
)
def test_they_run_only_on_request(option, dim, cache_dtype, is_tried):
    with devices.imagine(devices.typical("sm_90")) as device, device:
        q, k = (torch.empty(1, 128, 2, dim, dtype=dtype) for dtype in (torch.bfloat16, cache_dtype))
        options = {option: option == "return_max" or ud.scores.relative(torch.empty(2, 9), 4)}
        assert (ud.explain(q, k, k, **options).backend != "blockwise") == is_tried
        with ud.use_backends("hopper", "triton", "blockwise"):
            assert ud.explain(q, k, k, **options).backend != "blockwise"


def test_the_warning_says_how_to_ask(monkeypatch):
    monkeypatch.setattr(dispatch, "_reported", set())
    monkeypatch.setattr(dispatch, "_takers", {})
    with devices.imagine(devices.typical("sm_90")) as device:
        q = torch.empty(1, 128, 2, 64, dtype=torch.bfloat16, device=device)
        with pytest.warns(UserWarning, match='have not been tried on a GPU, and need backend="hopper"'):
            dispatch.choose(problems.dense(q, q.to(FP8), q.to(FP8), Shared(return_max=True)), "")

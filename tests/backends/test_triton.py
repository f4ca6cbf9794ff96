"""What the Triton back end refuses, on described GPUs, and its kernels' interpreted run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import undivided as ud
from undivided.backends import triton as backend
from undivided.core import devices
from undivided.core.problem import Options, Problem
from undivided.core.spec import Spec


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def reasons(gpu, q=None, needs_grad=False, **fields):
    q = empty(1, 8, 2, 64) if q is None else q
    problem = Problem(q, q, q, Options(1.0, needs_grad=needs_grad), **fields)
    with devices.imagine(gpu):
        return "; ".join([*backend.refusals(Spec.of(problem)), *backend.size_refusals(problem, problem.sizes())])


@pytest.mark.parametrize(
    ("version", "gpu", "reason"),
    [
        (None, devices.typical("sm_80"), "Triton is not installed"),
        ((3, 4), devices.typical("sm_80"), "Triton 3.4 is older than 3.5"),
        ((3, 9), devices.typical("sm_75"), "needs compute capability 8.0 or later, and T4 has 7.5"),
        ((3, 9), devices.Gpu("MI300X", (9, 4), 304, rocm=True), "MI300X runs on ROCm"),
    ],
)
def test_obstacles(version, gpu, reason, monkeypatch):
    monkeypatch.setattr(backend, "version", lambda: version)
    assert reason in reasons(gpu)


@pytest.mark.parametrize(
    ("version", "card", "target"),
    [
        ((3, 5), (8, 0), (8, 0)),
        ((3, 9), (8, 8), (8, 6)),
        ((3, 6), (10, 7), (8, 9)),
        ((3, 9), (10, 7), (10, 7)),
        ((3, 5), (12, 1), (8, 9)),
        ((3, 6), (12, 1), (12, 1)),
        ((3, 9), (13, 0), (8, 9)),
    ],
)
def test_a_card_that_triton_may_not_know_gets_portable_ptx(version, card, target, monkeypatch):
    monkeypatch.setattr(backend, "version", lambda: version)
    assert not reasons(devices.typical(card))
    assert backend.target(card) == target


def test_limits(monkeypatch):
    monkeypatch.setattr(backend, "version", lambda: (3, 5))
    gpu = devices.typical("sm_86")
    wide = empty(1, 8, 2, 511, dtype=torch.float32)
    assert not reasons(gpu, wide)
    assert "too little shared memory" in reasons(gpu, wide, needs_grad=True)
    assert not reasons(devices.typical("sm_80"), wide, needs_grad=True)
    assert not reasons(gpu, empty(1, 8, 2, 576))
    assert "takes head sizes up to 576" in reasons(gpu, empty(1, 8, 2, 577))
    assert "gradients for head sizes up to 512" in reasons(gpu, empty(1, 8, 2, 513), needs_grad=True)
    assert "not torch.float64" in reasons(gpu, empty(1, 8, 2, 64, dtype=torch.float64))
    assert "at most 2^29 rows" in reasons(gpu, empty(1, 2**29 + 1, 1, 8))


def test_a_tree_has_no_gradients(monkeypatch):
    monkeypatch.setattr(backend, "version", lambda: (3, 5))
    gpu, tree = devices.typical("sm_80"), empty(1, 8, 8, dtype=torch.bool)
    assert not reasons(gpu, tree_mask=tree)
    assert reasons(gpu, needs_grad=True, tree_mask=tree) == "gives no gradients with a tree_mask"


def test_a_mask_whose_plan_would_take_gigabytes_is_refused():
    for seq, is_refused in ((2**19, False), (2**19 + 1, True)):
        q = empty(1, seq, 1, 64)
        problem = Problem(q, q, q, Options(1.0), mask_intervals=empty(1, 1, seq, 1, 2, dtype=torch.int32))
        assert any("2^38 pairs" in reason for reason in backend.size_refusals(problem, problem.sizes())) == is_refused


def test_a_machine_needs_no_c_compiler(monkeypatch):
    monkeypatch.setattr(backend, "version", lambda: (3, 5))
    for name in ("CC", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", "")
    assert not reasons(devices.Gpu("A10", (8, 6), 72))


def test_the_interpreter_is_given_no_address_on_a_gpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "takes only CPU tensors" in reasons(devices.Gpu("A10", (8, 6), 72))


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    q = torch.zeros(1, 8, 2, 64)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU, not cpu"):
        ud.attention(q, q, q, backend="triton")


def test_refusing_imports_no_triton():
    code = "import sys, undivided.backends.triton as t; t.compile_obstacle((8, 0)); sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


# The slice of test_faults.py that is interpreted. A name that matches no test fails the run.
FAULTS = [
    "test_query_that_sees_no_key[bias-cpu-triton-lse_grad]",
    "test_row_biased_by_the_lowest_finite_number[bfloat16-cpu-triton-grad]",
    "test_hidden_tile_leaves_the_running_maximum_alone[mask-cpu-triton-lse]",
    "test_very_low_scores_are_not_taken_for_hidden[cpu-triton-grad]",
    "test_huge_scores[bfloat16-49152-cpu-triton-lse_grad]",
    "test_zero_scale[cpu-triton-lse_grad]",
    "test_tile_padding_does_not_overflow_in_backward[65-65-unmasked-cpu-triton]",
    "test_visible_nan_comes_out[k-cpu-triton-lse]",
    "test_softcap_saturates[cpu-triton-grad]",
    "test_sink_is_neither_scaled_nor_capped[cpu-triton-lse_grad]",
    "test_offsets_beyond_32_bits[bias-cpu-triton]",
]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the GPU")
def test_kernels_under_the_interpreter():
    """In a process of its own, since Triton reads the variable when it is imported."""
    pytest.importorskip("triton")
    folder = Path(__file__).parent
    tests = [folder / "test_triton_kernels.py", folder / "test_triton_float32.py"]
    tests += [f"{folder / 'test_faults.py'}::{name}" for name in FAULTS]
    tests.append(f"{folder.parent / 'api' / 'test_out.py'}::test_interpreted_kernels")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests]
    run = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout

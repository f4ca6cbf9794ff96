"""`undivided precompile`: what it builds is what real calls ask for, and a failure is never silent."""

import errno
import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import undivided as ud
from support.fake_gpu import fake_gpu
from undivided import cli, jit
from undivided.backends.common import builds
from undivided.backends.common.builds import Build, Features, Report
from undivided.backends.hopper import launch, precompile, shared_memory
from undivided.cli import calls, compiling
from undivided.core import devices
from undivided.jit import cache, compiler

pytestmark = pytest.mark.skipif(jit.compiler_obstacle() is not None, reason="needs NVRTC")

H100 = devices.typical("sm_90")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UNDIVIDED_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def make_calls(backend, device, kind, head_sizes, lengths):
    """Real calls of one kind, with and without causal and gradients."""

    def new(shape, dtype):
        return torch.zeros(shape, dtype=dtype, device=device)

    for (batch, seq_q, seq_k), causal, gradients in itertools.product(lengths, (False, True), {False, kind.gradients}):
        shape = calls.Shape(batch, seq_q, seq_k, 2 * kind.group, 2, *head_sizes)
        (q, k, v), options = calls.arguments_of(shape, torch.bfloat16, kind._replace(gradients=gradients), device, new)
        function = ud.attention_varlen if kind.packed else ud.attention_with_cache if kind.page else ud.attention
        if kind.bias:
            options["bias"].requires_grad_(gradients and seq_q > 1)  # Triton compiles that of one row at first use
        if head_sizes == (576, 512) and causal:
            v = k[..., :512]
        out = function(q, k, v, **options, causal=causal, backend=backend)
        if gradients:
            out.sum().backward()


@pytest.fixture
def launched(monkeypatch):
    """The kernels that calls on the CPU would launch on an H100."""
    configs, bound = set(), launch.bound
    monkeypatch.setattr(launch, "bound", lambda config, *rest: configs.add(config) or bound(config, *rest))
    with fake_gpu():
        yield configs


LENGTHS = [(3, 1, 100), (2, 1, 3000), (2, 5, 700), (1, 40, 900), (2, 100, 100), (1, 380, 380), (1, 2100, 2100)]


for_many_kinds = pytest.mark.parametrize(
    ("head_sizes", "kind"),
    [
        ((64, 64), Features()),
        ((40, 40), Features(packed=True, softcap=True, group=7)),
        ((192, 128), Features(deterministic=True, sinks=True, alibi=True, group=2)),
        ((64, 64), Features(mask=True, bias=True, dropout=True)),
        ((128, 128), Features(gradients=False, fp8_cache=True, page=16, group=4)),
        ((64, 64), Features(gradients=False, packed=True, page=48, group=4)),
        ((576, 512), Features(gradients=False, page=64, group=2)),
    ],
)


@for_many_kinds
def test_hopper_calls_launch_only_kernels_that_are_built(launched, head_sizes, kind):
    few_keys = [(64, 1000, 200)] * kind.gradients  # and so many queries that the backward takes two passes
    make_calls("hopper", torch.device("cpu"), kind, head_sizes, LENGTHS + few_keys)
    built = {build.compile.args[0] for build in precompile.builds((9, 0), [torch.bfloat16], [head_sizes], False, kind)}
    assert launched
    assert launched <= built


@for_many_kinds
def test_triton_calls_launch_only_kernels_that_are_built(head_sizes, kind):
    pytest.importorskip("triton")
    from support.fake_triton import fake_triton

    offered = builds.precompiler("triton").builds((9, 0), [torch.bfloat16], [head_sizes], False, kind)
    built = {build.compile.args[0] for build in offered}
    with fake_triton() as gpu:
        make_calls("triton", torch.device("cpu"), kind, head_sizes, LENGTHS)
    assert gpu.launches
    assert {launched.config for launched in gpu.launches} <= built


def test_a_built_kernel_is_found_in_the_cache(launched, folder, capsys, monkeypatch):
    line = "precompile --arch sm_90 --head-size 16 --with dropout --inference --jobs 1"
    assert cli.main(line.split()) == 0
    _, *rows, summary = capsys.readouterr().out.splitlines()
    assert summary == f"{len(rows)} of {len(rows)} kernels are ready in {folder}"

    make_calls("hopper", torch.device("cpu"), Features(gradients=False, dropout=True), (16, 16), LENGTHS[:1])
    (config,) = launched
    (row,) = (row.split() for row in rows if launch.source(config).name.endswith(row.split()[-1]))
    backend, architecture, registers, shared_kib, spilled, _ = row
    assert (backend, architecture, spilled) == ("hopper", "sm_90", "0")
    assert float(shared_kib) == shared_memory.size(config) / 1024
    assert 0 < int(registers) * config.threads <= 2**16
    monkeypatch.setattr(compiler, "build", None)
    assert cache.cubin(launch.source(config)).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("line", "backends"),
    [
        ("--arch sm_90", {"hopper"}),
        ("--arch sm_90 --dtype float32", {"triton"}),
        ("--arch sm_90 --head-size 320", {"hopper"}),
        ("--arch sm_90 --head-size 324", {"triton"}),
        ("--arch sm_90 --head-size 576/512 --inference", {"hopper"}),
        ("--arch sm_90 --backend triton", {"triton"}),
        ("--arch sm_80 sm_120 --arch sm_90 --head-size 64", {"hopper", "triton"}),
    ],
)
def test_a_call_is_built_for_the_first_back_end_that_takes_it(line, backends, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(compiling, "compile_all", compile_all := mock.Mock(return_value=1))
    assert cli.main(["precompile", *line.split()]) == 1
    assert {job.backend for job in compile_all.call_args.args[0]} == backends


def test_a_cache_that_cannot_be_written_is_an_error(folder, capsys):
    folder.touch()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["precompile", "--arch", "sm_90"])
    assert f"cannot write to {folder}" in capsys.readouterr().err


def test_an_error_or_a_crash_costs_only_its_own_kernel(capsys):
    outcomes = {
        "crashes": functools.partial(os._exit, 139),
        "raises": functools.partial(int, "many"),
        "large": functools.partial(Report, 32, 228 * 1024, 0),
        "slow": functools.partial(Report, 90, 1024, 0, ("is serialised",)),
        "spills": functools.partial(Report, 255, 1024, 8, (), ("keeps 8 bytes",)),
    }
    assert compiling.compile_all([compiling.Job("hopper", H100, Build(*item)) for item in outcomes.items()], 1) == 4
    assert capsys.readouterr().out.splitlines()[1:] == [
        "hopper    sm_90           -           -        -  crashes",
        "  failed: the compiler crashed, or ran out of memory",
        "hopper    sm_90           -           -        -  raises",
        "  failed: ValueError: invalid literal for int() with base 10: 'many'",
        "hopper    sm_90          32       228.0        0  large",
        "  failed: needs more shared memory than the 227 KiB of the card",
        "hopper    sm_90          90         1.0        0  slow",
        "  failed: is serialised",
        "hopper    sm_90         255         1.0        8  spills",
        "  warning: keeps 8 bytes",
    ]


def test_the_matrix_fails_on_a_warning_too(monkeypatch):
    monkeypatch.setattr(compiling, "_outcomes", lambda *_: [Report(255, 1024, 8, (), ("keeps 8 bytes",))])
    assert compiling.compile_all([compiling.Job("hopper", H100, Build("spills", None))], 1, strict=True) == 1


KINDS = {
    "plain": Features(group=2),
    "mask,bias": Features(mask=True, bias=True, group=2),
    "page=16": Features(gradients=False, page=16, group=2),
}


def call_without_compiling(backend):
    """In a process of its own, where the cache is read-only even for root."""
    folder = str(jit.directory())

    def refuse_writes(event, details):
        if event in ("open", "os.mkdir") and str(details[0]).startswith(folder):
            writes = details[2] & (os.O_WRONLY | os.O_RDWR) if event == "open" else not Path(details[0]).exists()
            if writes:
                raise OSError(errno.EROFS, "Read-only file system", details[0])

    sys.addaudithook(refuse_writes)
    compiler.build = None
    if backend == "triton":
        from triton.backends.nvidia.compiler import CUDABackend

        CUDABackend.make_cubin = None
    for kind in KINDS.values():
        make_calls(backend, torch.device("cuda"), kind, (64, 64), LENGTHS)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_real_calls_compile_nothing_and_need_no_writable_cache(backend, tmp_path, monkeypatch):
    probe = torch.empty(1, 128, 1, 64, dtype=torch.bfloat16, device="cuda")
    if reasons := ud.explain(probe, probe, probe, backend=backend).reasons[backend]:
        pytest.skip(reasons[0])
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "while building"))
    assert cli.main(["precompile", "--backend", backend, "--head-size", "64", "--group", "2", "--with", *KINDS]) == 0

    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "while running"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    code = f"import {__name__}; {__name__}.call_without_compiling({backend!r})"
    subprocess.run([sys.executable, "-c", code], check=True)
